// The ops on rows: linears, embedding lookups, norms and elementwise ops.
#include "ops.h"

#include <algorithm>
#include <cstring>

namespace rbln {

Matrix read_matrix(Args args, int columns, int depth) {
  const Format format = parse_format(args.text("format"));
  require(format != Format::fp8, "weights cannot be fp8");
  const size_t bytes =
      ceil_div(columns, kPanel) * panel_bytes(format, ceil_div(depth, kGroup), kPanel);
  const uint8_t* remainder = nullptr;
  if (args.has("remainder")) {
    require(format == Format::int4, "only int4 weights have a remainder");
    remainder = args.tensor<const uint8_t>("remainder", bytes);
  }
  return {args.tensor<const uint8_t>("weight", bytes), format, columns, remainder};
}

const float* read_bias(Args args, int columns) {
  return args.has("bias") ? args.tensor<const float>("bias", round_up(columns, kPanel)) : nullptr;
}

namespace {

Activation read_activation(Args args) {
  static const std::map<std::string, Activation> kinds = {
      {"silu", Activation::silu},      {"gelu_tanh", Activation::gelu_tanh},
      {"gelu", Activation::gelu},      {"quick_gelu", Activation::quick_gelu},
      {"relu", Activation::relu},      {"tanh", Activation::tanh},
      {"sigmoid", Activation::sigmoid}};
  if (!args.has("activation")) return Activation::none;
  require(kinds.contains(args.text("activation")), "unknown activation");
  return kinds.at(args.text("activation"));
}

// Each row's LoRA update to the weight with this id, or null. Empty if no row has one.
std::vector<const Lora*> find_lora_updates(const Step& step, int extent, size_t weight,
                                           const Linear& op) {
  std::vector<const Lora*> updates;
  if (step.adapters.empty()) return updates;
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
    updates.resize(op.x.count, fixed ? &update.lora : nullptr);
    updates[row] = &update.lora;
  }
  return updates;
}

Op linear(Args args) {
  const ArenaValue x = args.rowwise("x"), residual = args.optional("residual"), out = args.out;
  const bool gated = args.flag("gated");
  const int columns = gated ? 2 * round_up(out.width, kHalfPanel) : out.width;
  const Matrix weight = read_matrix(args, columns, x.width);
  const float* bias = read_bias(args, columns);
  require(!weight.remainder || !(gated || args.has("activation")),
          "a remainder cannot be added after an activation");
  const float* factors = nullptr;
  if (args.has("input_factors")) {
    require(is_quantized(weight.format), "only quantized weights take input factors");
    factors = args.tensor<const float>("input_factors", round_up(x.width, kGroup));
  }
  return [=, activation = read_activation(args),
          id = weight_id(args.text("weight_name"))](const Context& c) {
    Linear op{
        x.view(c.step), out.view(c.step), residual.view(c.step), weight, bias, factors, activation,
        gated};
    if (op.x.count == 0) return;
    const std::vector<const Lora*> updates = find_lora_updates(c.step, x.extent, id, op);
    if (!updates.empty()) op.adapters = updates.data();
    c.kernels.linear(op, c.pool);
  };
}

Op embed(Args args) {
  const ArenaValue ids = args.rowwise("ids"), embeddings = args.optional("given"), out = args.out;
  const Matrix table = read_matrix(args, args.size("count"), out.width);
  return [=, scale = args.number("scale")](const Context& c) {
    const Rows rows = out.view(c.step), embedded = embeddings.view(c.step);
    for (int row = 0; row < rows.count; ++row) {
      require(ids.integer(row) < table.columns, "a token id is past the embedding table");
      require(ids.integer(row) >= 0 || embedded.data, "a token id is negative");
    }
    c.pool.run(rows.count, [&](int row, void*) {
      if (ids.integer(row) < 0) {
        std::copy_n(embedded[row], rows.width, rows[row]);
      } else {
        c.kernels.unpack_row(table, ids.integer(row), rows.width, scale, rows[row]);
      }
    });
  };
}

Op norm(Args args, bool is_layer_norm) {
  const ArenaValue x = args.like_output("x"), residual = args.optional("residual"), out = args.out;
  const auto weight = args.tensor<const float>("weight");
  require(x.width % weight.size() == 0, "the norm's weight does not divide the row");
  const float* bias = is_layer_norm ? args.tensor<const float>("bias", weight.size()) : nullptr;
  const float eps = args.number("eps"), offset = is_layer_norm ? 0 : args.number("offset");
  return [=](const Context& c) {
    c.kernels.norm({x.view(c.step), out.view(c.step), residual.view(c.step), weight.data(), bias,
                    int(weight.size()), eps, offset},
                   c.pool);
  };
}

Op rotary_angles(Args args) {
  const ArenaValue positions = args.rowwise("positions"), out = args.out;
  const int half = out.width / 2;
  const float* frequencies = args.tensor<const float>("frequencies", half);
  return [=](const Context& c) {
    const Rows rows = out.view(c.step);
    c.pool.run(rows.count, [&](int row, void*) {
      for (int i = 0; i < half; ++i) {
        const float angle = positions.integer(row) * frequencies[i];
        rows[row][i] = std::cos(angle);
        rows[row][half + i] = std::sin(angle);
      }
    });
  };
}

Op rotary(Args args) {
  const ArenaValue x = args.like_output("x"), angles = args.rowwise("angles"), out = args.out;
  require(angles.width % 2 == 0 && x.width % angles.width == 0, "the angles do not fit the heads");
  return [=](const Context& c) {
    c.kernels.rotary(x.view(c.step), angles.view(c.step), out.view(c.step), c.pool);
  };
}

Op activate(Args args) {
  return [x = args.like_output("x"), out = args.out, kind = read_activation(args),
          scale = args.number("scale")](const Context& c) {
    c.kernels.activate(x.view(c.step), kind, scale, out.view(c.step), c.pool);
  };
}

template <class Combine>
Op elementwise(Args args, Combine combine) {
  const ArenaValue x = args.like_output("x"), y = args.input("y"), out = args.out;
  const bool broadcast = y.rows == 1 && y.extent == Value::kFixed;
  require(y.width == out.width && (broadcast || y.same_rows(out)), "'y' does not fit the output");
  return [=](const Context& c) {
    const Rows a = x.view(c.step), b = y.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      std::transform(a[row], a[row] + a.width, b[broadcast ? 0 : row], rows[row], combine);
    });
  };
}

Op add_positions(Args args) {
  const ArenaValue x = args.like_output("x"), index = args.rowwise("index"), out = args.out;
  const auto table = args.tensor<const float>("table");
  return [=, offset = int64_t{args.size("offset", 0)}](const Context& c) {
    const Rows a = x.view(c.step), rows = out.view(c.step);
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
  const ArenaValue x = args.fixed("x"), y = args.fixed("y"), out = args.out;
  const bool by_columns = args.flag("axis");
  require(by_columns ? x.same_rows(out) && y.same_rows(out) && x.width + y.width == out.width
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

}  // namespace

Op bind_op(const std::string& kind, const Operands& operands, Bytes arena) {
  static const std::map<std::string, Op (*)(Args)> binders = {
      {"activate", activate},
      {"add", [](Args args) { return elementwise(args, std::plus()); }},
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
      {"layer_norm", [](Args args) { return norm(args, true); }},
      {"linear", linear},
      {"multiply", [](Args args) { return elementwise(args, std::multiplies()); }},
      {"paged_attention", paged_attention},
      {"resize", resize},
      {"rms_norm", [](Args args) { return norm(args, false); }},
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
