// The plain PCFG that prunes, as sums that each have one owner. grammar/rules/pcfg.py writes it.
#pragma once

#include "grammar/tables.h"

namespace treeproj::grammar {

// The children that some binary rules share. One that is not wide covers one word only.
struct ChildPair {
  Int left, right, left_wide, right_wide;
};

struct CoarseGrammar {
  // Pairs come in groups of this many that are alike in which children are wide.
  static constexpr int kGroup = 4;

  // Runs of weighted arcs, for each symbol. A last kind, kParentsOfPair, is for each pair.
  enum Arcs : Int {
    kPairs,      // of the symbol's binary rules, but for the next
    kWordPairs,  // those with no wide child
    kUnaryChildren,
    kUnaryParents,
    kLeftOfWide,  // the pairs whose left child it is, and whose right one is wide
    kLeftOfWord,
    kRightOfWide,
    kRightOfWord,
    kParentsOfPair
  };

  Records<Step> steps;
  View<const float, 1> step_weights;
  View<const Int, 1> first_steps;  // [symbols + 1]
  View<const Int, 1> wide_first;   // the symbols, of which `wide_symbols` are wide
  Int wide_symbols;
  Records<ChildPair> pairs;  // those with no wide child last, from `wide_pairs` on
  Int wide_pairs;
  View<const Int, 1> first_arcs, arcs;
  View<const float, 1> arc_weights;
  TP_FIELDS(steps, step_weights, first_steps, wide_first, wide_symbols, pairs, wide_pairs,
            first_arcs, arcs, arc_weights)

  TP_INLINE Index symbols() const { return wide_first.shape[0]; }
  TP_INLINE Index run_of(Arcs kind, Index owner) const { return kind * symbols() + owner; }

  // The sum of the run's weights times their rows of `values`.
  template <class V>
  TP_INLINE V summed(Arcs kind, Index owner, const float* values, Index pitch) const {
    V sum{};
    const Index run = run_of(kind, owner);
    for (Index i = first_arcs(run); i < first_arcs(run + 1); ++i) {
      sum += arc_weights(i) * load<V>(values + arcs(i) * pitch);
    }
    return sum;
  }

  void check() const {
    require(symbols() > 0 && step_weights.has_shape(steps.size()) &&
                first_steps.has_shape(symbols() + 1) && within(0, wide_symbols, symbols()) &&
                within(0, wide_pairs, pairs.size()) && wide_pairs % kGroup == 0 &&
                pairs.size() % kGroup == 0 && arc_weights.has_shape(arcs.shape[0]) &&
                first_arcs.has_shape(run_of(kParentsOfPair, pairs.size()) + 1),
            "the grammar's tables disagree");
  }

  void check_indices() const {
    check_steps(steps, symbols());
    const auto symbol = [&](Int index) { return within(index, 1, symbols()); };
    bool valid = true;
    for (Index i = 0; i < symbols(); ++i) {
      const Index first = first_steps(i), count = first_steps(i + 1) - first;
      valid &= symbol(wide_first(i)) && within(first, count, steps.size());
    }
    for (Index i = 0; i < pairs.size(); ++i) {
      valid &= symbol(pairs[i].left) && symbol(pairs[i].right);
    }
    for (Index run = 0; run + 1 < first_arcs.shape[0]; ++run) {
      const Index first = first_arcs(run), kind = run / symbols();
      require(within(first, first_arcs(run + 1) - first, arcs.shape[0]), "a run is out of range");
      const bool to_symbols =
          kind == kUnaryChildren || kind == kUnaryParents || kind >= kParentsOfPair;
      for (Index i = first; i < first_arcs(run + 1); ++i) {
        valid &= within(arcs(i), 1, to_symbols ? symbols() : pairs.size());
      }
    }
    require(valid, "a symbol, a pair or an arc is out of range");
  }
};

}  // namespace treeproj::grammar
