// out = activation(x W^T + adapter(x) + bias) + residual, for every weight format.
//
// The rows are first copied, or quantized, into tiles. A task then takes a block of tiles that fits
// in L2 through a range of panels, fetching the next panel while it works on this one.
#pragma once

#include "float_panels.h"
#include "integer_panels.h"

namespace rbln {
namespace {

// How far a lone pass over the weights prefetches: memory latency times one core's bandwidth, with
// room to spare.
constexpr size_t kStreamLead = 4096;
// Work that is not worth waking a second thread for, in input elements.
constexpr int kPrepareGrain = 8192;
// Tasks for each thread: enough to even out the finish, few enough to keep streams long.
constexpr int kTasksPerThread = 8, kStreamsPerThread = 2;

template <class Panels>
class LinearJob {
  using Inputs = typename Panels::Inputs;
  using Down = typename Panels::AdapterPanels;
  using Up = typename Panels::Up;
  static constexpr int kRows = Panels::kRows;

 public:
  LinearJob(const Linear& op, Pool& pool)
      : op_(op),
        pool_(pool),
        groups_(ceil_div(op.x.width, kGroup)),
        tiles_(ceil_div(op.x.count, kRows)),
        panel_bytes_(panel_bytes(op.weight.format, groups_, kPanel)),
        inputs_(static_cast<Inputs*>(pool.operands.reserve(sizeof(Inputs) * tiles_ * groups_))) {}

  void run() {
    prepare();
    if (op_.adapters) project_down();
    const int panels = ceil_div(op_.weight.columns, kPanel);
    const int blocks =
        least(tiles_, ceil_div(sizeof(Inputs) * tiles_ * groups_, pool_.cache_bytes / 2));
    const int wanted = pool_.threads() * (tiles_ > 2 ? kTasksPerThread : kStreamsPerThread);
    const int ranges = least(panels, ceil_div(wanted, blocks));
    pool_.run(blocks * ranges, [&](int task, void*) {
      const int64_t block = task / ranges, range = task % ranges;
      for (int panel = range * panels / ranges; panel < (range + 1) * panels / ranges; ++panel) {
        multiply_panel(panel, block * tiles_ / blocks, (block + 1) * tiles_ / blocks);
      }
    });
  }

 private:
  Inputs* tile_inputs(int tile) const { return inputs_ + size_t(tile) * groups_; }
  int tile_rows(int tile) const { return least(kRows, op_.x.count - tile * kRows); }

  void prepare() const {
    const int grain = ceil_div(kPrepareGrain, op_.x.width);
    pool_.run(ceil_div(op_.x.count, grain), [&](int task, void*) {
      for (int row = task * grain; row < least(op_.x.count, (task + 1) * grain); ++row) {
        for (int g = 0; g < groups_; ++g) {
          const float* factors = op_.input_factors ? op_.input_factors + g * kGroup : nullptr;
          tile_inputs(row / kRows)[g].set(row % kRows, op_.x[row] + g * kGroup, factors, op_.x.width - g * kGroup);
        }
      }
    });
  }

  void multiply_panel(int panel, int first_tile, int end_tile) const {
    const uint8_t* weights = op_.weight.panels + panel * panel_bytes_;
    const int passes = (end_tile - 1 - first_tile) * Panels::passes(kRows, kPanel) +
                       Panels::passes(tile_rows(end_tile - 1), kPanel);
    const size_t steps = size_t(passes) * groups_ * Panels::kStepsPerGroup;
    Prefetcher ahead{
        reinterpret_cast<uintptr_t>(weights) + (passes > 1 ? panel_bytes_ : kStreamLead),
        size_t(ceil_div(panel_bytes_, steps))};
    for (int tile = first_tile; tile < end_tile; ++tile) {
      alignas(64) float sums[kRows][kPanel];
      with_rows<kRows>(tile_rows(tile), [&]<int R>() {
        Panels::template multiply<R, kPanel>(tile_inputs(tile), 0, groups_, weights, ahead, sums[0],
                                             kPanel);
      });
      if (op_.adapters) project_up(tile, panel, sums);
      for (int r = 0; r < tile_rows(tile); ++r) finish(tile * kRows + r, panel, sums[r]);
    }
  }

  RBLN_INLINE void finish(int row, int panel, const float* sums) const {
    const auto biased = [&](int i) {
      return op_.bias ? load(sums + i) + load(op_.bias + panel * kPanel + i) : load(sums + i);
    };
    const int width = op_.gated ? kHalfPanel : kPanel;
    for (int i = 0; i < width; i += kLanes) {
      const int column = panel * width + i, left = op_.out.width - column;
      V y = activate(biased(i), op_.activation);
      if (op_.gated) y *= biased(i + kHalfPanel);
      if (op_.residual.data) y += load(op_.residual[row] + column, left);
      store(op_.out[row] + column, y, left);
    }
  }

  // Calls body.operator()<rows>(adapter, first) for each stretch of a tile under one adapter.
  template <class Body>
  RBLN_INLINE void each_adapter(int tile, const Body& body) const {
    const LowRank* const* adapters = op_.adapters + tile * kRows;
    for (int first = 0, end; first < tile_rows(tile); first = end) {
      for (end = first + 1; end < tile_rows(tile) && adapters[end] == adapters[first];) ++end;
      if (!adapters[first]) continue;
      with_rows<kRows>(end - first,
                       [&]<int R>() { body.template operator()<R>(*adapters[first], first); });
    }
  }

  // The ranks of a tile's rows lie as [rank / kHalfPanel][row][kHalfPanel].
  float* ranks(int tile, int rank, int row) const {
    return ranks_ + ((size_t(tile) * rank_panels_ + rank / kHalfPanel) * kRows + row) * kHalfPanel;
  }

  void project_down() {
    for (int row = 0; row < op_.x.count; ++row) {
      if (op_.adapters[row])
        rank_panels_ = most(rank_panels_, op_.adapters[row]->rank / kHalfPanel);
    }
    const size_t count = size_t(tiles_) * rank_panels_ * kRows * kHalfPanel;
    ranks_ = static_cast<float*>(pool_.partials.reserve(count * sizeof(float)));
    const size_t bytes = panel_bytes(is_quantized(op_.weight.format) ? Format::int8 : op_.weight.format, groups_, kHalfPanel);
    // A task takes the stretch that starts at its row, if one does.
    pool_.run(op_.x.count, [&](int row, void*) {
      const int tile = row / kRows;
      each_adapter(tile, [&]<int R>(const LowRank& adapter, int first) {
        if (first != row % kRows) return;
        Prefetcher ahead{reinterpret_cast<uintptr_t>(adapter.down) + kStreamLead / 2,
                         bytes / groups_ / Down::kStepsPerGroup};
        for (int rank = 0; rank < adapter.rank; rank += kHalfPanel) {
          Down::template multiply<R, kHalfPanel>(tile_inputs(tile), first, groups_,
                                                   adapter.down + rank / kHalfPanel * bytes, ahead,
                                                   ranks(tile, rank, first), kHalfPanel);
        }
      });
    });
  }

  [[gnu::noinline]] void project_up(int tile, int panel, float (*sums)[kPanel]) const {
    each_adapter(tile, [&]<int R>(const LowRank& adapter, int first) {
      for (int column = 0; column < kPanel; column += kLanes) {
        const LowRank::Band band = adapter.bands[(panel * kPanel + column) / kHalfPanel];
        const Up* up = static_cast<const Up*>(adapter.up) + band.offset + column % kHalfPanel;
        Prefetcher ahead{reinterpret_cast<uintptr_t>(up) + kStreamLead / 4,
                         kHalfPanel * sizeof(Up)};
        Tile<R, 1> update;
        for (int done = 0; done < band.count; done += kHalfPanel) {
          update.template accumulate<kHalfPanel, 1>(
              ranks(tile, band.first + done, first), least(kHalfPanel, band.count - done), ahead,
              [&](int k, int) { return load(up + (done + k) * kHalfPanel); });
        }
        const V scale = load(adapter.scales + panel * kPanel + column);
        for (int r = 0; r < R; ++r) {
          float* sum = sums[first + r] + column;
          store(sum, fma(update.sums[r][0], scale, load(sum)));
        }
      }
    });
  }

  const Linear& op_;
  Pool& pool_;
  const int groups_, tiles_;
  const size_t panel_bytes_;
  Inputs* const inputs_;
  float* ranks_ = nullptr;
  int rank_panels_ = 0;
};

template <class Body>
void with_panels(Format format, const Body& body) {
  switch (format) {
    case Format::float16:
      return body.template operator()<FloatPanels<Half>>();
    case Format::bfloat16:
      return body.template operator()<FloatPanels<Bf16>>();
    case Format::int8:
      return body.template operator()<IntegerPanels<Format::int8>>();
    case Format::int4:
      return body.template operator()<IntegerPanels<Format::int4>>();
    default:
      return body.template operator()<FloatPanels<float>>();
  }
}

void linear(const Linear& op, Pool& pool) {
  with_panels(op.weight.format, [&]<class Panels>() { LinearJob<Panels>(op, pool).run(); });
}

// Reads one output's weights back, so that an embedding table and a tied head are one tensor.
void unpack_row(const Matrix& table, int index, int width, float scale, float* out) {
  const int groups = ceil_div(width, kGroup);
  const uint8_t* panel = table.panels + index / kPanel * panel_bytes(table.format, groups, kPanel);
  with_panels(table.format, [&]<class Panels>() {
    for (int g = 0; g < groups; ++g) {
      float group[kGroup];
      Panels::unpack(panel, groups, g, index % kPanel, group);
      for (int k = 0; k < least(kGroup, width - g * kGroup); ++k)
        out[g * kGroup + k] = group[k] * scale;
    }
  });
}

}  // namespace
}  // namespace rbln
