// Eight floats, the unit in which mixture components are stored and multiplied.
#pragma once

#include <type_traits>

#include "runtime/kernel.h"
#include "runtime/math.h"

namespace treeproj::grammar {

using Int = std::int32_t;

inline constexpr int kBlock = 8;

TP_INLINE constexpr Int blocks_of(Int components) { return (components + kBlock - 1) / kBlock; }

// No kernel has atomics: one lane owns each sum, so its order is fixed. On a GPU, a lane with
// nothing to add keeps off, since blocks may overlap where they hold zeros.
template <class Team, class V>
TP_INLINE void accumulate(float* to, V value) {
  if constexpr (Team::kGpu) {
    if (value == 0.0f) return;
  }
  store(to, load<V>(to) + value);
}

template <class Team, bool Wide = (Team::kPack > kBlock)>
struct BlockPart {
  using Type = typename Team::Pack;
};

#ifndef __CUDACC__
template <class Team>
struct BlockPart<Team, true> {
  typedef float Type __attribute__((vector_size(4 * kBlock)));
};
#endif

template <class Team>
struct Block {
  using Part = typename BlockPart<Team>::Type;
  static constexpr int kStep = sizeof(Part) / sizeof(float), kParts = kBlock / kStep;
  Part parts[kParts] = {};

  static TP_INLINE Block from(const float* source) {
    Block block;
    for (int i = 0; i < kParts; ++i) block.parts[i] = load<Part>(source + i * kStep);
    return block;
  }

  TP_INLINE void put(float* to) const {
    for (int i = 0; i < kParts; ++i) store(to + i * kStep, parts[i]);
  }

  TP_INLINE void add_to(float* to) const {
    for (int i = 0; i < kParts; ++i) accumulate<Team>(to + i * kStep, parts[i]);
  }

  TP_INLINE void operator+=(const Block& other) {
    for (int i = 0; i < kParts; ++i) parts[i] += other.parts[i];
  }

  TP_INLINE Block operator*(const Block& other) const {
    Block product;
    for (int i = 0; i < kParts; ++i) product.parts[i] = parts[i] * other.parts[i];
    return product;
  }

  TP_INLINE Block operator*(float factor) const {
    Block product;
    for (int i = 0; i < kParts; ++i) product.parts[i] = parts[i] * factor;
    return product;
  }

  TP_INLINE float total() const {
    Part sum = parts[0];
    for (int i = 1; i < kParts; ++i) sum += parts[i];
    return Team::total_of(sum);
  }
};

// The exponent of a weight of zero.
inline constexpr Int kNothing = -(1 << 24);

// 2^exponent, and 0 below the normal range.
TP_INLINE float power_of_two(Int exponent) {
  const Int bits = (larger(smaller(exponent, 127), -127) + 127) << 23;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

TP_INLINE Int exponent_of(float positive) {
  Int bits;
  memcpy(&bits, &positive, sizeof bits);
  return (bits >> 23) - 127;
}

// Products of small weights reach the denormal range, where x86 arithmetic is many times slower.
class FlushDenormals {
 public:
#if defined(__SSE2__) && !defined(__CUDACC__)
  TP_INLINE FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  TP_INLINE ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  TP_INLINE FlushDenormals() {}
#endif
};

// A table of records, one a row of an int32 tensor.
template <class Record, class T = const Int>
struct Records : View<T, 2> {
  using Entry = std::conditional_t<std::is_const_v<T>, const Record, Record>;

  TP_INLINE Index size() const { return this->shape[0]; }
  TP_INLINE Entry* at(Index first) const { return reinterpret_cast<Entry*>(this->data) + first; }
  TP_INLINE Entry& operator[](Index index) const { return *at(index); }

  bool well_formed() const {
    constexpr Index kFields = sizeof(Record) / sizeof(Int);
    return this->shape[1] == kFields && (size() <= 1 || this->stride[0] == kFields);
  }
};

}  // namespace treeproj::grammar
