// logits += x remainder^T, for an LM head whose 8-bit weights are stored as two int4 matrices: the
// high four bits, and the remainder. Both are integer panels. Memory bandwidth is the limit.
//
// linear.h has computed every logit from the high bits, which is enough to tell the likely tokens
// from the rest. Only the panels with a row's largest logits read the remainder, so a step reads
// little more than half of the head. A row's choice of panels depends on that row alone.
#pragma once

#include "integer_panels.h"

namespace rbln {
namespace {

constexpr int kRefinedPanels = 256;  // for each row: 8,192 logits get all eight bits
constexpr int kBisections = 16;
constexpr int kPanelsPerTask = 512;

// Bisects for a threshold that kRefinedPanels of the panels' maxima reach, and few more.
float top_panels_threshold(const float* maxima, int count) {
  float low = kInfinity, high = -kInfinity;
  for (int i = 0; i < count; ++i) {
    low = maxima[i] < low ? maxima[i] : low;
    high = maxima[i] > high ? maxima[i] : high;
  }
  for (int step = 0; step < kBisections; ++step) {
    const float middle = (low + high) / 2;
    int above = 0;
    for (int i = 0; i < count; ++i) above += maxima[i] >= middle;
    (above >= kRefinedPanels ? low : high) = middle;
  }
  return low;
}

void refine_top_logits(const Linear& op, const QuantizedInputs* inputs, int groups,
                       ThreadPool& pool) {
  using Panels = IntegerPanels<Format::int4>;
  const int rows = op.x.count, panels = ceil_div(op.out.width, kPanel);
  const int tasks = ceil_div(panels, kPanelsPerTask);
  float* maxima = static_cast<float*>(pool.partials.reserve(sizeof(float) * rows * (panels + 1)));
  float* thresholds = maxima + size_t(rows) * panels;
  const auto for_each_panel = [&](const auto& body) {
    pool.run(rows * tasks, [&](int task, void*) {
      const int row = task / tasks, first = task % tasks * kPanelsPerTask;
      for (int panel = first; panel < imin(panels, first + kPanelsPerTask); ++panel) {
        body(row, panel, op.out[row] + panel * kPanel, op.out.width - panel * kPanel);
      }
    });
  };

  for_each_panel([&](size_t row, int panel, const float* logits, int left) {
    V largest = splat(-kInfinity);
    for (int i = 0; i < kPanel; i += kLanes) {
      largest = kLaneIndex < left - i ? max(largest, load(logits + i, left - i)) : largest;
    }
    maxima[row * panels + panel] = reduce_max(largest);
  });
  pool.run(rows, [&](size_t row, void*) {
    thresholds[row] = top_panels_threshold(maxima + row * panels, panels);
  });
  const size_t bytes = panel_bytes(Format::int4, groups, kPanel);
  for_each_panel([&](size_t row, int panel, float* logits, int left) {
    if (maxima[row * panels + panel] < thresholds[row]) return;
    const uint8_t* weights = op.weight.remainder + panel * bytes;
    alignas(64) float sums[kPanel];
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights), 0};
    Panels::multiply<1, kPanel>(inputs + row / kInt8Rows * groups, row % kInt8Rows, groups, weights,
                                0, prefetcher, sums, 0);
    for (int i = 0; i < kPanel; i += kLanes) {
      store(logits + i, load(logits + i, left - i) + load(sums + i), left - i);
    }
  });
}

}  // namespace
}  // namespace rbln
