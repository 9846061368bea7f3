// AVX-512, with VNNI if RBLN_VNNI: 32 registers of 16 lanes. simd/plain.h documents each name.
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
constexpr int kInt8Rows = 6, kInt8Sums = 12;  // each integer sum has a float sum beside it
constexpr int kInt16Rows = 12, kInt16Vectors = 2;

constexpr bool kFusedMultiplyAdd = true;
RBLN_INLINE V fma(V a, V b, V c) { return _mm512_fmadd_ps(a, b, c); }
RBLN_INLINE V max(V a, V b) { return _mm512_max_ps(a, b); }
RBLN_INLINE V min(V a, V b) { return _mm512_min_ps(a, b); }

RBLN_INLINE I widen(const int8_t* p) { return I(_mm512_cvtepi8_epi32(read<__m128i>(p))); }
RBLN_INLINE I widen(const Bf16* p) { return I(_mm512_cvtepu16_epi32(read<__m256i>(p))); }
RBLN_INLINE V load(const Half* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
RBLN_INLINE V load(const Fp8* p) {
  const __m256i as_half = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(p)), 7);
  return _mm512_cvtph_ps(as_half & _mm256_set1_epi16(int16_t(0xbf80))) * kFp8OverHalf;
}

RBLN_INLINE void store(int8_t* p, I x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(__m512i(x)));
}
RBLN_INLINE void store(Half* p, V x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

RBLN_INLINE void store_int16(int32_t* p, I x) { write(p, _mm512_cvtepi32_epi16(__m512i(x))); }

#ifndef RBLN_EMULATED
// Inline assembly, because around each intrinsic GCC copies the sum to another register and back.
#define RBLN_ACCUMULATE(instruction, sum, a, b) \
  asm(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define RBLN_MULTIPLY_ADD(multiply, add, sum, a, b) \
  I product;                                        \
  asm(#multiply " %3, %2, %1; " #add " %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b))
#endif

constexpr int kDotOffset = 128;
using Quads = I;
RBLN_INLINE Quads load_quads(const uint8_t* p) { return read<I>(p); }

#ifdef RBLN_VNNI
constexpr bool kSumsAre16Bit = false;
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  RBLN_ACCUMULATE(vpdpbusd, sum, weights, inputs);
  return sum;
}
RBLN_INLINE I widen_sum(I sum) { return sum; }

RBLN_INLINE I dot2(I sum, I a, I b) {
  RBLN_ACCUMULATE(vpdpwssd, sum, a, b);
  return sum;
}
#else
constexpr bool kSumsAre16Bit = true;  // as in avx2.h
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  RBLN_MULTIPLY_ADD(vpmaddubsw, vpaddw, sum, weights, inputs);
  return sum;
}
RBLN_INLINE I widen_sum(I sum) { return I(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }

RBLN_INLINE I dot2(I sum, I a, I b) {
  RBLN_MULTIPLY_ADD(vpmaddwd, vpaddd, sum, a, b);
  return sum;
}
#endif

#ifdef RBLN_BF16_DOT
// Adds to each lane of `sum` the dot product of that lane's two bfloat16 in `a` and in `b`.
RBLN_INLINE V dot_bf16(V sum, I a, I b) {
  RBLN_ACCUMULATE(vdpbf16ps, sum, a, b);
  return sum;
}
#endif

}  // namespace
}  // namespace rbln
