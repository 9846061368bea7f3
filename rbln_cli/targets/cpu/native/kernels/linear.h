// out = activation(x W^T + adapter(x) + bias) + residual, for every weight format.
//
// The rows are first copied, or quantized, into tiles. A task then takes a block of tiles that fits
// in L2 through a range of panels, fetching the next panel while it works on this one.
#pragma once

#include "float_panels.h"
#include "integer_panels.h"
#include "low_rank.h"
#include "remainder.h"

namespace rbln {
namespace {

// How far a lone pass over one panel prefetches: memory latency times one core's bandwidth, with
// room to spare.
constexpr size_t kStreamLead = 4096;
// Panels that a lone row reads at once: as many as leave its sums in eight registers.
constexpr int kStreams = most(2, least(4, 8 * kLanes / kPanel));
// Work that is not worth waking a second thread for, in input elements.
constexpr int kPrepareGrain = 8192;
// Tasks for each thread: enough to even out the finish, few enough to keep streams long.
constexpr int kTasksPerThread = 8, kLongTasksPerThread = 2;

// In place. A gate leaves its result in a panel's first half.
[[gnu::noinline]] void activate_panels(float* sums, int rows, Activation kind, bool gated) {
  with_activation(kind, [&]<Activation Kind>() {
    for (float* row = sums; row < sums + rows * kPanel; row += kPanel) {
      RBLN_UNROLL for (int i = 0; i < kHalfPanel; i += kLanes) {
        const V first = activate(load(row + i), Kind), second = load(row + kHalfPanel + i);
        store(row + i, gated ? first * second : first);
        if (!gated) store(row + kHalfPanel + i, activate(second, Kind));
      }
    }
  });
}

template <class Panels>
class LinearJob {
  using Inputs = typename Panels::Inputs;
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
    if (op_.adapters) apply_adapters();
    const int panels = ceil_div(op_.weight.columns, kPanel);
    const int blocks =
        least(tiles_, ceil_div(sizeof(Inputs) * tiles_ * groups_, pool_.cache_bytes / 2));
    const int wanted = pool_.threads() * (tiles_ > 2 ? kTasksPerThread : kLongTasksPerThread);
    const int ranges = least(panels, ceil_div(wanted, blocks));
    pool_.run(blocks * ranges, [&](int task, void*) {
      const int64_t block = task / ranges, range = task % ranges;
      int panel = range * panels / ranges;
      const int end = (range + 1) * panels / ranges;
      if (op_.x.count == 1) panel += stream_panels(panel, (end - panel) / kStreams);
      for (; panel < end; ++panel)
        multiply_panel(panel, block * tiles_ / blocks, (block + 1) * tiles_ / blocks);
    });
    if constexpr (Panels::kStored == Format::int4) {
      if (op_.weight.remainder) add_remainder(op_, inputs_, groups_, pool_);
    }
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
          tile_inputs(row / kRows)[g].set(row % kRows, op_.x[row] + g * kGroup, factors,
                                          op_.x.width - g * kGroup);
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
      if (tiles_ > 2) fetch_ends(tile, panel);
      with_rows<kRows>(tile_rows(tile), [&]<int R>() {
        Panels::template multiply<R, kPanel>(tile_inputs(tile), 0, groups_, weights, 0, ahead,
                                             sums[0], kPanel);
      });
      finish(tile * kRows, tile_rows(tile), panel, sums[0]);
    }
  }

  // Takes a lone row through kStreams stretches of `length` panels, and returns how many that is.
  int stream_panels(int first, int length) const {
    for (int panel = first; panel < first + length; ++panel) {
      alignas(64) float sums[kStreams][kPanel];
      Prefetcher none{};
      Panels::template multiply<1, kPanel, kStreams>(inputs_, 0, groups_,
                                                     op_.weight.panels + panel * panel_bytes_,
                                                     length * panel_bytes_, none, sums[0], 0);
      for (int i = 0; i < kStreams; ++i) finish(0, 1, panel + i * length, sums[i]);
    }
    return kStreams * length;
  }

  int panel_width() const { return op_.gated ? kHalfPanel : kPanel; }

  // A panel goes down the rows, a stride apart, where no hardware prefetcher follows.
  RBLN_INLINE void fetch_ends(int tile, int panel) const {
    for (int row = tile * kRows; row < tile * kRows + tile_rows(tile); ++row) {
      for (int column = panel * panel_width(); column < (panel + 1) * panel_width(); column += 16) {
        __builtin_prefetch(op_.out[row] + column, 1);
        if (op_.residual.data) __builtin_prefetch(op_.residual[row] + column);
      }
    }
  }

  // Each step is a loop of its own over the tile's sums, so that none tests anything as it goes.
  RBLN_INLINE void finish(int first_row, int rows, int panel, float* sums) const {
    const int width = panel_width(), left = op_.out.width - panel * width;
    const auto add = [](float* to, const float* terms) {
      RBLN_UNROLL for (int i = 0; i < kPanel; i += kLanes)
          store(to + i, load(to + i) + load(terms + i));
    };
    for (int r = 0; r < rows; ++r) {
      if (op_.adapters && op_.adapters[first_row + r])
        add(sums + r * kPanel, updates(first_row + r) + panel * kPanel);
      if (op_.bias) add(sums + r * kPanel, op_.bias + panel * kPanel);
    }
    if (op_.activation != Activation::none || op_.gated)
      activate_panels(sums, rows, op_.activation, op_.gated);
    for (int r = 0; r < rows; ++r) {
      float* out = op_.out[first_row + r] + panel * width;
      const float* residual =
          op_.residual.data ? op_.residual[first_row + r] + panel * width : nullptr;
      for (int i = 0; i < width; i += kLanes) {
        const V y = load(sums + r * kPanel + i);
        store(out + i, residual ? y + load(residual + i, left - i) : y, left - i);
      }
    }
  }

  float* updates(int row) const { return updates_ + row * update_stride_; }

  // Each stretch of a tile's rows under one adapter is a task, which streams through that adapter.
  void apply_adapters() {
    int rank = 0;
    for (int row = 0; row < op_.x.count; ++row)
      rank = most(rank, op_.adapters[row] ? op_.adapters[row]->rank : 0);
    const size_t columns = round_up(op_.weight.columns, kPanel), count = op_.x.count;
    update_stride_ = columns + kHalfPanel;
    updates_ = static_cast<float*>(
        pool_.partials.reserve(count * (update_stride_ + rank) * sizeof(float)));
    pool_.run(count, [&](int row, void*) {
      const LowRank* adapter = op_.adapters[row];
      if (!adapter || (row % kRows && op_.adapters[row - 1] == adapter)) return;
      int rows = 1;
      while (row % kRows + rows < tile_rows(row / kRows) && op_.adapters[row + rows] == adapter)
        ++rows;
      with_rows<kRows>(rows, [&]<int R>() {
        add_low_rank<Panels, R>(*adapter, tile_inputs(row / kRows), row % kRows, groups_, columns,
                                updates(count) + size_t(row) * rank, updates(row), update_stride_);
      });
    });
  }

  const Linear& op_;
  Pool& pool_;
  const int groups_, tiles_;
  const size_t panel_bytes_;
  Inputs* const inputs_;
  float* updates_ = nullptr;
  size_t update_stride_ = 0;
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
  const size_t offset = index / kPanel * panel_bytes(table.format, groups, kPanel);
  with_panels(table.format, [&]<class Panels>() {
    for (int g = 0; g < groups; ++g) {
      float group[kGroup], rest[kGroup] = {};
      Panels::unpack(table.panels + offset, groups, g, index % kPanel, group);
      if (table.remainder)
        Panels::unpack(table.remainder + offset, groups, g, index % kPanel, rest);
      for (int k = 0; k < least(kGroup, width - g * kGroup); ++k)
        out[g * kGroup + k] = (group[k] + rest[k]) * scale;
    }
  });
}

}  // namespace
}  // namespace rbln
