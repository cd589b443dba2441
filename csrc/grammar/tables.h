// A grammar's rules as kernels see them. grammar/rules/ruleset.py writes these tables.
#pragma once

#include "grammar/block.h"

namespace treeproj::grammar {

inline constexpr Int kMaxWords = 512;

// Steps are the factors of max-rule decoding: a rule, or a chain of two unary rules.
// kInner is no step: it marks the lower rule of a chain in a forest.
enum Kind : Int { kLexical, kBinary, kUnary, kChain, kRoot, kInner };

// Sorted by parent, then kind. The root symbol is the last.
// A chain's `left` is its lowest symbol, and `right` its middle one.
struct Step {
  Int parent, kind, left, right, rule, inner_rule;
};

// `row` counts among the parent's rows of the overlap table, columns among the child's columns.
struct Rule {
  Int parent, components, row, left_column, right_column;
};

// A symbol's block of the overlap table: `rows` parent Gaussians by `width` child slots.
// Its lexical rules have a second one, after all the first: they change with the batch.
struct Panel {
  Int offset, first_row, rows, first_column, width;
};

// A step at a place in a sentence. Keys sort bottom-up: by width, start, step and split.
struct Anchor {
  Int start, end, step, split;  // the left child ends at `split`

  static TP_INLINE Anchor of(std::int64_t key) {
    const Int start = key >> 40 & 1023;
    return {start, start + Int(key >> 50 & 1023), Int(key >> 10 & 0x3fffffff), Int(key & 1023)};
  }

  TP_INLINE std::int64_t key() const {
    return Index(end - start) << 50 | Index(start) << 40 | Index(step) << 10 | split;
  }
};

// A parse has 2n - 1 spans of up to three nodes each, and the root.
inline constexpr Int kNodesPerWord = 6;

// A node of a parse, listed in pre-order.
struct Node {
  Int symbol, start, end, is_tag;
};

// Spans of a sentence are numbered by extent (end - start), then start.
TP_INLINE constexpr Index first_span(Index words, Index extent) {
  return extent * words - extent * (extent - 1) / 2;
}

inline void check_steps(const Records<Step>& steps, Index symbols) {
  for (Index i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    require(within(step.parent, 1, symbols) && within(step.left, 1, symbols) &&
                within(step.right, 1, symbols) && within(step.kind, 1, kInner) &&
                (step.kind == kRoot) == (step.parent == symbols - 1),
            "a step is out of range");
    require(i == 0 || steps[i - 1].parent < step.parent ||
                (steps[i - 1].parent == step.parent && steps[i - 1].kind <= step.kind),
            "steps must be sorted by parent and kind");
    require(larger(step.left, step.right) < symbols - 1, "the root symbol cannot be a child");
  }
}

inline void check_panels(const Records<Panel>& panels, Index table_size, Index rows) {
  for (Index i = 0; i < panels.size(); ++i) {
    const Panel& panel = panels[i];
    require(within(panel.first_row, panel.rows, rows) && panel.width >= 0 &&
                panel.width % kMaxPack == 0 &&
                within(panel.offset, Index(panel.rows) * panel.width + kBlock, table_size),
            "a panel lies outside the overlap table");
  }
}

}  // namespace treeproj::grammar
