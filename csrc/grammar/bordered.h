// A small positive definite matrix A with a vector b under it, solved by the sweep operator.
// V is a float, or a pack of as many separate systems.
#pragma once

#include "grammar/block.h"

namespace treeproj::grammar {

inline constexpr Int kMaxFullDimensions = 16;

TP_INLINE constexpr Int triangle(Int size) { return size * (size + 1) / 2; }

template <class V>
class Bordered {
 public:
  // entry(i) gives A's lower triangle row by row, and then b.
  TP_INLINE Bordered(Int size, auto&& entry) : size(size) {
    for (Int i = 0; i < triangle(size) + size; ++i) cells[i] = entry(i);
    at(size, size) = V{};
  }

  // Returns log det A. `solution` and `inverse` need `invert`, which is three times the work.
  TP_APART V sweep(bool invert) {
    V log_determinant{}, product = splat<V>(1.0f), column[kMaxFullDimensions + 1];
    for (Int k = 0; k < size; ++k) {
      const V reciprocal = 1.0f / at(k, k);
      product *= at(k, k);
      if (k % 4 == 3 || k == size - 1) {  // more pivots could leave float32's range
        log_determinant += logarithm(product), product = splat<V>(1.0f);
      }
      const Int first = invert ? 0 : k + 1;
      for (Int i = first; i <= size; ++i) column[i] = i < k ? at(k, i) : at(i, k);
      for (Int i = first; i <= size; ++i) {
        const V scaled = column[i] * reciprocal;
        for (Int j = first; j <= i; ++j) at(i, j) -= scaled * column[j];
      }
      if (!invert) continue;
      for (Int i = 0; i <= size; ++i) (i < k ? at(k, i) : at(i, k)) = column[i] * reciprocal;
      at(k, k) = -reciprocal;
    }
    return log_determinant;
  }

  TP_INLINE V quadratic_form() { return -at(size, size); }  // b . A^-1 b
  TP_INLINE V solution(Int i) { return at(size, i); }       // of A^-1 b

  // body(entry, x x^T, A^-1) over the lower triangle, where x is the solution. An entry off the
  // diagonal stands for two, and is doubled.
  TP_INLINE void each_moment(auto&& body) {
    for (Int i = 0; i < size; ++i) {
      for (Int j = 0; j <= i; ++j) {
        const float copies = j < i ? 2.0f : 1.0f;
        body(triangle(i) + j, copies * solution(i) * solution(j), -copies * at(i, j));
      }
    }
  }

 private:
  TP_INLINE V& at(Int row, Int column) { return cells[triangle(row) + column]; }

  const Int size;
  V cells[triangle(kMaxFullDimensions + 1)];
};

}  // namespace treeproj::grammar
