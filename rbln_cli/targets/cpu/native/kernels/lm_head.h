// logits += x remainder^T, for an LM head whose weights are stored as two integer matrices: the
// high four bits, and the remainder. Memory bandwidth is the limit.
//
// linear.h has computed a rough value of every logit from the high bits. A screened row needs only
// its top k logits to be exact, so it adds the remainder in few panels, and a step reads little
// more than the high bits. The first round takes the panels with the highest rough logits, and sees
// how far the remainder moves them. The second takes every other panel that could reach the top k
// by moving half as far again as any did. So a head with more error gets more panels.
//
// A row's choice of panels depends on that row alone, and a logit that gets its remainder has the
// same bits whether or not its row is screened.
#pragma once

#include "integer_panels.h"

namespace rbln {
namespace {

// The largest of 64 panels' moves is about 3.6 standard deviations, so the margin is over five.
constexpr int kMinFirstPanels = 64;
constexpr float kMargin = 1.5f;
constexpr int kBisections = 16;
constexpr int kPanelsPerTask = 64;

template <class Body>
void dispatch_remainder(const Matrix& head, const Body& body) {
  if (head.remainder_format == Format::int2) {
    return body.template operator()<IntegerPanels<Format::int2>>();
  }
  body.template operator()<IntegerPanels<Format::int4>>();
}

// Bisects for a threshold that `wanted` of the numbers reach, and few more; or all, if they are
// few.
float top_threshold(const float* numbers, int count, int wanted) {
  V lowest = splat(-kInfinity), highest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    const V next = kLaneIndex < count - i ? load(numbers + i, count - i) : splat(numbers[0]);
    lowest = max(lowest, -next), highest = max(highest, next);
  }
  float low = -reduce_max(lowest), high = reduce_max(highest);
  for (int step = 0; step < kBisections; ++step) {
    const float middle = (low + high) / 2;
    int above = 0;
    for (int i = 0; i < count; ++i) above += numbers[i] >= middle;
    (above >= wanted ? low : high) = middle;
  }
  return low;
}

template <class Panels>
class RemainderJob {
  // One row's. The arrays have a number for each panel.
  struct Screen {
    float *rough, *exact;  // the highest logit, before the remainder and after it
    float* moves;          // the most that the remainder changed a logit
    float floor;           // the lowest rough logit of the first round
    float second_floor;
  };

 public:
  RemainderJob(const Linear& op, QuantizedInputs* inputs, int groups, ThreadPool& pool)
      : op_(op),
        inputs_(inputs),
        pool_(pool),
        groups_(groups),
        rows_(op.x.count),
        panels_(ceil_div(op.out.width, kPanel)),
        tasks_(ceil_div(panels_, kPanelsPerTask)),
        bytes_(panel_bytes(Panels::kStored, groups, kPanel)) {}

  void run() {
    if constexpr (Panels::kBits != 4) {
      for (int row = 0; row < rows_; ++row) {
        QuantizedInputs* tile = inputs_ + size_t(row / kInt8Rows) * groups_;
        for (int g = 0; g < groups_; ++g) tile[g].correct_for<Panels::kBits>(row % kInt8Rows);
      }
    }
    if (!op_.top_k) return add_panels([](int, int) { return true; });

    reserve_screens();
    pool_.run(tasks_, [&](int task, void*) { find_rough_maxima(task * kPanelsPerTask); });
    for_each_screened([&](Screen& screen, int k) {
      screen.floor = top_threshold(screen.rough, panels_, imax(kMinFirstPanels, 2 * k));
    });
    add_panels(
        [&](int row, int panel) { return !op_.top_k[row] || is_first(screens_[row], panel); });
    for_each_screened(
        [&](Screen& screen, int k) { screen.second_floor = second_floor(screen, k); });
    add_panels([&](int row, int panel) {
      const Screen& screen = screens_[row];
      return op_.top_k[row] && !is_first(screen, panel) &&
             screen.rough[panel] >= screen.second_floor;
    });
  }

 private:
  void reserve_screens() {
    screens_ = static_cast<Screen*>(pool_.split.reserve(sizeof(Screen) * rows_));
    auto* next = static_cast<float*>(pool_.partials.reserve(sizeof(float) * 3 * rows_ * panels_));
    for (int row = 0; row < rows_; ++row, next += 3 * panels_) {
      screens_[row] = {next, next + panels_, next + 2 * panels_, 0, 0};
    }
  }

  template <class Body>
  void for_each_screened(const Body& body) const {
    pool_.run(rows_, [&](int row, void*) {
      if (op_.top_k[row]) body(screens_[row], op_.top_k[row]);
    });
  }

  static bool is_first(const Screen& screen, int panel) {
    return !(screen.rough[panel] < screen.floor);
  }

  // The k-th highest of the panels' maxima is no higher than the k-th highest logit.
  float second_floor(Screen& screen, int k) const {
    int count = 0;
    float largest_move = 0;
    for (int panel = 0; panel < panels_; ++panel) {
      if (!is_first(screen, panel)) continue;
      screen.exact[count++] = screen.exact[panel];
      largest_move = screen.moves[panel] > largest_move ? screen.moves[panel] : largest_move;
    }
    return top_threshold(screen.exact, count, k) - kMargin * largest_move;
  }

  float highest_logit(int row, int panel) const {
    const float* logits = op_.out[row] + panel * kPanel;
    const int left = op_.out.width - panel * kPanel;
    V highest = splat(-kInfinity);
    for (int i = 0; i < kPanel; i += kLanes) {
      highest = kLaneIndex < left - i ? max(highest, load(logits + i, left - i)) : highest;
    }
    return reduce_max(highest);
  }

  void find_rough_maxima(int first) const {
    for (int row = 0; row < rows_; ++row) {
      if (!op_.top_k[row]) continue;
      for (int panel = first; panel < imin(panels_, first + kPanelsPerTask); ++panel) {
        screens_[row].rough[panel] = highest_logit(row, panel);
      }
    }
  }

  // Adds the remainder wherever wants(row, panel).
  template <class Wants>
  void add_panels(const Wants& wants) const {
    pool_.run(tasks_, [&](int task, void*) {
      const int end = imin(panels_, (task + 1) * kPanelsPerTask);
      const auto next_wanted = [&](int panel) {
        for (; panel < end; ++panel) {
          for (int row = 0; row < rows_; ++row) {
            if (wants(row, panel)) return panel;
          }
        }
        return end;
      };
      for (int panel = next_wanted(task * kPanelsPerTask), next; panel < end; panel = next) {
        next = next_wanted(panel + 1);
        int prefetched = next < end ? next : panel;  // by the first rows to read this one
        for (int row = 0, count; row < rows_; row += count) {
          count = 1;
          if (!wants(row, panel)) continue;
          while (row + count < rows_ && (row + count) % kInt8Rows && wants(row + count, panel)) {
            ++count;
          }
          add_panel(row, count, panel, prefetched);
          prefetched = panel;
        }
      }
    });
  }

  // For `count` rows of one tile.
  [[gnu::noinline]] void add_panel(int first_row, int count, int panel, int prefetched) const {
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(op_.weight.remainder + prefetched * bytes_),
                          size_t(ceil_div(bytes_, groups_ * Panels::kStepsPerGroup))};
    alignas(64) float sums[kInt8Rows][kPanel];
    dispatch_count<kInt8Rows>(count, [&]<int R>() {
      Panels::template multiply<R, kPanel>(
          inputs_ + size_t(first_row / kInt8Rows) * groups_, first_row % kInt8Rows, groups_,
          op_.weight.remainder + panel * bytes_, 0, prefetcher, sums[0], kPanel);
    });
    const int left = op_.out.width - panel * kPanel;
    for (int row = first_row; row < first_row + count; ++row) {
      float* logits = op_.out[row] + panel * kPanel;
      V moves = {};
      for (int i = 0; i < kPanel; i += kLanes) {
        const V move = load(sums[row - first_row] + i);
        store(logits + i, load(logits + i, left - i) + move, left - i);
        moves = max(moves, abs(move));
      }
      if (!op_.top_k || !op_.top_k[row]) continue;
      screens_[row].exact[panel] = highest_logit(row, panel);
      screens_[row].moves[panel] = reduce_max(moves);
    }
  }

  const Linear& op_;
  QuantizedInputs* const inputs_;
  ThreadPool& pool_;
  const int groups_, rows_, panels_, tasks_;
  const size_t bytes_;
  Screen* screens_ = nullptr;
};

// `inputs` were quantized for the int4 high bits.
void add_remainder(const Linear& op, QuantizedInputs* inputs, int groups, ThreadPool& pool) {
  dispatch_remainder(op.weight,
                     [&]<class Panels>() { RemainderJob<Panels>(op, inputs, groups, pool).run(); });
}

}  // namespace
}  // namespace rbln
