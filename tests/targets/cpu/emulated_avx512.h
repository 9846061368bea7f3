// AVX-512 for a machine with AVX2: SIMDe's, and from two halves what SIMDe lacks.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace {

struct Halves {
  __m256i low, high;
};
inline __m512i join(__m256i low, __m256i high) {
  return __builtin_bit_cast(__m512i, Halves{low, high});
}
inline __m128i low(__m256i x) { return _mm256_castsi256_si128(x); }
inline __m128i high(__m256i x) { return _mm256_extracti128_si256(x, 1); }

inline __m256i to_halves(__m512 x) {
  const auto [a, b] = __builtin_bit_cast(Halves, x);
  return _mm256_set_m128i(_mm256_cvtps_ph(__m256(b), 0), _mm256_cvtps_ph(__m256(a), 0));
}

template <class I>
I vpdpbusd(I sum, I a, I b) {
  return I(simde_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
template <class I>
I vpdpwssd(I sum, I a, I b) {
  return sum + I(simde_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
// The odd numbers' product is added first, as in Intel's pseudocode.
template <class V, class I>
V vdpbf16ps(V sum, I a, I b) {
  return sum + V(a & ~0xffff) * V(b & ~0xffff) + V(a << 16) * V(b << 16);
}

}  // namespace

#define RBLN_ACCUMULATE(instruction, sum, a, b) sum = instruction(sum, a, b)
#define RBLN_MULTIPLY_ADD(multiply, add, sum, a, b) \
  sum = I(add(__m512i(sum), multiply(__m512i(a), __m512i(b))))
#define vpmaddubsw simde_mm512_maddubs_epi16
#define vpmaddwd simde_mm512_madd_epi16
#undef _mm512_madd_epi16  // SIMDe 0.7.4's alias takes a mask
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define vpaddw simde_mm512_add_epi16
#define vpaddd simde_mm512_add_epi32
#define _mm512_cvtepi32_epi16(x) __m256i(__builtin_convertvector(__v16si(x), __v16hi))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) to_halves(x)
#define _mm512_cvtph_ps(x) \
  __m512(join(__m256i(_mm256_cvtph_ps(low(x))), __m256i(_mm256_cvtph_ps(high(x)))))
#define _mm512_cvtepu16_epi32(x) join(_mm256_cvtepu16_epi32(low(x)), _mm256_cvtepu16_epi32(high(x)))
#define _mm512_cvtepi8_epi32(x) \
  join(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtepi32_epi8(x) __m128i(__builtin_convertvector(__v16si(x), __v16qi))
// SIMDe's rounds the product too.
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps(a, b, c)                                             \
  [](__m512 x, __m512 y, __m512 z) {                                         \
    for (int i = 0; i < 16; ++i) z[i] = __builtin_fmaf(x[i], y[i], z[i]);    \
    return z;                                                                \
  }(a, b, c)
