// The two ops of a gated DeltaNet layer, in float32. Both take a sequence's rows one at a time, so
// a row's result has the same bits wherever a chunk ends. A decode step is bound by moving the
// state, and a prefill by the FMA units.
#pragma once

#include "rowwise.h"

namespace rbln {
namespace {

// Columns in one task of the convolution: a decode step of a small model stays on one thread.
constexpr int kConvolutionColumns = 4096, kConvolutionRows = 8;

// out[t] = activation(sum over j of weight[j] * x[t - (taps - 1) + j]), column by column.
void causal_convolution(const CausalConvolution& op, ThreadPool& pool) {
  const int width = op.x.width, past = op.taps - 1;
  const int ranges = ceil_div(width, kConvolutionColumns);
  const int blocks = ceil_div(op.x.count, kConvolutionRows);
  pool.run(ranges * blocks, [&](int task, void*) {
    const int begin = task % ranges * kConvolutionColumns, first = task / ranges * kConvolutionRows;
    const int end = imin(width, begin + kConvolutionColumns);
    const StateSegment* segment = op.segments;
    // A segment's row `t`, which is in the state if t is negative.
    const auto input = [&](int t, int column) {
      if (t >= 0) return load(op.x[segment->first_row + t] + column, end - column);
      if (!segment->before) return V{};
      return load(segment->before + size_t(past + t) * width + column, end - column);
    };
    for (int row = first; row < imin(op.x.count, first + kConvolutionRows); ++row) {
      while (row >= segment->first_row + segment->rows) ++segment;
      const int t = row - segment->first_row;
      for (int column = begin; column < end; column += kLanes) {
        const int left = end - column;
        V sum = {};
        for (int j = 0; j < op.taps; ++j) {
          const V weight = load(op.weight + size_t(j) * width + column, left);
          sum = fma(weight, input(t - past + j, column), sum);
        }
        store(op.out[row] + column, activate(sum, op.activation), left);
        for (int j = 0; j < past && t == segment->rows - 1; ++j) {
          store(segment->after + size_t(j) * width + column, input(t + 1 - past + j, column), left);
        }
      }
    }
  });
}

// For each row and head, with S a matrix of [key_dim][value_dim]:
//   S = decay * S;  S += k (beta * (v - S^T k))^T;  out = S^T q
// No column of S affects another, so each stripe of columns is a task of its own.
class GatedDeltaJob {
  static constexpr int kVectors = kStateStripe / kLanes;

 public:
  GatedDeltaJob(const GatedDelta& op, ThreadPool& pool)
      : op_(op),
        pool_(pool),
        heads_(op.a.width),
        value_dim_(op.out.width / heads_),
        keys_width_(op.key_heads * op.key_dim),
        stride_(2 * size_t(keys_width_) + 2 * heads_),
        prepared_(static_cast<float*>(pool.inputs.reserve(op.x.count * stride_ * sizeof(float)))) {}

  void run() const {
    for_each_row(op_.x, pool_, [&](int row) { prepare(row); });
    const int stripes = ceil_div(value_dim_, kStateStripe), per_segment = heads_ * stripes;
    pool_.run(op_.num_segments * per_segment, [&](int task, void*) {
      const int index = task % per_segment;
      advance(op_.segments[task / per_segment], index / stripes, index % stripes * kStateStripe,
              size_t(index) * op_.key_dim * kStateStripe);
    });
  }

 private:
  // A prepared row holds q and k with each head at its final length, then the decays and the betas.
  void prepare(int row) const {
    float* out = prepared_ + row * stride_;
    const int dim = op_.key_dim;
    for (int start = 0; start < 2 * keys_width_; start += dim) {
      const float* x = op_.x[row] + start;
      V squares = {};
      for (int i = 0; i < dim; i += kLanes) {
        squares = fma(load(x + i, dim - i), load(x + i, dim - i), squares);
      }
      float scale = 1.f / __builtin_sqrtf(reduce_sum(squares) + 1e-6f);
      if (start < keys_width_) scale /= __builtin_sqrtf(dim);
      for (int i = 0; i < dim; i += kLanes)
        store(out + start + i, load(x + i, dim - i) * scale, dim - i);
    }
    float* decays = out + 2 * keys_width_;
    for (int head = 0; head < heads_; ++head) {
      const float a = op_.a[row][head] + op_.dt_bias[head];
      const float softplus = a > 20.f ? a : __builtin_log1pf(__builtin_expf(a));
      decays[head] = exp(splat(-__builtin_expf(op_.a_log[head]) * softplus))[0];
      decays[heads_ + head] = 1.f / (1.f + __builtin_expf(-op_.b[row][head]));
    }
  }

  // Rows are too far apart for the hardware prefetchers.
  RBLN_INLINE void prefetch_row(int row, int key_start, int head, int start) const {
    const float* prepared = prepared_ + row * stride_;
    for (int i = key_start; i < key_start + op_.key_dim; i += 16) {
      __builtin_prefetch(prepared + i), __builtin_prefetch(prepared + keys_width_ + i);
    }
    __builtin_prefetch(prepared + 2 * keys_width_ + head);
    __builtin_prefetch(prepared + 2 * keys_width_ + heads_ + head);
    for (int i = start; i < imin(op_.out.width, start + kStateStripe); i += 16) {
      __builtin_prefetch(op_.x[row] + 2 * keys_width_ + i), __builtin_prefetch(op_.out[row] + i, 1);
    }
  }

  void advance(const StateSegment& segment, int head, int column, size_t offset) const {
    const int dim = op_.key_dim, left = value_dim_ - column;
    const int key_start = head / (heads_ / op_.key_heads) * dim, start = head * value_dim_ + column;
    float* const state = segment.after + offset;
    const float* old = segment.before ? segment.before + offset : state;
    if (!segment.before) std::memset(state, 0, sizeof(float) * dim * kStateStripe);
    const auto keys_of = [&](int row) {
      return prepared_ + row * stride_ + keys_width_ + key_start;
    };
    V recalled[kVectors] = {};  // S^T k, which each row's pass over S computes for the next row
    for (int i = 0; i < dim; ++i) {
      const V key = splat(keys_of(segment.first_row)[i]);
      RBLN_UNROLL for (int c = 0; c < kVectors; ++c) {
        recalled[c] = fma(load(old + i * kStateStripe + c * kLanes), key, recalled[c]);
      }
    }
    const int end = segment.first_row + segment.rows;
    for (int row = segment.first_row; row < end; ++row, old = state) {
      const float *k = keys_of(row), *q = k - keys_width_,
                  *next_k = keys_of(imin(row + 1, end - 1));
      const float* gates = prepared_ + row * stride_ + 2 * keys_width_;
      const float* v = op_.x[row] + 2 * keys_width_ + start;
      const V decay = splat(gates[head]);
      V delta[kVectors], out[kVectors] = {};
      RBLN_UNROLL for (int c = 0; c < kVectors; ++c) {
        const V value = load(v + c * kLanes, left - c * kLanes);
        delta[c] = (value - recalled[c] * decay) * gates[heads_ + head];
        recalled[c] = V{};
      }
      prefetch_row(imin(row + 2, end - 1), key_start, head, start);
      for (int i = 0; i < dim; ++i) {
        const V key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
        RBLN_UNROLL for (int c = 0; c < kVectors; ++c) {
          const int at = i * kStateStripe + c * kLanes;
          const V updated = fma(key, delta[c], load(old + at) * decay);
          store(state + at, updated);
          out[c] = fma(updated, query, out[c]);
          recalled[c] = fma(updated, next_key, recalled[c]);
        }
      }
      RBLN_UNROLL for (int c = 0; c < kVectors; ++c) {
        store(op_.out[row] + start + c * kLanes, out[c], left - c * kLanes);
      }
    }
  }

  const GatedDelta& op_;
  ThreadPool& pool_;
  const int heads_, value_dim_, keys_width_;
  const size_t stride_;
  float* const prepared_;
};

void gated_delta(const GatedDelta& op, ThreadPool& pool) { GatedDeltaJob(op, pool).run(); }

}  // namespace
}  // namespace rbln
