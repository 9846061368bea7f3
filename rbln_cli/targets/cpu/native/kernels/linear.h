// out = activation(x W^T + lora(x) + bias) + residual, for every weight format. W is stored in
// panels (kernels.h); float_panels.h and integer_panels.h multiply one panel, and give the type of
// the sums. One row is bound by memory bandwidth, and more than a few rows by the vector units.
//
// The rows of x are first copied, or quantized, into tiles. A task then takes a block of tiles that
// fits in L2 through a range of panels, prefetching the next panel while it works on this one. All
// the experts of a mixture are one job, in which each has its own rows and tiles.
#pragma once

#include "epilogue.h"
#include "float_panels.h"
#include "integer_panels.h"
#include "lm_head.h"
#include "lora.h"

namespace rbln {
namespace {

// Panels that a single row reads at once: as many as keep its sums within eight registers.
constexpr int kStreams = imax(2, imin(4, 8 * kLanes / kPanel));
// Input elements in one packing task. Fewer are not worth waking a second thread for.
constexpr int kPackGrain = 8192;
// Tasks for each thread: enough to balance the load, few enough to keep sequential reads long.
constexpr int kTasksPerThread = 8, kLongTasksPerThread = 2;
// With this many rows each, threads divide the rows and each reads every weight. A row then stays
// in one core's cache from op to op, which saves more than sharing the weights would.
constexpr int kMinOwnRows = 48;
// The fewest groups for which a part of a panel is worth a task: 16 KB of int8.
constexpr int kMinSplitGroups = 8;

template <class Panels>
class LinearJob {
  using Inputs = typename Panels::Inputs;
  static constexpr int kRows = Panels::kRows;

  // Some consecutive tiles of one row group.
  struct Block {
    const Inputs* inputs;
    int first_row, rows, matrix;
  };

 public:
  LinearJob(const Linear& op, ThreadPool& pool)
      : op_(op),
        pool_(pool),
        all_rows_{0, op.out.count, 0},
        row_groups_(op.groups ? op.groups : &all_rows_),
        groups_(op.taps * ceil_div(op.x.width, kGroup)),
        panels_(ceil_div(op.weight.columns, kPanel)),
        panel_bytes_(panel_bytes(op.weight.format, groups_, kPanel)),
        inputs_(static_cast<Inputs*>(pool.inputs.reserve(
            sizeof(Inputs) * (op.out.count / kRows + op.num_groups) * groups_))) {}

  void run() {
    op_.taps > 1 ? pack_taps() : pack_inputs();
    if (op_.adapters) lora_.project_down(op_, inputs_, groups_, pool_);
    if (!multiply_split_depth()) multiply();
    if constexpr (Panels::kStored == Format::int4) {
      if (op_.weight.remainder) add_remainder(op_, inputs_, groups_, pool_);
    }
  }

 private:
  // Each row group starts a tile of its own.
  Inputs* tiles_of(int row_group) const {
    return inputs_ + size_t(row_groups_[row_group].first_row / kRows + row_group) * groups_;
  }

  void pack_inputs() const {
    const int grain = ceil_div(kPackGrain, op_.x.width), count = op_.out.count;
    pool_.run(ceil_div(count, grain), [&](int task, void*) {
      int index = 0;
      for (int row = task * grain; row < imin(count, (task + 1) * grain); ++row) {
        while (row >= row_groups_[index].first_row + row_groups_[index].rows) ++index;
        const int place = row - row_groups_[index].first_row;
        Panels::pack(tiles_of(index) + size_t(place / kRows) * groups_, place % kRows,
                     op_.x[op_.sources ? op_.sources[row] : row], op_.input_factors, op_.x.width);
      }
    });
  }

  // A pixel is an input of several outputs. It is quantized once, and then only copied.
  void pack_taps() const {
    const int groups = groups_ / op_.taps, count = op_.out.count;
    auto* pixels = static_cast<Inputs*>(
        pool_.partials.reserve(sizeof(Inputs) * (op_.x.count / kRows + 2) * groups));
    const auto tile_of = [&](int pixel) { return pixels + size_t(pixel / kRows + 1) * groups; };
    const float zeros[kGroup] = {};
    for (int g = 0; g < groups; ++g) Panels::pack(pixels + g, 0, zeros, nullptr, kGroup);
    pool_.run(ceil_div(op_.x.count, kRows), [&](int tile, void*) {
      for (int pixel = tile * kRows; pixel < imin(op_.x.count, (tile + 1) * kRows); ++pixel) {
        Panels::pack(tile_of(pixel), pixel % kRows, op_.x[pixel], nullptr, op_.x.width);
      }
    });
    pool_.run(ceil_div(count, kRows), [&](int tile, void*) {
      for (int tap = 0; tap < op_.taps; ++tap) {
        Inputs* to = inputs_ + size_t(tile) * groups_ + tap * groups;
        for (int row = 0; row < imin(kRows, count - tile * kRows); ++row) {
          const int pixel = op_.sources[size_t(tile * kRows + row) * op_.taps + tap];
          const Inputs* from = pixel < 0 ? pixels : tile_of(pixel);
          for (int g = 0; g < groups; ++g) to[g].copy_row(row, from[g], imax(0, pixel) % kRows);
        }
      }
    });
  }

  void multiply() const {
    int most_rows = 0;
    for (int i = 0; i < op_.num_groups; ++i) most_rows = imax(most_rows, row_groups_[i].rows);
    const int tiles = ceil_div(most_rows, kRows);
    // The largest row group gets its share of the tasks, and the others are divided like it.
    const int64_t in_all = pool_.threads() * (tiles > 2 ? kTasksPerThread : kLongTasksPerThread);
    const int tasks = ceil_div(in_all * most_rows, op_.out.count);
    const int to_fit_l2 = ceil_div(sizeof(Inputs) * tiles * groups_, pool_.l2_bytes / 2);
    int blocks = imax(to_fit_l2, ceil_div(tasks, panels_));
    if (!op_.groups && most_rows >= kMinOwnRows * pool_.threads()) {
      blocks = round_up(blocks, pool_.threads());
    }
    blocks = imin(blocks, tiles);
    const int ranges = imin(panels_, ceil_div(tasks, blocks));
    pool_.run(op_.num_groups * blocks * ranges, [&](int task, void* local) {
      const Block block = block_at(task / ranges / blocks, task / ranges % blocks, tiles, blocks);
      const int64_t range = task % ranges;
      const int first = range * panels_ / ranges, end = (range + 1) * panels_ / ranges;
      if (block.rows == 1) return multiply_row(block, first, end);
      for (int panel = first; panel < end && block.rows > 0; ++panel) {
        multiply_panel(block, panel, static_cast<uint8_t*>(local));
      }
    });
  }

  // A row group with fewer tiles than `most_tiles` has fewer blocks, and the rest have no rows.
  Block block_at(int row_group, int64_t index, int most_tiles, int most_blocks) const {
    const RowGroup& group = row_groups_[row_group];
    const int64_t tiles = ceil_div(group.rows, kRows);
    const int blocks = ceil_div(tiles * most_blocks, most_tiles);
    if (index >= blocks) return {};
    const int first = index * tiles / blocks, end = (index + 1) * tiles / blocks;
    return {tiles_of(row_group) + size_t(first) * groups_, group.first_row + first * kRows,
            imin(group.rows, end * kRows) - first * kRows, group.matrix};
  }

  const uint8_t* weights_of(const Block& block, int panel) const {
    return op_.weight.panels + (size_t(block.matrix) * panels_ + panel) * panel_bytes_;
  }

  void multiply_panel(const Block& block, int panel, uint8_t* scratch) const {
    const uint8_t* weights = weights_of(block, panel);
    if constexpr (Panels::kWidens) {
      if (block.rows > 2 * kRows &&
          panel_bytes(Format::int8, groups_, kPanel) <= ThreadPool::kLocalBytes) {
        Panels::widen(weights, groups_, scratch);
        return multiply_tiles<IntegerPanels<Format::int8>>(block, panel, scratch);
      }
    }
    multiply_tiles<Panels>(block, panel, weights);
  }

  template <class Kernel>
  void multiply_tiles(const Block& block, int panel, const uint8_t* weights) const {
    const int tiles = ceil_div(block.rows, kRows);
    const int passes = (tiles - 1) * Kernel::passes(kRows, kPanel) +
                       Kernel::passes(block.rows - (tiles - 1) * kRows, kPanel);
    const size_t steps = size_t(passes) * groups_ * Kernel::kStepsPerGroup;
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights_of(block, panel)) +
                              (passes > 1 ? panel_bytes_ : kPrefetchDistance),
                          size_t(ceil_div(panel_bytes_, steps))};
    for (int tile = 0; tile < tiles; ++tile) {
      const int first_row = block.first_row + tile * kRows;
      const int rows = imin(kRows, block.rows - tile * kRows);
      alignas(64) float sums[kRows][kPanel];
      if (tiles > 2) prefetch_outputs(op_, first_row, rows, panel);
      dispatch_count<kRows>(rows, [&]<int R>() {
        Kernel::template multiply<R, kPanel>(block.inputs + size_t(tile) * groups_, 0, groups_,
                                             weights, 0, prefetcher, sums[0], kPanel);
      });
      finish(block.matrix, first_row, rows, panel, sums[0]);
    }
  }

  // A single row reads several equal runs of panels at once, and then those that are left over.
  void multiply_row(const Block& block, int first, int end) const {
    for (int g = 0; g < groups_; ++g) block.inputs[g].prefetch_first_row();  // from another core
    while (end - first > 1) {
      // A lone panel is the slowest to read, so none is left over.
      const int count = end - first, streams = imin(kStreams, count == 5 ? 3 : count);
      const int length = count / streams - (count % streams == 1 && count > 2 * streams);
      for (int panel = first; panel < first + length; ++panel) {
        alignas(64) float sums[kStreams][kPanel];
        Prefetcher no_prefetch{};
        dispatch_count<kStreams>(streams, [&]<int Streams>() {
          Panels::template multiply<1, kPanel, Streams>(
              block.inputs, 0, groups_, weights_of(block, panel), length * panel_bytes_,
              no_prefetch, sums[0], 0);
        });
        for (int i = 0; i < streams; ++i) {
          finish(block.matrix, block.first_row, 1, panel + i * length, sums[i]);
        }
      }
      first += streams * length;
    }
    if (first < end) multiply_tiles<Panels>(block, first, weights_of(block, first));
  }

  // For a single row with fewer panels than threads, each task takes a part of a panel's depth. The
  // thread that ends a panel's last part adds up the groups, in order. False if that would not pay.
  bool multiply_split_depth() const {
    if constexpr (is_quantized(Panels::kStored)) {
      const int parts = imin(groups_ / kMinSplitGroups, ceil_div(pool_.threads(), panels_));
      if (op_.out.count > 1 || op_.groups || parts < 2) return false;
      const size_t per_panel = size_t(groups_ + 1) * kPanel;  // its terms, then its count of parts
      float* terms = static_cast<float*>(pool_.split.reserve(sizeof(float) * panels_ * per_panel));
      const auto parts_done = [&](int panel) {
        return reinterpret_cast<int*>(terms + (panel + 1) * per_panel - kPanel);
      };
      for (int panel = 0; panel < panels_; ++panel) *parts_done(panel) = 0;
      pool_.run(panels_ * parts, [&](int task, void*) {
        const int64_t panel = task / parts, part = task % parts;
        Panels::write_terms(inputs_, groups_, op_.weight.panels + panel * panel_bytes_,
                            part * groups_ / parts, (part + 1) * groups_ / parts,
                            terms + panel * per_panel);
        if (__atomic_add_fetch(parts_done(panel), 1, __ATOMIC_ACQ_REL) < parts) return;
        alignas(64) float sums[kPanel];
        Panels::add_terms(inputs_, groups_, terms + panel * per_panel, sums);
        finish(0, 0, 1, panel, sums);
      });
      return true;
    }
    return false;
  }

  RBLN_INLINE void finish(int matrix, int first_row, int rows, int panel, float* sums) const {
    if (op_.adapters) lora_.add(first_row, rows, panel, sums);
    finish_tile(op_, matrix, first_row, rows, panel, sums);
  }

  const Linear& op_;
  ThreadPool& pool_;
  const RowGroup all_rows_, *const row_groups_;
  const int groups_, panels_;
  const size_t panel_bytes_;
  Inputs* const inputs_;
  LoraUpdates<Panels> lora_;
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
    case Format::int6:
      return body.template operator()<IntegerPanels<Format::int6>>();
    case Format::int5:
      return body.template operator()<IntegerPanels<Format::int5>>();
    case Format::int4:
      return body.template operator()<IntegerPanels<Format::int4>>();
    default:
      return body.template operator()<FloatPanels<float>>();
  }
}

void linear(const Linear& op, ThreadPool& pool) {
  dispatch_format(op.weight.format, [&]<class Panels>() { LinearJob<Panels>(op, pool).run(); });
}

}  // namespace
}  // namespace rbln
