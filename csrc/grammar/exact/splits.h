// One width of the unpruned chart: sums[c] = sum over splits of left[c] * right[c], and back.
//
// The slots that binary rules read of a span are copied into the order of their components, so
// that the cubic loop reads memory in order.
#pragma once

#include "grammar/exact/chart.h"

namespace treeproj::grammar {

// A component of a binary rule.
struct Component {
  Int rule, parent, row, left_column, right_column;
};

// A value for each component: for when a span is the left child, and the right one.
struct Sides {
  float *left, *right;
};

// A wide span has only the components that can take it: first as a right child, then as a left one.
struct SideTables {
  View<float, 3> words;  // [tokens, 2, components]
  View<float, 2> wide;
};

struct SplitKernel : ChartKernel {
  // Four runs, by which children are wide: the right one, both, the left one, neither.
  Records<Component> components;
  Int right_end, both_end, left_end;
  Int extent;
  View<float, 3> word_sides;
  View<float, 2> wide_sides;
  View<float, 2> sums;       // [wide spans, rows]
  View<float, 2> workspace;  // [sentences, components]
  TP_FIELDS_AFTER(ChartKernel, components, right_end, both_end, left_end, extent, word_sides,
                  wide_sides, sums, workspace)

  void check() const {
    ChartKernel::check();
    require(members() == 1 && extent > 0 && extent < kMaxWords && sums.shape[0] == wide.shape[1] &&
                right_end >= 0 && right_end <= both_end && both_end <= left_end &&
                left_end <= components.size() && fit({word_sides, wide_sides}) &&
                workspace.has_shape(items(), components.size()),
            "the split tables disagree");
  }

  bool fit(const SideTables& tables) const {
    return tables.words.has_shape(tokens(), 2, components.size()) &&
           tables.wide.has_shape(wide.shape[1], Index(both_end) + left_end - right_end);
  }

  void check_indices() const {
    check_spans();
    bool valid = true;
    for (Index c = 0; c < components.size(); ++c) {
      const bool left_wide = c >= right_end && c < left_end;
      valid &= within(components[c].row, 1, sums.shape[1]) &
               within(components[c].parent, 1, potentials.shape[1]) &
               within(components[c].left_column, 1, (left_wide ? wide : words).shape[2]) &
               within(components[c].right_column, 1, (c < both_end ? wide : words).shape[2]);
    }
    require(valid, "a component is out of range");
  }

  TP_INLINE Int exponent(const Children& pair) const {
    return exponents(0, pair.left) + exponents(0, pair.right);
  }

  // The components that this width has.
  TP_INLINE Index active() const { return extent == 1 ? components.size() : left_end; }

  TP_INLINE Sides sides_of(const SideTables& tables, Index span) const {
    if (span < tokens()) return {tables.words.row(span, 0), tables.words.row(span, 1)};
    float* row = tables.wide.row(span - tokens());
    return {row + both_end - right_end, row};
  }
  TP_INLINE Sides inside_of(Index span) const { return sides_of({word_sides, wide_sides}, span); }

  // body(cursor) over the components that can split with a left child of this extent. A lane has
  // the same ones at every split.
  template <class Team>
  TP_BODY void each_at_split(Team& team, Index left, auto&& body) const {
    const Index first = left > 0 ? right_end : 0, end = left == extent - 1 ? active() : both_end;
    const Index shift = first - first % team.lanes();
    team.across(end - shift, [&](auto at) {
      if ((at.index += shift) >= first) body(at);
    });
  }

  // body(value, its column of the chart) over the sides of the spans one narrower than this width.
  template <class Team>
  TP_BODY void each_slot(Team& team, const SideTables& tables, Index span, auto&& body) const {
    const Sides sides = sides_of(tables, span);
    const Index first = extent == 1 ? 0 : right_end;
    team.each(active() - first,
              [&](Index i) { body(sides.left[first + i], components[first + i].left_column); });
    team.each(extent == 1 ? active() : both_end,
              [&](Index c) { body(sides.right[c], components[c].right_column); });
  }
};

struct SplitSums : SplitKernel {
  static constexpr const char* kName = "split_sums";

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const FlushDenormals flush;
    const Index count = lengths(sentence) - extent;
    for (Index start = 0; count > 0 && start <= count; ++start) {
      const Index span = first_spans(sentence, extent - 1) + start;
      const float* row = row_of(0, span);
      each_slot(team, {word_sides, wide_sides}, span,
                [&](float& value, Int column) { value = row[column]; });
    }
    team.sync();
    for (Index start = 0; start < count; ++start) sum_span(team, sentence, start);
  }

 private:
  template <class Team>
  TP_BODY void sum_span(Team& team, Index sentence, Index start) const {
    const Index span = first_spans(sentence, extent) + start;
    float* own = workspace.row(sentence);
    Int common = kNothing;
    for (Index k = 0; k < extent; ++k) {
      common = larger(common, exponent(children(sentence, start, extent, k)));
    }
    team.each(active(), [&](Index c) { own[c] = 0.0f; });
    for (Index k = 0; k < extent; ++k) {
      const Children pair = children(sentence, start, extent, k);
      const float *left = inside_of(pair.left).left, *right = inside_of(pair.right).right;
      const float factor = power_of_two(exponent(pair) - common);
      each_at_split(team, k,
                    [&](auto at) { at.put(own, at(own) + at(left) * factor * at(right)); });
    }
    const float* potential = potentials.row(span);
    team.each(active(), [&](Index c) { own[c] *= potential[components[c].parent]; });
    team.sync();
    const float total = team.sum_across(active(), [&](auto at) { return at(own); });
    const Int shift = exponent_of(total);
    float* out = sums.row(span - tokens());
    const float gain = power_of_two(-shift);
    team.each(active(), [&](Index c) { out[components[c].row] = own[c] * gain; });
    if (team.leader()) exponents(0, span) = total > 0.0f ? common + shift : kNothing;
    team.sync();
  }
};

// Passes `outers`, d log Z / d sums for this width, down to the children, and leaves it in `sums`,
// times the parent's potential. The next narrower spans then have all their outside weight.
struct SplitGradients : SplitKernel {
  static constexpr const char* kName = "split_gradients";

  View<const float, 2> outers;  // [spans of this width, rows]
  Int first_outer;              // the span in its first row
  // These three start as zeros.
  View<float, 2> narrower;  // [spans one word narrower, columns]: their outside weights
  View<float, 3> word_sides_outside;
  View<float, 2> wide_sides_outside;
  View<float, 2> posteriors;  // [spans of this width, rules], over all splits; only its rules
  TP_FIELDS_AFTER(SplitKernel, outers, first_outer, narrower, word_sides_outside,
                  wide_sides_outside, posteriors)

  void check() const {
    SplitKernel::check();
    require(outers.shape[1] == sums.shape[1] &&
                narrower.shape[1] == (extent == 1 ? words : wide).shape[2] && fit(outer_sides()) &&
                posteriors.shape[0] == outers.shape[0],
            "an output has the wrong shape");
  }

  void check_indices() const {
    SplitKernel::check_indices();
    for (Index i = 0; i < items(); ++i) {
      require(lengths(i) <= extent || within(Index(first_spans(i, extent)) - first_outer,
                                             lengths(i) - extent, outers.shape[0]),
              "outers lacks a span");
      require(lengths(i) <= extent || within(Index(first_spans(i, extent - 1)) - first_narrower(),
                                             lengths(i) - extent + 1, narrower.shape[0]),
              "narrower lacks a span");
    }
    for (Index c = 0; c < components.size(); ++c) {
      require(within(components[c].rule, 1, posteriors.shape[1]), "posteriors lacks a rule");
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const FlushDenormals flush;
    const Index count = lengths(sentence) - extent;
    for (Index start = 0; start < count; ++start) pass_down(team, sentence, start);
    for (Index start = 0; count > 0 && start <= count; ++start) {
      const Index span = first_spans(sentence, extent - 1) + start;
      float* row = narrower.row(span - first_narrower());
      each_slot(team, outer_sides(), span, [&](float value, Int column) { row[column] = value; });
    }
  }

 private:
  TP_INLINE SideTables outer_sides() const { return {word_sides_outside, wide_sides_outside}; }

  TP_INLINE Index first_narrower() const { return first_outer - narrower.shape[0]; }

  template <class Team>
  TP_BODY void pass_down(Team& team, Index sentence, Index start) const {
    const Index span = first_spans(sentence, extent) + start;
    const Int own = exponents(0, span);
    const auto factor_of = [&](const Children& pair) {
      return own == kNothing ? 0.0f : power_of_two(exponent(pair) - own);
    };
    const float *outer = outers.row(span - first_outer), *potential = potentials.row(span);
    float *values = sums.row(span - tokens()), *masses = posteriors.row(span - first_outer);
    float* packed = workspace.row(sentence);
    team.each(active(), [&](Index first) {
      const Int rule = components[first].rule;
      if (first > 0 && components[first - 1].rule == rule) return;
      float mass = 0.0f;
      for (Index c = first; c < active() && components[c].rule == rule; ++c) {
        mass += values[components[c].row] * outer[components[c].row];
      }
      masses[rule] = mass;
    });
    team.sync();
    team.each(active(), [&](Index c) {
      const Component component = components[c];
      packed[c] = values[component.row] = outer[component.row] * potential[component.parent];
    });
    for (Index k = 0; k < extent; ++k) {
      const Children pair = children(sentence, start, extent, k);
      const float *left = inside_of(pair.left).left, *right = inside_of(pair.right).right;
      float* to_left = sides_of(outer_sides(), pair.left).left;
      float* to_right = sides_of(outer_sides(), pair.right).right;
      const float factor = factor_of(pair);
      each_at_split(team, k, [&](auto at) {
        const auto share = at(packed) * factor;
        at.put(to_left, at(to_left) + share * at(right));
        at.put(to_right, at(to_right) + share * at(left));
      });
    }
    team.sync();
  }
};

}  // namespace treeproj::grammar
