// How two transitions and an emission meet at a token, for each kind of latent tagger.
// `rows` adds eight entries of rows k and on (the last row again, once there are no more).
// `credit` passes the gradient of one row's entries, `outer`, to the table.
#pragma once

#include "grammar/bordered.h"
#include "grammar/lattice/pass.h"

namespace treeproj::grammar {

// A Gaussian is 1 + 2d numbers: c, then h and p for each dimension, of exp(c + h x - p x^2 / 2).
// They add under products, and the integral is exp(c + h^2 / 2p) / sqrt(p), once c has taken in
// sqrt(2 pi). After the start weights, the table holds
//   [tags, tags, components, 1 + 2d]  the transitions' Gaussians over their second tag
//   [tags, tags, 1 + 2d, width]       those over their first, with the weight in c
//   [emissions, lexical_components, 1 + 2d]
// A Full one has c, the lower triangle of a matrix p, and then h.
template <bool Full>
struct MixtureChain : ChainTable {
  static constexpr const char* kName = Full ? "full_mixture_lattice" : "mixture_lattice";
  static constexpr int kRows = Full ? 1 : ChainTable::kRows;  // more would spill a GPU's registers

  Int dimensions, lexical_components;
  bool spherical;  // every dimension has the same p
  TP_FIELDS_AFTER(ChainTable, dimensions, lexical_components, spherical)

  void check() const {
    ChainTable::check();
    require(within(dimensions - 1, 1, Full ? kMaxFullDimensions : 256) &&
                within(lexical_components - 1, 1, 64),
            "dimensions or lexical_components is out of range");
  }

  Index emissions() const {
    return (table.shape[0] - first_emission()) / (lexical_components * size());
  }

  template <class Team>
  TP_INLINE void rows(const Triple& triple, Index k, Index c, Block<Team> (&out)[kRows]) const {
    using Eight = Block<Team>;
    Index shifts[kRows];
    for (int i = 0; i < kRows; ++i) shifts[i] = smaller<Index>(i, components - 1 - k) * size();
    for (Index j = 0; j < lexical_components; ++j) {
      for (int part = 0; part < Eight::kParts; ++part) {
        typename Eight::Part values[kRows];
        integrals(places(triple, k, c + part * Eight::kStep, j), shifts, values);
        for (int i = 0; i < kRows; ++i) out[i].parts[part] += values[i];
      }
    }
  }

  template <class Team>
  TP_INLINE void credit(const Triple& triple, Index k, Index c, const Block<Team>& outer,
                        float* gradient) const {
    using Part = typename Block<Team>::Part;
    for (Index j = 0; j < lexical_components; ++j) {
      for (int part = 0; part < Block<Team>::kParts; ++part) {
        const Places at = places(triple, k, c + part * Block<Team>::kStep, j);
        const auto share = [&](Index field, Part change) {
          accumulate<Team>(gradient + at.out + field * width(), change);
          const float total = Team::total_of(change);
          accumulate<Team>(gradient + at.in + field, total);
          accumulate<Team>(gradient + at.emission + field, total);
        };
        share_moments(at, outer.parts[part], share);
      }
    }
  }

 private:
  struct Places {
    Index in, out, emission;
  };

  TP_INLINE Index size() const {
    return 1 + dimensions + (Full ? triangle(dimensions) : dimensions);
  }
  TP_INLINE Index first_out() const { return tags * width() + pairs() * components * size(); }
  TP_INLINE Index first_emission() const { return first_out() + pairs() * size() * width(); }

  TP_INLINE Places places(const Triple& triple, Index k, Index c, Index j) const {
    return {tags * width() + (Index(triple.before * tags + triple.tag) * components + k) * size(),
            first_out() + Index(triple.tag * tags + triple.after) * size() * width() + c,
            first_emission() + (Index(triple.emission) * lexical_components + j) * size()};
  }

  template <class V>
  TP_INLINE V summed(const Places& at, Index field, Index shift = 0) const {
    const V shared =
        load<V>(table.data + at.out + field * width()) + table.data[at.emission + field];
    return shared + table.data[at.in + shift + field];
  }

  template <class V>
  TP_INLINE Bordered<V> system(const Places& at, Index shift) const {
    return {dimensions, [&](Int i) { return summed<V>(at, 1 + i, shift); }};
  }

  template <class V>
  TP_INLINE V integral(const Places& at, Index shift, Bordered<V>& own, bool invert) const {
    const V log_determinant = own.sweep(invert);
    return exponential(summed<V>(at, 0, shift) + 0.5f * (own.quadratic_form() - log_determinant));
  }

  // share(field, its gradient): each is a moment of the product of the three Gaussians.
  template <class V>
    requires Full
  TP_INLINE void share_moments(const Places& at, V outer, auto&& share) const {
    Bordered<V> own = system<V>(at, 0);
    const V posterior = outer * integral(at, 0, own, true);
    share(0, posterior);
    own.each_moment([&](Int i, V square, V variance) {
      share(1 + i, -0.5f * posterior * (square + variance));
    });
    for (Int i = 0; i < dimensions; ++i) {
      share(1 + triangle(dimensions) + i, posterior * own.solution(i));
    }
  }

  template <class V>
    requires(!Full)
  TP_INLINE void share_moments(const Places& at, V outer, auto&& share) const {
    V value[1];
    integrals(at, {0}, value);
    const V posterior = outer * value[0];
    share(0, posterior);
    for (Index i = 1; i < size(); i += 2) {
      const V variance = 1.0f / summed<V>(at, i + 1), mean = summed<V>(at, i) * variance;
      share(i, posterior * mean);
      share(i + 1, -0.5f * posterior * (mean * mean + variance));
    }
  }

  template <class V, int Count>
    requires Full
  TP_INLINE void integrals(const Places& at, const Index (&shifts)[Count], V (&out)[Count]) const {
    for (int r = 0; r < Count; ++r) {
      Bordered<V> own = system<V>(at, shifts[r]);
      out[r] = integral(at, shifts[r], own, false);
    }
  }

  // Four dimensions share a division and a logarithm; more could leave float32's range.
  template <class V, int Count>
    requires(!Full)
  TP_INLINE void integrals(const Places& at, const Index (&shifts)[Count], V (&out)[Count]) const {
    for (int r = 0; r < Count; ++r) out[r] = summed<V>(at, 0, shifts[r]);
    if (spherical && dimensions % 2 == 0 && dimensions <= 8) {  // needs no logarithm
      V squares[Count] = {};
      for (Index i = 1; i < size(); i += 2) {
        for (int r = 0; r < Count; ++r) {
          const V h = summed<V>(at, i, shifts[r]);
          squares[r] += h * h;
        }
      }
      for (int r = 0; r < Count; ++r) {
        const V variance = 1.0f / summed<V>(at, 2, shifts[r]);
        V factor = variance;
        for (Int i = 2; i < dimensions; i += 2) factor *= variance;
        out[r] = factor * exponential(out[r] + 0.5f * squares[r] * variance);
      }
      return;
    }
    for (Index first = 1; first < size(); first += 8) {
      V numerators[Count] = {}, denominators[Count];
      for (int r = 0; r < Count; ++r) denominators[r] = splat<V>(1.0f);
      for (Index i = first; i < smaller(first + 8, size()); i += 2) {
        for (int r = 0; r < Count; ++r) {
          const V h = summed<V>(at, i, shifts[r]), p = summed<V>(at, i + 1, shifts[r]);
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
};

// An edge's components are the subtypes of its second tag. After the start weights, the table holds
// [tags, tags, subtypes, width] transitions, then [emissions, subtypes].
struct SubtypeChain : ChainTable {
  static constexpr const char* kName = "subtype_lattice";

  Index emissions() const { return (table.shape[0] - first_emission()) / components; }

  template <class Team>
  TP_INLINE void rows(const Triple& triple, Index k, Index c, Block<Team> (&out)[kRows]) const {
    for (int i = 0; i < kRows; ++i) {
      const Index row = smaller<Index>(k + i, components - 1);
      out[i] = Block<Team>::from(table.data + transition(triple, row) + c) *
               table(emission(triple, row));
    }
  }

  template <class Team>
  TP_INLINE void credit(const Triple& triple, Index k, Index c, const Block<Team>& outer,
                        float* gradient) const {
    const Index at = transition(triple, k) + c;
    (outer * table(emission(triple, k))).add_to(gradient + at);
    accumulate<Team>(gradient + emission(triple, k),
                     (outer * Block<Team>::from(table.data + at)).total());
  }

 private:
  TP_INLINE Index first_emission() const { return (tags + pairs() * components) * width(); }

  TP_INLINE Index transition(const Triple& triple, Index k) const {
    return (tags + Index(triple.tag * tags + triple.after) * components + k) * width();
  }

  TP_INLINE Index emission(const Triple& triple, Index k) const {
    return first_emission() + Index(triple.emission) * components + k;
  }
};

}  // namespace treeproj::grammar
