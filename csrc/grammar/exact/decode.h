// Max-rule-product over every anchored rule of unpruned charts, one for each member of a product.
// A rule's posterior over all splits bounds that of each split, so few need computing.
#pragma once

#include "grammar/exact/chart.h"

namespace treeproj::grammar {

// Rows and columns count over the whole overlap table. A child that is not wide covers one word.
struct ChartRule {
  Int components, row, left_column, right_column, left_wide, right_wide;
};

struct ChartDecode : ChartKernel {
  static constexpr const char* kName = "chart_decode";

  struct Choice {
    Int step, split;
  };

  // A step's rules index `rules`: the binary ones first. A unary or root rule's row is its place
  // among the unary or the root components.
  Records<Step> steps;
  Records<ChartRule> rules;
  View<const Int, 1> first_steps;  // [symbols + 1]
  View<const float, 3> outers;     // [members, wide spans, rows]: d log Z / d sums
  View<const float, 2> bounds;     // [wide spans, binary rules]: multiplied posteriors
  View<const float, 2> lexical;    // [tokens, symbols]: summed log posteriors
  View<const float, 3> roots;      // [members, sentences, root components]: posteriors
  // [members, spans, unary components]: what a unary rule reads from below, and its outside times
  // its parent's potential.
  View<const float, 3> unary_inside, unary_outside;
  View<const float, 3> unary_table;  // [members, inner component, outer component]
  View<float, 3> best;               // workspace [spans, 2, symbols + 1]; the last bounds the rest
  Records<Choice, Int> choices;      // workspace: one for each entry of `best`
  Records<Node, Int> nodes;
  View<Int, 1> counts;
  View<float, 1> scores;
  TP_FIELDS_AFTER(ChartKernel, steps, rules, first_steps, outers, bounds, lexical, roots,
                  unary_inside, unary_outside, unary_table, best, choices, nodes, counts, scores)

  TP_INLINE Index symbols() const { return lexical.shape[1]; }
  Index scratch_bytes() const { return sizeof(Node) * (kMaxWords + 1); }

  void check() const {
    ChartKernel::check();
    const Index unary = unary_table.shape[1];
    require(symbols() > 0 && potentials.shape[1] == symbols() &&
                first_steps.has_shape(symbols() + 1) &&
                outers.has_shape(members(), wide.shape[1], outers.shape[2]) &&
                bounds.shape[0] == wide.shape[1] && lexical.shape[0] == tokens() &&
                roots.has_shape(members(), items(), roots.shape[2]) &&
                unary_inside.has_shape(members(), spans(), unary) &&
                unary_outside.has_shape(members(), spans(), unary) &&
                unary_table.has_shape(members(), unary, unary),
            "the posteriors' tables disagree");
    require(best.has_shape(spans(), 2, symbols() + 1) &&
                choices.size() == spans() * 2 * (symbols() + 1) &&
                nodes.size() == tokens() * kNodesPerWord && counts.has_shape(items()) &&
                scores.has_shape(items()),
            "an output has the wrong shape");
  }

  void check_indices() const {
    check_spans();
    check_steps(steps, symbols());
    const auto check_components = [&](Int rule, Index size) {
      require(
          within(rule, 1, rules.size()) && within(rules[rule].row, rules[rule].components, size),
          "a rule is out of range");
    };
    for (Index symbol = 0; symbol < symbols(); ++symbol) {
      const Index first = first_steps(symbol);
      require(within(first, first_steps(symbol + 1) - first, steps.size()), "a step is missing");
    }
    for (Index i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      if (step.kind == kBinary) {
        require(within(step.rule, 1, smaller(rules.size(), bounds.shape[1])), "a bound is missing");
        check_rule(rules[step.rule], outers.shape[2]);
      } else if (step.kind != kLexical) {
        check_components(step.rule, step.kind == kRoot ? roots.shape[2] : unary_table.shape[1]);
      }
      if (step.kind == kChain) check_components(step.inner_rule, unary_table.shape[1]);
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const FlushDenormals flush;
    Node* stack = team.template scratch<Node>();
    // No factor is above 1, so every part of a tree scores at least as much as the whole. A tree
    // that is found above a floor is therefore the best, though nothing below it was looked at.
    for (float floor = -(3.0f + 0.3f * lengths(sentence)) * members();; floor *= 3) {
      fill(team, sentence, floor);
      if (team.leader()) trace(sentence, floor, stack);
      team.sync();
      const bool done = scores(sentence) > floor || floor < -1e6f * members();
      team.sync();
      if (done) return;
    }
  }

 private:
  template <class Team>
  TP_BODY void fill(Team& team, Index sentence, float floor) const {
    const Index n = lengths(sentence), inner_symbols = symbols() - 1;
    for (Index extent = 0; extent < n; ++extent) {
      const Index first = first_spans(sentence, extent), cells = (n - extent) * inner_symbols;
      team.each(n - extent, [&](Index start) {
        float& ceiling = best(first + start, kBase, symbols()) = -kInfinity;
        for (Index left = 0; left < extent; ++left) {
          const Children pair = children(sentence, start, extent, left);
          ceiling =
              larger(ceiling, best(pair.left, kTop, symbols()) + best(pair.right, kTop, symbols()));
        }
      });
      team.sync();
      team.each(cells, [&](Index i) {
        choose_base(sentence, i / inner_symbols, extent, i % inner_symbols, floor);
      });
      team.sync();
      team.each(cells,
                [&](Index i) { choose_top(first + i / inner_symbols, i % inner_symbols, floor); });
      team.sync();
      team.each(n - extent, [&](Index start) {
        float* top = best.row(first + start, kTop);
        top[symbols()] = -kInfinity;
        for (Index i = 0; i < inner_symbols; ++i) top[symbols()] = larger(top[i], top[symbols()]);
      });
      team.sync();
    }
  }

  static constexpr float kTiny = 1e-37f;
  enum Layer { kBase, kTop };

  void check_rule(const ChartRule& rule, Index rows) const {
    const Index size = rule.components;
    require(rule.components > 0 && within(rule.row, size, rows) &&
                within(rule.left_column, size, (rule.left_wide ? wide : words).shape[2]) &&
                within(rule.right_column, size, (rule.right_wide ? wide : words).shape[2]),
            "a rule is out of range");
  }

  static TP_INLINE float log_of(float posterior) { return logarithm(larger(posterior, kTiny)); }

  static TP_INLINE float dot(const float* a, const float* b, Int count) {
    float total = 0.0f;
    for (Int i = 0; i < count; ++i) total += a[i] * b[i];
    return total;
  }

  TP_INLINE Choice& choice(Index span, Layer layer, Index symbol) const {
    return choices[(2 * span + layer) * (symbols() + 1) + symbol];
  }

  TP_INLINE void choose_base(Index sentence, Index start, Index extent, Index symbol,
                             float floor) const {
    const Index span = first_spans(sentence, extent) + start;
    const float ceiling = extent ? best(span, kBase, symbols()) : 0.0f;
    float peak = floor, least = exponential(smaller(peak - ceiling, 0.0f));  // of a bound
    Choice chosen{-1, 0};
    for (Int i = first_steps(symbol); i < first_steps(symbol + 1) && ceiling > peak; ++i) {
      const Step step = steps[i];
      if (step.kind == kLexical && extent == 0) peak = lexical(span, symbol), chosen = {i, 0};
      if (step.kind != kBinary || extent == 0) continue;
      const ChartRule rule = rules[step.rule];
      if (extent > 1 && !rule.left_wide && !rule.right_wide) continue;  // it has no bound
      if (!(larger(bounds(span - tokens(), step.rule), kTiny) >= least)) continue;
      const float bound = log_of(bounds(span - tokens(), step.rule));
      for (Index left = rule.right_wide ? 0 : extent - 1; left < (rule.left_wide ? extent : 1);
           ++left) {
        const Children pair = children(sentence, start, extent, left);
        const float below = best(pair.left, kTop, step.left) + best(pair.right, kTop, step.right);
        if (!(bound + below > peak)) continue;
        const float score = below + split_score(rule, span, pair);
        if (!(score > peak)) continue;
        peak = score, chosen = {i, Int(left)}, least = exponential(smaller(peak - ceiling, 0.0f));
      }
    }
    best(span, kBase, symbol) = peak > floor ? peak : -kInfinity;
    choice(span, kBase, symbol) = chosen;
  }

  TP_INLINE float split_score(const ChartRule& rule, Index span, const Children& pair) const {
    float score = 0.0f;
    for (Index member = 0; member < members(); ++member) {
      const float* outer = outers.row(member, span - tokens(), rule.row);
      const float* left = row_of(member, pair.left) + rule.left_column;
      const float* right = row_of(member, pair.right) + rule.right_column;
      const Int* exponent = exponents.row(member);
      const float factor =
          power_of_two(exponent[pair.left] + exponent[pair.right] - exponent[span]);
      float posterior = 0.0f;
      for (Int c = 0; c < rule.components; ++c) posterior += outer[c] * factor * left[c] * right[c];
      score += log_of(posterior);
    }
    return score;
  }

  TP_INLINE void choose_top(Index span, Index symbol, float floor) const {
    float peak = larger(best(span, kBase, symbol), floor);
    Int chosen = -1;
    for (Int i = first_steps(symbol + 1) - 1; i >= first_steps(symbol); --i) {
      const Step step = steps[i];
      if (step.kind <= kBinary) break;
      float score = best(span, kBase, step.left);
      for (Index member = 0; member < members() && score > peak; ++member) {
        score += log_of(chain_posterior(step, member, span));
      }
      if (score > peak) peak = score, chosen = i;
    }
    best(span, kTop, symbol) = peak > floor ? peak : -kInfinity;
    choice(span, kTop, symbol) = {chosen, 0};
  }

  TP_INLINE float chain_posterior(const Step& step, Index member, Index span) const {
    const ChartRule upper = rules[step.rule];
    const float* inside = unary_inside.row(member, span);
    const float* outside = unary_outside.row(member, span, upper.row);
    if (step.kind != kChain) return dot(inside + upper.row, outside, upper.components);
    const ChartRule lower = rules[step.inner_rule];
    float posterior = 0.0f;
    for (Int c = lower.row; c < lower.row + lower.components; ++c) {
      posterior +=
          inside[c] * dot(unary_table.row(member, c, upper.row), outside, upper.components);
    }
    return posterior * potentials(span, step.right);
  }

  TP_INLINE void trace(Index sentence, float floor, Node* stack) const {
    const Int n = lengths(sentence), root = symbols() - 1;
    Node* out = nodes.at(Index(first_spans(sentence, 0)) * kNodesPerWord);
    Int count = 0, depth = 0;
    float peak = floor;
    for (Int i = first_steps(root); i < first_steps(root + 1); ++i) {
      if (steps[i].kind != kRoot) continue;
      const ChartRule rule = rules[steps[i].rule];
      float score = best(first_spans(sentence, n - 1), kTop, steps[i].left);
      for (Index member = 0; member < members(); ++member) {
        float posterior = 0.0f;
        for (Int c = 0; c < rule.components; ++c)
          posterior += roots(member, sentence, rule.row + c);
        score += log_of(posterior);
      }
      if (score > peak) peak = score, stack[0] = {steps[i].left, 0, n - 1, false}, depth = 1;
    }
    while (depth > 0) {
      Node node = stack[--depth];
      const Index span = first_spans(sentence, node.end - node.start) + node.start;
      if (const Int chain = choice(span, kTop, node.symbol).step; chain >= 0) {
        out[count++] = node;
        if (steps[chain].kind == kChain)
          out[count++] = {steps[chain].right, node.start, node.end, false};
        node.symbol = steps[chain].left;
      }
      const auto [step, left] = choice(span, kBase, node.symbol);
      node.is_tag = node.start == node.end;
      out[count++] = node;
      // Spans that a damaged table lays over each other hold each other's splits.
      if (node.is_tag || step < 0 || left < 0 || left >= node.end - node.start) continue;
      stack[depth++] = {steps[step].right, node.start + left + 1, node.end, false};
      stack[depth++] = {steps[step].left, node.start, node.start + left, false};
    }
    counts(sentence) = count;
    scores(sentence) = count ? peak : -kInfinity;
  }
};

}  // namespace treeproj::grammar
