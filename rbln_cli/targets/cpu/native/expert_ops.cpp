// A mixture of experts. Rows are grouped by the experts that they chose, and each group goes
// through the linear kernel, so an expert that no row chose is never read. A row's experts are
// added up in the order of their numbers, and so its result does not depend on the other rows.
#include "ops.h"

namespace rbln {
namespace {

// One packed matrix for each expert, end to end, and likewise their biases.
struct Stack {
  Format format;
  int columns;
  size_t bytes;  // of one matrix
  const uint8_t* panels;
  const float* biases = nullptr;

  Stack(Args args, const std::string& name, const char* format_name, int count, int outputs,
        int depth)
      : format(parse_format(args.text(format_name))),
        columns(outputs),
        bytes(ceil_div(columns, kPanel) * panel_bytes(format, ceil_div(depth, kGroup), kPanel)) {
    require(format != Format::fp8, "weights cannot be fp8");
    const auto all = args.tensor<const uint8_t>(name.c_str());
    require(all.size() % count == 0 && all.size() / count == bytes, "the experts do not fit");
    panels = all.data();
    if (const std::string bias = name + "_bias"; args.has(bias.c_str())) {
      biases = args.tensor<const float>(bias.c_str(), count * round_up(columns, kPanel));
    }
  }

  Linear linear(int expert, Rows x, Rows out) const {
    const Matrix weight{panels + expert * bytes, format, columns, nullptr};
    const float* bias = biases ? biases + expert * round_up(columns, kPanel) : nullptr;
    return {x, out, {}, weight, bias, nullptr, Activation::none, false};
  }
};

struct Choice {
  int expert, row;
  float weight;
};

struct Router {
  int top_k;
  bool normalize;
  const float* scales;  // for each expert, or null

  // Writes a row's top_k choices. Of two equal logits, the lower expert's wins.
  void choose(const float* logits, int count, int row, Choice* chosen) const {
    int filled = 0;
    for (int expert = 0; expert < count; ++expert) {
      int place = filled;
      while (place > 0 && logits[expert] > logits[chosen[place - 1].expert]) --place;
      if (place == top_k) continue;
      filled = std::min(filled + 1, top_k);
      std::copy_backward(chosen + place, chosen + filled - 1, chosen + filled);
      chosen[place] = {expert, row, 0};
    }
    const float highest = logits[chosen[0].expert];
    float total = 0;
    for (int i = 0; i < (normalize ? top_k : count); ++i) {
      total += std::exp(logits[normalize ? chosen[i].expert : i] - highest);
    }
    for (Choice& choice : std::span(chosen, top_k)) {
      choice.weight = std::exp(logits[choice.expert] - highest) / total;
      if (scales) choice.weight *= scales[choice.expert];
    }
  }

  // Every row's choices, by expert and then by row.
  std::vector<Choice> route(const Rows& logits, ThreadPool& pool) const {
    std::vector<Choice> choices(size_t(logits.count) * top_k);
    for_each_row(logits, pool, [&](int row) {
      choose(logits[row], logits.width, row, &choices[size_t(row) * top_k]);
    });
    std::ranges::stable_sort(choices, {}, &Choice::expert);
    return choices;
  }
};

}  // namespace

Op experts(Args args) {
  const ArenaValue x = args.like_output("x"), logits = args.rowwise("logits"), out = args.out;
  const int count = logits.width, inner = args.size("intermediate_size");
  const Router router{args.size("top_k"), args.flag("normalize"),
                      args.has("scales") ? args.tensor<const float>("scales", count) : nullptr};
  require(router.top_k <= count, "more experts are chosen than there are");
  const Stack gate_up(args, "gate_up", "format", count, 2 * round_up(inner, kHalfPanel), x.width);
  const Stack down(args, "down", "down_format", count, x.width, inner);
  const float* factors = read_input_factors(args, gate_up.format, x.width);
  const float limit = args.has("limit") ? args.number("limit") : 0;
  return [=, activation = read_activation(args)](const Context& c) {
    const Rows from = x.view(c.step), sums = out.view(c.step);
    if (from.count == 0) return;
    const std::vector<Choice> choices = router.route(logits.view(c.step), c.pool);
    const size_t wide = round_up(from.width, 16) + 16, narrow = round_up(inner, 16) + 16;
    auto* scratch =
        static_cast<float*>(c.pool.gathered.reserve(sizeof(float) * from.count * (wide + narrow)));
    for_each_row(sums, c.pool, [&](int row) { std::fill_n(sums[row], sums.width, 0.f); });
    for (size_t first = 0, end = 0; first < choices.size(); first = end) {
      const int expert = choices[first].expert;
      while (end < choices.size() && choices[end].expert == expert) ++end;
      const Choice* group = &choices[first];
      const Rows rows{scratch, int(end - first), from.width, wide};  // the inputs, then the outputs
      const Rows hidden{scratch + from.count * wide, rows.count, inner, narrow};
      for_each_row(rows, c.pool,
                   [&](int i) { std::copy_n(from[group[i].row], rows.width, rows[i]); });
      Linear gated = gate_up.linear(expert, rows, hidden);
      gated.input_factors = factors, gated.activation = activation;
      gated.gated = true, gated.gate_limit = limit;
      c.kernels.linear(gated, c.pool);
      c.kernels.linear(down.linear(expert, hidden, rows), c.pool);
      for_each_row(rows, c.pool, [&](int i) {
        float* sum = sums[group[i].row];
        const float *result = rows[i], weight = group[i].weight;
        for (int column = 0; column < rows.width; ++column) sum[column] += weight * result[column];
      });
    }
  };
}

}  // namespace rbln
