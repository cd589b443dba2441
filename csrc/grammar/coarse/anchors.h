// The anchored steps of a filled coarse chart whose posterior passes a threshold.
#pragma once

#include "grammar/coarse/chart.h"

namespace treeproj::grammar {

inline constexpr int kCoarseLanes = 128;

// A split whose children are both kept.
struct KeptSplit {
  Int end, left, right;
  float factor;
};

TP_INLINE Index anchoring_floats(Index n) {
  return coarse_pitch(n) + kCoarseLanes * (1 + n * Index(sizeof(KeptSplit) / sizeof(float))) + 16;
}

// Every lane has one, and they agree on `count`. Keys past the capacity are only counted.
template <class Team>
class Anchoring {
 public:
  Index count = 0;

  TP_BODY Anchoring(Team& team, const CoarseChart<Team>& chart, float* memory, Index* keys,
                    Index capacity)
      : chart(chart),
        grammar(chart.grammar),
        n(chart.n),
        peaks(memory),
        lane_counts(reinterpret_cast<Int*>(memory + chart.pitch)),
        splits(reinterpret_cast<KeptSplit*>(lane_counts + kCoarseLanes) + team.lane() * n),
        keys(keys),
        capacity(capacity) {
    team.each_pack(first_span(n, n), [&](auto at) {
      typename Team::Pack peak{};
      for (Int i = 0; i < (at.index < n ? chart.symbols : grammar.wide_symbols); ++i) {
        const Int symbol = grammar.wide_first(i);
        peak = larger(at(chart.top(symbol)) * at(chart.top_outside(symbol)), peak);
        peak = larger(at(chart.base(symbol)) * at(chart.base_outside(symbol)), peak);
      }
      at.put(peaks, peak);
    });
    team.sync();
  }

  // Writes them in order. False if there are, or would likely be, more than `most`.
  TP_BODY bool keep_above(Team& team, float least, Index most) {
    threshold = least, count = 0;
    if (threshold >= 1) return true;
    const Int spans = first_span(n, n);
    Int kept = 0;
    team.each(spans, [&](Index span) { kept += passes(peaks[span]); });
    if (team.sum(kept) - n > most / kAnchorsASpan) return false;
    for (Int first = 0; first < spans && count <= most; first += team.lanes()) {
      const Int span = first + team.lane();
      const bool is_kept = span < spans && passes(peaks[span]);
      Index next = count;
      if constexpr (Team::kGpu) {  // a first pass finds where each lane's keys go
        Int own = 0;
        if (is_kept) each_anchor(span, [&](const Anchor&) { ++own; });
        lane_counts[team.lane()] = own;
        count += team.sum(own);  // which is a barrier too
        for (int lane = 0; lane < team.lane(); ++lane) next += lane_counts[lane];
        team.sync();
      }
      if (is_kept) each_anchor(span, [&](const Anchor& anchor) { write(next++, anchor); });
      if constexpr (!Team::kGpu) count = next;
    }
    return count <= most;
  }

  // For one lane. From the root down, each node takes its heaviest step. Those follow the other
  // keys in no order, and may repeat some.
  TP_BODY void add_a_likely_tree() {
    struct Pending {
      Int start, end, symbol, is_top;
    };
    Pending* pending = reinterpret_cast<Pending*>(splits);  // they are disjoint, so n at most
    pending[0] = {0, n - 1, chart.symbols - 1, true};
    for (Int depth = 1; depth > 0;) {
      const Pending node = pending[--depth];
      const Anchor best = heaviest(node.start, node.end, node.symbol, node.is_top);
      if (best.step < 0) {
        if (node.is_top) pending[depth++] = {node.start, node.end, node.symbol, false};
        continue;
      }
      write(count++, best);
      const Step& step = grammar.steps[best.step];
      if (step.kind == kBinary) {
        pending[depth++] = {node.start, best.split, step.left, true};
        pending[depth++] = {best.split + 1, node.end, step.right, true};
      } else if (step.kind != kLexical) {
        const bool from_root = step.kind == kRoot && node.symbol == chart.symbols - 1;
        pending[depth++] = {node.start, node.end, step.left, from_root};
      }
    }
  }

 private:
  static constexpr Index kAnchorsASpan = 6;

  TP_INLINE bool passes(float posterior) const { return posterior > threshold; }

  TP_INLINE void write(Index at, const Anchor& anchor) const {
    if (at < capacity) keys[at] = anchor.key();
  }

  // With the potentials of the nodes that it builds.
  TP_INLINE float weight_of(Int step, Index span) const {
    const Step& own = grammar.steps[step];
    const float middle = own.kind == kChain ? chart.potential(own.right)[span] : 1.0f;
    const float parent = own.kind == kRoot ? 1.0f : chart.potential(own.parent)[span];
    return grammar.step_weights(step) * middle * parent;
  }

  // Its factor is yet to be set.
  TP_INLINE KeptSplit split_at(Int start, Int end, Int split) const {
    return {split, Int(first_span(n, split - start) + start),
            Int(first_span(n, end - split - 1) + split + 1), 0.0f};
  }

  TP_INLINE float factor_of(const KeptSplit& split, Index span) const {
    const float* scale = chart.scale();
    return exponential(scale[split.left] + scale[split.right] - chart.split_scale()[span]);
  }

  TP_INLINE float children_of(const Step& step, const KeptSplit& split) const {
    return split.factor * chart.top(step.left)[split.left] * chart.top(step.right)[split.right];
  }

  TP_BODY void each_anchor(Int span, auto&& body) const {
    Int extent = 0, kept = 0;
    while (first_span(n, extent + 1) <= span) ++extent;
    const Int start = span - first_span(n, extent), end = start + extent;
    for (Int split = start; split < end; ++split) {
      KeptSplit own = split_at(start, end, split);
      if (!passes(peaks[own.left]) || !passes(peaks[own.right])) continue;
      own.factor = factor_of(own, span) * chart.gain()[span];
      splits[kept++] = own;
    }
    for (Int symbol = 0; symbol < chart.symbols; ++symbol) {
      const float under = chart.base_outside(symbol)[span], over = chart.top_outside(symbol)[span];
      const bool built = passes(chart.base(symbol)[span] * under);
      const bool is_root = symbol == chart.symbols - 1 && extent == n - 1;
      if (!built && !is_root && !passes(chart.top(symbol)[span] * over)) continue;
      const float outer = under * chart.potential(symbol)[span];
      for (Int i = grammar.first_steps(symbol); i < grammar.first_steps(symbol + 1); ++i) {
        const Step& step = grammar.steps[i];
        if (step.kind == kBinary) {
          for (Int k = 0; built && k < kept; ++k) {
            if (passes(outer * grammar.step_weights(i) * children_of(step, splits[k]))) {
              body(Anchor{start, end, i, splits[k].end});
            }
          }
          continue;
        }
        const float weight = weight_of(i, span);
        if (step.kind == kLexical ? built && extent == 0
            : step.kind == kRoot  ? passes(weight * chart.top(step.left)[span] / chart.total)
                                  : passes(over * weight * chart.base(step.left)[span])) {
          body(Anchor{start, end, i, 0});
        }
      }
    }
  }

  // Its step is -1 if there is none, or for a top if the base alone is heaviest.
  TP_BODY Anchor heaviest(Int start, Int end, Int symbol, bool is_top) const {
    const Index span = first_span(n, end - start) + start;
    const Int first = grammar.first_steps(symbol), last = grammar.first_steps(symbol + 1);
    float peak = is_top ? chart.base(symbol)[span] : 0.0f;
    Anchor best{start, end, -1, 0};
    const auto offer = [&](float weight, Int step, Int split) {
      if (weight > peak) peak = weight, best = {start, end, step, split};
    };
    for (Int split = start; split < (is_top ? start : end); ++split) {
      KeptSplit own = split_at(start, end, split);
      own.factor = factor_of(own, span);
      for (Int i = first; own.factor > 0 && i < last; ++i) {
        if (grammar.steps[i].kind != kBinary) continue;
        offer(grammar.step_weights(i) * children_of(grammar.steps[i], own), i, split);
      }
    }
    for (Int i = first; i < last; ++i) {
      const Step& step = grammar.steps[i];
      if (step.kind == kLexical && !is_top && start == end) offer(1.0f, i, 0);
      if (step.kind <= kBinary || !is_top) continue;
      const float* below = step.kind == kRoot ? chart.top(step.left) : chart.base(step.left);
      offer(weight_of(i, span) * below[span], i, 0);
    }
    return best;
  }

  const CoarseChart<Team>& chart;
  const CoarseGrammar& grammar;
  const Int n;
  float* const peaks;  // of each span's posteriors
  Int* const lane_counts;
  KeptSplit* const splits;  // the lane's own
  Index* const keys;
  const Index capacity;
  float threshold = 0.0f;
};

}  // namespace treeproj::grammar
