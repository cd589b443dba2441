// The entries of a meeting's matrix, for each kind of latent tagger.
//   kRows              rows computed together, so that their long chains of arithmetic overlap
//   joined, slope      a column's number from a transition's and an emission's; its derivative
//                      by either, given the other
//   absent             the numbers of a column whose entries are 0
//   rows               a pack of entries of each of the `chosen` rows of an entering edge
//   credit             to_row(number, gradient) and to_column(field, gradient), given a pack of one
//                      row's `entries`, and the gradient by them, `outer`
#pragma once

#include "grammar/bordered.h"
#include "grammar/lattice/meeting.h"

namespace treeproj::grammar {

// A Gaussian is c, p and h, of exp(c + h x - x p x / 2): p is one number, one for each dimension,
// or if Full the lower triangle of a matrix. They add under products, and the integral is
// exp(c + h^2 / 2p) / sqrt(p), once c has taken in sqrt(2 pi).
template <bool Full>
struct MixtureChain : ChainTable<MixtureChain<Full>> {
  using Table = ChainTable<MixtureChain>;
  using Table::components, Table::size, Table::lexical_components;
  static constexpr const char* kName = Full ? "full_mixture_lattice" : "mixture_lattice";
  static constexpr int kRows = Full ? 1 : 4;  // more would spill a GPU's registers
  static constexpr bool kEnters = true;

  Int dimensions;
  TP_FIELDS_AFTER(Table, dimensions)

  void check() const {
    Table::check();
    require(within(dimensions - 1, 1, Full ? kMaxFullDimensions : 256) &&
                (Full ? spread() == triangle(dimensions) : spread() == 1 || spread() == dimensions),
            "dimensions is out of range, or does not fit size");
  }

  // If the sizes are a default tagger's, sets them again, so that the compiler knows them.
  TP_INLINE bool fold_usual_sizes()
    requires(!Full)
  {
    if (components != 4 || lexical_components != 1 || dimensions != 4 || size != 6) return false;
    components = 4, lexical_components = 1, dimensions = 4, size = 6;
    return true;
  }

  template <class V>
  static TP_INLINE V joined(V transition, float emission) {
    return transition + emission;
  }
  static TP_INLINE float slope(float) { return 1.0f; }
  static TP_INLINE float absent(Index number) { return number == 0 ? -kInfinity : 0.0f; }

  template <class V>
  TP_INLINE void rows(const float* entering, const Int (&chosen)[kRows], Columns<V> columns,
                      V (&out)[kRows]) const {
    const float* own[kRows];
    for (int r = 0; r < kRows; ++r) own[r] = entering + chosen[r] * size, out[r] = V{};
    for (Index j = 0; j < lexical_components; ++j, columns.data += size * columns.stride) {
      V values[kRows];
      integrals(own, columns, values);
      for (int r = 0; r < kRows; ++r) out[r] += values[r];
    }
  }

  template <class V>
  TP_INLINE void credit(const float* entering, Int row, Columns<V> columns, V entries, V outer,
                        auto&& to_row, auto&& to_column) const {
    const float* own[1] = {entering + row * size};
    for (Index j = 0; j < lexical_components; ++j, columns.data += size * columns.stride) {
      V value[1] = {entries};
      if (lexical_components > 1) integrals(own, columns, value);
      share_moments(own[0], columns, outer * value[0], [&](Index number, V change) {
        to_row(number, change), to_column(j * size + number, change);
      });
    }
  }

 private:
  TP_INLINE Int spread() const { return size - 1 - dimensions; }

  template <class V>
  TP_INLINE Bordered<V> system(const float* row, Columns<V> columns) const {
    return {dimensions, [&](Int i) { return columns[1 + i] + row[1 + i]; }};
  }

  // share(number, its gradient): each is a moment of the product of the three Gaussians.
  template <class V>
  TP_INLINE void share_moments(const float* row, Columns<V> columns, V posterior,
                               auto&& share) const {
    const Int first_h = 1 + spread();
    share(0, posterior);
    if constexpr (Full) {
      Bordered<V> own = system(row, columns);
      own.sweep(true);
      own.each_moment([&](Int i, V square, V variance) {
        share(1 + i, -0.5f * posterior * (square + variance));
      });
      for (Int i = 0; i < dimensions; ++i) share(first_h + i, posterior * own.solution(i));
    } else {
      for (Int p = 1, h = first_h; p < first_h; ++p) {
        const V variance = 1.0f / (columns[p] + row[p]);
        V squares{};
        for (const Int end = spread() == 1 ? size : h + 1; h < end; ++h) {
          const V mean = (columns[h] + row[h]) * variance;
          share(h, posterior * mean);
          squares += mean * mean + variance;
        }
        share(p, -0.5f * posterior * squares);
      }
    }
  }

  template <class V, int Count>
  TP_INLINE void integrals(const float* (&rows)[Count], Columns<V> columns, V (&out)[Count]) const {
    const auto summed = [&](int r, Index number) { return columns[number] + rows[r][number]; };
    if constexpr (Full) {
      for (int r = 0; r < Count; ++r) {
        Bordered<V> own = system(rows[r], columns);
        const V log_determinant = own.sweep(false);
        out[r] = exponential(summed(r, 0) + 0.5f * (own.quadratic_form() - log_determinant));
      }
    } else if (spread() == 1 && dimensions % 2 == 0 && dimensions <= 8) {  // needs no logarithm
      V squares[Count], variances[Count];
      for (int r = 0; r < Count; ++r) {
        const V first = summed(r, 2), second = summed(r, 3);
        out[r] = variances[r] = 1.0f / summed(r, 1), squares[r] = first * first + second * second;
      }
      for (Index i = 4; i < size; i += 2) {
        for (int r = 0; r < Count; ++r) {
          const V first = summed(r, i), second = summed(r, i + 1);
          squares[r] = squares[r] + first * first + second * second, out[r] *= variances[r];
        }
      }
      for (int r = 0; r < Count; ++r) {
        out[r] *= exponential(summed(r, 0) + 0.5f * variances[r] * squares[r]);
      }
    } else {
      for (int r = 0; r < Count; ++r) out[r] = summed(r, 0);
      // Four dimensions share a division and a logarithm; more could leave float32's range.
      for (Int first = 0; first < dimensions; first += 4) {
        V numerators[Count], denominators[Count];
        for (int r = 0; r < Count; ++r) numerators[r] = V{}, denominators[r] = splat<V>(1.0f);
        for (Int i = first; i < smaller(first + 4, dimensions); ++i) {
          for (int r = 0; r < Count; ++r) {
            const V p = summed(r, spread() == 1 ? 1 : 1 + i), h = summed(r, 1 + spread() + i);
            numerators[r] = numerators[r] * p + h * h * denominators[r];
            denominators[r] *= p;
          }
        }
        for (int r = 0; r < Count; ++r) {
          out[r] += 0.5f * (numerators[r] / denominators[r] - logarithm(denominators[r]));
        }
      }
      for (int r = 0; r < Count; ++r) out[r] = exponential(out[r]);
    }
  }
};

// An edge's components are the subtypes of its second tag, and a column's numbers its entries.
struct SubtypeChain : ChainTable<SubtypeChain> {
  static constexpr const char* kName = "subtype_lattice";
  static constexpr int kRows = 4;
  static constexpr bool kEnters = false;

  void check() const {
    ChainTable::check();
    require(size == components && lexical_components == 1, "size must be the subtypes");
  }

  template <class V>
  static TP_INLINE V joined(V transition, float emission) {
    return transition * emission;
  }
  static TP_INLINE float slope(float other) { return other; }
  static TP_INLINE float absent(Index) { return 0.0f; }

  template <class V>
  TP_INLINE void rows(const float*, const Int (&chosen)[kRows], Columns<V> columns,
                      V (&out)[kRows]) const {
    for (int r = 0; r < kRows; ++r) out[r] = columns[chosen[r]];
  }

  template <class V>
  TP_INLINE void credit(const float*, Int row, Columns<V>, V, V outer, auto&&,
                        auto&& to_column) const {
    to_column(row, outer);
  }
};

}  // namespace treeproj::grammar
