// Looks up a row of a matrix that is stored in a linear's panels.
#pragma once

#include "linear.h"

namespace rbln {
namespace {

// Adds one output's weights to `out`. They are spread over their whole panel, four bytes to a step,
// and so each group prefetches its share of a later one.
template <class Panels>
void add_unpacked(const uint8_t* panels, int index, int width, float* out) {
  constexpr int kStepBytes =
      kGroup * kPanel * element_bits(Panels::kStored) / 8 / Panels::kStepsPerGroup;
  const int groups = ceil_div(width, kGroup), column = index % kPanel;
  const uint8_t* panel = panels + index / kPanel * panel_bytes(Panels::kStored, groups, kPanel);
  Prefetcher ahead{reinterpret_cast<uintptr_t>(panel) +
                       scale_bytes(Panels::kStored, groups, kPanel) + column * kStepBytes / kPanel +
                       kPrefetchDistance,
                   kStepBytes};
  for (int g = 0; g < groups; ++g) {
    for (int step = 0; step < Panels::kStepsPerGroup; ++step) ahead.advance<1>();
    float group[kGroup];
    Panels::unpack(panel, groups, g, column, group);
    for (int k = 0; k < imin(kGroup, width - g * kGroup); ++k) out[g * kGroup + k] += group[k];
  }
}

// Dequantizes one output's weights. This lets a tied LM head serve as the embedding table.
void unpack_row(const Matrix& table, int index, int width, float scale, float* out) {
  std::memset(out, 0, sizeof(float) * width);
  dispatch_format(table.format,
                  [&]<class Panels>() { add_unpacked<Panels>(table.panels, index, width, out); });
  if (table.remainder) {
    dispatch_remainder(
        table, [&]<class Panels>() { add_unpacked<Panels>(table.remainder, index, width, out); });
  }
  for (int k = 0; k < width; ++k) out[k] *= scale;
}

}  // namespace
}  // namespace rbln
