// Portable C++ for any processor, and the definition of what each instruction set's header has.
#pragma once

#include "storage.h"

namespace rbln {
namespace {

// V is a register of floats, and I a register of int32.
constexpr int kLanes = 4;
using V = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));

// Limits of the register tiles: their rows, and the sums that fit in registers beside the operands.
constexpr int kFloatRows = 4, kFloatSums = 8;
constexpr int kInt8Rows = 2, kInt8Sums = 4;
constexpr int kInt16Rows = 2, kInt16Vectors = 2;

constexpr bool kFusedMultiplyAdd = false;  // whether fma rounds only once
RBLN_INLINE V fma(V a, V b, V c) { return a * b + c; }
// Both return `b` where it is NaN.
RBLN_INLINE V max(V a, V b) { return a > b ? a : b; }
RBLN_INLINE V min(V a, V b) { return a < b ? a : b; }

// Unaligned loads and stores that convert kLanes numbers from or to a narrower type.
RBLN_INLINE I widen(const int8_t* p) { return I{p[0], p[1], p[2], p[3]}; }
RBLN_INLINE I widen(const Bf16* p) { return I{p[0].bits, p[1].bits, p[2].bits, p[3].bits}; }
RBLN_INLINE V load(const Half* p) {
  return V{to_float(p[0]), to_float(p[1]), to_float(p[2]), to_float(p[3])};
}
RBLN_INLINE V load(const Fp8* p) {
  Half as_half[kLanes];
  for (int i = 0; i < kLanes; ++i)
    as_half[i].bits = (p[i].bits & 0x80) << 8 | (p[i].bits & 0x7f) << 7;
  return load(as_half) * kFp8OverHalf;
}
RBLN_INLINE void store(int8_t* p, I x) {
  for (int i = 0; i < kLanes; ++i) p[i] = int8_t(x[i]);
}
RBLN_INLINE void store(Half* p, V x) {
  for (int i = 0; i < kLanes; ++i) p[i].bits = to_minifloat<10, 5>(x[i], kHalfMax);
}

RBLN_INLINE void store_int16(int32_t* p, I x) {
  for (int i = 0; i < kLanes; i += 2) p[i / 2] = (x[i] & 0xffff) | uint32_t(x[i + 1]) << 16;
}

// Quads hold four consecutive weights in each lane: int8 stored plus 128, or narrower codes.
// dot4 adds to each lane of `sum` the dot product of that lane's four weights and four int8 inputs,
// as VNNI's vpdpbusd does. An int8 weight counts as weight + kDotOffset, and a narrower one as
// stored. With kSumsAre16Bit, a lane of `sum` is two int16 halves (see quantize.h); widen_sum adds
// them.
constexpr bool kSumsAre16Bit = false;
constexpr int kDotOffset = 128;
using Quads = I;
RBLN_INLINE Quads load_quads(const uint8_t* p) { return read<I>(p); }
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  for (int bit = 0; bit < 32; bit += 8)
    sum += (weights >> bit & 255) * (inputs << (24 - bit) >> 24);
  return sum;
}
RBLN_INLINE I widen_sum(I sum) { return sum; }

// Adds to each lane of `sum` the dot product of that lane's two int16 in `a` and in `b`.
RBLN_INLINE I dot2(I sum, I a, I b) {
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

}  // namespace
}  // namespace rbln
