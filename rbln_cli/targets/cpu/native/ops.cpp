// The ops on rows: products, lookups, norms and the like.
#include "ops.h"

#include <algorithm>
#include <cstring>

namespace rbln {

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

const float* read_bias(Reader in, int columns) {
  return in.has("bias") ? in.tensor<const float>("bias", round_up(columns, kPanel)) : nullptr;
}

namespace {

Activation read_activation(Reader in) {
  static const std::map<std::string, Activation> kinds = {
      {"silu", Activation::silu},      {"gelu_tanh", Activation::gelu_tanh},
      {"gelu", Activation::gelu},      {"quick_gelu", Activation::quick_gelu},
      {"relu", Activation::relu},      {"tanh", Activation::tanh},
      {"sigmoid", Activation::sigmoid}};
  if (!in.has("activation")) return Activation::none;
  require(kinds.contains(in.text("activation")), "unknown activation");
  return kinds.at(in.text("activation"));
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
  const bool gated = in.flag("gated");
  const int columns = gated ? 2 * round_up(out.width, kHalfPanel) : out.width;
  const Matrix weight = read_matrix(in, columns, x.width);
  const float* bias = read_bias(in, columns);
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
  const Placed ids = in.rowwise("ids"), given = in.optional("given"), out = in.out;
  const Matrix table = read_matrix(in, in.size("count"), out.width);
  return [=, scale = in.number("scale")](const Context& c) {
    const Rows rows = out.in(c.step), ready = given.in(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(ids.integer(row) < table.columns, "a token id is past the embedding table");
      require(ids.integer(row) >= 0 || ready.data, "a token id is negative");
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

template <class Combine>
Op elementwise(Reader in, Combine combine) {
  const Placed x = in.like_output("x"), y = in.input("y"), out = in.out;
  const bool repeated = y.rows == 1 && y.extent == Value::kFixed;
  require(y.width == out.width && (repeated || y.same_rows(out)), "'y' does not fit the output");
  return [=](const Context& c) {
    const Rows a = x.in(c.step), b = y.in(c.step), rows = out.in(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      std::transform(a[row], a[row] + a.width, b[repeated ? 0 : row], rows[row], combine);
    });
  };
}

Op add_positions(Reader in) {
  const Placed x = in.like_output("x"), index = in.rowwise("index"), out = in.out;
  const auto table = in.tensor<const float>("table");
  return [=, offset = int64_t{in.size("offset", 0)}](const Context& c) {
    const Rows a = x.in(c.step), rows = out.in(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(size_t(index.integer(row) + offset) < table.size() / a.width,
              "a position is past its table");
    }
    for_each_row(rows, c.pool, [&](int row) {
      std::transform(a[row], a[row] + a.width, &table[(index.integer(row) + offset) * a.width],
                     rows[row], std::plus());
    });
  };
}

Op constant(Reader in) {
  const Placed out = in.out;
  const uint32_t* table = in.tensor<const uint32_t>("table", size_t(out.rows) * out.width);
  return [=](const Context& c) {
    const Rows rows = out.in(c.step);
    for_each_row(rows, c.pool, [&](size_t row) {
      std::memcpy(rows[row], table + row * rows.width, 4 * rows.width);
    });
  };
}

Op slice_rows(Reader in) {
  const Placed x = in.fixed("x"), out = in.out;
  const int start = in.size("start", 0);
  require(x.width == out.width && start + out.rows <= x.rows, "the slice does not fit");
  return [=](const Context& c) {
    const Rows from = x.in(c.step), rows = out.in(c.step);
    for_each_row(rows, c.pool,
                 [&](int row) { std::copy_n(from[start + row], rows.width, rows[row]); });
  };
}

Op concat(Reader in) {
  const Placed x = in.fixed("x"), y = in.fixed("y"), out = in.out;
  const bool beside = in.flag("axis");
  require(beside ? x.same_rows(out) && y.same_rows(out) && x.width + y.width == out.width
                 : x.width == out.width && y.width == out.width && x.rows + y.rows == out.rows,
          "the parts do not make the output");
  return [=](const Context& c) {
    const Rows a = x.in(c.step), b = y.in(c.step), rows = out.in(c.step);
    for_each_row(a, c.pool, [&](int row) { std::copy_n(a[row], a.width, rows[row]); });
    for_each_row(b, c.pool, [&](int row) {
      std::copy_n(b[row], b.width, beside ? rows[row] + a.width : rows[a.count + row]);
    });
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

}  // namespace

Op bind_op(const std::string& kind, const Operands& operands, Bytes arena) {
  static const std::map<std::string, Op (*)(Reader)> binders = {
      {"activate", activate},
      {"add", [](Reader in) { return elementwise(in, std::plus()); }},
      {"add_positions", add_positions},
      {"attention", attention},
      {"attention_weights", attention_weights},
      {"average_pool", average_pool},
      {"concat", concat},
      {"constant", constant},
      {"convolution", convolution},
      {"cross_attention", cross_attention},
      {"depth_to_space", depth_to_space},
      {"embed", embed},
      {"layer_norm", [](Reader in) { return norm(in, true); }},
      {"linear", linear},
      {"multiply", [](Reader in) { return elementwise(in, std::multiplies()); }},
      {"paged_attention", paged_attention},
      {"resize", resize},
      {"rms_norm", [](Reader in) { return norm(in, false); }},
      {"rotary", rotary},
      {"rotary_angles", rotary_angles},
      {"select_rows", select_rows},
      {"slice_rows", slice_rows},
      {"space_to_depth", space_to_depth},
  };
  require(binders.contains(kind), "unknown op");
  return binders.at(kind)(OperandReader(operands, arena));
}

}  // namespace rbln
