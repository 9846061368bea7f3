// An adapter's update to a linear: out = scales * up(down(x)), in float32 from the ranks on.
//
// In a decode step each adapter's weights come from memory for one row, so they are read in order.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

// `ranks` is room for R rows of the adapter's rank.
template <class Panels, int R>
[[gnu::noinline]] void add_low_rank(const LowRank& adapter, const typename Panels::Inputs* inputs,
                                    int first, int groups, int columns, float* ranks, float* out,
                                    int stride) {
  using Down = typename Panels::AdapterPanels;
  using Up = typename Panels::Up;
  const size_t bytes = panel_bytes(Down::kStored, groups, kHalfPanel);
  Prefetcher ahead{reinterpret_cast<uintptr_t>(adapter.scales),
                   0};                                           // the processor follows the rest
  for (int rank = 0; rank < adapter.rank; rank += kHalfPanel) {  // into [rank / 16][R][16]
    Down::template multiply<R, kHalfPanel>(inputs, first, groups,
                                           adapter.down + rank / kHalfPanel * bytes, 0, ahead,
                                           ranks + rank * R, kHalfPanel);
  }
  constexpr int C = tile_vectors(R, kFloatSums, kHalfPanel);
  for (int column = 0; column < columns; column += C * kLanes) {
    const LowRank::Band band = adapter.bands[column / kHalfPanel];
    const Up* up = static_cast<const Up*>(adapter.up) + band.offset + column % kHalfPanel;
    Tile<R, C> tile;
    for (int done = 0; done < band.count; done += kHalfPanel, up += kHalfPanel * kHalfPanel) {
      const auto add = [&](int count) {
        tile.template accumulate<kHalfPanel, 0>(
            ranks + (band.first + done) * R, count, ahead,
            [&](int k, int c) { return load(up + k * kHalfPanel + c * kLanes); });
      };
      band.count - done >= kHalfPanel ? add(kHalfPanel)
                                      : add(band.count - done);  // the first unrolls
    }
    RBLN_UNROLL for (int i = 0; i < R * C; ++i) tile.sums[i / C][i % C] *=
        load(adapter.scales + column + i % C * kLanes);
    tile.write(out + column, stride);
  }
}

}  // namespace
}  // namespace rbln
