// A mixture of experts. Rows are grouped by the experts that they chose, and all the groups go
// through the linear kernel as one job, so an expert that no row chose is never read. A row's
// experts are added up in the order of their numbers, and so its result does not depend on the
// other rows.
#include <utility>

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
      : format(read_weight_format(args, format_name)),
        columns(outputs),
        bytes(ceil_div(columns, kPanel) * panel_bytes(format, ceil_div(depth, kGroup), kPanel)) {
    const auto all = args.tensor<const uint8_t>(name.c_str());
    require(all.size() % count == 0 && all.size() / count == bytes, "the experts do not fit");
    panels = all.data();
    if (const std::string bias = name + "_bias"; args.has(bias.c_str())) {
      biases = args.tensor<const float>(bias.c_str(), count * round_up(columns, kPanel));
    }
  }

  Linear linear(const std::vector<RowGroup>& groups, Rows x, Rows out) const {
    Linear op{x, out, {}, {panels, format, columns}, biases, nullptr, Activation::none, false};
    op.groups = groups.data(), op.num_groups = groups.size();
    return op;
  }
};

struct Choice {
  int expert;
  float weight;
};

struct Router {
  int top_k;
  bool normalize;
  const float* scales;  // for each expert, or null

  // Writes a row's top_k choices, in order of expert. Of two equal logits, the lower expert's wins.
  void choose(const float* logits, int count, Choice* chosen) const {
    int filled = 0;
    for (int expert = 0; expert < count; ++expert) {
      int place = filled;
      while (place > 0 && logits[expert] > logits[chosen[place - 1].expert]) --place;
      if (place == top_k) continue;
      filled = std::min(filled + 1, top_k);
      std::copy_backward(chosen + place, chosen + filled - 1, chosen + filled);
      chosen[place] = {expert, 0};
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
    std::ranges::sort(chosen, chosen + top_k, {}, &Choice::expert);
  }
};

// The rows that the experts work on: one for each choice, in order of expert and then of token.
struct Routing {
  std::vector<Choice> choices;   // top_k for each token
  std::vector<int32_t> places;   // each choice's row
  std::vector<int32_t> sources;  // each row's token
  std::vector<RowGroup> groups;

  Routing(const Router& router, const Rows& logits, ThreadPool& pool)
      : choices(size_t(logits.count) * router.top_k),
        places(choices.size()),
        sources(choices.size()) {
    constexpr int kTokensPerTask = 8;
    pool.run(ceil_div(logits.count, kTokensPerTask), [&](int task, void*) {
      for (int token = task * kTokensPerTask;
           token < std::min(logits.count, (task + 1) * kTokensPerTask); ++token) {
        router.choose(logits[token], logits.width, &choices[size_t(token) * router.top_k]);
      }
    });
    std::vector<int> next_row(logits.width);
    for (const Choice& choice : choices) ++next_row[choice.expert];
    for (int expert = 0, first = 0; expert < logits.width; ++expert) {
      const int rows = std::exchange(next_row[expert], first);
      if (rows) groups.push_back({first, rows, expert});
      first += rows;
    }
    for (size_t i = 0; i < choices.size(); ++i) {
      places[i] = next_row[choices[i].expert]++;
      sources[places[i]] = i / router.top_k;
    }
  }
};

}  // namespace

Op experts(Args args) {
  const ArenaValue x = args.like_output("x"), logits = args.rowwise("logits"), out = args.out;
  const int count = logits.width, inner = args.size("intermediate_size");
  const Router router{args.size("top_k"), args.flag("normalize"),
                      args.has("scales") ? args.tensor<const float>("scales", count) : nullptr};
  require(router.top_k <= count, "more experts are chosen than there are");
  require(int64_t{x.rows} * router.top_k <= kMaxSize, "too many experts are chosen");
  const Stack gate_up(args, "gate_up", "format", count, 2 * round_up(inner, kHalfPanel), x.width);
  const Stack down(args, "down", "down_format", count, x.width, inner);
  const float* factors = read_input_factors(args, gate_up.format, x.width);
  const float limit = args.has("limit") ? args.number("limit") : 0;
  return [=, activation = read_activation(args)](const Context& c) {
    const Rows from = x.view(c.step), sums = out.view(c.step);
    if (from.count == 0) return;
    const Routing routing(router, logits.view(c.step), c.pool);
    const size_t wide = round_up(from.width, 16) + 16, narrow = round_up(inner, 16) + 16;
    const int rows = routing.sources.size();
    auto* scratch =
        static_cast<float*>(c.pool.gathered.reserve(sizeof(float) * rows * (wide + narrow)));
    const Rows results{scratch, rows, from.width, wide};
    const Rows hidden{scratch + rows * wide, rows, inner, narrow};
    Linear gated = gate_up.linear(routing.groups, from, hidden);
    gated.sources = routing.sources.data(), gated.input_factors = factors;
    gated.activation = activation, gated.gated = true, gated.gate_limit = limit;
    c.kernels.linear(gated, c.pool);
    c.kernels.linear(down.linear(routing.groups, hidden, results), c.pool);
    for_each_row(sums, c.pool, [&](size_t token) {
      float* sum = sums[token];
      std::fill_n(sum, sums.width, 0.f);
      for (size_t i = token * router.top_k; i < (token + 1) * router.top_k; ++i) {
        const float *result = results[routing.places[i]], weight = routing.choices[i].weight;
        for (int column = 0; column < sums.width; ++column) sum[column] += weight * result[column];
      }
    });
  };
}

}  // namespace rbln
