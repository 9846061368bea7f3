// Finishes a head whose 8-bit weights are stored as two int4 matrices.
//
// The first has given every logit to four bits, which is enough to tell the likely tokens from the
// rest. Only the panels with a row's largest logits read the second, so a step reads little more
// than half of the head. A row's choice of panels depends on that row alone.
#pragma once

#include "integer_panels.h"

namespace rbln {
namespace {

constexpr int kRefinedPanels = 256;
constexpr int kBisections = 16;
constexpr int kPanelsPerTask = 512;

// A value that kRefinedPanels of the peaks reach, and few more.
float lowest_refined(const float* peaks, int count) {
  float low = kInfinity, high = -kInfinity;
  for (int i = 0; i < count; ++i) {
    low = peaks[i] < low ? peaks[i] : low;
    high = peaks[i] > high ? peaks[i] : high;
  }
  for (int step = 0; step < kBisections; ++step) {
    const float middle = (low + high) / 2;
    int reaching = 0;
    for (int i = 0; i < count; ++i) reaching += peaks[i] >= middle;
    (reaching >= kRefinedPanels ? low : high) = middle;
  }
  return low;
}

void add_remainder(const Linear& op, const QuantizedInputs* inputs, int groups, Pool& pool) {
  using Panels = IntegerPanels<Format::int4>;
  const int rows = op.x.count, panels = ceil_div(op.out.width, kPanel);
  const int tasks = ceil_div(panels, kPanelsPerTask);
  float* peaks = static_cast<float*>(pool.partials.reserve(sizeof(float) * rows * (panels + 1)));
  float* floors = peaks + size_t(rows) * panels;
  const auto for_each_panel = [&](const auto& body) {
    pool.run(rows * tasks, [&](int task, void*) {
      const int row = task / tasks, first = task % tasks * kPanelsPerTask;
      for (int panel = first; panel < least(panels, first + kPanelsPerTask); ++panel) {
        body(row, panel, op.out[row] + panel * kPanel, op.out.width - panel * kPanel);
      }
    });
  };

  for_each_panel([&](size_t row, int panel, const float* logits, int left) {
    V peak = splat(-kInfinity);
    for (int i = 0; i < kPanel; i += kLanes) {
      peak = kLaneIndex < left - i ? max(peak, load(logits + i, left - i)) : peak;
    }
    peaks[row * panels + panel] = max_of(peak);
  });
  pool.run(rows,
           [&](size_t row, void*) { floors[row] = lowest_refined(peaks + row * panels, panels); });
  const size_t bytes = panel_bytes(Format::int4, groups, kPanel);
  for_each_panel([&](size_t row, int panel, float* logits, int left) {
    if (peaks[row * panels + panel] < floors[row]) return;
    const uint8_t* weights = op.weight.remainder + panel * bytes;
    alignas(64) float sums[kPanel];
    Prefetcher none{reinterpret_cast<uintptr_t>(weights), 0};
    Panels::multiply<1, kPanel>(inputs + row / kIntRows * groups, row % kIntRows, groups, weights,
                                0, none, sums, 0);
    for (int i = 0; i < kPanel; i += kLanes) {
      store(logits + i, load(logits + i, left - i) + load(sums + i), left - i);
    }
  });
}

}  // namespace
}  // namespace rbln
