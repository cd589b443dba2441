// Inside-outside with a plain PCFG, and the anchored steps whose posterior reaches a threshold.
// Charts are [symbol, span], so a SIMD pack holds neighbouring spans of one width.
#pragma once

#include <algorithm>
#include <vector>

#include "grammar/tables.h"

namespace treeproj::grammar {

// Binary rules that share their children. A child that is not wide covers one word only.
struct ChildPair {
  Int left, right, left_wide, right_wide, first_link, links;
};

// A weighted arc to `parent`: a pair's rule, or the unary rule from `child`.
struct Link {
  Int parent, child;
};

struct Prune : Kernel {
  static constexpr const char* kName = "prune";
  static constexpr int kLanes = 0;

  Records<Step> steps;
  View<const float, 1> step_weights;
  Records<ChildPair> pairs;
  Records<Link> links;  // the unary ones first
  View<const float, 1> link_weights;
  Int unary_links;
  View<const float, 2> lexical;          // [tokens, symbols]
  Optional<const float, 3> span_scores;  // [sentences, words, words], added to log weights
  // [spans, symbols], by first word and then last: added to the log weight of each such node.
  Optional<const float, 2> potentials;
  View<const Index, 1> tokens, spans, capacities;  // [sentences + 1] offsets; the last of anchors
  Int longest;
  float threshold;
  Int limit;  // of anchors a word, to which a threshold above 0 is raised; 0 is none
  View<Index, 1> anchors;
  View<Index, 1> counts;  // may exceed the capacity; the anchors past it are not written
  View<float, 1> log_inside;
  TP_FIELDS(steps, step_weights, pairs, links, link_weights, unary_links, lexical, span_scores,
            potentials, tokens, spans, capacities, longest, threshold, limit, anchors, counts,
            log_inside)

  Index items() const { return counts.shape[0]; }
  Index symbols() const { return lexical.shape[1]; }
  Index scratch_bytes() const { return 4 * chart_floats(longest); }

  void check() const {
    require(step_weights.has_shape(steps.size()) && link_weights.has_shape(links.size()) &&
                within(0, unary_links, links.size()) && symbols() > 0,
            "the grammar's tables disagree");
    require(!potentials || potentials.shape[1] == symbols(), "potentials must be [spans, symbols]");
    require(tokens.has_shape(items() + 1) && spans.has_shape(items() + 1) &&
                capacities.has_shape(items() + 1) && log_inside.has_shape(items()) &&
                within(0, longest, kMaxWords),
            "the batch's tables disagree");
    require(!span_scores || span_scores.has_shape(items(), longest, longest),
            "span_scores must be [sentences, words, words]");
  }

  void check_indices() const {
    check_steps(steps, symbols());
    const auto symbol = [&](Int index) { return within(index, 1, symbols()); };
    for (Index i = 0; i < links.size(); ++i) {
      require(symbol(links[i].parent) && symbol(links[i].child), "a link is out of range");
    }
    for (Index i = 0; i < pairs.size(); ++i) {
      require(symbol(pairs[i].left) && symbol(pairs[i].right) &&
                  within(pairs[i].first_link, pairs[i].links, links.size()),
              "a pair is out of range");
    }
    for (Index i = 0; i < items(); ++i) {
      require(tokens(i) >= 0 && tokens(i + 1) > tokens(i) && tokens(i + 1) <= lexical.shape[0] &&
                  tokens(i + 1) - tokens(i) <= longest && capacities(i) >= 0 &&
                  capacities(i + 1) >= capacities(i) && capacities(i + 1) <= anchors.shape[0],
              "a sentence is out of range");
      const Index n = tokens(i + 1) - tokens(i);
      require(!potentials || within(spans(i), first_span(n, n), potentials.shape[0]),
              "a sentence lacks its potentials");
    }
  }

  template <class Team>
  void run(Team& team, Index sentence) const {
    const FlushDenormals flush;
    const Index n = tokens(sentence + 1) - tokens(sentence);
    Chart<Team> chart(*this, sentence, n, team.template scratch<float>());
    for (Index extent = 0; extent < n; ++extent) {
      for (Index start = 0; start < n - extent; start += Team::kPack) chart.inside(extent, start);
    }
    counts(sentence) = 0;
    if (!chart.finish_inside()) return;
    for (Index extent = n - 1; extent >= 0; --extent) {
      for (Index start = 0; start < n - extent; start += Team::kPack) chart.outside(extent, start);
    }
    chart.extract();
  }

 private:
  // An odd number of cache lines, so that the symbols' rows fall in different cache sets.
  static Index pitch_of(Index n) { return round_up(first_span(n, n) + kMaxPack, 32) + 16; }
  Index chart_floats(Index n) const {
    return (5 * symbols() + 3) * pitch_of(n) + (3 * symbols() + n) * kMaxPack;
  }

  // A span's weights are stored divided by exp(scale), a whole number that adds without rounding.
  // `base` is before the unary chains, `top` after them; outside weights are d log Z / d stored.
  template <class Team>
  class Chart {
   public:
    using Pack = typename Team::Pack;

    Chart(const Prune& kernel, Index sentence, Index words, float* memory)
        : k(kernel), sentence(sentence), n(words), symbols(k.symbols()), pitch(pitch_of(n)) {
      std::memset(memory, 0, 4 * k.chart_floats(n));
      base = memory, top = base + symbols * pitch;
      base_outside = top + symbols * pitch, top_outside = base_outside + symbols * pitch;
      potential = top_outside + symbols * pitch;
      scale = potential + symbols * pitch, split_scale = scale + pitch;
      gain = split_scale + pitch;
      sums = reinterpret_cast<Pack*>(gain + pitch);
      once = sums + symbols, twice = once + symbols, factors = twice + symbols;
      read_potentials();
    }

    void inside(Index extent, Index start) {
      const Index at = first_span(n, extent) + start;
      const Index live = smaller<Index>(Team::kPack, n - extent - start);
      Pack peak_scale{}, bias = splat<Pack>(kEmpty);
      for (Index i = 0; i < live; ++i) {
        bias[i] = k.span_scores ? k.span_scores(sentence, start + i, start + i + extent) : 0.0f;
      }
      for (Index symbol = 0; symbol < symbols; ++symbol) sums[symbol] = Pack{};
      if (extent == 0) {
        for (Index i = 0; i < live; ++i) {
          const float* weights = k.lexical.row(k.tokens(sentence) + start + i);
          for (Index symbol = 0; symbol < symbols; ++symbol) sums[symbol][i] = weights[symbol];
        }
      } else {
        peak_scale = splat<Pack>(2 * kEmpty);
        for (Index left = 0; left < extent; ++left) {
          peak_scale = larger(peak_scale, children_scale(extent, start, left));
        }
        set_factors(extent, start, peak_scale);
        combine(extent, start);
      }
      Pack peak{};
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        peak = larger(peak, sums[symbol] *= potential_of(symbol, at));
      }
      const auto filled = (peak > 1e-35f) & (bias > kEmpty);
      const Pack shift = (logarithm(peak) + bias + kRounder) - kRounder;
      const Pack multiplier = filled ? exponential(bias - shift) : Pack{};
      store(scale + at, filled ? peak_scale + shift : splat<Pack>(kEmpty));
      store(split_scale + at, peak_scale);
      store(gain + at, multiplier);
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        store(base + symbol * pitch + at, sums[symbol] *= multiplier);
      }
      apply_unary_rules(&Link::child, &Link::parent, sums, once);
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        once[symbol] = sums[symbol] + once[symbol] * potential_of(symbol, at);
      }
      apply_unary_rules(&Link::child, &Link::parent, once, twice);
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        store(top + symbol * pitch + at, sums[symbol] + twice[symbol] * potential_of(symbol, at));
      }
    }

    // Applies the root rules. False if the sentence has no parse.
    bool finish_inside() {
      const Index whole = first_span(n, n - 1);
      const auto each_root = [&](auto&& body) {
        for (Index i = k.steps.size() - 1; i >= 0 && k.steps[i].kind == kRoot; --i) {
          body(k.steps[i].left * pitch + whole, k.step_weights(i));
        }
      };
      each_root([&](Index at, float weight) { total += weight * top[at]; });
      k.log_inside(sentence) = logarithm(total) + scale[whole];
      if (!(total > 0.0f)) return false;
      each_root([&](Index at, float weight) { top_outside[at] += weight / total; });
      return true;
    }

    void outside(Index extent, Index start) {
      const Index at = first_span(n, extent) + start;
      Pack live{};  // the lanes past the last span of this width lie on the next width
      for (Index i = 0; i < smaller<Index>(Team::kPack, n - extent - start); ++i) live[i] = 1.0f;
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        sums[symbol] = load<Pack>(top_outside + symbol * pitch + at) * live;
        twice[symbol] = sums[symbol] * potential_of(symbol, at);
      }
      apply_unary_rules(&Link::parent, &Link::child, twice, once);
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        sums[symbol] += once[symbol];
        once[symbol] *= potential_of(symbol, at);
      }
      apply_unary_rules(&Link::parent, &Link::child, once, twice);
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        accumulate<Team>(base_outside + symbol * pitch + at, sums[symbol] += twice[symbol]);
        sums[symbol] *= load<Pack>(gain + at) * potential_of(symbol, at);
      }
      if (extent == 0) return;
      set_factors(extent, start, load<Pack>(split_scale + at));
      each_pair(extent, [&](const ChildPair& pair, Index first, Index last) {
        Pack outer{};
        for (Index i = pair.first_link; i < pair.first_link + pair.links; ++i) {
          outer += k.link_weights(i) * sums[k.links[i].parent];
        }
        for (Index left = first; left <= last; ++left) {
          const Index a = pair.left * pitch + start + left_span[left];
          const Index b = pair.right * pitch + start + right_span[left];
          const Pack share = outer * factors[left];
          accumulate<Team>(top_outside + a, share * load<Pack>(top + b));
          accumulate<Team>(top_outside + b, share * load<Pack>(top + a));
        }
      });
    }

    void extract() {
      first_step.assign(symbols + 1, 0);
      for (Index i = 0; i < k.steps.size(); ++i) ++first_step[k.steps[i].parent + 1];
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        first_step[symbol + 1] += first_step[symbol];
      }
      const bool is_bounded = k.limit > 0 && k.threshold > 0;
      const Index most = is_bounded ? Index(k.limit) * larger(n, kShortSentence) : INT64_MAX;
      for (threshold = k.threshold; !extract_up_to(most);) threshold *= 3;
      // What is left of very many even trees may hold no whole one, and to try again is slow.
      if (is_bounded && (threshold > k.threshold || n > kLongSentence)) add_a_likely_tree();
      k.counts(sentence) = count;
    }

   private:
    static constexpr float kEmpty = -1e6f, kRounder = 12582912.0f;
    static constexpr Index kShortSentence = 20, kLongSentence = 128, kAnchorsASpan = 6;

    struct Split {
      Int end;
      Index left, right;
      float factor;
    };

    void read_potentials() {
      for (Index start = 0, row = k.spans(sentence); k.potentials && start < n; ++start) {
        for (Index extent = 0; extent < n - start; ++extent, ++row) {
          const float* from = k.potentials.row(row);
          float* to = potential + first_span(n, extent) + start;
          for (Index symbol = 0; symbol < symbols; ++symbol) to[symbol * pitch] = from[symbol];
        }
      }
      for (Index i = 0; i < symbols * pitch; i += Team::kPack) {
        store(potential + i, exponential(load<Pack>(potential + i)));
      }
    }

    TP_INLINE Pack potential_of(Index symbol, Index span) const {
      return load<Pack>(potential + symbol * pitch + span);
    }

    TP_INLINE void apply_unary_rules(Int Link::* from, Int Link::* to, const Pack* in,
                                     Pack* out) const {
      for (Index symbol = 0; symbol < symbols; ++symbol) out[symbol] = Pack{};
      for (Index i = 0; i < k.unary_links; ++i) {
        out[k.links[i].*to] += k.link_weights(i) * in[k.links[i].*from];
      }
    }

    // With the potentials of the nodes that it builds.
    float weight_of(Int step, Index span) const {
      const Step& own = k.steps[step];
      const float middle = own.kind == kChain ? potential[own.right * pitch + span] : 1.0f;
      const float parent = own.kind == kRoot ? 1.0f : potential[own.parent * pitch + span];
      return k.step_weights(step) * middle * parent;
    }

    bool passes(float posterior) const { return posterior > threshold; }

    bool extract_up_to(Index most) {
      const Index spans = first_span(n, n);
      kept.assign(spans * symbols, 0);
      span_kept.assign(spans, 0);
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        for (Index span = 0; span < spans; ++span) {
          const Index at = symbol * pitch + span;
          if (passes(top[at] * top_outside[at]))
            kept[span * symbols + symbol] = span_kept[span] = 1;
          if (passes(base[at] * base_outside[at])) span_kept[span] = 1;
        }
      }
      count = 0;
      if (threshold >= 1) return true;
      if (std::count(span_kept.begin(), span_kept.end(), 1) - n > most / kAnchorsASpan)
        return false;
      for (Int extent = 0; extent < n; ++extent) {
        for (Int start = 0; start < n - extent; ++start) {
          if (span_kept[first_span(n, extent) + start]) extract_span(start, start + extent);
          if (count > most) return false;
        }
      }
      return true;
    }

    // From the root down, each node takes its heaviest step.
    void add_a_likely_tree() {
      struct Node {
        Int start, end, symbol;
        bool is_top;
      };
      std::vector<Node> pending{{0, Int(n - 1), Int(symbols - 1), true}};
      while (!pending.empty()) {
        const auto [start, end, symbol, is_top] = pending.back();
        pending.pop_back();
        const Index span = first_span(n, end - start) + start;
        float peak = is_top ? base[symbol * pitch + span] : 0.0f;
        Anchor best{start, end, -1, 0};
        const auto offer = [&](float weight, Int step, Int split) {
          if (weight > peak) peak = weight, best = {start, end, step, split};
        };
        for (Int split = start; split < (is_top ? start : end); ++split) {
          const Index left = first_span(n, split - start) + start;
          const Index right = first_span(n, end - split - 1) + split + 1;
          const float factor = exponential(scale[left] + scale[right] - split_scale[span]);
          for (Int i = first_step[symbol]; factor > 0 && i < first_step[symbol + 1]; ++i) {
            const Step& step = k.steps[i];
            if (step.kind != kBinary) continue;
            const float below = top[step.left * pitch + left] * top[step.right * pitch + right];
            offer(k.step_weights(i) * factor * below, i, split);
          }
        }
        for (Int i = first_step[symbol]; i < first_step[symbol + 1]; ++i) {
          const Step& step = k.steps[i];
          if (step.kind == kLexical && !is_top && start == end) offer(1.0f, i, 0);
          if (step.kind > kBinary && is_top) {
            offer(weight_of(i, span) * (step.kind == kRoot ? top : base)[step.left * pitch + span],
                  i, 0);
          }
        }
        if (best.step < 0) {
          if (is_top) pending.push_back({start, end, symbol, false});
          continue;
        }
        emit(best);
        const Step& step = k.steps[best.step];
        if (step.kind == kBinary) {
          pending.push_back({start, best.split, step.left, true});
          pending.push_back({best.split + 1, end, step.right, true});
        } else if (step.kind != kLexical) {
          pending.push_back({start, end, step.left, step.kind == kRoot && step.left != symbol});
        }
      }
      if (count > k.capacities(sentence + 1) - k.capacities(sentence)) return;
      Index* first = k.anchors.data + k.capacities(sentence);
      std::sort(first, first + count);
      count = std::unique(first, first + count) - first;
    }

    Pack children_scale(Index extent, Index start, Index left) {
      left_span[left] = first_span(n, left);
      right_span[left] = first_span(n, extent - 1 - left) + left + 1;
      return load<Pack>(scale + start + left_span[left]) +
             load<Pack>(scale + start + right_span[left]);
    }

    void set_factors(Index extent, Index start, Pack peak_scale) {
      for (Index left = 0; left < extent; ++left) {
        factors[left] =
            exponential(smaller(children_scale(extent, start, left) - peak_scale, Pack{}));
      }
    }

    // body(pair, first, last), with the extents that its left child can have.
    template <class Body>
    TP_INLINE void each_pair(Index extent, Body&& body) const {
      for (Index i = 0; i < k.pairs.size(); ++i) {
        const ChildPair pair = k.pairs[i];
        const Index first = pair.right_wide ? 0 : extent - 1;
        const Index last = pair.left_wide ? extent - 1 : 0;
        if (first <= last) body(pair, first, last);
      }
    }

    void combine(Index extent, Index start) {
      each_pair(extent, [&](const ChildPair& pair, Index first, Index last) {
        const float* lefts = top + pair.left * pitch + start;
        const float* rights = top + pair.right * pitch + start;
        Pack sum{};
        for (Index left = first; left <= last; ++left) {
          sum += factors[left] * load<Pack>(lefts + left_span[left]) *
                 load<Pack>(rights + right_span[left]);
        }
        for (Index i = pair.first_link; i < pair.first_link + pair.links; ++i) {
          sums[k.links[i].parent] += k.link_weights(i) * sum;
        }
      });
    }

    void extract_span(Int start, Int end) {
      const Index span = first_span(n, end - start) + start;
      splits.clear();
      as_left.assign(symbols, 0), as_right.assign(symbols, 0);
      for (Int split = start; split < end; ++split) {
        const Index left = first_span(n, split - start) + start;
        const Index right = first_span(n, end - split - 1) + split + 1;
        if (!span_kept[left] || !span_kept[right]) continue;
        const float factor = exponential(scale[left] + scale[right] - split_scale[span]);
        splits.push_back({split, left, right, factor * gain[span]});
        unite(as_left.data(), &kept[left * symbols], symbols);
        unite(as_right.data(), &kept[right * symbols], symbols);
      }
      for (Index symbol = 0; symbol < symbols; ++symbol) {
        const Index at = symbol * pitch + span;
        const bool built = passes(base[at] * base_outside[at]);
        const bool is_root = symbol == symbols - 1 && end - start == n - 1;
        if (!built && !kept[span * symbols + symbol] && !is_root) continue;
        for (Int i = first_step[symbol]; i < first_step[symbol + 1]; ++i) {
          const Step& step = k.steps[i];
          if (step.kind == kBinary && !(built & as_left[step.left] & as_right[step.right]))
            continue;
          const float weight = weight_of(i, span);
          if (step.kind == kBinary) {
            const float *lefts = top + step.left * pitch, *rights = top + step.right * pitch;
            for (const Split& split : splits) {
              const float inner = split.factor * lefts[split.left] * rights[split.right];
              if (passes(base_outside[at] * weight * inner)) emit({start, end, i, split.end});
            }
          } else {
            const Index child = step.left * pitch + span;
            const bool keep = step.kind == kLexical ? built && start == end
                              : step.kind == kRoot ? passes(weight * top[child] / total)
                                                   : passes(top_outside[at] * weight * base[child]);
            if (keep) emit({start, end, i, 0});
          }
        }
      }
    }

    static void unite(std::uint8_t* __restrict into, const std::uint8_t* from, Index size) {
      for (Index i = 0; i < size; ++i) into[i] |= from[i];
    }

    void emit(const Anchor& anchor) {
      const Index at = k.capacities(sentence) + count++;
      if (at < k.capacities(sentence + 1)) k.anchors(at) = anchor.key();
    }

    const Prune& k;
    const Index sentence, n, symbols, pitch;
    float *base, *top, *base_outside, *top_outside, *potential, *scale, *split_scale, *gain;
    Pack *sums, *once, *twice, *factors;
    Index left_span[kMaxWords], right_span[kMaxWords];
    float total = 0, threshold = 0;
    Index count = 0;
    std::vector<std::uint8_t> kept, span_kept, as_left, as_right;
    std::vector<Int> first_step;
    std::vector<Split> splits;
  };
};

}  // namespace treeproj::grammar
