// The ops that pick, join, average or look up rows and columns.
#include <cstring>

#include "ops.h"
#include "simd/storage.h"

namespace rbln {

// The table lies row by row, not in panels, so that a token touches only its own pages. In int8 it
// has a float32 scale for each kGroup numbers.
Op lookup(Args args) {
  const ArenaValue ids = args.rowwise("ids"), out = args.out;
  const Format format = parse_format(args.text("format"));
  require(format < Format::fp8 || format == Format::int8, "a table cannot have this format");
  const auto table = args.tensor<const uint8_t>("table");
  const size_t row_bytes = out.width * element_bits(format) / 8, count = table.size() / row_bytes;
  const size_t groups = ceil_div(out.width, kGroup);
  const float* scales =
      format == Format::int8 ? args.tensor<const float>("scales", count * groups) : nullptr;
  const int default_id = args.size("default_id", 0);
  return [=, scale = args.number("scale")](const Context& c) {
    const Rows rows = out.view(c.step);
    const auto id_of = [&](int row) -> size_t {
      return ids.integer(row) < 0 ? default_id : ids.integer(row);
    };
    for (int row = 0; row < rows.count; ++row) {
      require(id_of(row) < count, "a token id is past the table");
    }
    for_each_row(rows, c.pool, [&](int row) {
      const uint8_t* bytes = &table[id_of(row) * row_bytes];
      const auto* halves = reinterpret_cast<const uint16_t*>(bytes);
      const auto fill = [&](auto number) {
        for (int i = 0; i < rows.width; ++i) rows[row][i] = number(i) * scale;
      };
      switch (format) {
        case Format::int8:
          return fill(
              [&](int i) { return int8_t(bytes[i]) * scales[id_of(row) * groups + i / kGroup]; });
        case Format::bfloat16:
          return fill([&](int i) { return to_float(Bf16{halves[i]}); });
        case Format::float16:
          return fill([&](int i) { return to_float(Half{halves[i]}); });
        default:
          return fill([&](int i) { return reinterpret_cast<const float*>(bytes)[i]; });
      }
    });
  };
}

Op mask_rows(Args args) {
  return [x = args.like_output("x"), ids = args.rowwise("ids"), out = args.out](const Context& c) {
    const Rows from = x.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      if (ids.integer(row) < 0) {
        std::copy_n(from[row], rows.width, rows[row]);
      } else {
        std::fill_n(rows[row], rows.width, 0.f);
      }
    });
  };
}

Op slice_heads(Args args) {
  const ArenaValue x = args.rowwise("x"), out = args.out;
  const int dim = args.size("head_dim"), start = args.size("start", 0), count = args.size("count");
  require(start + count <= dim && x.width % dim == 0 && out.width == x.width / dim * count,
          "the slice does not fit the heads");
  return [=](const Context& c) {
    const Rows from = x.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      for (int head = 0; head < from.width / dim; ++head) {
        std::copy_n(from[row] + head * dim + start, count, rows[row] + head * count);
      }
    });
  };
}

// A sequence's rows are consecutive.
Op mean_rows(Args args) {
  const ArenaValue x = args.input("x"), sequences = args.input("sequences");
  const ArenaValue index = args.rowwise("index"), out = args.out;
  require(out.width == x.width && sequences.same_rows(x), "the rows do not make the output");
  return [=](const Context& c) {
    const Rows from = x.view(c.step), rows = out.view(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(index.integer(row) >= 0 && index.integer(row) < from.count, "a row is missing");
    }
    for_each_row(rows, c.pool, [&](int row) {
      int first = index.integer(row), end = first + 1;
      const int sequence = sequences.integer(first);
      while (first > 0 && sequences.integer(first - 1) == sequence) --first;
      while (end < from.count && sequences.integer(end) == sequence) ++end;
      float* mean = rows[row];
      std::fill_n(mean, rows.width, 0.f);
      for (int i = first; i < end; ++i) {
        for (int column = 0; column < rows.width; ++column) mean[column] += from[i][column];
      }
      for (int column = 0; column < rows.width; ++column) mean[column] /= end - first;
    });
  };
}

Op merge_rows(Args args) {
  const ArenaValue x = args.input("x"), index = args.rowwise("index"), out = args.out;
  const int count = args.size("count");
  const bool average = args.flag("average");
  require(out.width == int64_t{x.width} * (average ? 1 : count), "the rows do not make the output");
  return [=](const Context& c) {
    const Rows from = x.view(c.step), rows = out.view(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(index.integer(row) >= 0 && index.integer(row) <= from.count - count,
              "a row to merge is missing");
    }
    for_each_row(rows, c.pool, [&](int row) {
      float* merged = rows[row];
      if (average) std::fill_n(merged, rows.width, 0.f);
      for (int i = 0; i < count; ++i) {
        const float* part = from[index.integer(row) + i];
        if (average) {
          for (int column = 0; column < from.width; ++column)
            merged[column] += part[column] / count;
        } else {
          std::copy_n(part, from.width, merged + i * from.width);
        }
      }
    });
  };
}

Op constant(Args args) {
  const ArenaValue out = args.out;
  const uint32_t* table = args.tensor<const uint32_t>("table", size_t(out.rows) * out.width);
  return [=](const Context& c) {
    const Rows rows = out.view(c.step);
    for_each_row(rows, c.pool, [&](size_t row) {
      std::memcpy(rows[row], table + row * rows.width, 4 * rows.width);
    });
  };
}

Op slice_rows(Args args) {
  const ArenaValue x = args.fixed("x"), out = args.out;
  const int start = args.size("start", 0);
  require(x.width == out.width && start + out.rows <= x.rows, "the slice does not fit");
  return [=](const Context& c) {
    const Rows from = x.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool,
                 [&](int row) { std::copy_n(from[start + row], rows.width, rows[row]); });
  };
}

Op concat(Args args) {
  const bool by_columns = args.flag("axis");
  const ArenaValue x = by_columns ? args.rowwise("x") : args.fixed("x");
  const ArenaValue y = by_columns ? args.rowwise("y") : args.fixed("y"), out = args.out;
  require(by_columns ? x.width + y.width == out.width
                     : x.width == out.width && y.width == out.width && x.rows + y.rows == out.rows,
          "the parts do not make the output");
  return [=](const Context& c) {
    const Rows a = x.view(c.step), b = y.view(c.step), rows = out.view(c.step);
    for_each_row(a, c.pool, [&](int row) { std::copy_n(a[row], a.width, rows[row]); });
    for_each_row(b, c.pool, [&](int row) {
      std::copy_n(b[row], b.width, by_columns ? rows[row] + a.width : rows[a.count + row]);
    });
  };
}

Op select_rows(Args args) {
  const ArenaValue x = args.input("x"), index = args.rowwise("index"), out = args.out;
  require(x.width == out.width, "'x' has another width than the output");
  return [=](const Context& c) {
    const Rows from = x.view(c.step), rows = out.view(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(index.integer(row) >= 0 && index.integer(row) < from.count,
              "a wanted row is missing");
      std::copy_n(from[index.integer(row)], rows.width, rows[row]);
    }
  };
}

}  // namespace rbln
