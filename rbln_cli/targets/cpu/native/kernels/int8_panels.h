// Products with int8 panels: out = sum over groups of (x8 . w8) * x_scale * w_scale.
//
// Each group of 64 inputs is turned by a Hadamard matrix before it is rounded to int8, as the
// weights were when they were packed. The product is unchanged, but an outlier is spread over its
// group and no longer sets a coarse step for its neighbours. Sums are exact int32 within a group
// and float32 across groups.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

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

struct Int8Panels {
  static constexpr int kRows = kIntRows;
  static constexpr int kStepsPerGroup = kGroup / 4;

  struct alignas(64) Inputs {
    int8_t x[kRows][kGroup];
    float scale[kRows];
    // What a group's integer sum starts from. It cancels kDotOffset, and holds kRounder's bits so
    // that the finished sum, read as a float, is kRounder + the sum: no conversion is needed.
    int32_t start[kRows];
  };

  static void prepare(const float* x, int left, Inputs& inputs, int row) {
    V turned[kGroupVectors], peak = {}, total = {};
    RBLN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      turned[i] = load(x + i * kLanes, left - i * kLanes);
    }
    hadamard(turned);
    RBLN_UNROLL for (V vector : turned) peak = max(peak, abs(vector));
    const float largest = max_of(peak);
    const V inverse = splat(largest > 1e-30f ? 127.f / largest : 0.f);
    RBLN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      const V shifted = fma(turned[i], inverse, splat(kRounder));
      store(inputs.x[row] + i * kLanes, I(shifted) - kRounderBits);
      total += shifted - kRounder;
    }
    inputs.scale[row] = largest * (1.f / 127);
    inputs.start[row] = bits_as<int32_t>(kRounder - kDotOffset * sum_of(total));
  }

  static constexpr int passes(int rows, int width) {
    return width / kLanes / tile_vectors(rows, kIntSums, width);
  }

  template <int R, int Width>
  [[gnu::noinline]] static void multiply(const Inputs* inputs, int first, int groups,
                                         const uint8_t* panel, Prefetcher& shared, float* out,
                                         int stride) {
    constexpr int C = tile_vectors(R, kIntSums, Width);
    Prefetcher ahead = shared;
    for (int column = 0; column < Width; column += C * kLanes) {
      Tile<R, C> tile;
      const Bf16* scales = reinterpret_cast<const Bf16*>(panel) + column;
      const uint8_t* w = panel + scale_bytes(Format::int8, groups, Width) + 4 * column;
      for (int g = 0; g < groups; ++g, scales += Width) {
        const Inputs& in = inputs[g];
        I dots[R][C];
        RBLN_UNROLL for (int r = 0; r < R; ++r) {
          RBLN_UNROLL for (int c = 0; c < C; ++c) dots[r][c] = splat(in.start[first + r]);
        }
        _Pragma("GCC unroll 4") for (int k = 0; k < kGroup; k += 4, w += 4 * Width) {
          Quads quads[C];
          RBLN_UNROLL for (int c = 0; c < C; ++c) quads[c] = load_quads(w + 4 * c * kLanes);
          ahead.advance<4 * Width>();
          RBLN_UNROLL for (int r = 0; r < R; ++r) {
            const I x = splat(read<int32_t>(&in.x[first + r][k]));
            RBLN_UNROLL for (int c = 0; c < C; ++c) dots[r][c] = dot4(dots[r][c], quads[c], x);
          }
        }
        RBLN_UNROLL for (int c = 0; c < C; ++c) {
          const V scale = load(scales + c * kLanes);
          RBLN_UNROLL for (int r = 0; r < R; ++r) {
            const V scaled = scale_dot(dots[r][c], scale);
            tile.sums[r][c] = fma(scaled, splat(in.scale[first + r]), tile.sums[r][c]);
          }
        }
      }
      tile.write(out + column, stride);
    }
    shared = ahead;
  }

  // (dot - kRounder) * scale. kRounder times a bfloat16 is exact, so one fused step rounds once.
  RBLN_INLINE static V scale_dot(I dot, V scale) {
    if constexpr (kFusedMultiplyAdd) return fma(V(dot), scale, scale * -kRounder);
    return (V(dot) - kRounder) * scale;
  }

  static void unpack(const uint8_t* panel, int groups, int group, int column, float* out) {
    const float scale = to_float(reinterpret_cast<const Bf16*>(panel)[group * kPanel + column]);
    const uint8_t* w = panel + scale_bytes(Format::int8, groups, kPanel) +
                       size_t{kGroup} * kPanel * group + 4 * column;
    for (int k = 0; k < kGroup; ++k) out[k] = (w[(k & ~3) * kPanel + (k & 3)] - 128) * scale;
    V turned[kGroupVectors];
    std::memcpy(turned, out, sizeof turned);
    hadamard(turned);
    std::memcpy(out, turned, sizeof turned);
  }
};

}  // namespace
}  // namespace rbln
