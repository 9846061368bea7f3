// Products with float32, float16 or bfloat16 panels. Sums are float32. So are inputs,
// except that a processor with a bfloat16 dot product rounds them for bfloat16 panels.
//
// One row is bound by memory bandwidth; from a few rows on, by the FMA units.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

template <class T>
struct FloatPanels {
  static constexpr int kRows = kFloatRows;
  static constexpr bool kPaired = std::is_same_v<T, Bf16>;
  static constexpr int kStepsPerGroup = kPaired ? kGroup / 2 : kGroup;

  using AdapterPanels = FloatPanels;
  using Up = float;
  static constexpr Format kStored = sizeof(T) == 4 ? Format::float32
                                    : kPaired      ? Format::bfloat16
                                                   : Format::float16;

  // One group of inputs for a tile's rows, side by side so that one pointer reaches them all.
  struct Inputs {
    float x[kRows][kGroup];

    void set(int row, const float* values, const float* /*factors*/, int left) {
      for (int i = 0; i < kGroup; i += kLanes) store(x[row] + i, load(values + i, left - i));
#ifdef RBLN_BF16_DOT
      if constexpr (kPaired) {  // the row's first half becomes all its inputs, rounded to bfloat16
        for (int i = 0; i < kGroup; i += kLanes) {
          const I bits = I(load(x[row] + i));
          store_pairs(reinterpret_cast<int32_t*>(x[row] + i / 2),
                      (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        }
      }
#endif
    }
  };

  static constexpr int passes(int rows, int width) {
    return width / kLanes / tile_vectors(rows, kFloatSums, width);
  }

  // out[r][0..Streams * Width) for rows [first, first + R) of the tile, from panels `gap` apart.
  template <int R, int Width, int Streams = 1>
  [[gnu::noinline]] static void multiply(const Inputs* inputs, int first, int groups,
                                         const uint8_t* panel, size_t gap, Prefetcher& shared,
                                         float* out, int stride) {
    using P = Pass<R, kFloatSums, Width, Streams>;
    constexpr int C = P::kCount, kUnit = sizeof(T) * kGroup / kStepsPerGroup;
    constexpr int kStepBytes = kUnit * P::kPrefetched;
    Prefetcher ahead = shared;
    for (int column = 0; column < Width; column += P::kVectors * kLanes) {
      Tile<R, C> tile;
      const uint8_t* w = panel + column * kUnit;
      for (int g = 0; g < groups; ++g, w += sizeof(T) * kGroup * Width) {
        const float* x = inputs[g].x[first];
        const auto place = [&](int k, int c) {
          return P::at(w + sizeof(T) * k * Width, gap, c, kUnit);
        };
        if constexpr (kPaired) {
          for (int k = 0; k < kGroup; k += 2) {
            const auto pair = [&](int c) { return read<I>(place(k, c)); };
            ahead.advance<kStepBytes>();
#ifdef RBLN_BF16_DOT
            RBLN_UNROLL for (int i = 0; i < R * C; ++i) {
              V& sum = tile.sums[i / C][i % C];
              sum = dot_bf16(sum, pair(i % C), splat(read<int32_t>(x + i / C * kGroup + k / 2)));
            }
#else
            V row[C];
            RBLN_UNROLL for (int c = 0; c < C; ++c) row[c] = V(pair(c) << 16);
            tile.template add_products<kGroup>(x + k, row);
            RBLN_UNROLL for (int c = 0; c < C; ++c) row[c] = V(pair(c) & ~0xffff);
            tile.template add_products<kGroup>(x + k + 1, row);
#endif
          }
        } else {
          tile.template accumulate<kGroup, kStepBytes>(x, kGroup, ahead, [&](int k, int c) {
            return load(reinterpret_cast<const T*>(place(k, c)));
          });
        }
      }
      tile.write(out + column, stride);
    }
    shared = ahead;
  }

  static void unpack(const uint8_t* panel, int /*groups*/, int group, int column, float* out) {
    const T* w = reinterpret_cast<const T*>(panel) + size_t{kGroup} * kPanel * group;
    for (int k = 0; k < kGroup; ++k) {
      out[k] =
          to_float(kPaired ? w[(k & ~1) * kPanel + 2 * column + (k & 1)] : w[k * kPanel + column]);
    }
  }
};

}  // namespace
}  // namespace rbln
