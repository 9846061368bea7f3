// Products with float32, float16 or bfloat16 panels. Inputs and sums stay float32.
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

  // One group of inputs for a tile's rows, side by side so that one pointer reaches them all.
  struct Inputs {
    float x[kRows][kGroup];
  };

  static void prepare(const float* x, int left, Inputs& inputs, int row) {
    for (int i = 0; i < kGroup; i += kLanes) store(inputs.x[row] + i, load(x + i, left - i));
  }

  static constexpr int passes(int rows, int width) {
    return width / kLanes / tile_vectors(rows, kFloatSums, width);
  }

  // out[r][0..Width) for rows [first, first + R) of the tile.
  template <int R, int Width>
  [[gnu::noinline]] static void multiply(const Inputs* inputs, int first, int groups,
                                         const uint8_t* panel, Prefetcher& shared, float* out,
                                         int stride) {
    constexpr int C = tile_vectors(R, kFloatSums, Width);
    constexpr int kStepBytes = sizeof(T) * kGroup * Width / kStepsPerGroup;
    Prefetcher ahead = shared;
    for (int column = 0; column < Width; column += C * kLanes) {
      Tile<R, C> tile;
      const T* w = reinterpret_cast<const T*>(panel) + column * (kPaired ? 2 : 1);
      for (int g = 0; g < groups; ++g, w += kGroup * Width) {
        const float* x = inputs[g].x[first];
        if constexpr (kPaired) {
          for (int k = 0; k < kGroup; k += 2) {
            const auto pair = [&](int c) { return read<I>(w + k * Width + 2 * c * kLanes); };
            V row[C];
            ahead.advance<kStepBytes>();
            RBLN_UNROLL for (int c = 0; c < C; ++c) row[c] = V(pair(c) << 16);
            tile.template add_products<kGroup>(x + k, row);
            RBLN_UNROLL for (int c = 0; c < C; ++c) row[c] = V(pair(c) & ~0xffff);
            tile.template add_products<kGroup>(x + k + 1, row);
          }
        } else {
          tile.template accumulate<kGroup, kStepBytes>(
              x, kGroup, ahead, [&](int k, int c) { return load(w + k * Width + c * kLanes); });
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
