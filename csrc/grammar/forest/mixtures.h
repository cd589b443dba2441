// Gaussian mixtures in a forest. A production holds a weight a component, and a child slot reads
// the inside function through the Gram matrix:
//   value[c] = sum over splits of left[c] * right[c];   slot[s] = sum of value[c] * table[c, s]
#pragma once

#include "grammar/forest/pass.h"

namespace treeproj::grammar {

struct MixtureOverlap {
  static constexpr const char* kName = "mixture_forest";

  View<const float, 1> table;
  Records<Panel> panels, lexical_panels;
  View<const Int, 2> entries;  // [tokens, symbols]: a lexical rule's number
  // Component pruning drops those lighter than `cutoff` times their function's heaviest.
  float cutoff;
  View<const float, 1> row_weights, lexical_weights;  // which the table has multiplied in
  TP_FIELDS(table, panels, lexical_panels, entries, cutoff, row_weights, lexical_weights)

  Index scratch_bytes() const { return 0; }

  void check() const {
    require(panels.size() == entries.shape[1] && lexical_panels.size() == panels.size(),
            "panels must be [symbols]");
    require(table.shape[0] <= INT32_MAX, "the overlap table is too large");
  }

  void check_indices() const {
    check_panels(panels, table.shape[0], row_weights.shape[0]);
    check_panels(lexical_panels, table.shape[0], lexical_weights.shape[0]);
  }

  void check_cell(const Forest& forest, const Cell& cell) const {
    const Panel &panel = panels[cell.symbol], &words = lexical_panels[cell.symbol];
    bool valid =
        words.width == panel.width && words.offset >= panel.offset + panel.rows * panel.width;
    for (Int i = cell.first; i < cell.last; ++i) {
      const Production& production = forest.productions[i];
      valid &= within(local_row(forest, cell, production), production.components,
                      panel_of(cell, production).rows);
    }
    for (Int i = 0; i < cell.blocks; ++i) {
      valid &= within(forest.columns[cell.first_block + i], 1, panel.width);
    }
    require(valid, "a cell lies outside its panel");
  }

  TP_INLINE Int row_stride(const Cell& cell) const { return panels[cell.symbol].width; }

  TP_INLINE Int first_row(const Forest& forest, const Cell& cell, const Production& rule) const {
    return panel_of(cell, rule).offset + local_row(forest, cell, rule) * row_stride(cell);
  }

  // A rule's last block may hold other rules' slots. They are never read, and their outside is 0.
  template <class Team>
  TP_BODY void produce(Team& team, const Pass& pass, const Cell& cell) const {
    using Eight = Block<Team>;
    using Part = typename Eight::Part;
    team.each((cell.last - cell.fresh) * Eight::kParts, [&](Index i) {
      const Production production = pass.productions[cell.fresh + i / Eight::kParts];
      const Int size = blocks_of(production.components) * kBlock;
      for (Int c = i % Eight::kParts * Eight::kStep; c < size; c += kBlock) {
        Part sum{};
        for (Int e = 0; e < production.edges; ++e) {
          const Edge edge = pass.edges[production.first_edge + e];
          sum += load<Part>(pass.slots + edge.left * kBlock + c) * pass.share(edge, production) *
                 load<Part>(pass.slots + edge.right * kBlock + c);
        }
        store(pass.values + production.block * kBlock + c, sum);
      }
    });
  }

  // A child slot is one rule's, so no two productions of a cell share it.
  template <class Team>
  TP_BODY void produce_back(Team& team, const Pass& pass, const Cell& cell) const {
    using Eight = Block<Team>;
    team.each(cell.last - cell.fresh, [&](Index i) {
      const Production production = pass.productions[cell.fresh + i];
      for (Int e = production.first_edge; e < production.first_edge + production.edges; ++e) {
        const Edge edge = pass.edges[e];
        const float share = pass.share(edge, production);
        Eight mass;
        for (Int block = 0; block < blocks_of(production.components); ++block) {
          const Int left = (edge.left + block) * kBlock, right = (edge.right + block) * kBlock;
          const Eight outer =
              Eight::from(pass.values_outside + (production.block + block) * kBlock) * share;
          const Eight to_left = outer * Eight::from(pass.slots + right);
          if (edge.left) to_left.add_to(pass.slots_outside + left);
          if (edge.right)
            (outer * Eight::from(pass.slots + left)).add_to(pass.slots_outside + right);
          mass += to_left * Eight::from(pass.slots + left);
        }
        if (pass.edge_scores) pass.score(e, mass.total());
      }
    });
  }

  template <class Team>
  TP_BODY void project(Team& team, const Pass& pass, const Cell& cell, Int terms,
                       float gain) const {
    if (cutoff > 0.0f) terms = drop_light_terms(team, pass, cell, terms);
    if constexpr (Team::kGpu) {
      each_column(team, pass, cell, [&](Int slot, Int column) {
        float sum = 0.0f;
        for (Int i = 0; i < terms; ++i) {
          sum += table(pass.terms[i].row + column) * (pass.terms[i].weight * gain);
        }
        pass.slots[slot] = sum;
      });
    } else {
      Int at = cell.first_block, left = cell.blocks;
      for (; left >= 4; at += 4, left -= 4) project_blocks<Team, 4>(pass, at, terms, gain);
      if (left == 3) project_blocks<Team, 3>(pass, at, terms, gain);
      if (left == 2) project_blocks<Team, 2>(pass, at, terms, gain);
      if (left == 1) project_blocks<Team, 1>(pass, at, terms, gain);
    }
  }

  template <class Team>
  TP_BODY void project_back(Team& team, const Pass& pass, const Cell& cell, Int terms,
                            float gain) const {
    using Eight = Block<Team>;
    const Int* columns = pass.columns + cell.first_block;
    float* outside = pass.slots_outside + cell.first_block * kBlock;
    if (cutoff > 0.0f) {
      terms = drop_light_terms(team, pass, cell, terms);
      drop_light_slots(team, outside, cell.blocks * kBlock);
    }
    team.each(terms, [&](Index i) {
      const Term term = pass.terms[i];
      const float* row = table.data + term.row;
      Eight sum;
      if (!Team::kGpu && pass.table_gradient) {
        float* gradient = pass.table_gradient + term.row;
        const float weight = term.weight * gain;
        for (Int block = 0; block < cell.blocks; ++block) {
          const Int column = columns[block];
          const Eight outer = Eight::from(outside + block * kBlock);
          sum += outer * Eight::from(row + column);
          (outer * weight).add_to(gradient + column);
        }
      } else {
        for (Int block = 0; block < cell.blocks; ++block) {
          sum += Eight::from(outside + block * kBlock) * Eight::from(row + columns[block]);
        }
      }
      pass.values_outside[term.value] += sum.total() * (term.factor * gain);
    });
    if (!Team::kGpu || !pass.table_gradient) return;
    // Chains that begin with one rule share its rows, so a lane owns a column.
    each_column(team, pass, cell, [&](Int slot, Int column) {
      for (Int i = 0; i < terms; ++i) {
        accumulate<Team>(pass.table_gradient + pass.terms[i].row + column,
                         pass.slots_outside[slot] * (pass.terms[i].weight * gain));
      }
    });
  }

 private:
  // body(slot, its column of the panel). Neighbouring lanes read neighbouring floats.
  template <class Team>
  static TP_INLINE void each_column(Team& team, const Pass& pass, const Cell& cell, auto&& body) {
    team.each(cell.blocks * kBlock, [&](Index i) {
      body(cell.first_block * kBlock + i, pass.columns[cell.first_block + i / kBlock] + i % kBlock);
    });
  }

  TP_INLINE const Panel& panel_of(const Cell& cell, const Production& rule) const {
    return (rule.kind == kLexical ? lexical_panels : panels)[cell.symbol];
  }

  TP_INLINE Index local_row(const Forest& forest, const Cell& cell, const Production& rule) const {
    if (rule.kind != kLexical) return rule.row;
    const Index entry = entries(forest.extent.first_token + cell.start, cell.symbol);
    return entry * rule.components - lexical_panels[cell.symbol].first_row;
  }

  template <class Team, int Count>
  TP_INLINE void project_blocks(const Pass& pass, Int first, Int terms, float gain) const {
    Block<Team> sums[Count];
    const float* columns[Count];
    for (int b = 0; b < Count; ++b) columns[b] = table.data + pass.columns[first + b];
    for (Int i = 0; i < terms; ++i) {
      const Int row = pass.terms[i].row;
      const float weight = pass.terms[i].weight * gain;
      for (int b = 0; b < Count; ++b) sums[b] += Block<Team>::from(columns[b] + row) * weight;
    }
    for (int b = 0; b < Count; ++b) sums[b].put(pass.slots + (first + b) * kBlock);
  }

  template <class Team>
  TP_BODY Int drop_light_terms(Team& team, const Pass& pass, const Cell& cell, Int terms) const {
    const auto mass = [&](const Term& term) {
      const bool lexical = term.row >= lexical_panels[cell.symbol].offset;
      const Panel panel = (lexical ? lexical_panels : panels)[cell.symbol];
      const Int row = panel.first_row + (term.row - panel.offset) / panel.width;
      return term.weight * (lexical ? lexical_weights : row_weights)(row);
    };
    Int kept = 0;
    if (team.leader()) {
      float heaviest = 0.0f;
      for (Int i = 0; i < terms; ++i) heaviest = larger(heaviest, mass(pass.terms[i]));
      for (Int i = 0; i < terms; ++i) {
        if (mass(pass.terms[i]) >= cutoff * heaviest) pass.terms[kept++] = pass.terms[i];
      }
    }
    team.sync();
    return team.max(kept);
  }

  template <class Team>
  TP_BODY void drop_light_slots(Team& team, float* outside, Int size) const {
    float heaviest = 0.0f;
    team.each(size, [&](Index i) { heaviest = larger(heaviest, ::fabsf(outside[i])); });
    heaviest = team.max(heaviest);
    team.each(size, [&](Index i) {
      if (::fabsf(outside[i]) < cutoff * heaviest) outside[i] = 0.0f;
    });
    team.sync();
  }
};

}  // namespace treeproj::grammar
