// A LoRA adapter's update to a linear: out = scales * up(down(x)). `down` is multiplied as any
// panel is, and `up` in float32. `Lora` in kernels.h gives the layout.
//
// In a decode step an adapter's weights serve one row, so memory bandwidth bounds the speed, and
// the weights are read in the order in which they are stored.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

// For R rows of a tile, from row `first`. `ranks` is scratch for down(x), as [rank / 16][R][16].
template <class Panels, int R>
[[gnu::noinline]] void lora_update(const Lora& adapter, const typename Panels::Inputs* inputs,
                                   int first, int groups, int columns, float* ranks, float* out,
                                   int stride) {
  using Down = typename Panels::AdapterPanels;
  using Up = typename Panels::Up;
  const size_t bytes = panel_bytes(Down::kStored, groups, kHalfPanel);
  // Only the scales are prefetched; the hardware prefetcher follows the weights.
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(adapter.scales), 0};
  for (int rank = 0; rank < adapter.rank; rank += kHalfPanel) {
    Down::template multiply<R, kHalfPanel>(inputs, first, groups,
                                           adapter.down + rank / kHalfPanel * bytes, 0, prefetcher,
                                           ranks + rank * R, kHalfPanel);
  }
  constexpr int C = tile_vectors(R, kFloatSums, kHalfPanel);
  for (int column = 0; column < columns; column += C * kLanes) {
    const Lora::RankRange range = adapter.rank_ranges[column / kHalfPanel];
    const Up* up = static_cast<const Up*>(adapter.up) + range.offset + column % kHalfPanel;
    Tile<R, C> tile;
    for (int done = 0; done < range.count; done += kHalfPanel, up += kHalfPanel * kHalfPanel) {
      const auto add = [&](int count) {
        tile.template accumulate<kHalfPanel, 0>(
            ranks + (range.first + done) * R, count, prefetcher,
            [&](int k, int c) { return load(up + k * kHalfPanel + c * kLanes); });
      };
      if (range.count - done >= kHalfPanel) {
        add(kHalfPanel);  // a constant count, so the loop unrolls
      } else {
        add(range.count - done);
      }
    }
    RBLN_UNROLL for (int i = 0; i < R * C; ++i) {
      tile.sums[i / C][i % C] *= load(adapter.scales + column + i % C * kLanes);
    }
    tile.write(out + column, stride);
  }
}

}  // namespace
}  // namespace rbln
