// Products with int8 or int4 panels: out = sum over groups of (x8 . w) * x_scale * w_scale.
//
// Sums are exact integers within a group, and float32 across groups. One row is bound by memory
// bandwidth; from a few rows on, by the vector units.
#pragma once

#include "quantize.h"
#include "tile.h"

namespace rbln {
namespace {

template <int R, int C>
struct Dots {
  I sums[R][C];

  template <class Start>
  RBLN_INLINE explicit Dots(const Start& start) {
    RBLN_UNROLL for (int r = 0; r < R; ++r) {
      RBLN_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = splat(start(r));
    }
  }

  // `x` points at four inputs of the first row.
  RBLN_INLINE void add(const Quads (&weights)[C], const int8_t* x) {
    RBLN_UNROLL for (int r = 0; r < R; ++r) {
      const I inputs = splat(read<int32_t>(x + r * kGroup));
      RBLN_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = dot4(sums[r][c], weights[c], inputs);
    }
  }
};

template <Format kFormat>
struct IntegerPanels {
  using Inputs = QuantizedInputs;
  using AdapterPanels = IntegerPanels<Format::int8>;
  using Up = int8_t;
  static constexpr Format kStored = kFormat;
  static constexpr int kRows = kIntRows;
  static constexpr int kInputsPerStep = kFormat == Format::int4 ? 8 : 4;
  static constexpr int kStepsPerGroup = kGroup / kInputsPerStep;

  static constexpr int passes(int rows, int width) {
    return width / kLanes / tile_vectors(rows, kIntSums, width);
  }

  // out[r][0..Streams * Width) for rows [first, first + R) of the tile, from panels `gap` apart.
  template <int R, int Width, int Streams = 1>
  [[gnu::noinline]] static void multiply(const Inputs* inputs, int first, int groups,
                                         const uint8_t* panel, size_t gap, Prefetcher& shared,
                                         float* out, int stride) {
    using P = Pass<R, kIntSums, Width, Streams>;
    constexpr int C = P::kCount;
    Prefetcher ahead = shared;
    for (int column = 0; column < Width; column += P::kVectors * kLanes) {
      Tile<R, C> tile;
      const uint8_t* scales = panel + 2 * column;
      const uint8_t* w = panel + scale_bytes(kFormat, groups, Width) + 4 * column;
      for (int g = 0; g < groups; ++g, scales += 2 * Width, w += kStepsPerGroup * 4 * Width) {
        const Dots<R, C> dots = group_dots<R, P, Width>(inputs[g], first, w, gap, ahead);
        RBLN_UNROLL for (int c = 0; c < C; ++c) {
          const V scale = load(reinterpret_cast<const Bf16*>(P::at(scales, gap, c, 2)));
          RBLN_UNROLL for (int r = 0; r < R; ++r) {
            const V scaled = scale_dot(dots.sums[r][c], scale);
            tile.sums[r][c] = fma(scaled, splat(inputs[g].scale[first + r]), tile.sums[r][c]);
          }
        }
        if constexpr (kNarrowSums && R * C > 4) keep_in_memory(tile);
      }
      tile.write(out + column, stride);
    }
    shared = ahead;
  }

  static void unpack(const uint8_t* panel, int groups, int group, int column, float* out) {
    const float scale = to_float(reinterpret_cast<const Bf16*>(panel)[group * kPanel + column]);
    const uint8_t* w = panel + scale_bytes(kFormat, groups, kPanel) +
                       size_t{kStepsPerGroup} * 4 * kPanel * group + 4 * column;
    for (int k = 0; k < kGroup; ++k) {
      const int byte = w[k / kInputsPerStep * 4 * kPanel + k % 4];
      out[k] =
          scale * (kFormat == Format::int4 ? (byte >> (k & 4) & 15) - kNibbleOffset : byte - 128);
    }
    V turned[kGroupVectors];
    std::memcpy(turned, out, sizeof turned);
    hadamard(turned);
    std::memcpy(out, turned, sizeof turned);
  }

 private:
  template <int R, class P, int Width, int C = P::kCount>
  RBLN_INLINE static Dots<R, C> group_dots(const Inputs& in, int first, const uint8_t* w,
                                           size_t gap, Prefetcher& ahead) {
    constexpr int kAhead = 4 * P::kPrefetched;
    Quads quads[C];
    if constexpr (kFormat == Format::int4) {
      // 32 products of at most 8 * 127 always fit a narrow sum.
      Dots<R, C> dots([&](int r) { return in.nibble_start[first + r]; });
      RBLN_UNROLL for (int k = 0; k < kGroup; k += 4) {
        const uint8_t* both = w + k / 8 * 4 * Width;
        RBLN_UNROLL for (int c = 0; c < C; ++c) quads[c] =
            load_nibbles(P::at(both, gap, c, 4), k % 8);
        if (k % 8 == 0) ahead.advance<kAhead>();
        dots.add(quads, &in.x[first][k]);
      }
      RBLN_UNROLL for (int i = 0; i < R * C; ++i) dots.sums[i / C][i % C] =
          settle(dots.sums[i / C][i % C]);
      return dots;
    } else {
      Dots<R, C> total([](int) { return 0; });
      RBLN_UNROLL for (int run = 0; run < kRuns; ++run) {
        Dots<R, C> dots([&](int r) { return in.start[first + r][run]; });
        _Pragma("GCC unroll 4") for (int k = run * kRun; k < (run + 1) * kRun; k += 4) {
          RBLN_UNROLL for (int c = 0; c < C; ++c) quads[c] =
              load_quads(P::at(w + k * Width, gap, c, 4));
          ahead.advance<kAhead>();
          dots.add(quads, &in.x[first][k]);
        }
        RBLN_UNROLL for (int i = 0; i < R * C; ++i) total.sums[i / C][i % C] +=
            settle(dots.sums[i / C][i % C]);
        if (R * C > 4 && run < kRuns - 1) keep_in_memory(total);
      }
      return total;
    }
  }

  RBLN_INLINE static V scale_dot(I dot, V scale) {
    if constexpr (kNarrowSums) return __builtin_convertvector(dot, V) * scale;
    // kRounder times a bfloat16 is exact, so one fused step rounds once.
    if constexpr (kFusedMultiplyAdd) return fma(V(dot), scale, scale * -kRounder);
    return (V(dot) - kRounder) * scale;
  }

  // Sums that are touched rarely leave the registers to those that are touched at every step.
  template <class Sums>
  RBLN_INLINE static void keep_in_memory(Sums& sums) {
    asm("" : "+m"(sums));
  }
};

}  // namespace
}  // namespace rbln
