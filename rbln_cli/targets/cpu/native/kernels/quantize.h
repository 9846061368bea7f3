// Rounds a linear's inputs to int8, a group of 64 at a time.
//
// Each group is first turned by a Hadamard matrix, as the weights were when they were packed. The
// product is unchanged, but an outlier is spread over its group and no longer sets a coarse step
// for its neighbours.
#pragma once

#include "../simd/vector.h"

namespace rbln {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

// A run is the inputs that an int8 sum takes before it is settled into 32 bits.
//
// Narrow sums keep two 16-bit halves in a lane, each with eight of a run's products. They may wrap
// on the way, as long as the true total fits; and by Cauchy-Schwarz it does, since packing.py keeps
// the length of those eight weights within 216 and this file keeps their inputs' within 151. After
// the turn, that is about where the limit of 127 on each would leave them anyway.
constexpr int kRun = kNarrowSums ? 16 : kGroup;
constexpr int kRuns = kGroup / kRun;
constexpr float kLongestInputs = 149.5f;  // rounding eight numbers adds less than 1.5

// Multiplies by the 64 x 64 Sylvester matrix of +1 and -1, whose square is 64 times the identity.
RBLN_INLINE void hadamard(V (&x)[kGroupVectors]) {
  RBLN_UNROLL for (V& vector : x) {
    vector = butterfly(vector, [](V own, V other, int distance) {
      return fma(own, (kLaneIndex & distance) != 0 ? splat(-1.f) : splat(1.f), other);
    });
  }
  RBLN_UNROLL for (int distance = 1; distance < kGroupVectors; distance *= 2) {
    RBLN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      if (i & distance) continue;
      const V a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// Of 8 lanes: the sums for a narrow sum's low half in lane 0, and for its high half in lane 2.
RBLN_INLINE V by_half(V x) {
  x += exchange<1>(x, kEachLane);
  return x + exchange<kLanes / 2>(x, kEachLane);
}

// One group of inputs for a tile's rows, side by side so that one pointer reaches them all.
struct alignas(64) QuantizedInputs {
  int8_t x[kIntRows][kGroup];
  float scale[kIntRows];
  // What sums start from, to cancel the offset that weights are stored with.
  int32_t start[kIntRows][kRuns], nibble_start[kIntRows];

  // `factors` multiply the inputs first, if there are any.
  void set(int row, const float* values, const float* factors, int left) {
    V turned[kGroupVectors], whole = {};
    RBLN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      turned[i] = load(values + i * kLanes, left - i * kLanes);
      if (factors) turned[i] *= load(factors + i * kLanes);
    }
    hadamard(turned);
    const float largest = reach(turned);
    const V inverse = splat(largest > 1e-30f ? 127.f / largest : 0.f);
    scale[row] = largest * (1.f / 127);
    RBLN_UNROLL for (int run = 0; run < kRuns; ++run) {
      V total = {};
      RBLN_UNROLL for (int i = run * kRun / kLanes; i < (run + 1) * kRun / kLanes; ++i) {
        const V shifted = fma(turned[i], inverse, splat(kRounder));
        store(x[row] + i * kLanes, I(shifted) - kRounderBits);
        total += shifted - kRounder;
      }
      start[row][run] = cancel(total, kDotOffset);
      whole += total;
    }
    nibble_start[row] = cancel(whole, kNibbleOffset);
  }

 private:
  // The size that becomes 127.
  RBLN_INLINE static float reach(const V (&turned)[kGroupVectors]) {
    V peak = {}, longest = {};
    RBLN_UNROLL for (V vector : turned) peak = max(peak, abs(vector));
    if constexpr (!kNarrowSums) return max_of(peak);
    RBLN_UNROLL for (int i = 0; i < kGroupVectors; i += 2) {
      const V a = turned[i], b = turned[i + 1];
      // A pair of products with weights of up to 255 must not saturate either.
      peak = max(peak, max(abs(a + exchange<1>(a, kEachLane)), abs(b + exchange<1>(b, kEachLane))));
      longest = max(longest, by_half(fma(a, a, b * b)));
    }
    return max_of(max(peak, splat(__builtin_sqrtf(max_of(longest)) * (127 / kLongestInputs))));
  }

  // A wide sum also starts with kRounder's bits, so that at its end, read as a float, it is
  // kRounder + the sum: no conversion is needed.
  RBLN_INLINE static int32_t cancel(V total, int offset) {
    if constexpr (!kNarrowSums) return bits_as<int32_t>(kRounder - offset * sum_of(total));
    const I halves = I(fma(by_half(total), splat(-float(offset)), splat(kRounder)));
    return (halves[0] & 0xffff) | uint32_t(halves[2]) << 16;
  }
};

}  // namespace
}  // namespace rbln
