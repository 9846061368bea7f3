// The ops on rows: linears, embedding lookups, norms and elementwise ops. Here too are the readers
// that all the binders share, and the table of binders.
#include "ops.h"

#include <algorithm>

namespace rbln {

Format read_weight_format(Args args, const char* name) {
  const Format format = parse_format(args.text(name));
  require(format != Format::fp8 && format != Format::int2, "weights cannot be fp8 or int2");
  return format;
}

Matrix read_matrix(Args args, int columns, int depth) {
  const auto panels = [&](const char* name, Format format) {
    return args.tensor<const uint8_t>(
        name, ceil_div(columns, kPanel) * panel_bytes(format, ceil_div(depth, kGroup), kPanel));
  };
  const Format format = read_weight_format(args, "format");
  Matrix matrix{panels("weight", format), format, columns};
  if (args.has("remainder")) {
    require(format == Format::int4, "only int4 weights have a remainder");
    if (args.has("remainder_format")) {
      matrix.remainder_format = parse_format(args.text("remainder_format"));
    }
    require(matrix.remainder_format >= Format::int4, "a remainder is int4 or int2");
    matrix.remainder = panels("remainder", matrix.remainder_format);
  }
  return matrix;
}

const float* read_bias(Args args, int columns) {
  return args.has("bias") ? args.tensor<const float>("bias", round_up(columns, kPanel)) : nullptr;
}

const float* read_input_factors(Args args, Format format, int depth) {
  if (!args.has("input_factors")) return nullptr;
  require(is_quantized(format), "only quantized weights take input factors");
  return args.tensor<const float>("input_factors", round_up(depth, kGroup));
}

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

namespace {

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
  const float* factors = read_input_factors(args, weight.format, x.width);
  return [=, activation = read_activation(args),
          id = weight_id(args.text("weight_name"))](const Context& c) {
    Linear op{
        x.view(c.step), out.view(c.step), residual.view(c.step), weight, bias, factors, activation,
        gated};
    if (op.x.count == 0) return;
    const std::vector<const Lora*> updates = find_lora_updates(c.step, x.extent, id, op);
    if (!updates.empty()) op.adapters = updates.data();
    if (weight.remainder && !c.step.top_k.empty()) {
      require(c.step.top_k.size() == size_t(op.x.count), "the step screens other rows");
      op.top_k = c.step.top_k.data();
    }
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
  const float* frequencies =
      args.tensor<const float>("frequencies", size_t(positions.width) * half);
  const float scale = args.has("scale") ? args.number("scale") : 1;
  return [=](const Context& c) {
    const Rows rows = out.view(c.step);
    c.pool.run(rows.count, [&](int row, void*) {
      for (int i = 0; i < half; ++i) {
        float angle = 0;
        for (size_t axis = 0; axis < size_t(positions.width); ++axis) {
          angle += positions.integer(row, axis) * frequencies[axis * half + i];
        }
        rows[row][i] = std::cos(angle) * scale;
        rows[row][half + i] = std::sin(angle) * scale;
      }
    });
  };
}

Op rotary(Args args) {
  const ArenaValue x = args.like_output("x"), angles = args.rowwise("angles"), out = args.out;
  const int dim = args.has("head_dim") ? args.size("head_dim") : angles.width;
  const int start = args.has("start") ? args.size("start", 0) : 0;
  require(angles.width % 2 == 0 && x.width % dim == 0 && start + angles.width <= dim,
          "the angles do not fit the heads");
  return [=](const Context& c) {
    c.kernels.rotary(x.view(c.step), angles.view(c.step), dim, start, out.view(c.step), c.pool);
  };
}

Op activate(Args args) {
  return [x = args.like_output("x"), out = args.out, kind = read_activation(args),
          scale = args.number("scale")](const Context& c) {
    c.kernels.activate(x.view(c.step), kind, scale, out.view(c.step), c.pool);
  };
}

template <class Function>
Op map_elements(Args args, Function function) {
  return [=, x = args.like_output("x"), out = args.out](const Context& c) {
    const Rows a = x.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool,
                 [&](int row) { std::transform(a[row], a[row] + a.width, rows[row], function); });
  };
}

Op scale(Args args) {
  const float factor = args.number("factor"), offset = args.number("offset");
  return map_elements(args, [=](float x) { return x * factor + offset; });
}

Op clamp(Args args) {
  const float low = *args.tensor<const float>("low", 1),
              high = *args.tensor<const float>("high", 1);
  return map_elements(args, [=](float x) { return std::min(std::max(x, low), high); });
}

template <class Combine>
Op elementwise(Args args, Combine combine) {
  const ArenaValue x = args.like_output("x"), y = args.input("y"), out = args.out;
  const bool one_row = y.rows == 1 && y.extent == Value::kFixed;
  require((y.width == 1 || y.width == out.width) && (one_row || y.same_rows(out)),
          "'y' does not fit the output");
  return [=](const Context& c) {
    const Rows a = x.view(c.step), b = y.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      const float* other = b[one_row ? 0 : row];
      if (b.width == 1) {
        const auto with_number = [&, number = *other](float x) { return combine(x, number); };
        std::transform(a[row], a[row] + a.width, rows[row], with_number);
      } else {
        std::transform(a[row], a[row] + a.width, other, rows[row], combine);
      }
    });
  };
}

Op add_positions(Args args) {
  const ArenaValue x = args.like_output("x"), index = args.rowwise("index"), out = args.out;
  const ArenaValue factors = args.has("factors") ? args.rowwise("factors") : ArenaValue{};
  const auto table = args.tensor<const float>("table");
  const int64_t offset = args.size("offset", 0);
  const int64_t stride = args.has("stride") ? args.size("stride") : 1;
  return [=](const Context& c) {
    const Rows a = x.view(c.step), by_row = factors.view(c.step), rows = out.view(c.step);
    const auto table_row = [&](int row) -> size_t { return index.integer(row) * stride + offset; };
    for (int row = 0; row < rows.count; ++row) {
      require(table_row(row) < table.size() / a.width, "a position is past its table");
    }
    for_each_row(rows, c.pool, [&](int row) {
      const float factor = by_row.data ? *by_row[row] : 1.f;
      std::transform(a[row], a[row] + a.width, &table[table_row(row) * a.width], rows[row],
                     [=](float x, float position) { return x + position * factor; });
    });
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
      {"causal_convolution", causal_convolution},
      {"clamp", clamp},
      {"concat", concat},
      {"constant", constant},
      {"convolution", convolution},
      {"cross_attention", cross_attention},
      {"depth_to_space", depth_to_space},
      {"embed", embed},
      {"experts", experts},
      {"gated_delta", gated_delta},
      {"group_norm", group_norm},
      {"layer_norm", [](Args args) { return norm(args, true); }},
      {"linear", linear},
      {"lookup", lookup},
      {"mask_rows", mask_rows},
      {"mean_rows", mean_rows},
      {"merge_rows", merge_rows},
      {"multiply", [](Args args) { return elementwise(args, std::multiplies()); }},
      {"paged_attention", paged_attention},
      {"resize", resize},
      {"rms_norm", [](Args args) { return norm(args, false); }},
      {"rotary", rotary},
      {"rotary_angles", rotary_angles},
      {"scale", scale},
      {"select_rows", select_rows},
      {"slice_heads", slice_heads},
      {"slice_rows", slice_rows},
      {"space_to_depth", space_to_depth},
  };
  require(binders.contains(kind), "unknown op");
  return binders.at(kind)(OperandReader(operands, arena));
}

}  // namespace rbln
