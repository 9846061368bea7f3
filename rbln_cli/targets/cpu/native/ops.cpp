// One function for each op of the op set. It checks the operands once and returns what runs each
// step. Indices are data, so those are checked as they are used. The heavy ops call a kernel; the
// ones that only move numbers are written out here.
#include <algorithm>
#include <numeric>

#include "operands.h"

namespace rbln {
namespace {

using Reader = const OperandReader&;

Activation read_activation(Reader in) {
  static const std::map<std::string, Activation> kinds = {
      {"silu", Activation::silu}, {"gelu_tanh", Activation::gelu_tanh},
      {"gelu", Activation::gelu}, {"quick_gelu", Activation::quick_gelu},
      {"relu", Activation::relu}, {"tanh", Activation::tanh}};
  if (!in.has("activation")) return Activation::none;
  require(kinds.contains(in.text("activation")), "unknown activation");
  return kinds.at(in.text("activation"));
}

Matrix read_matrix(Reader in, int columns, int depth) {
  const Format format = parse_format(in.text("format"));
  require(format != Format::fp8, "weights cannot be fp8");
  const size_t bytes =
      ceil_div(columns, kPanel) * panel_bytes(format, ceil_div(depth, kGroup), kPanel);
  const uint8_t* remainder = nullptr;
  if (in.has("remainder")) {
    require(format == Format::int4, "only int4 weights have a remainder");
    remainder = in.tensor<const uint8_t>("remainder", bytes);
  }
  return {in.tensor<const uint8_t>("weight", bytes), format, columns, remainder};
}

// Each row's update to a weight; empty if no row has one.
std::vector<const LowRank*> find_updates(const Step& step, int extent, size_t weight,
                                         const Linear& op) {
  std::vector<const LowRank*> found;
  if (step.adapters.empty()) return found;
  const bool fixed = extent == Value::kFixed;
  const size_t list = fixed ? 0 : extent, rows = fixed ? 1 : op.x.count;
  require(list < step.adapters.size() && step.adapters[list].size() >= rows,
          "the step lacks a row's adapter");
  for (size_t row = 0; row < rows; ++row) {
    const Adapter* adapter = step.adapters[list][row];
    if (!adapter || weight >= adapter->updates.size() || !adapter->updates[weight]) continue;
    const Adapter::Update& update = *adapter->updates[weight];
    require(update.format == (is_quantized(op.weight.format) ? Format::int8 : op.weight.format) &&
                update.depth == op.x.width && update.panels == ceil_div(op.weight.columns, kPanel),
            "an adapter does not fit its weight");
    found.resize(op.x.count, fixed ? &update.low_rank : nullptr);
    found[row] = &update.low_rank;
  }
  return found;
}

Op linear(Reader in) {
  const Placed x = in.rowwise("x"), residual = in.optional("residual"), out = in.out;
  const bool gated = in.has("gated") && in.size("gated", 0);
  const int columns = gated ? 2 * round_up(out.width, kHalfPanel) : out.width;
  const Matrix weight = read_matrix(in, columns, x.width);
  const float* bias =
      in.has("bias") ? in.tensor<const float>("bias", round_up(columns, kPanel)) : nullptr;
  require(!weight.remainder || !(gated || in.has("activation")),
          "a remainder cannot be added after an activation");
  const float* factors = nullptr;
  if (in.has("input_factors")) {
    require(is_quantized(weight.format), "only quantized weights take input factors");
    factors = in.tensor<const float>("input_factors", round_up(x.width, kGroup));
  }
  return [=, activation = read_activation(in),
          number = weight_number(in.text("weight_name"))](const Context& c) {
    Linear op{x.in(c.step), out.in(c.step), residual.in(c.step), weight, bias, factors, activation,
              gated,        nullptr};
    if (op.x.count == 0) return;
    const std::vector<const LowRank*> updates = find_updates(c.step, x.extent, number, op);
    if (!updates.empty()) op.adapters = updates.data();
    c.kernels.linear(op, c.pool);
  };
}

Op embed(Reader in) {
  const Placed ids = in.rowwise("ids"), given = in.like_output("given"), out = in.out;
  const Matrix table = read_matrix(in, in.size("count"), out.width);
  return [=, scale = in.number("scale")](const Context& c) {
    const Rows rows = out.in(c.step), ready = given.in(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(ids.integer(row) < table.columns, "a token id is past the embedding table");
    }
    c.pool.run(rows.count, [&](int row, void*) {
      if (ids.integer(row) < 0) {
        std::copy_n(ready[row], rows.width, rows[row]);
      } else {
        c.kernels.unpack_row(table, ids.integer(row), rows.width, scale, rows[row]);
      }
    });
  };
}

Op norm(Reader in, bool centred) {
  const Placed x = in.like_output("x"), residual = in.optional("residual"), out = in.out;
  const auto weight = in.tensor<const float>("weight");
  require(x.width % weight.size() == 0, "the norm's weight does not divide the row");
  const float* bias = centred ? in.tensor<const float>("bias", weight.size()) : nullptr;
  const float eps = in.number("eps"), offset = centred ? 0 : in.number("offset");
  return [=](const Context& c) {
    c.kernels.norm({x.in(c.step), out.in(c.step), residual.in(c.step), weight.data(), bias,
                    int(weight.size()), eps, offset},
                   c.pool);
  };
}

Op rotary_angles(Reader in) {
  const Placed positions = in.rowwise("positions"), out = in.out;
  const int half = out.width / 2;
  const float* frequencies = in.tensor<const float>("frequencies", half);
  return [=](const Context& c) {
    const Rows rows = out.in(c.step);
    c.pool.run(rows.count, [&](int row, void*) {
      for (int i = 0; i < half; ++i) {
        const float angle = positions.integer(row) * frequencies[i];
        rows[row][i] = std::cos(angle);
        rows[row][half + i] = std::sin(angle);
      }
    });
  };
}

Op rotary(Reader in) {
  const Placed x = in.like_output("x"), angles = in.rowwise("angles"), out = in.out;
  require(angles.width % 2 == 0 && x.width % angles.width == 0, "the angles do not fit the heads");
  return [=](const Context& c) {
    c.kernels.rotary(x.in(c.step), angles.in(c.step), out.in(c.step), c.pool);
  };
}

Op activate(Reader in) {
  return [x = in.like_output("x"), out = in.out, kind = read_activation(in),
          scale = in.number("scale")](const Context& c) {
    c.kernels.activate(x.in(c.step), kind, scale, out.in(c.step), c.pool);
  };
}

// The operands that both kinds of attention have.
struct Heads {
  Placed q, k, v, out;
  int head_dim;
  float scale;

  explicit Heads(Reader in)
      : q(in.like_output("q")),
        k(in.rowwise("k")),
        v(in.rowwise("v")),
        out(in.out),
        head_dim(in.size("head_dim")),
        scale(in.number("scale")) {
    require(head_dim <= kMaxHeadDim, "heads are wider than 256");
    require(k.width == v.width && k.width % head_dim == 0 && q.width % k.width == 0,
            "q, k and v do not divide into heads");
    require(int64_t{q.rows} * (q.width / head_dim) <= 16 * kMaxSize, "too many queries");
  }

  size_t key_elements(size_t slots) const { return slots * k.width; }
  size_t value_elements(size_t slots) const {
    return slots * (k.width / head_dim) * round_up(head_dim, kKeyTile);
  }

  Attention in(const Step& step) const {
    Attention op{};
    op.q = q.in(step), op.k = k.in(step), op.v = v.in(step), op.out = out.in(step);
    op.head_dim = head_dim, op.scale = scale;
    return op;
  }
};

// Splits a step's rows by sequence, and checks that every position they touch has a block.
std::vector<Run> find_runs(const Step& step, size_t pool, int num_blocks, const Attention& op) {
  require(pool < step.block_tables.size(), "the step lacks a pool's block tables");
  std::vector<Run> runs;
  for (int first = 0, end; first < op.q.count; first = end) {
    const size_t sequence = step.sequences[first];
    require(sequence < step.block_tables[pool].size(), "a row's sequence has no block table");
    const auto table = step.block_tables[pool][sequence];
    int lowest = op.begins[first], highest = 0;
    for (end = first; end < op.q.count && step.sequences[end] == step.sequences[first]; ++end) {
      lowest = std::min(lowest, op.begins[end]);
      highest = std::max(highest, op.ends[end]);
    }
    for (size_t i = lowest / op.block_size; i < size_t(ceil_div(highest, op.block_size)); ++i) {
      require(i < table.size() && table[i] >= 0 && table[i] < num_blocks,
              "a position has no block");
    }
    runs.push_back({first, end - first, table.data()});
  }
  return runs;
}

Op paged_attention(Reader in) {
  const Heads heads(in);
  const Placed positions = in.rowwise("positions"), limits = in.rowwise("ends");
  const int window = in.has("window") ? in.size("window") : kMaxSize, pool = in.size("pool", 0);
  const int block_size = in.size("block_size"), num_blocks = in.size("num_blocks");
  const Format format = parse_format(in.text("cache_format"));
  require(!is_quantized(format) && format != Format::bfloat16, "unknown cache format");
  const size_t slots = round_up(int64_t{block_size} * num_blocks, kKeyTile);
  require(slots <= 64 * kMaxSize, "the cache has too many slots");
  void* keys = in.tensor<uint8_t>("keys", heads.key_elements(slots) * element_bytes(format));
  void* values = in.tensor<uint8_t>("values", heads.value_elements(slots) * element_bytes(format));
  return [=](const Context& c) {
    Attention op = heads.in(c.step);
    const size_t count = op.q.count;
    require(c.step.sequences.size() == count, "the step lacks rows");
    std::vector<int32_t> own(count), begins(count), ends(count);
    for (size_t row = 0; row < count; ++row) {
      own[row] = positions.integer(row), ends[row] = limits.integer(row);
      require(own[row] >= 0 && own[row] < ends[row] && ends[row] <= kMaxSize,
              "a position is out of range");
      begins[row] = std::max(0, own[row] - window + 1);
    }
    op.positions = own.data(), op.begins = begins.data(), op.ends = ends.data();
    op.keys = keys, op.values = values, op.format = format;
    op.block_size = block_size, op.slots = slots;
    const std::vector<Run> runs = find_runs(c.step, pool, num_blocks, op);
    op.runs = runs.data(), op.num_runs = runs.size();
    c.kernels.attention(op, c.pool);
  };
}

// Every row sees every row: the paged kernel, over a cache of one block in scratch memory.
Op attention(Reader in) {
  const bool quantized = in.has("quantized") && in.size("quantized", 0);
  return [heads = Heads(in), quantized](const Context& c) {
    Attention op = heads.in(c.step);
    const int count = op.q.count;
    if (count == 0) return;
    if (quantized) return c.kernels.int16_attention(op, c.pool);
    std::vector<int32_t> positions(count), zeros(count, 0), ends(count, count);
    std::iota(positions.begin(), positions.end(), 0);
    const Run run{0, count, zeros.data()};
    op.positions = positions.data(), op.begins = zeros.data(), op.ends = ends.data();
    op.runs = &run, op.num_runs = 1, op.format = Format::float32;
    op.slots = op.block_size = round_up(count, kKeyTile);
    const size_t keys = heads.key_elements(op.slots), values = heads.value_elements(op.slots);
    op.keys = c.pool.operands.reserve((keys + values) * sizeof(float));
    op.values = static_cast<float*>(op.keys) + keys;
    c.kernels.attention(op, c.pool);
  };
}

template <class Combine>
Op elementwise(Reader in, Combine combine) {
  return [=, x = in.like_output("x"), y = in.like_output("y"), out = in.out](const Context& c) {
    const Rows a = x.in(c.step), b = y.in(c.step), rows = out.in(c.step);
    for (int row = 0; row < rows.count; ++row) {
      std::transform(a[row], a[row] + a.width, b[row], rows[row], combine);
    }
  };
}

Op add_positions(Reader in) {
  const Placed x = in.like_output("x"), out = in.out;
  const auto table = in.tensor<const float>("table");
  const int32_t* index = in.tensor<const int32_t>("index", out.rows);
  return [=](const Context& c) {
    const Rows a = x.in(c.step), rows = out.in(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(size_t(index[row]) < table.size() / a.width, "a position is past its table");
      std::transform(a[row], a[row] + a.width, &table[size_t(index[row]) * a.width], rows[row],
                     std::plus());
    }
  };
}

Op select_rows(Reader in) {
  const Placed x = in.input("x"), index = in.rowwise("index"), out = in.out;
  require(x.width == out.width, "'x' has another width than the output");
  return [=](const Context& c) {
    const Rows from = x.in(c.step), rows = out.in(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(index.integer(row) >= 0 && index.integer(row) < from.count,
              "a wanted row is missing");
      std::copy_n(from[index.integer(row)], rows.width, rows[row]);
    }
  };
}

// The rows are a square grid. Each `factor` x `factor` cell becomes one row: its members side by
// side, or their mean. What is left over at the edges is dropped.
Op merge_cells(Reader in, bool average) {
  const Placed x = in.input("x"), out = in.out;
  const int64_t factor = in.size("factor"), side = std::sqrt(x.rows), cells = side / factor;
  require(x.extent == Value::kFixed && out.extent == Value::kFixed && side * side == x.rows &&
              out.rows == cells * cells && out.width == (average ? 1 : factor * factor) * x.width,
          "the output does not fit the grid");
  return [=](const Context& c) {
    const Rows from = x.in(c.step), rows = out.in(c.step);
    c.pool.run(rows.count, [&](int cell, void*) {
      float* to = rows[cell];
      std::fill_n(to, rows.width, 0.f);
      for (int i = 0; i < factor * factor; ++i) {
        const float* member =
            from[(cell / cells * factor + i / factor) * side + cell % cells * factor + i % factor];
        float* sum = average ? to : to + i * from.width;
        std::transform(sum, sum + from.width, member, sum, std::plus());
      }
      if (average) std::for_each(to, to + rows.width, [&](float& sum) { sum /= factor * factor; });
    });
  };
}

}  // namespace

Op bind_op(const std::string& kind, const Operands& operands, Bytes arena) {
  static const std::map<std::string, Op (*)(Reader)> binders = {
      {"activate", activate},
      {"add", [](Reader in) { return elementwise(in, std::plus()); }},
      {"add_positions", add_positions},
      {"attention", attention},
      {"average_pool", [](Reader in) { return merge_cells(in, true); }},
      {"embed", embed},
      {"layer_norm", [](Reader in) { return norm(in, true); }},
      {"linear", linear},
      {"multiply", [](Reader in) { return elementwise(in, std::multiplies()); }},
      {"paged_attention", paged_attention},
      {"rms_norm", [](Reader in) { return norm(in, false); }},
      {"rotary", rotary},
      {"rotary_angles", rotary_angles},
      {"select_rows", select_rows},
      {"space_to_depth", [](Reader in) { return merge_cells(in, false); }},
  };
  require(binders.contains(kind), "unknown op");
  return binders.at(kind)(OperandReader(operands, arena));
}

}  // namespace rbln
