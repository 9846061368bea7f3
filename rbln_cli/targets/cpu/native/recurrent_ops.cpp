// The ops that carry a state from step to step. A sequence's table in the pool of states has two
// entries: the state to start from, or -1 for zeros, and the one to write.
#include "ops.h"

namespace rbln {
namespace {

class States {
 public:
  States(Args args, int64_t size)
      : size_(size), count_(args.size("num_blocks")), pool_(args.size("pool", 0)) {
    require(size == args.size("state_size"), "the state does not fit its cache");
    data_ = args.tensor<float>("states", size_ * count_);
  }

  std::vector<StateSegment> segments(const Step& step, int rows) const {
    require(step.sequences.size() == size_t(rows), "the step lacks rows");
    require(pool_ < step.block_tables.size(), "the step lacks the states' tables");
    std::vector<StateSegment> found;
    for (int first = 0, end = 0; first < rows; first = end) {
      while (end < rows && step.sequences[end] == step.sequences[first]) ++end;
      const size_t sequence = step.sequences[first];
      require(sequence < step.block_tables[pool_].size(), "a row's sequence has no state");
      const auto table = step.block_tables[pool_][sequence];
      require(table.size() == 2 && table[0] >= -1 && table[0] < count_ && table[1] >= 0 &&
                  table[1] < count_ && table[0] != table[1],
              "a state is out of range");
      const float* before = table[0] < 0 ? nullptr : data_ + table[0] * size_;
      found.push_back({first, end - first, before, data_ + table[1] * size_});
    }
    return found;
  }

 private:
  int64_t size_;
  int count_;
  size_t pool_;
  float* data_;
};

}  // namespace

Op causal_convolution(Args args) {
  const ArenaValue x = args.like_output("x"), out = args.out;
  const auto stored = args.tensor<const float>("weight");
  const size_t width = x.width, taps = stored.size() / width;
  require(taps * width == stored.size(), "the convolution's weight does not fit the row");
  const States states(args, (taps - 1) * width);
  std::vector<float> weight(stored.size());  // tap by tap, so that a vector load takes one tap
  for (size_t i = 0; i < stored.size(); ++i) weight[i % taps * width + i / taps] = stored[i];
  return [=, activation = read_activation(args)](const Context& c) {
    const Rows rows = x.view(c.step);
    const std::vector<StateSegment> segments = states.segments(c.step, rows.count);
    c.kernels.causal_convolution({rows, out.view(c.step), weight.data(), int(taps), activation,
                                  segments.data(), int(segments.size())},
                                 c.pool);
  };
}

Op gated_delta(Args args) {
  const ArenaValue x = args.rowwise("x"), a = args.rowwise("a"), b = args.rowwise("b");
  const ArenaValue out = args.out;
  const int heads = a.width, key_heads = args.size("key_heads"), key_dim = args.size("key_dim");
  require(b.width == heads && heads % key_heads == 0 && out.width % heads == 0 &&
              x.width == int64_t{2} * key_heads * key_dim + out.width,
          "q, k and v do not divide into heads");
  const float* a_log = args.tensor<const float>("a_log", heads);
  const float* dt_bias = args.tensor<const float>("dt_bias", heads);
  const States states(args, round_up(out.width / heads, kStateStripe) * heads * key_dim);
  return [=](const Context& c) {
    const Rows rows = x.view(c.step);
    const std::vector<StateSegment> segments = states.segments(c.step, rows.count);
    c.kernels.gated_delta({rows, a.view(c.step), b.view(c.step), out.view(c.step), a_log, dt_bias,
                           key_heads, key_dim, segments.data(), int(segments.size())},
                          c.pool);
  };
}

}  // namespace rbln
