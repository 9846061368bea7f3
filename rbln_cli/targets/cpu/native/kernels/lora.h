// LoRA adapters' updates to a linear: out += scales * up(down(x)), with each row's own adapter.
// `down` is multiplied as any panel is, and `up` in float32. `Lora` in kernels.h gives the layout.
//
// In a decode step an adapter's weights serve one row, so memory bandwidth bounds the speed. Each
// 16 ranks of `down` are a task, and `up` is added by whichever thread has that panel of the base.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

template <class Panels>
class LoraUpdates {
  using Down = typename Panels::AdapterPanels;
  using Up = typename Panels::Up;
  static constexpr int kRows = Panels::kRows;

 public:
  // Computes down(x) for every row that has an adapter.
  void project_down(const Linear& op, const typename Panels::Inputs* inputs, int groups,
                    ThreadPool& pool) {
    adapters_ = op.adapters;
    const int count = op.x.count, tiles = ceil_div(count, kRows);
    for (int row = 0; row < count; ++row) {
      if (adapters_[row]) bands_ = imax(bands_, adapters_[row]->rank / kHalfPanel);
    }
    ranks_ = static_cast<float*>(
        pool.partials.reserve(sizeof(float) * tiles * bands_ * kRows * kHalfPanel));
    const size_t bytes = panel_bytes(Down::kStored, groups, kHalfPanel);
    pool.run(count * bands_, [&](int task, void*) {
      const int row = task / bands_, band = task % bands_;
      const Lora* adapter = adapters_[row];
      const bool starts_run = row % kRows == 0 || adapters_[row - 1] != adapter;
      if (!adapter || !starts_run || band * kHalfPanel >= adapter->rank) return;
      const uint8_t* weights = adapter->down + band * bytes;
      Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights), 0};
      dispatch_count<kRows>(run_length(row, imin(count, round_up(row + 1, kRows))), [&]<int R>() {
        Down::template multiply<R, kHalfPanel>(inputs + size_t(row / kRows) * groups, row % kRows,
                                               groups, weights, 0, prefetcher, ranks_of(row, band),
                                               kHalfPanel);
      });
    });
  }

  // Adds one panel of the updates to a tile's sums, [rows][kPanel].
  void add(int first_row, int rows, int panel, float* sums) const {
    for (int row = first_row, length; row < first_row + rows; row += length) {
      length = run_length(row, first_row + rows);
      if (!adapters_[row]) continue;
      dispatch_count<kRows>(length, [&]<int R>() {
        project_up<R>(*adapters_[row], row, panel, sums + (row - first_row) * kPanel);
      });
    }
  }

 private:
  // Consecutive rows of a tile that share an adapter read it once.
  int run_length(int row, int end) const {
    int length = 1;
    while (row + length < end && adapters_[row + length] == adapters_[row]) ++length;
    return length;
  }

  // down(x) is stored as [tile][band of 16 ranks][row][16].
  float* ranks_of(int row, int band) const {
    return ranks_ + ((size_t(row / kRows) * bands_ + band) * kRows + row % kRows) * kHalfPanel;
  }

  template <int R>
  [[gnu::noinline]] void project_up(const Lora& adapter, int row, int panel, float* sums) const {
    constexpr int C = tile_vectors(R, kFloatSums, kHalfPanel);
    Prefetcher no_prefetch{};
    for (int offset = 0; offset < kPanel; offset += C * kLanes) {
      const int column = panel * kPanel + offset;
      const Lora::RankRange range = adapter.rank_ranges[column / kHalfPanel];
      const Up* up = static_cast<const Up*>(adapter.up) + range.offset + column % kHalfPanel;
      Tile<R, C> tile;
      for (int done = 0; done < range.count; done += kHalfPanel, up += kHalfPanel * kHalfPanel) {
        const auto add_band = [&](int count) {
          tile.template accumulate<kHalfPanel, 0>(
              ranks_of(row, (range.first + done) / kHalfPanel), count, no_prefetch,
              [&](int k, int c) { return load(up + k * kHalfPanel + c * kLanes); });
        };
        if (range.count - done >= kHalfPanel) {
          add_band(kHalfPanel);  // a constant count, so the loop unrolls
        } else {
          add_band(range.count - done);
        }
      }
      RBLN_UNROLL for (int i = 0; i < R * C; ++i) {
        float* sum = sums + i / C * kPanel + offset + i % C * kLanes;
        const V scale = load(adapter.scales + column + i % C * kLanes);
        store(sum, load(sum) + tile.sums[i / C][i % C] * scale);
      }
    }
  }

  const Lora* const* adapters_ = nullptr;
  int bands_ = 0;
  float* ranks_ = nullptr;
};

}  // namespace
}  // namespace rbln
