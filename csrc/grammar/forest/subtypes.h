// Discrete subtypes in a forest. A production holds a weight for each subtype of its parent, and
// all child slots of a cell are one: the inside vector itself.
//   value[a] = sum over b, c of table[rule][b, c, a] * (sum over splits of left[b] * right[c])
#pragma once

#include "grammar/forest/pass.h"

namespace treeproj::grammar {

struct SubtypeOverlap {
  static constexpr const char* kName = "subtype_forest";

  // Rows of one weight a parent subtype, padded to whole blocks. From its `row` on, a rule has one
  // for each choice of its children's subtypes.
  View<const float, 1> table;
  View<const Int, 2> entries;  // [tokens, symbols]: a lexical rule's row, past the rule_rows
  Int rule_rows, subtypes;
  TP_FIELDS(table, entries, rule_rows, subtypes)

  TP_INLINE Int width() const { return round_up(subtypes, kBlock); }
  Index scratch_bytes() const { return 2 * sizeof(float) * width() * width(); }

  void check() const {
    require(subtypes > 0 && subtypes <= kMaxComponents, "subtypes is out of range");
  }
  void check_indices() const {}

  void check_cell(const Forest& forest, const Cell& cell) const {
    for (Int i = cell.first; i < cell.last; ++i) {
      const Production& production = forest.productions[i];
      const Shape shape = shape_of(forest, cell, production);
      require(production.components == subtypes &&
                  within(shape.offset, Index(shape.lefts) * shape.rights * width(), table.shape[0]),
              "a rule lies outside the table");
    }
  }

  // A term's row is its subtype.
  TP_INLINE Int row_stride(const Cell&) const { return 1; }
  TP_INLINE Int first_row(const Forest&, const Cell&, const Production&) const { return 0; }

  template <class Team>
  TP_BODY void produce(Team& team, const Pass& pass, const Cell& cell) const {
    using Eight = Block<Team>;
    float* pairs = team.template scratch<float>();
    for (Int i = cell.fresh; i < cell.last; ++i) {
      const Production production = pass.productions[i];
      const Shape shape = shape_of(pass, cell, production);
      sum_splits(team, pass, production, shape, pairs);
      team.each(width() / kBlock, [&](Index block) {
        Eight total;
        const float* weights = table.data + shape.offset + block * kBlock;
        for (Int b = 0; b < shape.lefts; ++b) {
          Eight sum;
          for (Int c = 0; c < shape.rights; ++c, weights += width()) {
            sum += Eight::from(weights) * pairs[b * width() + c];
          }
          total += sum;
        }
        total.put(pass.values + (production.block + block) * kBlock);
      });
      team.sync();
    }
  }

  template <class Team>
  TP_BODY void produce_back(Team& team, const Pass& pass, const Cell& cell) const {
    using Eight = Block<Team>;
    const Int stride = width();
    float *pairs = team.template scratch<float>(), *outers = pairs + stride * stride;
    for (Int i = cell.fresh; i < cell.last; ++i) {
      const Production production = pass.productions[i];
      const Shape shape = shape_of(pass, cell, production);
      const float* outside = pass.values_outside + production.block * kBlock;
      if (pass.table_gradient) sum_splits(team, pass, production, shape, pairs);
      team.each(shape.lefts, [&](Index b) {
        for (Int c = 0; c < shape.rights; ++c) {
          const Index row = shape.offset + (b * shape.rights + c) * stride;
          Eight sum;
          for (Int a = 0; a < stride; a += kBlock) {
            const Eight outer = Eight::from(outside + a);
            sum += outer * Eight::from(table.data + row + a);
            if (!pass.table_gradient) continue;
            (outer * pairs[b * stride + c]).add_to(pass.table_gradient + row + a);
          }
          outers[b * stride + c] = sum.total();
        }
        for (Int c = shape.rights; c < stride; ++c) outers[b * stride + c] = 0.0f;
      });
      team.sync();
      team.each(production.edges, [&](Index e) {
        pass_down<Team>(pass, production, shape, production.first_edge + e, outers);
      });
      team.sync();
    }
  }

  template <class Team>
  TP_BODY void project(Team& team, const Pass& pass, const Cell& cell, Int terms,
                       float gain) const {
    team.each(cell.blocks * kBlock, [&](Index a) {
      float sum = 0.0f;
      for (Index i = a; a < subtypes && i < terms; i += subtypes) sum += pass.terms[i].weight;
      pass.slots[cell.first_block * kBlock + a] = sum * gain;
    });
  }

  template <class Team>
  TP_BODY void project_back(Team& team, const Pass& pass, const Cell& cell, Int terms,
                            float gain) const {
    const float* outside = pass.slots_outside + cell.first_block * kBlock;
    team.each(terms, [&](Index i) {
      const Term term = pass.terms[i];
      if (term.row >= cell.blocks * kBlock) return;  // the root's cell is one block
      pass.values_outside[term.value] += outside[term.row] * (term.factor * gain);
    });
  }

 private:
  // A missing child has one subtype, whose weight is 1.
  struct Shape {
    Index offset;
    Int lefts, rights;
  };

  TP_INLINE Shape shape_of(const Forest& forest, const Cell& cell, const Production& rule) const {
    if (rule.kind == kLexical) {
      const Index entry = entries(forest.extent.first_token + cell.start, cell.symbol);
      return {(rule_rows + entry) * width(), 1, 1};
    }
    return {Index(rule.row) * width(), subtypes, rule.kind == kBinary ? subtypes : 1};
  }

  template <class Team>
  TP_BODY void sum_splits(Team& team, const Pass& pass, const Production& production,
                          const Shape& shape, float* pairs) const {
    team.each(shape.lefts, [&](Index b) {
      for (Int c = 0; c < shape.rights; c += kBlock) {
        Block<Team> sum;
        for (Int e = 0; e < production.edges; ++e) {
          const Edge edge = pass.edges[production.first_edge + e];
          sum += Block<Team>::from(pass.slots + edge.right * kBlock + c) *
                 (pass.slots[edge.left * kBlock + b] * pass.share(edge, production));
        }
        sum.put(pairs + b * width() + c);
      }
    });
    team.sync();
  }

  template <class Team>
  TP_INLINE void pass_down(const Pass& pass, const Production& production, const Shape& shape,
                           Int at, const float* outers) const {
    using Eight = Block<Team>;
    const Edge edge = pass.edges[at];
    const float share = pass.share(edge, production), *left = pass.slots + edge.left * kBlock;
    float posterior = 0.0f;
    for (Int c = 0; c < shape.rights; c += kBlock) {
      const Eight right = Eight::from(pass.slots + edge.right * kBlock + c);
      Eight to_right;
      for (Int b = 0; b < shape.lefts; ++b) {
        const Eight outer = Eight::from(outers + b * width() + c) * share;
        to_right += outer * left[b];
        accumulate<Team>(pass.slots_outside + edge.left * kBlock + b, (outer * right).total());
      }
      to_right.add_to(pass.slots_outside + edge.right * kBlock + c);
      posterior += (to_right * right).total();
    }
    if (pass.edge_scores) pass.score(at, posterior);
  }
};

}  // namespace treeproj::grammar
