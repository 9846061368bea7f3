// out = activation(x W^T + lora(x) + bias) + residual, for every weight format. W is stored in
// panels (kernels.h); float_panels.h and integer_panels.h multiply one panel, and give the type of
// the sums. One row is bound by memory bandwidth, and more than a few rows by the vector units.
//
// The rows of x are first copied, or quantized, into tiles. A task then takes a block of tiles that
// fits in L2 through a range of panels, prefetching the next panel while it works on this one.
#pragma once

#include "float_panels.h"
#include "integer_panels.h"
#include "lm_head.h"
#include "lora.h"

namespace rbln {
namespace {

// Bytes to prefetch ahead in a panel that is read only once: memory latency times one core's
// bandwidth, with room to spare.
constexpr size_t kPrefetchDistance = 4096;
// Panels that a single row reads at once: as many as keep its sums within eight registers.
constexpr int kStreams = imax(2, imin(4, 8 * kLanes / kPanel));
// Input elements in one packing task. Fewer are not worth waking a second thread for.
constexpr int kPackGrain = 8192;
// Tasks for each thread: enough to balance the load, few enough to keep sequential reads long.
constexpr int kTasksPerThread = 8, kLongTasksPerThread = 2;

// Activates [rows][kPanel] sums in place. If gated, activation(gate) * up goes in the first half.
[[gnu::noinline]] void activate_panels(float* sums, int rows, Activation kind, bool gated) {
  dispatch_activation(kind, [&]<Activation Kind>() {
    for (float* row = sums; row < sums + rows * kPanel; row += kPanel) {
      RBLN_UNROLL for (int i = 0; i < kHalfPanel; i += kLanes) {
        const V first = activate(load(row + i), Kind), second = load(row + kHalfPanel + i);
        store(row + i, gated ? first * second : first);
        if (!gated) store(row + kHalfPanel + i, activate(second, Kind));
      }
    }
  });
}

// gpt-oss's gate, before it is activated: min(gate, limit), and clamp(up, -limit, limit) + 1.
[[gnu::noinline]] void limit_gates(float* sums, int rows, float limit) {
  for (float* row = sums; row < sums + rows * kPanel; row += kPanel) {
    for (int i = 0; i < kHalfPanel; i += kLanes) {
      const V up = max(splat(-limit), min(splat(limit), load(row + kHalfPanel + i)));
      store(row + i, min(splat(limit), load(row + i)));
      store(row + kHalfPanel + i, up + 1.f);
    }
  }
}

template <class Panels>
class LinearJob {
  using Inputs = typename Panels::Inputs;
  static constexpr int kRows = Panels::kRows;

 public:
  LinearJob(const Linear& op, ThreadPool& pool)
      : op_(op),
        pool_(pool),
        groups_(ceil_div(op.x.width, kGroup)),
        tiles_(ceil_div(op.x.count, kRows)),
        panel_bytes_(panel_bytes(op.weight.format, groups_, kPanel)),
        inputs_(static_cast<Inputs*>(pool.inputs.reserve(sizeof(Inputs) * tiles_ * groups_))) {}

  void run() {
    pack_inputs();
    if (op_.adapters) compute_lora_updates();
    const int panels = ceil_div(op_.weight.columns, kPanel);
    const int blocks =
        imin(tiles_, ceil_div(sizeof(Inputs) * tiles_ * groups_, pool_.l2_bytes / 2));
    const int tasks = pool_.threads() * (tiles_ > 2 ? kTasksPerThread : kLongTasksPerThread);
    const int ranges = imin(panels, ceil_div(tasks, blocks));
    pool_.run(blocks * ranges, [&](int task, void*) {
      const int64_t block = task / ranges, range = task % ranges;
      int panel = range * panels / ranges;
      const int end = (range + 1) * panels / ranges;
      if (op_.x.count == 1) panel += gemv_panels(panel, (end - panel) / kStreams);
      for (; panel < end; ++panel)
        multiply_panel(panel, block * tiles_ / blocks, (block + 1) * tiles_ / blocks);
    });
    if constexpr (Panels::kStored == Format::int4) {
      if (op_.weight.remainder) refine_top_logits(op_, inputs_, groups_, pool_);
    }
  }

 private:
  Inputs* tile_inputs(int tile) const { return inputs_ + size_t(tile) * groups_; }
  int tile_rows(int tile) const { return imin(kRows, op_.x.count - tile * kRows); }

  void pack_inputs() const {
    const int grain = ceil_div(kPackGrain, op_.x.width);
    pool_.run(ceil_div(op_.x.count, grain), [&](int task, void*) {
      for (int row = task * grain; row < imin(op_.x.count, (task + 1) * grain); ++row) {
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
    Prefetcher prefetcher{
        reinterpret_cast<uintptr_t>(weights) + (passes > 1 ? panel_bytes_ : kPrefetchDistance),
        size_t(ceil_div(panel_bytes_, steps))};
    for (int tile = first_tile; tile < end_tile; ++tile) {
      alignas(64) float sums[kRows][kPanel];
      if (tiles_ > 2) prefetch_outputs(tile, panel);
      dispatch_count<kRows>(tile_rows(tile), [&]<int R>() {
        Panels::template multiply<R, kPanel>(tile_inputs(tile), 0, groups_, weights, 0, prefetcher,
                                             sums[0], kPanel);
      });
      epilogue(tile * kRows, tile_rows(tile), panel, sums[0]);
    }
  }

  // Multiplies a single row by kStreams ranges of `length` panels. Returns the panels covered.
  int gemv_panels(int first, int length) const {
    for (int panel = first; panel < first + length; ++panel) {
      alignas(64) float sums[kStreams][kPanel];
      Prefetcher no_prefetch{};
      Panels::template multiply<1, kPanel, kStreams>(
          inputs_, 0, groups_, op_.weight.panels + panel * panel_bytes_, length * panel_bytes_,
          no_prefetch, sums[0], 0);
      for (int i = 0; i < kStreams; ++i) epilogue(0, 1, panel + i * length, sums[i]);
    }
    return kStreams * length;
  }

  int panel_width() const { return op_.gated ? kHalfPanel : kPanel; }

  // A panel's outputs and residuals are a row stride apart, which no hardware prefetcher follows.
  RBLN_INLINE void prefetch_outputs(int tile, int panel) const {
    for (int row = tile * kRows; row < tile * kRows + tile_rows(tile); ++row) {
      for (int column = panel * panel_width(); column < (panel + 1) * panel_width(); column += 16) {
        __builtin_prefetch(op_.out[row] + column, 1);
        if (op_.residual.data) __builtin_prefetch(op_.residual[row] + column);
      }
    }
  }

  // Adds the LoRA update and the bias, activates, and adds the residual. Each is a loop of its own
  // over the tile's sums, to keep branches out of the inner loops.
  RBLN_INLINE void epilogue(int first_row, int rows, int panel, float* sums) const {
    const int width = panel_width(), left = op_.out.width - panel * width;
    const auto add = [](float* to, const float* terms) {
      RBLN_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        store(to + i, load(to + i) + load(terms + i));
      }
    };
    for (int r = 0; r < rows; ++r) {
      if (op_.adapters && op_.adapters[first_row + r])
        add(sums + r * kPanel, updates(first_row + r) + panel * kPanel);
      if (op_.bias) add(sums + r * kPanel, op_.bias + panel * kPanel);
    }
    if (op_.gate_limit) limit_gates(sums, rows, op_.gate_limit);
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

  // Consecutive rows of a tile that share an adapter are one task, which reads that adapter once.
  void compute_lora_updates() {
    int rank = 0;
    for (int row = 0; row < op_.x.count; ++row)
      rank = imax(rank, op_.adapters[row] ? op_.adapters[row]->rank : 0);
    const size_t columns = round_up(op_.weight.columns, kPanel), count = op_.x.count;
    update_stride_ = columns + kHalfPanel;
    updates_ = static_cast<float*>(
        pool_.partials.reserve(count * (update_stride_ + rank) * sizeof(float)));
    pool_.run(count, [&](int row, void*) {
      const Lora* adapter = op_.adapters[row];
      if (!adapter || (row % kRows && op_.adapters[row - 1] == adapter)) return;
      int rows = 1;
      while (row % kRows + rows < tile_rows(row / kRows) && op_.adapters[row + rows] == adapter)
        ++rows;
      dispatch_count<kRows>(rows, [&]<int R>() {
        lora_update<Panels, R>(*adapter, tile_inputs(row / kRows), row % kRows, groups_, columns,
                               updates(count) + size_t(row) * rank, updates(row), update_stride_);
      });
    });
  }

  const Linear& op_;
  ThreadPool& pool_;
  const int groups_, tiles_;
  const size_t panel_bytes_;
  Inputs* const inputs_;
  float* updates_ = nullptr;
  size_t update_stride_ = 0;
};

template <class Body>
void dispatch_format(Format format, const Body& body) {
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

void linear(const Linear& op, ThreadPool& pool) {
  dispatch_format(op.weight.format, [&]<class Panels>() { LinearJob<Panels>(op, pool).run(); });
}

// Dequantizes one output's weights. This lets a tied LM head serve as the embedding table.
void unpack_row(const Matrix& table, int index, int width, float scale, float* out) {
  const int groups = ceil_div(width, kGroup);
  const size_t offset = index / kPanel * panel_bytes(table.format, groups, kPanel);
  dispatch_format(table.format, [&]<class Panels>() {
    for (int g = 0; g < groups; ++g) {
      float group[kGroup], low_bits[kGroup] = {};
      Panels::unpack(table.panels + offset, groups, g, index % kPanel, group);
      if (table.remainder)
        Panels::unpack(table.remainder + offset, groups, g, index % kPanel, low_bits);
      for (int k = 0; k < imin(kGroup, width - g * kGroup); ++k)
        out[g * kGroup + k] = (group[k] + low_bits[k]) * scale;
    }
  });
}

}  // namespace
}  // namespace rbln
