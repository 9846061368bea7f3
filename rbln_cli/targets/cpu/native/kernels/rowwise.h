// The rowwise ops: norms, rotary embedding (RoPE) and activations. All are float32, and bound by
// cache bandwidth. A sum runs along the row in each lane, and then across the lanes.
#pragma once

#include "../simd/vector.h"

namespace rbln {
namespace {

// out = (x - mean) / sqrt(variance + eps) * (offset + weight) + bias + residual
// An RMS norm has no bias, and takes the mean to be 0.
void norm(const Norm& op, ThreadPool& pool) {
  for_each_row(op.x, pool, [&](int row) {
    const int size = op.size;
    for (int start = 0; start < op.x.width; start += size) {
      const float* x = op.x[row] + start;
      V total = {}, squares = {};
      if (op.bias) {
        for (int i = 0; i < size; i += kLanes) total += load(x + i, size - i);
      }
      const float mean = reduce_sum(total) / size;
      for (int i = 0; i < size; i += kLanes) {
        const V centred = kLaneIndex < size - i ? load(x + i, size - i) - mean : V{};
        squares = fma(centred, centred, squares);
      }
      const float inverse_std = 1.f / __builtin_sqrtf(reduce_sum(squares) / size + op.eps);
      for (int i = 0; i < size; i += kLanes) {
        const int left = size - i;
        V y = (load(x + i, left) - mean) * inverse_std * (load(op.weight + i, left) + op.offset);
        if (op.bias) y += load(op.bias + i, left);
        if (op.residual.data) y += load(op.residual[row] + start + i, left);
        store(op.out[row] + start + i, y, left);
      }
    }
  });
}

// Rotates each head's pairs (start + i, start + i + half), and copies the rest of the head. A row
// of `angles` holds the cosines, then the sines.
void rotary(Rows x, Rows angles, int head_dim, int start, Rows out, ThreadPool& pool) {
  const int half = angles.width / 2;
  for_each_row(x, pool, [&](int row) {
    if (angles.width < head_dim) std::memcpy(out[row], x[row], x.width * sizeof(float));
    for (int head = start; head < x.width; head += head_dim) {
      for (int i = 0; i < half; i += kLanes) {
        const int left = half - i;
        const V cos = load(angles[row] + i, left), sin = load(angles[row] + half + i, left);
        const V a = load(x[row] + head + i, left), b = load(x[row] + head + half + i, left);
        store(out[row] + head + i, a * cos - b * sin, left);
        store(out[row] + head + half + i, b * cos + a * sin, left);
      }
    }
  });
}

// out = scale * activation(x / scale); with tanh, that is a soft cap.
void activate_rows(Rows x, Activation kind, float scale, Rows out, ThreadPool& pool) {
  for_each_row(x, pool, [&](int row) {
    for (int i = 0; i < x.width; i += kLanes) {
      const int left = x.width - i;
      store(out[row] + i, scale * activate(load(x[row] + i, left) / scale, kind), left);
    }
  });
}

}  // namespace
}  // namespace rbln
