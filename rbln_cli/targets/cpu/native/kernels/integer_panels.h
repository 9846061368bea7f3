// out = sum over groups of dot(x_int8, w) * x_scale * w_scale, for one panel of int8 or int4
// weights. A panel is bfloat16 scales [group][column], then weights [depth / 4][column][4]; an int4
// byte holds inputs i and i + 4. Sums are exact integers within a group, and float32 across groups.
//
// One row is bound by memory bandwidth, and more than a few rows by the vector units.
#pragma once

#include "quantize.h"
#include "tile.h"

namespace rbln {
namespace {

// R rows by C vectors of integer sums. Row r starts from start(r).
template <int R, int C>
struct IntTile {
  I sums[R][C];

  template <class Start>
  RBLN_INLINE explicit IntTile(const Start& start) {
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
  static constexpr int kRows = kInt8Rows;
  static constexpr int kInputsPerStep = kFormat == Format::int4 ? 8 : 4;
  static constexpr int kStepsPerGroup = kGroup / kInputsPerStep;

  static constexpr int passes(int rows, int width) {
    return width / kLanes / tile_vectors(rows, kInt8Sums, width);
  }

  // Writes out[r][0..Streams * Width) for R rows of the tile, from panels `gap` bytes apart.
  template <int R, int Width, int Streams = 1>
  [[gnu::noinline]] static void multiply(const Inputs* inputs, int first, int groups,
                                         const uint8_t* panel, size_t gap,
                                         Prefetcher& caller_prefetcher, float* out, int stride) {
    using P = PanelPass<R, kInt8Sums, Width, Streams>;
    constexpr int C = P::kCount;
    Prefetcher prefetcher = caller_prefetcher;
    for (int column = 0; column < Width; column += P::kVectors * kLanes) {
      Tile<R, C> tile;
      const uint8_t* scales = panel + 2 * column;
      const uint8_t* w = panel + scale_bytes(kFormat, groups, Width) + 4 * column;
      for (int g = 0; g < groups; ++g, scales += 2 * Width, w += kStepsPerGroup * 4 * Width) {
        const IntTile<R, C> dots = group_dots<R, P, Width>(inputs[g], first, w, gap, prefetcher);
        RBLN_UNROLL for (int c = 0; c < C; ++c) {
          const V scale = load(reinterpret_cast<const Bf16*>(P::at(scales, gap, c, 2)));
          RBLN_UNROLL for (int r = 0; r < R; ++r) {
            const V scaled = scale_dot(dots.sums[r][c], scale);
            tile.sums[r][c] = fma(scaled, splat(inputs[g].scale[first + r]), tile.sums[r][c]);
          }
        }
        if constexpr (kSumsAre16Bit && R * C > 4) spill(tile);
      }
      tile.write(out + column, stride);
    }
    caller_prefetcher = prefetcher;
  }

  static void unpack(const uint8_t* panel, int groups, int group, int column, float* out) {
    const float scale = to_float(reinterpret_cast<const Bf16*>(panel)[group * kPanel + column]);
    const uint8_t* w = panel + scale_bytes(kFormat, groups, kPanel) +
                       size_t{kStepsPerGroup} * 4 * kPanel * group + 4 * column;
    for (int k = 0; k < kGroup; ++k) {
      const int byte = w[k / kInputsPerStep * 4 * kPanel + k % 4];
      const int weight =
          kFormat == Format::int4 ? (byte >> (k & 4) & 15) - kNibbleOffset : byte - 128;
      out[k] = scale * weight;
    }
    V rotated[kGroupVectors];
    std::memcpy(rotated, out, sizeof rotated);
    hadamard(rotated);
    std::memcpy(out, rotated, sizeof rotated);
  }

 private:
  template <int R, class P, int Width, int C = P::kCount>
  RBLN_INLINE static IntTile<R, C> group_dots(const Inputs& in, int first, const uint8_t* w,
                                              size_t gap, Prefetcher& prefetcher) {
    constexpr int kPrefetchBytes = 4 * P::kPrefetched;
    Quads quads[C];
    if constexpr (kFormat == Format::int4) {
      // 32 products of at most 8 * 127 always fit a 16-bit sum.
      IntTile<R, C> dots([&](int r) { return in.int4_correction[first + r]; });
      RBLN_UNROLL for (int k = 0; k < kGroup; k += 4) {
        const uint8_t* packed = w + k / 8 * 4 * Width;
        RBLN_UNROLL for (int c = 0; c < C; ++c) {
          quads[c] = load_nibbles(P::at(packed, gap, c, 4), k % 8);
        }
        if (k % 8 == 0) prefetcher.advance<kPrefetchBytes>();
        dots.add(quads, &in.x[first][k]);
      }
      RBLN_UNROLL for (int i = 0; i < R * C; ++i) {
        dots.sums[i / C][i % C] = widen_sum(dots.sums[i / C][i % C]);
      }
      return dots;
    } else {
      IntTile<R, C> total([](int) { return 0; });
      RBLN_UNROLL for (int part = 0; part < kParts; ++part) {
        IntTile<R, C> dots([&](int r) { return in.correction[first + r][part]; });
        _Pragma("GCC unroll 4") for (int k = part * kPart; k < (part + 1) * kPart; k += 4) {
          RBLN_UNROLL for (int c = 0; c < C; ++c) {
            quads[c] = load_quads(P::at(w + k * Width, gap, c, 4));
          }
          prefetcher.advance<kPrefetchBytes>();
          dots.add(quads, &in.x[first][k]);
        }
        RBLN_UNROLL for (int i = 0; i < R * C; ++i) {
          total.sums[i / C][i % C] += widen_sum(dots.sums[i / C][i % C]);
        }
        if (R * C > 4 && part < kParts - 1) spill(total);
      }
      return total;
    }
  }

  RBLN_INLINE static V scale_dot(I dot, V scale) {
    if constexpr (kSumsAre16Bit) return __builtin_convertvector(dot, V) * scale;
    // `dot` is the float kRoundMagic + sum (see quantize.h). kRoundMagic times a bfloat16 is exact,
    // so the FMA rounds only once.
    if constexpr (kFusedMultiplyAdd) return fma(V(dot), scale, scale * -kRoundMagic);
    return (V(dot) - kRoundMagic) * scale;
  }

  // Spills sums that are rarely updated, to leave the registers to those of the inner loop.
  template <class Sums>
  RBLN_INLINE static void spill(Sums& sums) {
    asm("" : "+m"(sums));
  }
};

}  // namespace
}  // namespace rbln
