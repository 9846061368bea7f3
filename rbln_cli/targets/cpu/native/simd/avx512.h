// AVX-512 with VNNI: 32 registers of 16 lanes. simd/plain.h documents each name.
#pragma once

#ifndef RBLN_EMULATED
// GCC 12 takes the intrinsics' own "undefined" operands for uninitialised variables.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "storage.h"

namespace rbln {
namespace {

constexpr int kLanes = 16;
using V = float __attribute__((vector_size(64)));
using I = int32_t __attribute__((vector_size(64)));

constexpr int kFloatRows = 12, kFloatSums = 24;
constexpr int kIntRows = 6, kIntSums = 12;  // each integer sum has a float sum beside it

constexpr bool kFusedMultiplyAdd = true;
RBLN_INLINE V fma(V a, V b, V c) { return _mm512_fmadd_ps(a, b, c); }
RBLN_INLINE V max(V a, V b) { return _mm512_max_ps(a, b); }
RBLN_INLINE V min(V a, V b) { return _mm512_min_ps(a, b); }

RBLN_INLINE I widen(const int8_t* p) { return I(_mm512_cvtepi8_epi32(read<__m128i>(p))); }
RBLN_INLINE I widen(const Bf16* p) { return I(_mm512_cvtepu16_epi32(read<__m256i>(p))); }
RBLN_INLINE V load(const Half* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
RBLN_INLINE V load(const Fp8* p) {
  const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(p)), 7);
  return _mm512_cvtph_ps(moved & _mm256_set1_epi16(int16_t(0xbf80))) * kFp8OverHalf;
}

RBLN_INLINE void store(int8_t* p, I x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(__m512i(x)));
}
RBLN_INLINE void store(Half* p, V x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

constexpr int kDotOffset = 128;
using Quads = __m512i;
RBLN_INLINE Quads load_quads(const uint8_t* p) { return read<__m512i>(p); }
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
#ifdef RBLN_EMULATED
  return I(_mm512_dpbusd_epi32(__m512i(sum), weights, __m512i(inputs)));
#else
  // Not the intrinsic: GCC copies its accumulator to another register and back around each one.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#endif
}

}  // namespace
}  // namespace rbln
