// Lays out anchored steps as a forest, leaving out those that are in no complete tree.
#pragma once

#include <bit>
#include <vector>

#include "grammar/forest/forest.h"

namespace treeproj::grammar {

struct BuildForest : ForestTables<Int> {
  static constexpr const char* kName = "build_forest";
  static constexpr int kLanes = 0;

  // On entry `extents` gives each sentence its room: for A anchors of rules with up to B blocks,
  // 3A cells, 2A productions, 2A edges and 2AB + kUnitBlocks + 1 blocks.
  Records<Step> steps;
  Records<Rule> rules;
  Int lexical_components;
  Int trees;  // the first forests are single trees, so a chain A -> B -> A is not optional
  View<const Index, 1> anchors;     // ascending within a sentence
  View<const Index, 1> offsets;     // [sentences + 1]
  View<bool, 2> tagged;             // [tokens, symbols]: set for each lexical rule in the forest
  Optional<Index, 1> edge_anchors;  // [edges]: left as it is for the lower rule of a chain
  Optional<Int, 2> constituents;    // [productions, 3]: the first token, extent and symbol built
  TP_FIELDS_AFTER(ForestTables, steps, rules, lexical_components, trees, anchors, offsets, tagged,
                  edge_anchors, constituents)

  Index items() const { return extents.size(); }
  Index symbols() const { return tagged.shape[1]; }

  void check() const {
    require(offsets.has_shape(items() + 1) &&
                (!constituents || constituents.has_shape(productions.size(), 3)) &&
                (!edge_anchors || edge_anchors.has_shape(edges.size())) && lexical_components > 0 &&
                lexical_components <= kMaxComponents,
            "the tables disagree");
  }

  void check_indices() const {
    check_steps(steps, symbols());
    Int largest = 1;
    for (Index i = 0; i < rules.size(); ++i) {
      const Rule& rule = rules[i];
      require(rule.components > 0 && rule.components <= kMaxComponents &&
                  within(rule.left_column, 1, 1 << 30) && within(rule.right_column, 1, 1 << 30),
              "a rule is out of range");
      largest = larger(largest, blocks_of(rule.components));
    }
    for (Index i = 0; i < steps.size(); ++i) {
      require(
          within(steps[i].rule, 1, rules.size()) && within(steps[i].inner_rule, 1, rules.size()),
          "a step names no rule");
    }
    for (Index sentence = 0; sentence < items(); ++sentence) {
      const Extent& room = extents[sentence];
      check_extent(room, tagged.shape[0]);
      const Index first = offsets(sentence), last = offsets(sentence + 1);
      require(first >= 0 && first <= last && last <= anchors.shape[0], "offsets is out of range");
      const Index count = last - first;
      require(room.cells >= 3 * count && room.productions >= 2 * count && room.edges >= 2 * count &&
                  room.blocks > 2 * count * largest + kUnitBlocks,
              "a forest has too little room");
      for (Index i = first; i < last; ++i) {
        const Anchor anchor = Anchor::of(anchors(i));
        require(anchors(i) == anchor.key() && (i == first || anchors(i - 1) < anchors(i)) &&
                    anchor.end < room.words && anchor.step < steps.size(),
                "anchors must ascend and lie within their sentence");
        const Int kind = steps[anchor.step].kind;
        require(kind == kBinary
                    ? anchor.start <= anchor.split && anchor.split < anchor.end
                    : anchor.split == 0 && (kind != kLexical || anchor.start == anchor.end),
                "an anchor does not fit its step");
      }
    }
  }

  template <class Team>
  void run(Team&, Index sentence) const {
    Builder<Team> builder(*this, sentence);
    builder.link_upwards();
    builder.claim_downwards();
    builder.write();
  }

 private:
  template <class Team>  // so that each instruction set has its own copy
  class Builder {
   public:
    Builder(const BuildForest& kernel, Index sentence)
        : k(kernel), sentence(sentence), out(k.extents[sentence]) {
      out.cells = out.productions = out.edges = out.production_blocks = out.widest_cell = 0;
      out.blocks = kUnitBlocks;
    }

    // Keeps the anchors whose children can be built.
    void link_upwards() {
      const Index first = k.offsets(sentence), last = k.offsets(sentence + 1);
      groups.assign(first_span(out.words, out.words) * k.symbols(), 0);
      live.reserve(last - first);
      for (Index begin = first, end; begin < last; begin = end) {
        for (end = begin; end < last && k.anchors(end) >> 40 == k.anchors(begin) >> 40;) ++end;
        // Unary chains read the span's other symbols, so binary and lexical steps go first.
        const Index before = live.size();
        for (Index i = begin; i < end; ++i) {
          Live& entry = live.emplace_back(Anchor::of(k.anchors(i)));
          if (k.steps[entry.anchor.step].kind <= kBinary) link(entry);
        }
        for (Index i = before; i < Index(live.size()); ++i) {
          if (k.steps[live[i].anchor.step].kind > kBinary) link(live[i]);
        }
      }
      root = group(0, out.words - 1, k.symbols() - 1);
    }

    // Keeps the anchors that the root reaches, and gives each child slot its blocks.
    void claim_downwards() {
      if (!root) return;
      slots.assign(std::bit_ceil(3 * live.size()), {});
      sources[root].blocks[kTop] = 1;
      for (Index end = live.size(), begin; end > 0; end = begin) {
        for (begin = end; begin > 0 && same_span(live[begin - 1], live[end - 1]);) --begin;
        for (Index i = end - 1; i >= begin; --i) {
          if (k.steps[live[i].anchor.step].kind > kBinary) claim(live[i]);
        }
        for (Index i = begin; i < end; ++i) {
          if (k.steps[live[i].anchor.step].kind <= kBinary) claim(live[i]);
        }
      }
      std::erase_if(live, [](const Live& entry) { return !entry.parent; });
      for (Source& source : sources) {
        for (const int layer : {kBase, kTop}) {
          source.first_block[layer] = take_blocks(source.blocks[layer]);
        }
      }
      k.columns(out.first_block + sources[root].first_block[kTop]) = 0;
    }

    void write() {
      for (Index begin = 0, end; root && begin < Index(live.size()); begin = end) {
        for (end = begin; end < Index(live.size()) && same_span(live[begin], live[end]);) ++end;
        write_span(begin, end);
      }
      k.extents[sentence] = out;
    }

   private:
    // Unary rules read a symbol's base: its binary and lexical steps. The rest read its top.
    enum Layer { kBase, kTop };

    struct Source {
      bool has_base = false;
      Int blocks[2] = {}, first_block[2] = {};
    };

    struct Live {
      explicit Live(const Anchor& anchor) : anchor(anchor) {}
      Anchor anchor;
      Int parent = 0, left = 0, right = 0;  // sources; no parent once it is dropped
      Int left_block = 0, right_block = 0;  // within the sources
    };

    struct Slot {
      Int owner = 0, column = 0, components = 0, block = 0;
    };

    static bool same_span(const Live& a, const Live& b) {
      return a.anchor.start == b.anchor.start && a.anchor.end == b.anchor.end;
    }

    Int& group(Int start, Int end, Int symbol) {
      return groups[(first_span(out.words, end - start) + start) * k.symbols() + symbol];
    }

    void link(Live& entry) {
      const Anchor& anchor = entry.anchor;
      const Step& step = k.steps[anchor.step];
      if (step.kind == kBinary) {
        entry.left = group(anchor.start, anchor.split, step.left);
        entry.right = group(anchor.split + 1, anchor.end, step.right);
        if (!entry.left || !entry.right) return;
      } else if (step.kind != kLexical) {
        entry.left = group(anchor.start, anchor.end, step.left);
        if (step.kind == kRoot ? !entry.left : !sources[entry.left].has_base) return;
      }
      Int& parent = group(anchor.start, anchor.end, step.parent);
      if (!parent) parent = sources.size(), sources.emplace_back();
      sources[parent].has_base |= step.kind <= kBinary;
      entry.parent = parent;
    }

    void claim(Live& entry) {
      const Step& step = k.steps[entry.anchor.step];
      const Source& parent = sources[entry.parent];
      if (!parent.blocks[kTop] && !(step.kind <= kBinary && parent.blocks[kBase])) entry.parent = 0;
      if (!entry.parent || step.kind == kLexical) return;
      const Rule& rule = lowest_rule(step);
      entry.left_block = slot(entry.left, layer_of(step), rule.left_column, rule.components);
      if (step.kind == kBinary) {
        entry.right_block = slot(entry.right, kTop, rule.right_column, rule.components);
      }
    }

    const Rule& lowest_rule(const Step& step) const {
      return k.rules[step.kind == kChain ? step.inner_rule : step.rule];
    }

    static Layer layer_of(const Step& step) {
      return step.kind == kUnary || step.kind == kChain ? kBase : kTop;
    }

    // Finds or adds a child slot of a source, in an open-addressed table.
    Int slot(Int source, Layer layer, Int column, Int components) {
      const Int owner = 2 * source + layer;
      std::size_t at = (std::uint64_t(owner) << 24 ^ column) * 0x9e3779b97f4a7c15u >> 32;
      for (;; ++at) {
        Slot& found = slots[at & (slots.size() - 1)];
        if (!found.owner) {
          found = {owner, column, components, sources[source].blocks[layer]};
          sources[source].blocks[layer] += blocks_of(components);
        }
        if (found.owner == owner && found.column == column && found.components == components) {
          return found.block;
        }
      }
    }

    Int take_blocks(Int count) { return (out.blocks += count) - count; }

    Int name_columns(Int block, Int column, Int components) {
      for (Int i = 0; i < blocks_of(components); ++i) {
        k.columns(out.first_block + block + i) = column + i * kBlock;
      }
      return block;
    }

    Edge edge_of(const Live& entry) {
      const Step& step = k.steps[entry.anchor.step];
      if (step.kind == kLexical) return {0, 0};
      const Rule& rule = lowest_rule(step);
      const Int left = sources[entry.left].first_block[layer_of(step)] + entry.left_block;
      name_columns(left, rule.left_column, rule.components);
      if (step.kind != kBinary) return {left, 0};
      const Int right = sources[entry.right].first_block[kTop] + entry.right_block;
      return {left, name_columns(right, rule.right_column, rule.components)};
    }

    void add_production(Int kind, Int rule, Int symbol, const Anchor& at) {
      if (k.constituents) {
        Int* built = k.constituents.row(out.first_production + out.productions);
        built[0] = out.first_token + at.start, built[1] = at.end - at.start, built[2] = symbol;
      }
      const Int components = kind == kLexical ? k.lexical_components : k.rules[rule].components;
      k.productions[out.first_production + out.productions++] = {
          kind, rule, out.edges, 0, components, k.rules[rule].row, rows, out.production_blocks};
      rows += components;
      out.production_blocks += blocks_of(components);
    }

    void add_edge(const Edge& edge) {
      k.edges[out.first_edge + out.edges++] = edge;
      ++k.productions[out.first_production + out.productions - 1].edges;
    }

    void add_cell(const Cell& cell) {
      k.cells[out.first_cell + out.cells++] = cell;
      out.widest_cell = larger(out.widest_cell, rows_of(k.forest(sentence), cell));
    }

    // Cells go in the order base, middle of a chain, top: each reads only those before it.
    void write_span(Index begin, Index end) {
      const Int start = live[begin].anchor.start, stop = live[begin].anchor.end;
      later.clear();
      for (Index i = begin; i < end; ++i) {
        const Step& step = k.steps[live[i].anchor.step];
        if (step.kind != kChain) continue;
        const Rule& upper = k.rules[step.rule];
        const Int at = out.productions, blocks = blocks_of(upper.components);
        add_production(kInner, step.inner_rule, step.right, live[i].anchor);
        add_edge(edge_of(live[i]));
        live[i].left_block = name_columns(take_blocks(blocks), upper.left_column, upper.components);
        later.push_back({k.rules[step.inner_rule].parent, start, stop, at, at, at + 1,
                         live[i].left_block, blocks});
      }
      for (Index i = begin; i < end;) {
        const Int parent = live[i].parent, symbol = k.steps[live[i].anchor.step].parent;
        const Int first = out.productions;
        Int base_end = first;
        for (; i < end && live[i].parent == parent; ++i) {
          const Step& step = k.steps[live[i].anchor.step];
          if (i == begin || live[i - 1].anchor.step != live[i].anchor.step) {
            add_production(step.kind, step.rule, symbol, live[i].anchor);
          }
          if (k.edge_anchors) k.edge_anchors(out.first_edge + out.edges) = live[i].anchor.key();
          add_edge(step.kind == kChain ? Edge{live[i].left_block, 0} : edge_of(live[i]));
          if (step.kind <= kBinary) base_end = out.productions;
          if (step.kind == kLexical) k.tagged(out.first_token + start, symbol) = true;
        }
        const Source& source = sources[parent];
        if (source.blocks[kBase]) {
          add_cell({symbol, start, stop, first, first, base_end, source.first_block[kBase],
                    source.blocks[kBase]});
        }
        if (source.blocks[kTop]) {
          const bool hidden =
              sentence < k.trees && source.blocks[kBase] && base_end < out.productions;
          later.push_back({symbol, start, stop, hidden ? base_end : first,
                           source.blocks[kBase] ? base_end : first, out.productions,
                           source.first_block[kTop], source.blocks[kTop]});
        }
      }
      for (const Cell& cell : later) add_cell(cell);
    }

    const BuildForest& k;
    const Index sentence;
    Extent out;
    Int root = 0, rows = 0;
    std::vector<Int> groups;  // [span, symbol]: an index into sources, or 0
    std::vector<Source> sources{1};
    std::vector<Live> live;
    std::vector<Slot> slots;
    std::vector<Cell> later;
  };
};

}  // namespace treeproj::grammar
