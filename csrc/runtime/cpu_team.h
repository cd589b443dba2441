// The Team on a CPU: one lane that works on SIMD packs. gpu_team.h has the same interface.
#pragma once

#include "runtime/math.h"

namespace treeproj::TP_ISA {

class Team {
 public:
#if defined(__AVX512F__)
  static constexpr int kPack = 16;
#elif defined(__AVX2__)
  static constexpr int kPack = 8;
#else
  static constexpr int kPack = 4;
#endif
  static constexpr bool kGpu = false;
  typedef float Pack __attribute__((vector_size(4 * kPack)));

  explicit Team(void* scratch) : scratch_(scratch) {}

  static constexpr int lane() { return 0; }
  static constexpr int lanes() { return 1; }
  static constexpr bool leader() { return true; }

  // Makes each lane's writes visible to the others. Every lane must reach it.
  void sync() {}

  template <class T>
  T* scratch() const {
    return static_cast<T*>(scratch_);
  }

  // Reductions over the lanes. Every lane must call them, and every lane gets the result.
  template <class T>
  T sum(T value) {
    return value;
  }
  template <class T>
  T max(T value) {
    return value;
  }
  template <class T>
  T min(T value) {
    return value;
  }

  // body(i) for i in [0, count), shared among the lanes.
  template <class Body>
  void each(Index count, Body&& body) {
    for (Index i = 0; i < count; ++i) body(i);
  }

  // body(cursor) over whole packs, so up to kMaxPack - 1 places past `count`.
  template <class Body>
  void each_pack(Index count, Body&& body) {
    for (Index i = 0; i < count; i += kPack) body(Cursor<Pack>{i});
  }

  // body(cursor) over exactly [0, count): packs, then single floats.
  template <class Body>
  void across(Index count, Body&& body) {
    Index i = 0;
    for (; i + kPack <= count; i += kPack) body(Cursor<Pack>{i});
    for (; i < count; ++i) body(Cursor<float>{i});
  }

  // The sum of term(cursor) over [0, count), for every lane.
  template <class Term>
  float sum_across(Index count, Term&& term) {
    Pack even{}, odd{};
    Index i = 0;
    for (; i + 2 * kPack <= count; i += 2 * kPack) {
      even += term(Cursor<Pack>{i});
      odd += term(Cursor<Pack>{i + kPack});
    }
    for (; i + kPack <= count; i += kPack) even += term(Cursor<Pack>{i});
    float total = total_of(even + odd);
    for (; i < count; ++i) total += term(Cursor<float>{i});
    return total;
  }

  // A dot product computed by the calling lane alone.
  template <class Stored>
  TP_INLINE float dot(const Stored* a, const Stored* b, Index count) {
    return sum_across(count, [&](auto at) { return at(a) * at(b); });
  }

  // Those of several vectors with one, which is read once.
  template <class Stored, int Rows>
  TP_INLINE void dots(const Stored* (&each)[Rows], const Stored* b, Index count,
                      float (&totals)[Rows]) {
    Pack sums[Rows] = {};
    Index i = 0;
    for (; i + kPack <= count; i += kPack) {
      const Pack shared = load<Pack>(b + i);
      for (int row = 0; row < Rows; ++row) sums[row] += load<Pack>(each[row] + i) * shared;
    }
    for (int row = 0; row < Rows; ++row) totals[row] = total_of(sums[row]);
    for (; i < count; ++i) {
      for (int row = 0; row < Rows; ++row) {
        totals[row] += load<float>(each[row] + i) * load<float>(b + i);
      }
    }
  }

  // The sum of a pack's floats.
  template <class V>
  static TP_INLINE float total_of(V pack) {
    if constexpr (sizeof(V) == 4 * sizeof(float)) {
      return (pack[0] + pack[2]) + (pack[1] + pack[3]);
    } else {
      typedef float Half __attribute__((vector_size(sizeof(V) / 2)));
      Half halves[2];
      std::memcpy(halves, &pack, sizeof pack);
      return total_of(halves[0] + halves[1]);
    }
  }

  static TP_INLINE float largest_of(Pack pack) {
    float found = pack[0];
    for (int i = 1; i < kPack; ++i) found = larger(found, pack[i]);
    return found;
  }

 private:
  void* scratch_;
};

}  // namespace treeproj::TP_ISA
