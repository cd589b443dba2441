// Inside and outside weights of one sentence under a plain PCFG. Charts are [symbol, span], and
// work goes by tiles of neighbouring spans of one width: a SIMD pack, or up to 32 GPU lanes.
#pragma once

#include "grammar/coarse/pcfg.h"

namespace treeproj::grammar {

struct CoarseSentence {
  Index words;
  View<const float, 2> lexical;  // [words, symbols]
  // These may be absent. They are added to log weights.
  View<const float, 2> span_scores;  // [words, words]
  View<const float, 2> potentials;   // [spans, symbols], by first word and then last
};

inline constexpr Index kWidestTile = 32;

// An odd number of cache lines, so that the symbols' rows fall in different cache sets.
TP_INLINE Index coarse_pitch(Index n) { return round_up(first_span(n, n) + kMaxPack, 32) + 16; }

TP_INLINE Index coarse_floats(const CoarseGrammar& grammar, Index n) {
  return (5 * grammar.symbols() + 3) * coarse_pitch(n) +
         (3 * grammar.symbols() + grammar.pairs.size() + n + 1) * kWidestTile;
}

// A span's weights are stored divided by exp(scale), a whole number that adds without rounding.
// `base` is before the unary chains, `top` after them; outside weights are d log Z / d stored.
template <class Team>
class CoarseChart {
  using Pack = typename Team::Pack;
  using Arcs = CoarseGrammar::Arcs;
  static constexpr Int kTile = Team::kGpu ? kWidestTile : Team::kPack;
  static constexpr int kGroup = CoarseGrammar::kGroup;
  static constexpr float kEmpty = -1e6f, kRounder = 12582912.0f;

 public:
  const CoarseGrammar& grammar;
  const Int n, symbols;
  const Index pitch;
  float* const memory;
  float total = 0.0f;  // of the root, in the whole sentence's scale

  TP_BODY CoarseChart(const CoarseGrammar& grammar, Index words, float* memory)
      : grammar(grammar),
        n(words),
        symbols(grammar.symbols()),
        pitch(coarse_pitch(words)),
        memory(memory) {}

  TP_INLINE float* base(Index symbol) const { return memory + symbol * pitch; }
  TP_INLINE float* top(Index symbol) const { return base(symbols + symbol); }
  TP_INLINE float* base_outside(Index symbol) const { return base(2 * symbols + symbol); }
  TP_INLINE float* top_outside(Index symbol) const { return base(3 * symbols + symbol); }
  TP_INLINE float* potential(Index symbol) const { return base(4 * symbols + symbol); }
  TP_INLINE float* scale() const { return base(5 * symbols); }
  TP_INLINE float* split_scale() const { return scale() + pitch; }
  TP_INLINE float* gain() const { return scale() + 2 * pitch; }

  // log Z. The outside weights are there if `total` is above 0.
  TP_BODY float fill(Team& team, const CoarseSentence& sentence) {
    clear(team, memory, coarse_floats(grammar, n));
    read_potentials(team, sentence);
    for (Int extent = 0; extent < n; ++extent) {
      each_tile(extent, [&](const Tile& tile) { inside(team, sentence, tile); });
      if (extent == 0) clear_symbol_tiles(team);
    }
    const Index whole = first_span(n, n - 1);
    const auto each_root = [&](auto&& body) {
      for (Int i = grammar.first_steps(symbols - 1); i < grammar.first_steps(symbols); ++i) {
        body(grammar.steps[i].left, grammar.step_weights(i));
      }
    };
    each_root([&](Int child, float weight) { total += weight * top(child)[whole]; });
    if (total > 0.0f) {
      if (team.leader()) {
        each_root([&](Int child, float weight) { top_outside(child)[whole] += weight / total; });
      }
      clear_symbol_tiles(team);
      for (Int extent = n - 1; extent >= 0; --extent) {
        each_tile(extent, [&](const Tile& tile) { outside(team, tile); });
      }
    }
    return logarithm(total) + scale()[whole];
  }

 private:
  // On a CPU the floats past the `live` ones lie on the next width, and are given no weight.
  struct Tile {
    Int extent, start, live;
    Index span;
  };

  // Rows of kTile floats. Those of symbols that a tile leaves out stay 0.
  TP_INLINE float* sums(Index symbol) const { return gain() + pitch + symbol * kTile; }
  TP_INLINE float* once(Index symbol) const { return sums(symbols + symbol); }
  TP_INLINE float* twice(Index symbol) const { return sums(2 * symbols + symbol); }
  TP_INLINE float* biases() const { return sums(3 * symbols); }
  TP_INLINE float* factors(Index left) const { return biases() + (1 + left) * kTile; }
  TP_INLINE float* of_pair(Index pair) const { return factors(n + pair); }

  TP_BODY static void clear(Team& team, float* floats, Index count) {
    team.each_pack(count, [&](auto at) { at.put(floats, Pack{}); });
    team.sync();
  }

  TP_BODY void clear_symbol_tiles(Team& team) const { clear(team, sums(0), 3 * symbols * kTile); }

  TP_BODY void each_tile(Int extent, auto&& body) const {
    for (Int start = 0; start < n - extent; start += kTile) {
      body({extent, start, smaller(+kTile, n - extent - start), first_span(n, extent) + start});
    }
  }

  // body(job, cursor into the tile), and then a barrier.
  TP_BODY static void stage(Team& team, const Tile& tile, Int jobs, auto&& body) {
    const Int lanes = Team::kGpu ? tile.live : 1;
    team.each(jobs * lanes, [&](Int i) { body(i / lanes, Cursor<Pack>{i % lanes}); });
    team.sync();
  }

  TP_INLINE Int symbols_over(Int extent) const { return extent ? grammar.wide_symbols : symbols; }

  TP_BODY void each_symbol(Team& team, const Tile& tile, auto&& body) const {
    stage(team, tile, symbols_over(tile.extent),
          [&](Int i, auto at) { body(grammar.wide_first(i), at); });
  }

  TP_INLINE Int pairs_over(Int extent) const {
    return extent > 1 ? grammar.wide_pairs : grammar.pairs.size();
  }

  TP_INLINE Pack summed(Arcs kind, Index owner, const float* rows, Cursor<Pack> at) const {
    return grammar.summed<Pack>(kind, owner, rows + at.index, kTile);
  }

  // The tile's children, by the extent of the left one.
  TP_INLINE Index left_span(const Tile& tile, Int left) const {
    return (left * (2 * n + 1 - left) >> 1) + tile.start;
  }
  TP_INLINE Index right_span(const Tile& tile, Int left) const {
    return left_span(tile, tile.extent - 1 - left) + left + 1;
  }

  TP_BODY void read_potentials(Team& team, const CoarseSentence& sentence) const {
    for (Int start = 0, row = 0; sentence.potentials && start < n; ++start) {
      for (Int extent = 0; extent < n - start; ++extent, ++row) {
        team.each(symbols_over(extent), [&](Index i) {
          const Int symbol = grammar.wide_first(i);
          potential(symbol)[first_span(n, extent) + start] = sentence.potentials(row, symbol);
        });
      }
    }
    team.sync();
    for (Int i = 0; i < symbols; ++i) {
      float* row = potential(grammar.wide_first(i));
      team.each_pack(i < grammar.wide_symbols ? first_span(n, n) : n,
                     [&](auto at) { at.put(row, exponential(at(row))); });
    }
    team.sync();
  }

  TP_INLINE Pack children_scale(const Tile& tile, Int left, Cursor<Pack> at) const {
    return at(scale() + left_span(tile, left)) + at(scale() + right_span(tile, left));
  }

  TP_BODY void set_factors(Team& team, const Tile& tile) const {
    stage(team, tile, tile.extent, [&](Int left, auto at) {
      const Pack below = children_scale(tile, left, at) - at(split_scale() + tile.span);
      at.put(factors(left), exponential(smaller(below, Pack{})));
    });
  }

  TP_BODY void inside(Team& team, const CoarseSentence& sentence, const Tile& tile) const {
    const Index span = tile.span;
    team.each(kTile, [&](Int i) {
      const Int start = tile.start + i;
      biases()[i] = i >= tile.live         ? kEmpty
                    : sentence.span_scores ? sentence.span_scores(start, start + tile.extent)
                                           : 0.0f;
    });
    if (tile.extent > 0) {
      combine(team, tile);
    } else {
      team.each(symbols * tile.live, [&](Int i) {
        const Int symbol = i % symbols, word = tile.start + i / symbols;
        sums(symbol)[i / symbols] = sentence.lexical(word, symbol) * potential(symbol)[word];
      });
      team.sync();
    }
    stage(team, tile, 1, [&](Int, auto at) {
      Pack peak{};
      for (Int i = 0; i < symbols_over(tile.extent); ++i) {
        peak = larger(peak, at(sums(grammar.wide_first(i))));
      }
      const Pack bias = at(biases()), shift = (logarithm(peak) + bias + kRounder) - kRounder;
      const auto filled = (peak > 1e-35f) & (bias > kEmpty);
      at.put(gain() + span, filled ? exponential(bias - shift) : Pack{});
      at.put(scale() + span, filled ? at(split_scale() + span) + shift : splat<Pack>(kEmpty));
    });
    each_symbol(team, tile, [&](Int symbol, auto at) {
      const Pack value = at(sums(symbol)) * at(gain() + span);
      at.put(sums(symbol), value), at.put(base(symbol) + span, value);
    });
    const auto over = [&](const float* children, Int symbol, auto at) {
      const Pack unary = summed(Arcs::kUnaryChildren, symbol, children, at);
      return at(sums(symbol)) + unary * at(potential(symbol) + span);
    };
    each_symbol(team, tile,
                [&](Int symbol, auto at) { at.put(once(symbol), over(sums(0), symbol, at)); });
    each_symbol(team, tile, [&](Int symbol, auto at) {
      at.put(top(symbol) + span, over(once(0), symbol, at));
    });
  }

  // The binary rules, into `sums`.
  TP_BODY void combine(Team& team, const Tile& tile) const {
    stage(team, tile, 1, [&](Int, auto at) {
      Pack peak = splat<Pack>(2 * kEmpty);
      for (Int left = 0; left < tile.extent; ++left) {
        peak = larger(peak, children_scale(tile, left, at));
      }
      at.put(split_scale() + tile.span, peak);
    });
    set_factors(team, tile);
    stage(team, tile, pairs_over(tile.extent) / kGroup, [&](Int group, auto at) {
      const ChildPair* pairs = grammar.pairs.at(group * kGroup);
      const float *lefts[kGroup], *rights[kGroup];
      Pack totals[kGroup];
      for (int i = 0; i < kGroup; ++i) {
        lefts[i] = top(pairs[i].left), rights[i] = top(pairs[i].right), totals[i] = Pack{};
      }
      const Int end = pairs->left_wide ? tile.extent : 1;
      for (Int left = pairs->right_wide ? 0 : tile.extent - 1; left < end; ++left) {
        const Pack factor = at(factors(left));
        const Index a = left_span(tile, left), b = right_span(tile, left);
        for (int i = 0; i < kGroup; ++i) totals[i] += factor * at(lefts[i] + a) * at(rights[i] + b);
      }
      for (int i = 0; i < kGroup; ++i) at.put(of_pair(group * kGroup + i), totals[i]);
    });
    each_symbol(team, tile, [&](Int symbol, auto at) {
      Pack sum = summed(Arcs::kPairs, symbol, of_pair(0), at);
      if (tile.extent == 1) sum += summed(Arcs::kWordPairs, symbol, of_pair(0), at);
      at.put(sums(symbol), sum * at(potential(symbol) + tile.span));
    });
  }

  TP_BODY void outside(Team& team, const Tile& tile) const {
    const Index span = tile.span;
    team.each(kTile, [&](Int i) { biases()[i] = i < tile.live; });
    team.sync();
    each_symbol(team, tile, [&](Int symbol, auto at) {
      const Pack outer = at(top_outside(symbol) + span) * at(biases());
      at.put(sums(symbol), outer), at.put(twice(symbol), outer * at(potential(symbol) + span));
    });
    each_symbol(team, tile, [&](Int symbol, auto at) {
      const Pack outer = summed(Arcs::kUnaryParents, symbol, twice(0), at);
      at.put(sums(symbol), at(sums(symbol)) + outer);
      at.put(once(symbol), outer * at(potential(symbol) + span));
    });
    each_symbol(team, tile, [&](Int symbol, auto at) {
      const Pack outer = at(sums(symbol)) + summed(Arcs::kUnaryParents, symbol, once(0), at);
      at.put(base_outside(symbol) + span, at(base_outside(symbol) + span) + outer);
      at.put(sums(symbol), outer * at(gain() + span) * at(potential(symbol) + span));
    });
    if (tile.extent == 0) return;
    set_factors(team, tile);
    stage(team, tile, pairs_over(tile.extent), [&](Int pair, auto at) {
      at.put(of_pair(pair), summed(Arcs::kParentsOfPair, pair, sums(0), at));
    });
    pass_down<true>(team, tile);
    pass_down<false>(team, tile);
  }

  // To the left children, or to the right ones: a span may be one of each.
  template <bool Left>
  TP_BODY void pass_down(Team& team, const Tile& tile) const {
    stage(team, tile, symbols, [&](Int i, auto at) {
      const Int symbol = grammar.wide_first(i), last = tile.extent - 1;
      const Int end = i < grammar.wide_symbols ? tile.extent : 1;
      const Index run = grammar.run_of(Left ? Arcs::kLeftOfWide : Arcs::kRightOfWide, symbol);
      if (grammar.first_arcs(run) < grammar.first_arcs(run + 1)) {
        Int extent = 0;
        for (; extent + 4 <= end; extent += 4) credit<Left, 4>(tile, symbol, run, extent, at);
        if (extent + 2 <= end) credit<Left, 2>(tile, symbol, run, extent, at), extent += 2;
        if (extent < end) credit<Left, 1>(tile, symbol, run, extent, at);
      }
      if (last < end) credit<Left, 1>(tile, symbol, run + symbols, last, at);
    });
  }

  // What a run of pairs gives to the children of `Count` extents from `first`.
  template <bool Left, int Count>
  TP_INLINE void credit(const Tile& tile, Int symbol, Index run, Int first, Cursor<Pack> at) const {
    const auto left_of = [&](int i) { return Left ? first + i : tile.extent - 1 - first - i; };
    const auto span_of = [&](bool left, int i) {
      return left ? left_span(tile, left_of(i)) : right_span(tile, left_of(i));
    };
    Pack totals[Count];
    Index siblings[Count];
    for (int i = 0; i < Count; ++i) totals[i] = Pack{}, siblings[i] = span_of(!Left, i);
    for (Index arc = grammar.first_arcs(run); arc < grammar.first_arcs(run + 1); ++arc) {
      const Int pair = grammar.arcs(arc);
      const float* row = top(Left ? grammar.pairs[pair].right : grammar.pairs[pair].left);
      const Pack outer = at(of_pair(pair));
      for (int i = 0; i < Count; ++i) totals[i] += outer * at(row + siblings[i]);
    }
    for (int i = 0; i < Count; ++i) {
      float* own = top_outside(symbol) + span_of(Left, i);
      at.put(own, at(own) + totals[i] * at(factors(left_of(i))));
    }
  }
};

}  // namespace treeproj::grammar
