// logits += x remainder^T, for an LM head whose weights are stored as two integer matrices: the
// high four bits, and the remainder. Memory bandwidth is the limit.
//
// linear.h has computed every logit from the high bits, which is enough to tell the likely tokens
// from the rest. A screened row adds the remainder only in the panels with its largest logits, so a
// step reads little more than the high bits. Its choice of panels depends on that row alone, and a
// logit that gets its remainder has the same bits whether or not its row is screened.
#pragma once

#include "integer_panels.h"

namespace rbln {
namespace {

// For each screened row. engine/reply.py screens only those that pick from far fewer tokens.
constexpr int kRefinedPanels = 256;
constexpr int kBisections = 16;
constexpr int kPanelsPerTask = 64;

template <class Body>
void dispatch_remainder(const Matrix& head, const Body& body) {
  if (head.remainder_format == Format::int2) {
    return body.template operator()<IntegerPanels<Format::int2>>();
  }
  body.template operator()<IntegerPanels<Format::int4>>();
}

// Bisects for a threshold that kRefinedPanels of the panels' maxima reach, and few more.
float top_panels_threshold(const float* maxima, int count) {
  V lowest = splat(-kInfinity), highest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    const V next = kLaneIndex < count - i ? load(maxima + i, count - i) : splat(maxima[0]);
    lowest = max(lowest, -next), highest = max(highest, next);
  }
  float low = -reduce_max(lowest), high = reduce_max(highest);
  for (int step = 0; step < kBisections; ++step) {
    const float middle = (low + high) / 2;
    int above = 0;
    for (int i = 0; i < count; ++i) above += maxima[i] >= middle;
    (above >= kRefinedPanels ? low : high) = middle;
  }
  return low;
}

template <class Panels>
class RemainderJob {
 public:
  RemainderJob(const Linear& op, QuantizedInputs* inputs, int groups, ThreadPool& pool)
      : op_(op),
        inputs_(inputs),
        pool_(pool),
        groups_(groups),
        rows_(op.x.count),
        panels_(ceil_div(op.out.width, kPanel)),
        bytes_(panel_bytes(Panels::kStored, groups, kPanel)),
        maxima_(static_cast<float*>(pool.partials.reserve(sizeof(float) * rows_ * (panels_ + 1)))),
        thresholds_(maxima_ + size_t(rows_) * panels_) {}

  void run() const {
    if constexpr (Panels::kBits != 4) {
      for (int row = 0; row < rows_; ++row) {
        QuantizedInputs* tile = inputs_ + size_t(row / kInt8Rows) * groups_;
        for (int g = 0; g < groups_; ++g) tile[g].correct_for<Panels::kBits>(row % kInt8Rows);
      }
    }
    const int tasks = ceil_div(panels_, kPanelsPerTask);
    if (op_.screened) {
      pool_.run(tasks, [&](int task, void*) { find_maxima(task * kPanelsPerTask); });
      pool_.run(rows_, [&](size_t row, void*) {
        if (!op_.screened[row]) return;
        thresholds_[row] = top_panels_threshold(maxima_ + row * panels_, panels_);
      });
    }
    pool_.run(tasks, [&](int task, void*) {
      const int end = imin(panels_, (task + 1) * kPanelsPerTask);
      for (int panel = next_wanted(task * kPanelsPerTask, end), next; panel < end; panel = next) {
        next = next_wanted(panel + 1, end);
        add_panel(panel, next < end ? next : panel);
      }
    });
  }

 private:
  void find_maxima(int first) const {
    for (size_t row = 0; row < size_t(rows_); ++row) {
      if (!op_.screened[row]) continue;
      for (int panel = first; panel < imin(panels_, first + kPanelsPerTask); ++panel) {
        const float* logits = op_.out[row] + panel * kPanel;
        const int left = op_.out.width - panel * kPanel;
        V largest = splat(-kInfinity);
        for (int i = 0; i < kPanel; i += kLanes) {
          largest = kLaneIndex < left - i ? max(largest, load(logits + i, left - i)) : largest;
        }
        maxima_[row * panels_ + panel] = reduce_max(largest);
      }
    }
  }

  bool wants(size_t row, int panel) const {
    return !op_.screened || !op_.screened[row] ||
           !(maxima_[row * panels_ + panel] < thresholds_[row]);
  }

  int next_wanted(int panel, int end) const {
    for (; panel < end; ++panel) {
      for (int row = 0; row < rows_; ++row) {
        if (wants(row, panel)) return panel;
      }
    }
    return end;
  }

  // The first rows to read the panel prefetch panel `next`.
  void add_panel(int panel, int next) const {
    const uint8_t* weights = op_.weight.remainder + panel * bytes_;
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(op_.weight.remainder + next * bytes_),
                          size_t(ceil_div(bytes_, groups_ * Panels::kStepsPerGroup))};
    for (int row = 0, count; row < rows_; row += count) {
      count = 1;
      if (!wants(row, panel)) continue;
      while (row + count < rows_ && (row + count) % kInt8Rows && wants(row + count, panel)) ++count;
      alignas(64) float sums[kInt8Rows][kPanel];
      dispatch_count<kInt8Rows>(count, [&]<int R>() {
        Panels::template multiply<R, kPanel>(inputs_ + size_t(row / kInt8Rows) * groups_,
                                             row % kInt8Rows, groups_, weights, 0, prefetcher,
                                             sums[0], kPanel);
      });
      prefetcher = {reinterpret_cast<uintptr_t>(weights), 0};
      const int left = op_.out.width - panel * kPanel;
      for (int r = 0; r < count; ++r) {
        float* logits = op_.out[row + r] + panel * kPanel;
        for (int i = 0; i < kPanel; i += kLanes) {
          store(logits + i, load(logits + i, left - i) + load(sums[r] + i), left - i);
        }
      }
    }
  }

  const Linear& op_;
  QuantizedInputs* const inputs_;
  ThreadPool& pool_;
  const int groups_, rows_, panels_;
  const size_t bytes_;
  float *const maxima_, *const thresholds_;
};

// `inputs` were quantized for the int4 high bits.
void add_remainder(const Linear& op, QuantizedInputs* inputs, int groups, ThreadPool& pool) {
  dispatch_remainder(op.weight,
                     [&]<class Panels>() { RemainderJob<Panels>(op, inputs, groups, pool).run(); });
}

}  // namespace
}  // namespace rbln
