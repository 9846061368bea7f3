// Plain C++ for any processor, and the definition of what an instruction set's header provides.
#pragma once

#include "storage.h"

namespace rbln {
namespace {

// A register of floats, and one of integers.
constexpr int kLanes = 4;
using V = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));

// A tile's most rows, and the most sums that it can keep in registers beside its operands.
constexpr int kFloatRows = 4, kFloatSums = 8;
constexpr int kIntRows = 2, kIntSums = 4;

constexpr bool kFusedMultiplyAdd = false;  // whether fma rounds only once
RBLN_INLINE V fma(V a, V b, V c) { return a * b + c; }
// Both give `b` if either is NaN.
RBLN_INLINE V max(V a, V b) { return a > b ? a : b; }
RBLN_INLINE V min(V a, V b) { return a < b ? a : b; }

// Loads and stores of kLanes narrow numbers, which need no alignment.
RBLN_INLINE I widen(const int8_t* p) { return I{p[0], p[1], p[2], p[3]}; }
RBLN_INLINE I widen(const Bf16* p) { return I{p[0].bits, p[1].bits, p[2].bits, p[3].bits}; }
RBLN_INLINE V load(const Half* p) {
  return V{to_float(p[0]), to_float(p[1]), to_float(p[2]), to_float(p[3])};
}
RBLN_INLINE V load(const Fp8* p) {
  Half moved[kLanes];
  for (int i = 0; i < kLanes; ++i)
    moved[i].bits = (p[i].bits & 0x80) << 8 | (p[i].bits & 0x7f) << 7;
  return load(moved) * kFp8OverHalf;
}
RBLN_INLINE void store(int8_t* p, I x) {
  for (int i = 0; i < kLanes; ++i) p[i] = int8_t(x[i]);
}
RBLN_INLINE void store(Half* p, V x) {
  for (int i = 0; i < kLanes; ++i) p[i].bits = narrow_float<10, 5>(x[i], kHalfMax);
}

// Quads are four consecutive weights for each lane, stored plus 128. dot4 adds to each lane the
// products of its four (weight + kDotOffset) with the four signed bytes in that lane of `inputs`.
constexpr int kDotOffset = 128;
using Quads = const uint8_t*;
RBLN_INLINE Quads load_quads(const uint8_t* p) { return p; }
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) sum[lane] += weights[4 * lane + i] * int8_t(inputs[lane] >> 8 * i);
  }
  return sum;
}

}  // namespace
}  // namespace rbln
