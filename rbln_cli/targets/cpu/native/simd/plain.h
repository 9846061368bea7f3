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
constexpr int kPairRows = 2, kPairVectors = 2;

constexpr bool kFusedMultiplyAdd = false;  // whether fma rounds only once
RBLN_INLINE V fma(V a, V b, V c) { return a * b + c; }
// A NaN in `b` comes through both.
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

RBLN_INLINE void store_pairs(int32_t* p, I x) {
  for (int i = 0; i < kLanes; i += 2) p[i / 2] = (x[i] & 0xffff) | uint32_t(x[i + 1]) << 16;
}

// Quads are four consecutive weights for each lane: bytes stored plus 128, or nibbles stored
// plus 8. dot4 adds to each lane the products of its four (weight + kDotOffset), or of its nibbles
// as they are, with the four signed bytes in that lane of `inputs`. Narrow sums are two 16-bit
// halves (see quantize.h), which `settle` adds up.
constexpr bool kNarrowSums = false;
constexpr int kDotOffset = 128;
using Quads = I;
RBLN_INLINE Quads load_quads(const uint8_t* p) { return read<I>(p); }
RBLN_INLINE Quads load_nibbles(const uint8_t* p, bool high) {
  return load_quads(p) >> 4 * high & 0x0f0f0f0f;
}
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  for (int bit = 0; bit < 32; bit += 8)
    sum += (weights >> bit & 255) * (inputs << (24 - bit) >> 24);
  return sum;
}
RBLN_INLINE I settle(I sum) { return sum; }

// Adds to each lane the products of its two int16 in `a` and `b`.
RBLN_INLINE I dot2(I sum, I a, I b) {
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

}  // namespace
}  // namespace rbln
