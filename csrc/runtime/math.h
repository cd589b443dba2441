// Arithmetic that reads the same for a float and for a SIMD pack of floats.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "runtime/view.h"

#if defined(__SSE2__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

namespace treeproj {

template <class V>
TP_INLINE V splat(float value) {
  return value - V{};
}

template <class V>
TP_INLINE V load(const float* from) {
  if constexpr (sizeof(V) == sizeof(float)) {
    return *from;
  } else {
    typedef V Unaligned __attribute__((aligned(4)));
    return *reinterpret_cast<const Unaligned*>(from);
  }
}

template <class V>
TP_INLINE void store(float* to, V value) {
  if constexpr (sizeof(V) == sizeof(float)) {
    *to = value;
  } else {
    typedef V Unaligned __attribute__((aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = value;
  }
}

template <class V>
TP_INLINE V load(const Bf16* from) {
  V value;
  std::uint32_t bits[sizeof(V) / 4];
  for (unsigned i = 0; i < sizeof(V) / 4; ++i) bits[i] = std::uint32_t{from[i].bits} << 16;
  std::memcpy(&value, bits, sizeof value);
  return value;
}

// Rounds to the nearest, and to even on ties. NaN stays NaN.
template <class V>
TP_INLINE void store(Bf16* to, V value) {
  std::uint32_t bits[sizeof(V) / 4];
  std::memcpy(bits, &value, sizeof value);
  for (unsigned i = 0; i < sizeof(V) / 4; ++i) {
    const std::uint32_t rounded = bits[i] + 0x7fff + (bits[i] >> 16 & 1);
    to[i].bits = (bits[i] & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded >> 16;
  }
}

// Both return `b` when either is NaN, as x86 does. GCC would still compare and blend two packs.
#if defined(__SSE2__) && !defined(__CUDACC__)
#define TP_EXTREME_OF_PACKS(name)                                     \
  if constexpr (requires { a[0]; }) {                                 \
    if constexpr (std::is_same_v<decltype(+a[0]), float>) {           \
      if constexpr (sizeof(V) == 16) return _mm_##name##_ps(a, b);    \
      if constexpr (sizeof(V) == 32) return _mm256_##name##_ps(a, b); \
    }                                                                 \
  }
#else
#define TP_EXTREME_OF_PACKS(name)
#endif

template <class V>
TP_INLINE V larger(V a, V b) {
  TP_EXTREME_OF_PACKS(max)
  return a > b ? a : b;
}

template <class V>
TP_INLINE V smaller(V a, V b) {
  TP_EXTREME_OF_PACKS(min)
  return a < b ? a : b;
}

// A position in a row, from which one V is read or written.
template <class V>
struct Cursor {
  using Value = V;
  Index index;
  template <class Stored>
  TP_INLINE V operator()(const Stored* row) const {
    return load<V>(row + index);
  }
  template <class Stored>
  TP_INLINE void put(Stored* row, V value) const {
    store(row + index, value);
  }
};

TP_INLINE float exponential(float x) { return ::expf(x); }
TP_INLINE float logarithm(float x) { return ::logf(x); }
TP_INLINE float normal_cdf(float x) { return 0.5f * ::erfcf(-0.70710678f * x); }

#ifndef __CUDACC__
// Relative error 3e-7. Exactly 0 below -87, so -inf gives 0 and no denormal appears.
template <class V>
TP_INLINE V exponential(V x) {
  using Bits = decltype(x < x);
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23 leaves the integer in the low bits
  const V bounded = smaller(splat<V>(88.0f), larger(splat<V>(-87.0f), x));
  const V shifted = bounded * 1.44269504f + kRounder;
  const V power = shifted - kRounder;
  const V r = bounded - power * 0.693145752f - power * 1.42860677e-6f, square = r * r;
  // A minimax polynomial, in pairs of terms that do not wait for each other.
  const V high = (r * 0.00829030621f + 0.0418979761f) * square + (r * 0.166676366f + 0.499991492f);
  const V series = high * square + (r * 0.999999707f + 1.0f);
  const V scale = (V)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? V{} : series * scale;
}

// For normal positive numbers, and 0, which gives -inf.
template <class V>
TP_INLINE V logarithm(V x) {
  using Bits = decltype(x < x);
  constexpr int kRootHalf = 0x3f3504f3;
  const Bits offset = (Bits)x - kRootHalf;
  const V mantissa = (V)((offset & 0x7fffff) + kRootHalf);
  const V s = (mantissa - 1.0f) / (mantissa + 1.0f);
  const V z = s * s;
  const V atanh = s * ((((z * (1.0f / 9) + 1.0f / 7) * z + 0.2f) * z + 1.0f / 3) * z + 1.0f);
  const V result = __builtin_convertvector(offset >> 23, V) * 0.693147181f + 2.0f * atanh;
  return x == 0.0f ? splat<V>(-kInfinity) : result;
}

// Abramowitz and Stegun 7.1.26: absolute error under 1e-7.
template <class V>
TP_INLINE V normal_cdf(V x) {
  const V t = 1.0f / (larger(x, -x) * (0.3275911f * 0.70710678f) + 1.0f);
  V series = t * 1.061405429f - 1.453152027f;
  series = series * t + 1.421413741f;
  series = series * t - 0.284496736f;
  series = series * t + 0.254829592f;
  const V tail = 0.5f * series * t * exponential(x * x * -0.5f);
  return x < 0.0f ? tail : 1.0f - tail;
}
#endif

}  // namespace treeproj
