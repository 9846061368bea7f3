// AVX2 with FMA and F16C, and with AVX-VNNI if RBLN_VNNI: 16 registers of 8 lanes. simd/plain.h
// documents each name.
#pragma once

#include <immintrin.h>

#include "storage.h"

namespace rbln {
namespace {

constexpr int kLanes = 8;
using V = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));

constexpr int kFloatRows = 6, kFloatSums = 12;
#ifdef RBLN_VNNI
constexpr int kInt8Rows = 6, kInt8Sums = 12;  // two instructions a cycle, each five cycles long
#else
constexpr int kInt8Rows = 4, kInt8Sums = 8;
#endif
constexpr int kInt16Rows = 5, kInt16Vectors = 2;

constexpr bool kFusedMultiplyAdd = true;
RBLN_INLINE V fma(V a, V b, V c) { return _mm256_fmadd_ps(a, b, c); }
RBLN_INLINE V max(V a, V b) { return _mm256_max_ps(a, b); }
RBLN_INLINE V min(V a, V b) { return _mm256_min_ps(a, b); }

RBLN_INLINE __m128i load8(const void* p) { return _mm_cvtsi64_si128(read<int64_t>(p)); }
RBLN_INLINE I widen(const int8_t* p) { return I(_mm256_cvtepi8_epi32(load8(p))); }
RBLN_INLINE I widen(const Bf16* p) { return I(_mm256_cvtepu16_epi32(read<__m128i>(p))); }
RBLN_INLINE V load(const Half* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
RBLN_INLINE V load(const Fp8* p) {
  const __m128i as_half = _mm_slli_epi16(_mm_cvtepi8_epi16(load8(p)), 7);
  return _mm256_cvtph_ps(as_half & _mm_set1_epi16(int16_t(0xbf80))) * kFp8OverHalf;
}

RBLN_INLINE void store(int8_t* p, I x) {
  const __m256i wide = __m256i(x);
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(words, words));
}
RBLN_INLINE void store(Half* p, V x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

RBLN_INLINE void store_int16(int32_t* p, I x) {
  write(p, _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)),
                           _mm256_extracti128_si256(__m256i(x), 1)));
}

constexpr int kDotOffset = 128;
using Quads = __m256i;
RBLN_INLINE Quads load_quads(const uint8_t* p) { return read<__m256i>(p); }

#ifdef RBLN_VNNI
// AVX-512 has the same instructions in another encoding, with which `make test-avxvnni` runs these
// kernels on a processor that lacks AVX-VNNI.
#ifdef RBLN_EVEX_VNNI
#define RBLN_ENCODING "%{evex%} "
#else
#define RBLN_ENCODING "%{vex%} "
#endif

constexpr bool kSumsAre16Bit = false;
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  asm(RBLN_ENCODING "vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
  return sum;
}
RBLN_INLINE I widen_sum(I sum) { return sum; }

RBLN_INLINE I dot2(I sum, I a, I b) {
  asm(RBLN_ENCODING "vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
#else
// Widening each product to 32 bits would take a second multiply, and multiplies bound the speed.
constexpr bool kSumsAre16Bit = true;
RBLN_INLINE I dot4(I sum, Quads weights, I inputs) {
  sum = I(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(weights, __m256i(inputs))));
  asm("" : "+x"(sum));  // or GCC regroups the additions and spills their terms
  return sum;
}
RBLN_INLINE I widen_sum(I sum) { return I(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

RBLN_INLINE I dot2(I sum, I a, I b) {
  I product;  // with intrinsics, GCC spills the sums
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
  return sum;
}
#endif

}  // namespace
}  // namespace rbln
