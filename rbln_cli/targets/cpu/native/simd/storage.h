// float16, bfloat16 and fp8 as they are stored, with scalar conversions.
#pragma once

#include <cstdint>
#include <cstring>

#define RBLN_INLINE [[gnu::always_inline]] inline
#define RBLN_UNROLL _Pragma("GCC unroll 64")

namespace rbln {
namespace {

struct Half {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};
struct Fp8 {  // e4m3
  uint8_t bits;
};

constexpr float kHalfMax = 65504.f;
constexpr float kFp8Max = 448.f;

template <class To, class From>
RBLN_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
RBLN_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
RBLN_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Rounds to the nearest float with M mantissa bits, E exponent bits and the usual bias, ties to
// even, and saturates at `max_value`.
template <int M, int E>
RBLN_INLINE uint32_t to_minifloat(float x, float max_value) {
  constexpr int kBias = (1 << (E - 1)) - 1, kDropped = 23 - M;
  const uint32_t sign = bit_cast<uint32_t>(x) >> 31 << (M + E);
  const float magnitude = __builtin_fabsf(x) < max_value ? __builtin_fabsf(x) : max_value;
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  if (bits < uint32_t{128 - kBias} << 23) {
    // Subnormal: adding a number whose last bit is worth one step makes the hardware round.
    constexpr uint32_t kMagic = uint32_t{128 - kBias + kDropped} << 23;
    return sign | (bit_cast<uint32_t>(magnitude + bit_cast<float>(kMagic)) - kMagic);
  }
  const uint32_t rounded = bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  return sign | ((rounded >> kDropped) - ((127 - kBias) << M));
}

RBLN_INLINE float to_float(float x) { return x; }
RBLN_INLINE float to_float(Bf16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
RBLN_INLINE float to_float(Half x) {
  const float magnitude = bit_cast<float>(uint32_t{x.bits & 0x7fffu} << 13) * 0x1p112f;
  return x.bits & 0x8000 ? -magnitude : magnitude;
}

// An e4m3 number's bits, shifted into the fields of a float16, give its value divided by this.
constexpr float kFp8OverHalf = 256.f;

}  // namespace
}  // namespace rbln
