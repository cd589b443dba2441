// One width of the unpruned chart: sums[c] = sum over splits of left[c] * right[c], and back.
//
// Only a rule with two wide children has more than one split. The slots of those rules are
// copied side by side into `pairs`, so that the cubic loop reads memory in order.
#pragma once

#include "grammar/exact/chart.h"

namespace treeproj::grammar {

// A component of a binary rule.
struct Component {
  Int rule, parent, row, left_column, right_column;
};

struct SplitKernel : ChartKernel {
  // Four runs, by which children are wide: both, the right one, the left one, neither.
  Records<Component> components;
  Int both_end, right_end, left_end;
  Int extent;
  View<float, 3> pairs;  // [spans, 2, both_end]
  View<float, 2> sums;   // [wide spans, rows]
  TP_FIELDS_AFTER(ChartKernel, components, both_end, right_end, left_end, extent, pairs, sums)

  void check() const {
    ChartKernel::check();
    require(members() == 1 && extent > 0 && extent < kMaxWords && sums.shape[0] == wide.shape[1] &&
                both_end >= 0 && both_end <= right_end && right_end <= left_end &&
                left_end <= components.size() && pairs.has_shape(spans(), 2, both_end),
            "the split tables disagree");
  }

  void check_indices() const {
    check_spans();
    bool valid = true;
    for (Index c = 0; c < components.size(); ++c) {
      const bool left_wide = c < both_end || (c >= right_end && c < left_end);
      valid &= within(components[c].row, 1, sums.shape[1]) &
               within(components[c].parent, 1, potentials.shape[1]) &
               within(components[c].left_column, 1, (left_wide ? wide : words).shape[2]) &
               within(components[c].right_column, 1, (c < right_end ? wide : words).shape[2]);
    }
    require(valid, "a component is out of range");
  }

  TP_INLINE Int exponent(const Children& pair) const {
    return exponents(0, pair.left) + exponents(0, pair.right);
  }

  // The components that this width has.
  TP_INLINE Index active() const { return extent == 1 ? components.size() : left_end; }

  // body(first, last, left extent) for each run of components with one split.
  template <class Body>
  TP_BODY void each_run(Body&& body) const {
    body(both_end, right_end, 0);
    body(right_end, active(), extent - 1);
  }
};

struct SplitSums : SplitKernel {
  static constexpr const char* kName = "split_sums";

  View<float, 2> workspace;  // [sentences, components]
  TP_FIELDS_AFTER(SplitKernel, workspace)

  void check() const {
    SplitKernel::check();
    require(workspace.has_shape(items(), components.size()), "workspace has the wrong shape");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const FlushDenormals flush;
    const Index count = lengths(sentence) - extent;
    for (Index start = 0; count > 0 && start <= count; ++start) {
      const Index span = first_spans(sentence, extent - 1) + start;
      const float* row = row_of(0, span);
      float *left = pairs.row(span, 0), *right = pairs.row(span, 1);
      team.each(both_end, [&](Index c) {
        left[c] = row[components[c].left_column], right[c] = row[components[c].right_column];
      });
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
    for (Index k = 0; k < extent; ++k) {
      const Children pair = children(sentence, start, extent, k);
      const float *left = pairs.row(pair.left, 0), *right = pairs.row(pair.right, 1);
      const float factor = power_of_two(exponent(pair) - common);
      team.across(both_end, [&](auto at) {
        const auto product = at(left) * factor * at(right);
        at.put(own, k ? at(own) + product : product);
      });
    }
    each_run([&](Index first, Index last, Index k) {
      const Children pair = children(sentence, start, extent, k);
      const float *left = row_of(0, pair.left), *right = row_of(0, pair.right);
      const float factor = power_of_two(exponent(pair) - common);
      team.each(last - first, [&](Index i) {
        const Component component = components[first + i];
        own[first + i] = left[component.left_column] * factor * right[component.right_column];
      });
    });
    team.sync();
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
  View<float, 2> workspace;     // [sentences, both_end]
  // These start as zeros.
  View<float, 2> words_outside, wide_outside;
  View<float, 3> pairs_outside;
  View<float, 2> posteriors;  // [spans of this width, rules], over all splits
  TP_FIELDS_AFTER(SplitKernel, outers, first_outer, workspace, words_outside, wide_outside,
                  pairs_outside, posteriors)

  void check() const {
    SplitKernel::check();
    require(outers.shape[1] == sums.shape[1] && workspace.has_shape(items(), both_end) &&
                words_outside.has_shape(tokens(), words.shape[2]) &&
                wide_outside.has_shape(wide.shape[1], wide.shape[2]) &&
                pairs_outside.has_shape(spans(), 2, both_end) &&
                posteriors.shape[0] == outers.shape[0],
            "an output has the wrong shape");
  }

  void check_indices() const {
    SplitKernel::check_indices();
    for (Index i = 0; i < items(); ++i) {
      require(lengths(i) <= extent || within(Index(first_spans(i, extent)) - first_outer,
                                             lengths(i) - extent, outers.shape[0]),
              "outers lacks a span");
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
      const float *left = pairs_outside.row(span, 0), *right = pairs_outside.row(span, 1);
      float* row = outside_of(span);
      team.each(both_end, [&](Index c) {
        row[components[c].left_column] = left[c], row[components[c].right_column] = right[c];
      });
    }
  }

 private:
  TP_INLINE float* outside_of(Index span) const {
    return span < tokens() ? words_outside.row(span) : wide_outside.row(span - tokens());
  }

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
      values[component.row] = outer[component.row] * potential[component.parent];
      if (c < both_end) packed[c] = values[component.row];
    });
    team.sync();
    for (Index k = 0; k < extent; ++k) {
      const Children pair = children(sentence, start, extent, k);
      const float *left = pairs.row(pair.left, 0), *right = pairs.row(pair.right, 1);
      float *to_left = pairs_outside.row(pair.left, 0),
            *to_right = pairs_outside.row(pair.right, 1);
      const float factor = factor_of(pair);
      team.across(both_end, [&](auto at) {
        const auto share = at(packed) * factor;
        at.put(to_left, at(to_left) + share * at(right));
        at.put(to_right, at(to_right) + share * at(left));
      });
    }
    each_run([&](Index first, Index last, Index k) {
      const Children pair = children(sentence, start, extent, k);
      const float *left = row_of(0, pair.left), *right = row_of(0, pair.right);
      float *to_left = outside_of(pair.left), *to_right = outside_of(pair.right);
      const float factor = factor_of(pair);
      team.each(last - first, [&](Index i) {
        const Component component = components[first + i];
        const float share = values[component.row] * factor;
        to_left[component.left_column] += share * right[component.right_column];
        to_right[component.right_column] += share * left[component.left_column];
      });
    });
    team.sync();
  }
};

}  // namespace treeproj::grammar
