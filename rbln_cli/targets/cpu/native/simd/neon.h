// NEON with the dot product: 32 registers of 4 lanes. simd/plain.h documents each name.
#pragma once

#include <arm_neon.h>

#include "storage.h"

namespace rbln {
namespace {

constexpr int kLanes = 4;
using V = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));

constexpr int kFloatRows = 6, kFloatSums = 24;
constexpr int kInt8Rows = 4, kInt8Sums = 16;
constexpr int kInt16Rows = 4, kInt16Vectors = 4;

constexpr bool kFusedMultiplyAdd = true;
RBLN_INLINE V fma(V a, V b, V c) { return vfmaq_f32(c, a, b); }
RBLN_INLINE V max(V a, V b) { return vmaxq_f32(a, b); }
RBLN_INLINE V min(V a, V b) { return vminq_f32(a, b); }

RBLN_INLINE int16x4_t widen_bytes(const void* p) {
  return vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(read<int32_t>(p)))));
}
RBLN_INLINE I widen(const int8_t* p) { return vmovl_s16(widen_bytes(p)); }
RBLN_INLINE I widen(const Bf16* p) { return I(vmovl_u16(read<uint16x4_t>(p))); }
RBLN_INLINE V load(const Half* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
RBLN_INLINE V load(const Fp8* p) {
  const int16x4_t as_half = vand_s16(vshl_n_s16(widen_bytes(p), 7), vdup_n_s16(int16_t(0xbf80)));
  return V(vcvt_f32_f16(float16x4_t(as_half))) * kFp8OverHalf;
}

RBLN_INLINE void store(int8_t* p, I x) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
  std::memcpy(p, &bytes, 4);
}
RBLN_INLINE void store(Half* p, V x) { write(p, vcvt_f16_f32(x)); }
RBLN_INLINE void store_int16(int32_t* p, I x) { write(p, vmovn_s32(x)); }

constexpr bool kSumsAre16Bit = false;
constexpr int kDotOffset = 0;  // sdot takes signed weights, so load_quads removes the offset
using Quads = int8x16_t;
RBLN_INLINE Quads load_quads(const uint8_t* p) {
  return Quads(veorq_u8(vld1q_u8(p), vdupq_n_u8(128)));
}
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  return vdotq_s32(sum, weights, int8x16_t(inputs));
}
RBLN_INLINE I widen_sum(I sum) { return sum; }

RBLN_INLINE I dot2(I sum, I a, I b) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sum + I(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

}  // namespace
}  // namespace rbln
