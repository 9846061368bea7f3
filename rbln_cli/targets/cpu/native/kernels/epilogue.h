// What follows a linear's products: the bias, the activation or gate, and the residual. It works on
// one tile's sums, [rows][kPanel], while they are in L1. Each step is a loop of its own, to keep
// branches out of the inner loops.
#pragma once

#include "../simd/vector.h"

namespace rbln {
namespace {

// Activates the sums in place. If gated, activation(gate) * up goes in the first half.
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

constexpr int output_width(const Linear& op) { return op.gated ? kHalfPanel : kPanel; }

// A panel's outputs and residuals are a row stride apart, which no hardware prefetcher follows.
RBLN_INLINE void prefetch_outputs(const Linear& op, int first_row, int rows, int panel) {
  const int width = output_width(op);
  for (int row = first_row; row < first_row + rows; ++row) {
    for (int column = panel * width; column < (panel + 1) * width; column += 16) {
      __builtin_prefetch(op.out[row] + column, 1);
      if (op.residual.data) __builtin_prefetch(op.residual[row] + column);
    }
  }
}

// `matrix` is the rows' place in a stack of weights.
[[gnu::noinline]] void finish_tile(const Linear& op, int matrix, int first_row, int rows, int panel,
                                   float* sums) {
  if (op.bias) {
    const float* bias = op.bias + matrix * round_up(op.weight.columns, kPanel) + panel * kPanel;
    for (float* row = sums; row < sums + rows * kPanel; row += kPanel) {
      RBLN_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        store(row + i, load(row + i) + load(bias + i));
      }
    }
  }
  if (op.gate_limit) limit_gates(sums, rows, op.gate_limit);
  if (op.activation != Activation::none || op.gated) {
    activate_panels(sums, rows, op.activation, op.gated);
  }
  const int width = output_width(op), left = op.out.width - panel * width;
  const Rows outs = op.out, residuals = op.residual;
  for (int r = 0; r < rows; ++r) {
    float* out = outs[first_row + r] + panel * width;
    const float* residual = residuals.data ? residuals[first_row + r] + panel * width : nullptr;
    for (int i = 0; i < width; i += kLanes) {
      const V y = load(sums + r * kPanel + i);
      store(out + i, residual ? y + load(residual + i, left - i) : y, left - i);
    }
  }
}

}  // namespace
}  // namespace rbln
