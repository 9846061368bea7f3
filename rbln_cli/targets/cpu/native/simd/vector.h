// Vector arithmetic, written once over the instruction set's header.
#pragma once

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "../kernels.h"
#include RBLN_SIMD

namespace rbln {
namespace {

using U = uint32_t __attribute__((vector_size(sizeof(V))));

constexpr float kInfinity = __builtin_inff();

constexpr int imin(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int imax(int64_t a, int64_t b) { return a > b ? a : b; }

RBLN_INLINE V splat(float x) { return x - V{}; }
RBLN_INLINE I splat(int32_t x) { return x + I{}; }
RBLN_INLINE V abs(V x) { return V(I(x) & 0x7fffffff); }

RBLN_INLINE V load(const float* p) { return read<V>(p); }
RBLN_INLINE V load(const Bf16* p) { return V(widen(p) << 16); }
RBLN_INLINE V load(const int8_t* p) { return __builtin_convertvector(widen(p), V); }
RBLN_INLINE void store(float* p, V x) { std::memcpy(p, &x, sizeof x); }
RBLN_INLINE void store(Fp8* p, V x) {
  for (int i = 0; i < kLanes; ++i) p[i].bits = to_minifloat<3, 4>(x[i], kFp8Max);
}

// Masked load and store, for the tail of a row. `left` floats remain in the row, which may be more
// than a vector or none at all. Missing lanes load as zero.
RBLN_INLINE V load(const float* p, int left) {
  if (left >= kLanes) [[likely]]
    return load(p);
  float lanes[kLanes] = {};
  for (int i = 0; i < left; ++i) lanes[i] = p[i];
  return load(lanes);
}
RBLN_INLINE void store(float* p, V x, int left) {
  if (left >= kLanes) [[likely]]
    return store(p, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < left; ++i) p[i] = lanes[i];
}

template <int... Lane>
constexpr I lane_indices(std::integer_sequence<int, Lane...>) {
  return I{Lane...};
}
constexpr auto kLaneSequence = std::make_integer_sequence<int, kLanes>();
constexpr I kLaneIndex = lane_indices(kLaneSequence);

// Lane i takes the value of lane i ^ Distance.
template <int Distance, int... Lane>
RBLN_INLINE V shuffle_xor(V x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, I{(Lane ^ Distance)...});
#endif
}

// Combines each lane with its partner, at every distance from half a vector down to 1.
template <int Distance = kLanes / 2, class Combine>
RBLN_INLINE V butterfly(V x, Combine combine) {
  x = combine(x, shuffle_xor<Distance>(x, kLaneSequence), Distance);
  if constexpr (Distance > 1) return butterfly<Distance / 2>(x, combine);
  return x;
}

RBLN_INLINE float reduce_sum(V x) {
  return butterfly(x, [](V a, V b, int) { return a + b; })[0];
}
RBLN_INLINE float reduce_max(V x) {
  return butterfly(x, [](V a, V b, int) { return max(a, b); })[0];
}

// Adding this to a float below 2^22 rounds it to an integer, which then sits in the low bits.
constexpr float kRoundMagic = 0x1.8p23f;
constexpr int32_t kRoundMagicBits = 0x4b400000;

// e^x to about one unit in the last place, with x clamped to 80. Below -60 the result is exactly 0,
// so that masked scores get no weight and no slow subnormal reaches a sum.
RBLN_INLINE V exp(V x) {
  const I underflows = x < -60.f;
  x = min(splat(80.f), x);
  const V shifted = fma(x, splat(1.44269504f), splat(kRoundMagic));
  const V n = shifted - kRoundMagic;
  const V r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2
  V series = splat(1.3836846e-3f);  // a minimax fit on [-ln 2 / 2, ln 2 / 2]
  for (float term : {8.3748158e-3f, 4.1668226e-2f, 1.6666420e-1f, 4.9999992e-1f, 1.f, 1.f}) {
    series = fma(series, r, splat(term));
  }
  const V power = V((U(shifted) + 127) << 23);
  return underflows ? V{} : series * power;
}

// x * sigmoid(y)
RBLN_INLINE V mul_sigmoid(V x, V y) { return x / (1.f + exp(-y)); }

RBLN_INLINE V tanh(V x) {
  // Near zero, 2 * sigmoid(2x) - 1 loses digits to cancellation, so a Taylor series is used.
  const V square = x * x;
  const V series = fma(square, fma(square, splat(-17.f / 315), splat(2.f / 15)), splat(-1.f / 3));
  return square < 0.03f ? fma(x * square, series, x) : mul_sigmoid(splat(2.f), x + x) - 1.f;
}

// x * Phi(x), with Abramowitz and Stegun's formula 7.1.26 for erfc (error below 1.5e-7).
RBLN_INLINE V gelu(V x) {
  const V z = abs(x) * 0.70710678f;
  const V t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  V series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  const V tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

RBLN_INLINE V activate(V x, Activation kind) {
  switch (kind) {
    case Activation::none:
      break;
    case Activation::silu:
      return mul_sigmoid(x, x);
    case Activation::gelu_tanh:
      return mul_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case Activation::gelu:
      return gelu(x);
    case Activation::quick_gelu:
      return mul_sigmoid(x, x * 1.702f);
    case Activation::relu:
      return max(V{}, x);
    case Activation::sigmoid:
      return mul_sigmoid(splat(1.f), x);
    case Activation::tanh:
      return tanh(x);
  }
  return x;
}

// Calls body.operator()<kind>(), so that a loop is compiled for each activation and has no branch.
template <Activation Last = Activation::tanh, class Body>
RBLN_INLINE void dispatch_activation(Activation kind, const Body& body) {
  if constexpr (Last != Activation::none) {
    if (kind != Last)
      return dispatch_activation<Activation{static_cast<int>(Last) - 1}>(kind, body);
  }
  body.template operator()<Last>();
}

}  // namespace
}  // namespace rbln
