// Attention in which every row sees every row, in 16-bit integers: for a quantized vision tower,
// where float attention would take longer than all the linears together.
//
// Each query and key is scaled to a length of 32767, so their product cannot overflow and keeps
// about 12 bits. Keys are taken a span at a time. A span's weights are rounded to 11 bits under
// its own maximum, and its values to 13 bits by column; spans are merged in float32.
#pragma once

#include "attention.h"

namespace rbln {
namespace {

constexpr float kLength = 32700, kTopWeight = 2047, kTopValue = 4095;
static_assert(kSpan * kTopWeight * kTopValue < 0x1p31);

class Int16Attention {
  static constexpr int R = kPairRows, C = kPairVectors;
  static constexpr int kColumns = C * kLanes;
  static constexpr int kQueries = 16 * R;  // that take turns over one span while it is in cache

  // A span of one head. Two neighbours along the summed axis share each int32.
  struct Span {
    int32_t* keys;    // [kSpan / kColumns][pairs_][kColumns]
    int32_t* values;  // [kSpan / 2][padded_]
    float *key_scales, *value_scales;
  };

  struct Workspace {
    int32_t queries[kQueries][kStride / 2], weights[R][kStride / 2];
    alignas(64) float scores[R][kStride];
    float query_scales[kQueries];
    Partial merged[kQueries], fresh[R];
  };
  static_assert(sizeof(Workspace) <= Pool::kLocalBytes);

 public:
  Int16Attention(const Attention& op, Pool& pool)
      : op_(op),
        pool_(pool),
        dim_(op.head_dim),
        pairs_(ceil_div(dim_, 2)),
        padded_(round_up(dim_, kLanes)),
        spans_(ceil_div(op.q.count, kSpan)),
        span_words_(round_up(kSpan * (pairs_ + padded_ / 2 + 1) + padded_, 16)),
        memory_(static_cast<int32_t*>(
            pool.operands.reserve(4 * span_words_ * spans_ * (op.k.width / dim_)))) {}

  void run() const {
    pool_.run(op_.k.width / dim_ * spans_,
              [&](int task, void*) { pack(task / spans_, task % spans_); });
    const int blocks = ceil_div(op_.q.count, kQueries);
    pool_.run(op_.q.width / dim_ * blocks, [&](int task, void* local) {
      attend(task / blocks, task % blocks * kQueries, *static_cast<Workspace*>(local));
    });
  }

 private:
  Span span_at(int kv_head, int index) const {
    int32_t* keys = memory_ + (size_t(kv_head) * spans_ + index) * span_words_;
    int32_t* values = keys + kSpan * pairs_;
    float* scales = reinterpret_cast<float*>(values + kSpan / 2 * padded_);
    return {keys, values, scales, scales + kSpan};
  }

  RBLN_INLINE static I rounded(V x, V factor) {
    return I(fma(x, factor, splat(kRounder))) - kRounderBits;
  }

  // Writes a query or key as pairs, `stride` apart, and returns its scale.
  float narrow(const float* x, int32_t* out, int stride) const {
    V squares = {};
    for (int i = 0; i < dim_; i += kLanes)
      squares = fma(load(x + i, dim_ - i), load(x + i, dim_ - i), squares);
    const float scale = __builtin_sqrtf(sum_of(squares) + 1e-30f) / kLength;
    int32_t pairs[kMaxHeadDim / 2];
    for (int i = 0; i < dim_; i += kLanes)
      store_pairs(pairs + i / 2, rounded(load(x + i, dim_ - i), splat(1 / scale)));
    for (int i = 0; i < pairs_; ++i) out[i * stride] = pairs[i];
    return scale;
  }

  void pack(int kv_head, int index) const {
    const Span span = span_at(kv_head, index);
    const int first = index * kSpan, count = least(kSpan, op_.q.count - first), at = kv_head * dim_;
    if (count < kSpan) std::memset(span.keys, 0, 4 * span_words_);
    for (int key = 0; key < count; ++key) {
      int32_t* out = span.keys + key / kColumns * kColumns * pairs_ + key % kColumns;
      span.key_scales[key] = narrow(op_.k[first + key] + at, out, kColumns);
    }
    for (int i = 0; i < padded_; i += kLanes) {
      const auto value = [&](int key) {
        return key < count ? load(op_.v[first + key] + at + i, dim_ - i) : V{};
      };
      V peak = splat(1e-30f);
      for (int key = 0; key < count; ++key) peak = max(peak, abs(value(key)));
      store(span.value_scales + i, peak / kTopValue);
      const V factor = kTopValue / peak;
      for (int key = 0; key < count; key += 2) {
        const I pair = (rounded(value(key), factor) & 0xffff) | rounded(value(key + 1), factor)
                                                                    << 16;
        std::memcpy(span.values + key / 2 * padded_ + i, &pair, sizeof pair);
      }
    }
  }

  void attend(int head, int first, Workspace& work) const {
    const int count = least(kQueries, op_.q.count - first);
    for (int i = 0; i < round_up(count, R); ++i) {  // a ragged tile repeats its last row
      const float* q = op_.q[first + least(i, count - 1)] + head * dim_;
      work.query_scales[i] = narrow(q, work.queries[i], 1) * op_.scale;
      work.merged[i].total = 0;
    }
    for (int index = 0; index < spans_; ++index) {
      const Span span = span_at(head / (op_.q.width / op_.k.width), index);
      const int keys = least(kSpan, op_.q.count - index * kSpan);
      for (int tile = 0; tile < count; tile += R) {
        for (int key = 0; key < keys; key += kColumns) {
          multiply<C>(work.queries[tile], span.keys + key * pairs_, kColumns, pairs_,
                      span.key_scales + key, work.scores[0] + key, kStride);
        }
        for (int r = 0; r < R; ++r) soften(work, r, work.query_scales[tile + r], keys);
        weigh(span, keys, work);
        for (int r = 0; r < R; ++r) work.merged[tile + r].merge(work.fresh[r], padded_);
      }
    }
    for (int i = 0; i < count; ++i) work.merged[i].write(op_.out[first + i] + head * dim_, dim_);
  }

  // out[r][..] = scales * (a[r] . b), over `depth` pairs.
  template <int Vectors>
  [[gnu::noinline]] static void multiply(const int32_t* a, const int32_t* b, int b_stride,
                                         int depth, const float* scales, float* out,
                                         int out_stride) {
    I sums[R][Vectors] = {};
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

  RBLN_INLINE static void soften(Workspace& work, int r, float scale, int keys) {
    float* scores = work.scores[r];
    const int end = round_up(keys, 2 * kLanes);
    for (int i = keys; i < end; ++i) scores[i] = -kInfinity;
    V peaks[2] = {splat(-kInfinity), splat(-kInfinity)};
    for (int i = 0; i < end; i += 2 * kLanes) {
      peaks[0] = max(peaks[0], load(scores + i)),
      peaks[1] = max(peaks[1], load(scores + i + kLanes));
    }
    const float peak = max_of(max(peaks[0], peaks[1])), slope = scale * 1.44269504f;
    I total = {};
    for (int i = 0; i < end; i += kLanes) {
      const I weight = rounded(coarse_exp2((load(scores + i) - peak) * slope), splat(kTopWeight));
      store_pairs(work.weights[r] + i / 2, weight);
      total += weight;
    }
    work.fresh[r].peak = peak * scale;
    work.fresh[r].total = sum_of(__builtin_convertvector(total, V));
  }

  // 2^x for x <= 0, to 13 bits.
  RBLN_INLINE static V coarse_exp2(V x) {
    x = max(splat(-20.f), x);
    const V shifted = x + kRounder, r = x - (shifted - kRounder);
    const V series = fma(fma(fma(splat(0.05500893f), r, splat(0.24221097f)), r, splat(0.69328293f)),
                         r, splat(1.f));
    return V(I(series) + (I(shifted) << 23));
  }

  void weigh(const Span& span, int keys, Workspace& work) const {
    const auto columns = [&]<int Vectors>(int at) {
      multiply<Vectors>(work.weights[0], span.values + at, padded_, ceil_div(keys, 2),
                        span.value_scales + at, work.fresh[0].values + at, sizeof(Partial) / 4);
    };
    for (int at = 0; at < padded_; at += kColumns) {
      with_rows<C>(least(C, (padded_ - at) / kLanes),
                   [&]<int Vectors>() { columns.template operator()<Vectors>(at); });
    }
  }

  const Attention& op_;
  Pool& pool_;
  const int dim_, pairs_, padded_, spans_;
  const size_t span_words_;
  int32_t* const memory_;
};

void int16_attention(const Attention& op, Pool& pool) { Int16Attention(op, pool).run(); }

}  // namespace
}  // namespace rbln
