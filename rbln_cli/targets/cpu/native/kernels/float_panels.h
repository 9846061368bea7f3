// out = x W^T for one panel of float32, float16 or bfloat16 weights. A panel is [depth][column], or
// [depth / 2][column][2] for bfloat16. Sums are float32. So are the inputs, except that a processor
// with a bfloat16 dot product rounds them to bfloat16 for bfloat16 panels.
//
// One row is bound by memory bandwidth, and more than a few rows by the FMA units.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

template <class T>
struct FloatPanels {
  static constexpr int kRows = kFloatRows;
  static constexpr bool kWidens = false;
  static constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
  static constexpr int kStepsPerGroup = kIsBf16 ? kGroup / 2 : kGroup;

  using AdapterPanels = FloatPanels;
  using Up = float;
  static constexpr Format kStored = sizeof(T) == 4 ? Format::float32
                                    : kIsBf16      ? Format::bfloat16
                                                   : Format::float16;

  // One group of inputs for a tile's rows, side by side so that one pointer reaches them all.
  struct Inputs {
    float x[kRows][kGroup];

    void prefetch_first_row() const {
      for (int i = 0; i < kGroup; i += 16) __builtin_prefetch(x[0] + i);
    }

    void copy_row(int row, const Inputs& from, int from_row) {
      std::memcpy(x[row], from.x[from_row], sizeof x[row]);
    }
  };

  static void pack(Inputs* tile, int row, const float* x, const float* /*factors*/, int width) {
    for (int i = 0; i < round_up(width, kGroup); i += kLanes) {
      float* group = tile[i / kGroup].x[row];
#ifdef RBLN_BF16_DOT
      if constexpr (kIsBf16) {  // rounds the inputs to bfloat16, packed into the row's first half
        const I bits = I(load(x + i, width - i));
        store_int16(reinterpret_cast<int32_t*>(group + i % kGroup / 2),
                    (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        continue;
      }
#endif
      store(group + i % kGroup, load(x + i, width - i));
    }
  }

  static constexpr int passes(int rows, int width) {
    return width / kLanes / tile_vectors(rows, kFloatSums, width);
  }

  // Writes out[r][0..Streams * Width) for R rows of the tile, from panels `gap` bytes apart.
  template <int R, int Width, int Streams = 1>
  [[gnu::noinline]] static void multiply(const Inputs* inputs, int first, int groups,
                                         const uint8_t* panel, size_t gap,
                                         Prefetcher& caller_prefetcher, float* out, int stride) {
    using P = PanelPass<R, kFloatSums, Width, Streams>;
    constexpr int C = P::kCount, kUnit = sizeof(T) * kGroup / kStepsPerGroup;
    constexpr int kStepBytes = kUnit * P::kPrefetched;
    Prefetcher prefetcher = caller_prefetcher;
    for (int column = 0; column < Width; column += P::kVectors * kLanes) {
      Tile<R, C> tile;
      const uint8_t* w = panel + column * kUnit;
      for (int g = 0; g < groups; ++g, w += sizeof(T) * kGroup * Width) {
        const float* x = inputs[g].x[first];
        const auto address = [&](int k, int c) {
          return P::at(w + sizeof(T) * k * Width, gap, c, kUnit);
        };
        if constexpr (kIsBf16) {
          for (int k = 0; k < kGroup; k += 2) {
            const auto pair = [&](int c) { return read<I>(address(k, c)); };
            prefetcher.advance<kStepBytes>();
            P::prefetch_streams(address(k, 0), gap);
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
          tile.template accumulate<kGroup, kStepBytes>(x, kGroup, prefetcher, [&](int k, int c) {
            return load(reinterpret_cast<const T*>(address(k, c)));
          });
        }
      }
      tile.write(out + column, stride);
    }
    caller_prefetcher = prefetcher;
  }

  static void unpack(const uint8_t* panel, int /*groups*/, int group, int column, float* out) {
    const T* w = reinterpret_cast<const T*>(panel) + size_t{kGroup} * kPanel * group;
    for (int k = 0; k < kGroup; ++k) {
      const int at = kIsBf16 ? (k & ~1) * kPanel + 2 * column + (k & 1) : k * kPanel + column;
      out[k] = to_float(w[at]);
    }
  }
};

}  // namespace
}  // namespace rbln
