// The tree of a forest with the greatest sum of edge scores: max-rule-product, on log posteriors.
#pragma once

#include "grammar/forest/forest.h"

namespace treeproj::grammar {

struct ForestDecode : ForestTables<const Int> {
  static constexpr const char* kName = "forest_decode";

  View<const float, 1> edge_scores;
  View<float, 1> best;         // workspace like columns: the best score under each block
  Records<Edge, Int> choices;  // workspace like columns: each block's cell, and its best edge
  Records<Node, Int> nodes;    // kNodesPerWord for each token
  View<Int, 1> counts;
  View<float, 1> scores;
  TP_FIELDS_AFTER(ForestTables, edge_scores, best, choices, nodes, counts, scores)

  Index items() const { return extents.size(); }
  Index scratch_bytes() const { return sizeof(Int) * (kMaxWords + 1); }

  void check() const {
    require(edge_scores.has_shape(edges.size()) && best.has_shape(columns.shape[0]) &&
                choices.size() == columns.shape[0] && counts.has_shape(items()) &&
                scores.has_shape(items()),
            "an output has the wrong shape");
  }

  void check_indices() const {
    for (Index sentence = 0; sentence < items(); ++sentence) {
      check_forest(forest(sentence), nodes.size() / kNodesPerWord, INT32_MAX);
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const Forest forest = this->forest(sentence);
    const float* own = edge_scores.data + forest.extent.first_edge;
    float* below = best.data + forest.extent.first_block;
    Edge* chosen = choices.at(forest.extent.first_block);
    team.each(forest.extent.blocks, [&](Index i) { below[i] = 0.0f, chosen[i] = {-1, -1}; });
    team.sync();
    for (Int at = 0; at < forest.extent.cells; ++at) {
      const Cell cell = forest.cells[at];
      float peak = -kInfinity;
      Int winner = forest.productions[cell.first].first_edge;
      team.each(cell.last - cell.first, [&](Index i) {
        const Production production = forest.productions[cell.first + i];
        for (Int e = production.first_edge; e < production.first_edge + production.edges; ++e) {
          const float factor = production.kind == kInner ? 0.0f : own[e];
          const float score = factor + below[forest.edges[e].left] + below[forest.edges[e].right];
          if (score > peak) peak = score, winner = e;
        }
      });
      const float overall = team.max(peak);
      winner = team.min(peak == overall ? winner : INT32_MAX);
      team.each(cell.blocks, [&](Index i) {
        below[cell.first_block + i] = overall;
        chosen[cell.first_block + i] = {at, winner};
      });
      team.sync();
    }
    if (team.leader()) trace(forest, sentence, below, chosen, team.template scratch<Int>());
  }

 private:
  TP_INLINE void trace(const Forest& forest, Index sentence, const float* below, const Edge* chosen,
                       Int* stack) const {
    const Extent& extent = forest.extent;
    Node* out = nodes.at(Index(extent.first_token) * kNodesPerWord);
    Int count = 0, depth = 0;
    if (extent.cells) stack[depth++] = forest.cells[extent.cells - 1].first_block;
    scores(sentence) = depth ? below[stack[0]] : -kInfinity;
    while (depth > 0 && depth < kMaxWords + 1 && count < extent.words * kNodesPerWord) {
      const auto [at, winner] = chosen[stack[--depth]];
      if (at < 0) break;
      const Cell cell = forest.cells[at];
      const Edge edge = forest.edges[winner];
      out[count++] = {cell.symbol, cell.start, cell.end, edge.left == 0};
      if (edge.right) stack[depth++] = edge.right;
      if (edge.left) stack[depth++] = edge.left;
    }
    counts(sentence) = count;
  }
};

}  // namespace treeproj::grammar
