// Quantizes a linear's inputs to int8, with a float32 scale for each group of 64:
// x_int8 = round(H x / scale).
//
// H is a Hadamard rotation, which the weights also had when they were packed (as in QuaRot). The
// product is unchanged, but an outlier is spread over its group and no longer forces a coarse scale
// on its neighbours.
#pragma once

#include "../simd/vector.h"

namespace rbln {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;
// Each group is one long chain of operations, so a few go side by side, where registers allow.
constexpr int kGroupsAtOnce = kLanes == 16 ? 2 : 1;

// A part is the inputs that dot4 accumulates before widen_sum makes the sum 32 bits wide.
//
// With 16-bit sums a lane has two halves, and each takes eight of a part's products. A half may
// wrap on the way, as long as its true total fits. By Cauchy-Schwarz it does: packing.py keeps the
// L2 norm of those eight weights within 216, and this file keeps that of their inputs within 151.
// After the rotation, the limit of 127 on each number would leave the norms about there anyway.
constexpr int kPart = kSumsAre16Bit ? 16 : kGroup;
constexpr int kParts = kGroup / kPart;
constexpr float kMaxInputNorm = 149.5f;  // rounding eight numbers adds less than 1.5

// Narrower weights need no limit of their own. 32 products of at most 8 * 127 always fit 16 bits,
// so int4 sums a whole group at once. Eight codes of up to 63 have a norm within 216, as they are.
constexpr bool sums_whole_groups(int bits) { return !kSumsAre16Bit || bits <= 4; }

// The fast Walsh-Hadamard transform, not normalised: applied twice, it multiplies by 64.
RBLN_INLINE void hadamard(V (&x)[kGroupVectors]) {
  RBLN_UNROLL for (V& vector : x) {
    vector = butterfly(vector, [](V self, V other, int distance) {
      return fma(self, (kLaneIndex & distance) != 0 ? splat(-1.f) : splat(1.f), other);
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

// For 8 or 16 lanes: adds up the inputs that feed a 16-bit sum's low half into lane 0, and those
// that feed its high half into lane 2.
RBLN_INLINE V sum_by_half(V x) {
  x += shuffle_xor<1>(x, kLaneSequence);
  if constexpr (kLanes == 16) x += shuffle_xor<kLanes / 4>(x, kLaneSequence);
  return x + shuffle_xor<kLanes / 2>(x, kLaneSequence);
}

// One group of inputs for a tile's rows, side by side so that one pointer reaches them all.
struct alignas(64) QuantizedInputs {
  int8_t x[kInt8Rows][kGroup];
  float scale[kInt8Rows];
  // The sums' initial values, which cancel the zero point that the weights are stored with.
  // The first is for int8, which adapters and widened panels use, and the second for the op's own
  // format, if that is narrower.
  int32_t correction[kInt8Rows][kParts], narrow_correction[kInt8Rows];

  // Quantizes one row of a tile's groups, for weights of `Bits`. Any `factors` multiply it first.
  template <int Bits>
  static void quantize_row(QuantizedInputs* tile, int row, const float* x, const float* factors,
                           int width) {
    int at = 0;
    for (; at + kGroupsAtOnce * kGroup <= width; at += kGroupsAtOnce * kGroup) {
      quantize<Bits, kGroupsAtOnce>(tile + at / kGroup, row, x + at,
                                    factors ? factors + at : nullptr);
    }
    for (; at < width; at += kGroup) {
      float padded[kGroup];
      for (int i = 0; i < kGroup; i += kLanes) store(padded + i, load(x + at + i, width - at - i));
      quantize<Bits, 1>(tile + at / kGroup, row, padded, factors ? factors + at : nullptr);
    }
  }

  void prefetch_first_row() const { __builtin_prefetch(x), __builtin_prefetch(scale); }

  void copy_row(int row, const QuantizedInputs& from, int from_row) {
    std::memcpy(x[row], from.x[from_row], sizeof x[row]);
    std::memcpy(correction[row], from.correction[from_row], sizeof correction[row]);
    scale[row] = from.scale[from_row];
    narrow_correction[row] = from.narrow_correction[from_row];
  }

  // Makes a row that is already quantized suit weights of another width.
  template <int Bits>
  void correct_for(int row) {
    V total = {};
    RBLN_UNROLL for (int i = 0; i < kGroup; i += kLanes) total += load(x[row] + i);
    narrow_correction[row] = narrow_correction_for<Bits>(total);
  }

 private:
  template <int Bits, int N>
  RBLN_INLINE static void quantize(QuantizedInputs* groups, int row, const float* values,
                                   const float* factors) {
    V rotated[N][kGroupVectors], inverse[N];
    RBLN_UNROLL for (int g = 0; g < N; ++g) {
      RBLN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
        rotated[g][i] = load(values + g * kGroup + i * kLanes);
        if (factors) rotated[g][i] *= load(factors + g * kGroup + i * kLanes);
      }
      hadamard(rotated[g]);
    }
    RBLN_UNROLL for (int g = 0; g < N; ++g) {
      const float range = quantization_range(rotated[g]);
      inverse[g] = splat(range > 1e-30f ? 127.f / range : 0.f);
      groups[g].scale[row] = range * (1.f / 127);
    }
    RBLN_UNROLL for (int g = 0; g < N; ++g) groups[g].round<Bits>(row, rotated[g], inverse[g]);
  }

  template <int Bits>
  RBLN_INLINE void round(int row, const V (&rotated)[kGroupVectors], V inverse) {
    V group_total = {};
    RBLN_UNROLL for (int part = 0; part < kParts; ++part) {
      V total = {};
      RBLN_UNROLL for (int i = part * kPart / kLanes; i < (part + 1) * kPart / kLanes; ++i) {
        const V shifted = fma(rotated[i], inverse, splat(kRoundMagic));
        store(x[row] + i * kLanes, I(shifted) - kRoundMagicBits);
        total += shifted - kRoundMagic;
      }
      correction[row][part] = zero_point_correction(total, kDotOffset);
      group_total += total;
    }
    if constexpr (Bits < 8) narrow_correction[row] = narrow_correction_for<Bits>(group_total);
  }

  template <int Bits>
  RBLN_INLINE static int32_t narrow_correction_for(V total) {
    constexpr int kZeroPoint = 1 << (Bits - 1);
    if constexpr (sums_whole_groups(Bits)) return zero_point_correction(total, kZeroPoint);
    return -kZeroPoint * int32_t(reduce_sum(total));
  }

  // The magnitude that is quantized to 127: the largest, or more if 16-bit sums could overflow.
  RBLN_INLINE static float quantization_range(const V (&rotated)[kGroupVectors]) {
    V amax = {}, max_norm2 = {};
    RBLN_UNROLL for (V vector : rotated) amax = max(amax, abs(vector));
    if constexpr (!kSumsAre16Bit) return reduce_max(amax);
    RBLN_UNROLL for (int part = 0; part < kParts; ++part) {
      V squares = {};
      RBLN_UNROLL for (int i = (part + 1) * kPart / kLanes - 1; i >= part * kPart / kLanes; --i) {
        // A pair of products with weights of up to 255 must not saturate either.
        amax = max(amax, abs(rotated[i] + shuffle_xor<1>(rotated[i], kLaneSequence)));
        squares = fma(rotated[i], rotated[i], squares);
      }
      max_norm2 = max(max_norm2, sum_by_half(squares));
    }
    return reduce_max(
        max(amax, splat(__builtin_sqrtf(reduce_max(max_norm2)) * (127 / kMaxInputNorm))));
  }

  // -offset * the sum of the inputs. A 32-bit sum also starts with kRoundMagic's bits, so that its
  // final bits, read as a float, are kRoundMagic + the sum and need no conversion.
  RBLN_INLINE static int32_t zero_point_correction(V total, int offset) {
    if constexpr (!kSumsAre16Bit)
      return bit_cast<int32_t>(kRoundMagic - offset * reduce_sum(total));
    const I halves = I(fma(sum_by_half(total), splat(-float(offset)), splat(kRoundMagic)));
    return (halves[0] & 0xffff) | uint32_t(halves[2]) << 16;
  }
};

}  // namespace
}  // namespace rbln
