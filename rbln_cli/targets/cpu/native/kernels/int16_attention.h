// out = softmax(scale * q K^T) V with no mask and no cache, in int16. It is for a quantized vision
// tower, where float attention would take longer than all the linears together.
//
// Each query and key is scaled to an L2 norm of kNorm, so their int32 dot product cannot overflow
// and keeps about 12 bits. Keys are taken a span at a time, as in attention.h. A span's softmax
// weights are rounded to 11 bits relative to its own maximum, and its values to 13 bits by column.
// Spans are merged in float32. The speed is bound by the vector units.
#pragma once

#include "attention.h"

namespace rbln {
namespace {

constexpr float kNorm = 32700, kMaxWeight = 2047, kMaxValue = 4095;
static_assert(kSpan * kMaxWeight * kMaxValue < 0x1p31);

class Int16Attention {
  static constexpr int R = kInt16Rows, C = kInt16Vectors;
  static constexpr int kColumns = C * kLanes;
  static constexpr int kQueries = 16 * R;  // that reuse one span while it is in cache

  // One head's quantized K and V for a span. Each int32 packs two neighbours along the summed axis.
  struct Span {
    int32_t* keys;    // [kSpan / kColumns][pairs_][kColumns]
    int32_t* values;  // [kSpan / 2][padded_dim_]
    float *key_scales, *value_scales;
  };

  struct Workspace {
    int32_t queries[kQueries][kStride / 2], weights[R][kStride / 2];
    alignas(64) float scores[R][kStride];
    float query_scales[kQueries];
    SoftmaxState merged[kQueries], current[R];
  };
  static_assert(sizeof(Workspace) <= ThreadPool::kLocalBytes);

 public:
  Int16Attention(const Attention& op, ThreadPool& pool)
      : op_(op),
        pool_(pool),
        dim_(op.head_dim),
        pairs_(ceil_div(dim_, 2)),
        padded_dim_(round_up(dim_, kLanes)),
        spans_(ceil_div(op.q.count, kSpan)),
        span_words_(round_up(kSpan * (pairs_ + padded_dim_ / 2 + 1) + padded_dim_, 16)),
        memory_(static_cast<int32_t*>(
            pool.inputs.reserve(4 * span_words_ * spans_ * (op.k.width / dim_)))) {}

  void run() const {
    pool_.run(op_.k.width / dim_ * spans_,
              [&](int task, void*) { quantize_kv(task / spans_, task % spans_); });
    const int blocks = ceil_div(op_.q.count, kQueries);
    pool_.run(op_.q.width / dim_ * blocks, [&](int task, void* local) {
      attend(task / blocks, task % blocks * kQueries, *static_cast<Workspace*>(local));
    });
  }

 private:
  Span span_at(int kv_head, int index) const {
    int32_t* keys = memory_ + (size_t(kv_head) * spans_ + index) * span_words_;
    int32_t* values = keys + kSpan * pairs_;
    float* scales = reinterpret_cast<float*>(values + kSpan / 2 * padded_dim_);
    return {keys, values, scales, scales + kSpan};
  }

  RBLN_INLINE static I round_scaled(V x, V factor) {
    return I(fma(x, factor, splat(kRoundMagic))) - kRoundMagicBits;
  }

  // One head of a row some way ahead. Rows are too far apart for the hardware prefetchers.
  RBLN_INLINE void prefetch_head(const Rows& rows, int row, int column) const {
    constexpr int kRowsAhead = 8;
    const float* head = rows[imin(row + kRowsAhead, rows.count - 1)] + column;
    for (int i = 0; i < dim_; i += 16) __builtin_prefetch(head + i);
  }

  // Quantizes a query or key to pairs of int16, `stride` apart, and returns its scale.
  float quantize(const float* x, int32_t* out, int stride) const {
    V squares = {};
    for (int i = 0; i < dim_; i += kLanes)
      squares = fma(load(x + i, dim_ - i), load(x + i, dim_ - i), squares);
    const float scale = __builtin_sqrtf(reduce_sum(squares) + 1e-30f) / kNorm;
    int32_t pairs[kMaxInt16HeadDim / 2];
    for (int i = 0; i < dim_; i += kLanes)
      store_int16(pairs + i / 2, round_scaled(load(x + i, dim_ - i), splat(1 / scale)));
    for (int i = 0; i < pairs_; ++i) out[i * stride] = pairs[i];
    return scale;
  }

  void quantize_kv(int kv_head, int index) const {
    const Span span = span_at(kv_head, index);
    const int first = index * kSpan, count = imin(kSpan, op_.q.count - first);
    const int at = kv_head * dim_;
    if (const int whole = count / kColumns * kColumns; whole < count) {  // pads the last columns
      std::memset(span.keys + whole * pairs_, 0, sizeof(int32_t) * kColumns * pairs_);
      std::memset(span.key_scales + whole, 0, sizeof(float) * kColumns);
    }
    for (int key = 0; key < count; ++key) {
      prefetch_head(op_.k, first + key, at);
      prefetch_head(op_.v, first + key, at);
      int32_t* out = span.keys + key / kColumns * kColumns * pairs_ + key % kColumns;
      span.key_scales[key] = quantize(op_.k[first + key] + at, out, kColumns);
    }
    for (int i = 0; i < padded_dim_; i += kLanes) {
      const auto value = [&](int key) {
        return key < count ? load(op_.v[first + key] + at + i, dim_ - i) : V{};
      };
      V amax = splat(1e-30f);
      for (int key = 0; key < count; ++key) amax = max(amax, abs(value(key)));
      store(span.value_scales + i, amax / kMaxValue);
      const V factor = kMaxValue / amax;
      for (int key = 0; key < count; key += 2) {
        const I pair = (round_scaled(value(key), factor) & 0xffff) |
                       (round_scaled(value(key + 1), factor) << 16);
        std::memcpy(span.values + key / 2 * padded_dim_ + i, &pair, sizeof pair);
      }
    }
  }

  void attend(int head, int first, Workspace& work) const {
    const int count = imin(kQueries, op_.q.count - first);
    for (int i = 0; i < round_up(count, R); ++i) {  // a partial tile repeats its last row
      prefetch_head(op_.q, first + i, head * dim_);
      const float* q = op_.q[first + imin(i, count - 1)] + head * dim_;
      work.query_scales[i] = quantize(q, work.queries[i], 1) * op_.scale;
      work.merged[i].sum_exp = 0;
    }
    for (int index = 0; index < spans_; ++index) {
      const Span span = span_at(head / (op_.q.width / op_.k.width), index);
      const int keys = imin(kSpan, op_.q.count - index * kSpan);
      for (int tile = 0; tile < count; tile += R) {
        for (int key = 0; key < keys; key += kColumns) {
          multiply<C>(work.queries[tile], span.keys + key * pairs_, kColumns, pairs_,
                      span.key_scales + key, work.scores[0] + key, kStride);
        }
        for (int r = 0; r < R; ++r) {
          float scale = work.query_scales[tile + r];
          if (op_.bias) {
            const int distance = index * kSpan - first - imin(tile + r, count - 1);
            add_bias(work.scores[r], scale, op_.bias + head * op_.bias_stride + distance, keys);
            scale = 1;
          }
          softmax(work, r, scale, keys);
        }
        weighted_values(span, keys, work);
        for (int r = 0; r < R; ++r) work.merged[tile + r].merge(work.current[r], padded_dim_);
      }
    }
    for (int i = 0; i < count; ++i) work.merged[i].write(op_.out[first + i] + head * dim_, dim_);
  }

  // out[r][..] = scales * (a[r] . b), over `depth` pairs.
  template <int Vectors>
  [[gnu::noinline]] static void multiply(const int32_t* a, const int32_t* b, int b_stride,
                                         int depth, const float* scales, float* out,
                                         int out_stride) {
    I sums[R][Vectors];
    RBLN_UNROLL for (int i = 0; i < R * Vectors; ++i) sums[i / Vectors][i % Vectors] = I{};
    for (const int32_t* end = a + depth; a < end; ++a, b += b_stride) {
      I row[Vectors];
      RBLN_UNROLL for (int c = 0; c < Vectors; ++c) row[c] = read<I>(b + c * kLanes);
      RBLN_UNROLL for (int r = 0; r < R; ++r) {
        const I x = splat(a[r * kStride / 2]);
        RBLN_UNROLL for (int c = 0; c < Vectors; ++c) sums[r][c] = dot2(sums[r][c], row[c], x);
      }
    }
    RBLN_UNROLL for (int i = 0; i < R * Vectors; ++i) {
      const int r = i / Vectors, at = i % Vectors * kLanes;
      store(out + r * out_stride + at,
            __builtin_convertvector(sums[r][i % Vectors], V) * load(scales + at));
    }
  }

  static void add_bias(float* scores, float scale, const float* bias, int keys) {
    for (int i = 0; i < keys; i += kLanes) {
      store(scores + i, fma(load(scores + i), splat(scale), load(bias + i)));
    }
  }

  RBLN_INLINE static void softmax(Workspace& work, int r, float scale, int keys) {
    float* scores = work.scores[r];
    const int end = round_up(keys, 2 * kLanes);
    for (int i = keys; i < end; ++i) scores[i] = -kInfinity;
    V maxima[2] = {splat(-kInfinity), splat(-kInfinity)};
    for (int i = 0; i < end; i += 2 * kLanes) {
      maxima[0] = max(maxima[0], load(scores + i));
      maxima[1] = max(maxima[1], load(scores + i + kLanes));
    }
    const float max_score = reduce_max(max(maxima[0], maxima[1]));
    const float scale_log2e = scale * 1.44269504f;
    I sums = {};
    for (int i = 0; i < end; i += kLanes) {
      const I weight =
          round_scaled(fast_exp2((load(scores + i) - max_score) * scale_log2e), splat(kMaxWeight));
      store_int16(work.weights[r] + i / 2, weight);
      sums += weight;
    }
    work.current[r].max_score = max_score * scale;
    work.current[r].sum_exp = reduce_sum(__builtin_convertvector(sums, V));
  }

  // 2^x for x <= 0, to 13 bits.
  RBLN_INLINE static V fast_exp2(V x) {
    x = max(splat(-20.f), x);
    const V shifted = x + kRoundMagic, r = x - (shifted - kRoundMagic);
    const V series = fma(fma(fma(splat(0.05500893f), r, splat(0.24221097f)), r, splat(0.69328293f)),
                         r, splat(1.f));
    return V(I(series) + (I(shifted) << 23));
  }

  void weighted_values(const Span& span, int keys, Workspace& work) const {
    const auto columns = [&]<int Vectors>(int at) {
      multiply<Vectors>(work.weights[0], span.values + at, padded_dim_, ceil_div(keys, 2),
                        span.value_scales + at, work.current[0].values + at,
                        sizeof(SoftmaxState) / 4);
    };
    for (int at = 0; at < padded_dim_; at += kColumns) {
      dispatch_count<C>(imin(C, (padded_dim_ - at) / kLanes),
                        [&]<int Vectors>() { columns.template operator()<Vectors>(at); });
    }
  }

  const Attention& op_;
  ThreadPool& pool_;
  const int dim_, pairs_, padded_dim_, spans_;
  const size_t span_words_;
  int32_t* const memory_;
};

void int16_attention(const Attention& op, ThreadPool& pool) { Int16Attention(op, pool).run(); }

}  // namespace
}  // namespace rbln
