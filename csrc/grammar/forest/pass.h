// Inside and outside over forests: log Z, its gradient, and each edge's posterior.
//
// `Overlap` says how a rule meets its children's inside functions, which is all that differs
// between kinds of latent vector grammar. This file holds the order of work and the scaling:
// values are stored divided by a power of two, and outside weights are d log Z / d stored value.
#pragma once

#include "grammar/forest/forest.h"
#include "grammar/pass.h"

namespace treeproj::grammar {

// One component of a cell's inside function.
struct Term {
  Int row, value;        // offsets into the table and into the productions' values
  float weight, factor;  // weight = factor * value
};

// What a pass keeps for one sentence.
struct Workspace {
  float *slots, *values, *slots_outside, *values_outside;
  Int *slot_exponents, *value_exponents;
  Term* terms;

  static TP_INLINE Index floats(const Extent& extent) {
    return (2 * kBlock + 1) * (Index(extent.blocks) + extent.production_blocks) +
           4 * Index(extent.widest_cell);
  }

  TP_INLINE Workspace(float* memory, const Extent& extent) {
    const Index slot_floats = Index(extent.blocks) * kBlock;
    const Index value_floats = Index(extent.production_blocks) * kBlock;
    slots = memory, values = slots + slot_floats;
    slots_outside = values + value_floats, values_outside = slots_outside + slot_floats;
    slot_exponents = reinterpret_cast<Int*>(values_outside + value_floats);
    value_exponents = slot_exponents + extent.blocks;
    terms = reinterpret_cast<Term*>(value_exponents + extent.production_blocks);
  }

  TP_INLINE Int exponent(const Edge& edge) const {
    return slot_exponents[edge.left] + slot_exponents[edge.right];
  }

  // What an edge's stored product is worth in its production's scale.
  TP_INLINE float share(const Edge& edge, const Production& production) const {
    return power_of_two(exponent(edge) - value_exponents[production.block]);
  }
};

// A sentence in progress, as an Overlap sees it.
struct Pass : Forest, Workspace {
  float* table_gradient;  // null when no gradient is wanted
  float* edge_scores;     // null when no posteriors are wanted
  Index first_bias;       // in the table, of this sentence's productions

  TP_INLINE void score(Int edge, float posterior) const {
    edge_scores[edge] += logarithm(larger(posterior, 1e-37f));
  }
};

template <class Overlap>
struct ForestPass : ForestTables<const Int>, PassOutputs {
  static constexpr const char* kName = Overlap::kName;

  Overlap overlap;
  bool biased;  // the table ends with a log potential for each production
  TP_FIELDS_AFTER(ForestTables, overlap, biased, static_cast<PassOutputs&>(*this))

  Index items() const { return workspace.shape[0]; }
  Index scratch_bytes() const { return overlap.scratch_bytes(); }

  void check() const {
    overlap.check();
    check_outputs(extents.size(), overlap.table.shape[0]);
    require(!biased || overlap.table.shape[0] >= productions.size(), "the table lacks the biases");
    require(!edge_scores || edge_scores.has_shape(edges.size()), "edge_scores must be [edges]");
  }

  void check_indices() const {
    overlap.check_indices();
    for (Index sentence = 0; sentence < extents.size(); ++sentence) {
      const Forest forest = this->forest(sentence);
      check_forest(forest, overlap.entries.shape[0], overlap.entries.shape[1]);
      require(Workspace::floats(forest.extent) <= workspace.shape[1], "workspace is too small");
      for (Int i = 0; i < forest.extent.cells; ++i) overlap.check_cell(forest, forest.cells[i]);
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index shard) const {
    const FlushDenormals flush;
    for (Index sentence = shard; sentence < extents.size(); sentence += workspace.shape[0]) {
      const Forest forest = this->forest(sentence);
      const Pass pass{forest, Workspace(workspace.row(shard), forest.extent), gradient_of(shard),
                      edge_scores ? edge_scores.data + forest.extent.first_edge : nullptr,
                      overlap.table.shape[0] - productions.size() + forest.extent.first_production};
      inside(team, pass);
      const Int root = pass.extent.cells ? pass.cells[pass.extent.cells - 1].first_block : 0;
      const float total = root ? pass.slots[root * kBlock] : 0.0f;
      if (team.leader()) {
        log_inside(sentence) = logarithm(total) + 0.69314718056 * pass.slot_exponents[root];
      }
      if ((weights || edge_scores) && total > 0.0f && total < kInfinity) {
        outside(team, pass, root, (weights ? weights(sentence) : 1.0f) / total);
      }
      team.sync();
    }
  }

 private:
  // A production's potential is mantissa * 2^exponent, so that no potential leaves float's range.
  struct Bias {
    Int exponent;
    float mantissa;
  };

  TP_INLINE Bias bias_of(const Pass& pass, Index production) const {
    if (!biased) return {0, 1.0f};
    const float bits = overlap.table(pass.first_bias + production) * 1.44269504f;
    const float whole = ::rintf(smaller(larger(bits, -1e4f), 1e4f));
    return {Int(whole), ::exp2f(bits - whole)};
  }

  // The gradient by a log potential is its production's posterior.
  template <class Team>
  TP_BODY void credit_biases(Team& team, const Pass& pass, const Cell& cell) const {
    team.each(cell.last - cell.fresh, [&](Index i) {
      const Production& production = pass.productions[cell.fresh + i];
      float posterior = 0.0f;
      for (Int c = production.block * kBlock, n = 0; n < production.components; ++c, ++n) {
        posterior += pass.values[c] * pass.values_outside[c];
      }
      pass.table_gradient[pass.first_bias + cell.fresh + i] = posterior;
    });
  }

  // Lists the cell's components in a common scale, whose exponent it returns.
  template <class Team>
  TP_BODY Int list_terms(Team& team, const Pass& pass, const Cell& cell, float& peak) const {
    const Production* productions = pass.productions + cell.first;
    Int exponent = INT32_MIN;
    team.each(cell.last - cell.first, [&](Index i) {
      const Int own = bias_of(pass, cell.first + i).exponent;
      exponent = larger(exponent, pass.value_exponents[productions[i].block] + own);
    });
    exponent = team.max(exponent);
    const Int stride = overlap.row_stride(cell);
    float heaviest = 0.0f;
    team.each(cell.last - cell.first, [&](Index i) {
      const Production production = productions[i];
      const Bias bias = bias_of(pass, cell.first + i);
      const float factor = bias.mantissa * power_of_two(pass.value_exponents[production.block] +
                                                        bias.exponent - exponent);
      const Int row = overlap.first_row(pass, cell, production), value = production.block * kBlock;
      Term* terms = pass.terms + (production.rows_before - productions[0].rows_before);
      for (Int c = 0; c < production.components; ++c) {
        const float weight = factor * pass.values[value + c];
        terms[c] = {row + c * stride, value + c, weight, factor};
        heaviest = larger(heaviest, weight);
      }
    });
    peak = team.max(heaviest);
    team.sync();
    return exponent;
  }

  template <class Team>
  TP_BODY void inside(Team& team, const Pass& pass) const {
    team.each(kUnitBlocks * kBlock, [&](Index i) { pass.slots[i] = 1.0f; });
    team.each(kUnitBlocks, [&](Index i) { pass.slot_exponents[i] = 0; });
    team.sync();
    for (Int at = 0; at < pass.extent.cells; ++at) {
      const Cell cell = pass.cells[at];
      team.each(cell.last - cell.fresh, [&](Index i) {
        const Production& production = pass.productions[cell.fresh + i];
        Int exponent = kNothing;
        for (Int e = 0; e < production.edges; ++e) {
          exponent = larger(exponent, pass.exponent(pass.edges[production.first_edge + e]));
        }
        pass.value_exponents[production.block] = exponent;
      });
      team.sync();
      overlap.produce(team, pass, cell);
      team.sync();
      float peak;
      const Int exponent = list_terms(team, pass, cell, peak), shift = exponent_of(peak);
      overlap.project(team, pass, cell, rows_of(pass, cell), power_of_two(-shift));
      team.each(cell.blocks, [&](Index i) {
        pass.slot_exponents[cell.first_block + i] = peak > 0.0f ? exponent + shift : kNothing;
      });
      team.sync();
    }
  }

  template <class Team>
  TP_BODY void outside(Team& team, const Pass& pass, Int root, float seed) const {
    team.across((Index(pass.extent.blocks) + pass.extent.production_blocks) * kBlock,
                [&](auto at) { at.put(pass.slots_outside, typename decltype(at)::Value{}); });
    team.sync();
    if (team.leader()) pass.slots_outside[root * kBlock] = seed;
    team.sync();
    for (Int at = pass.extent.cells - 1; at >= 0; --at) {
      const Cell cell = pass.cells[at];
      float peak;
      list_terms(team, pass, cell, peak);
      overlap.project_back(team, pass, cell, rows_of(pass, cell), power_of_two(-exponent_of(peak)));
      team.sync();
      if (biased && pass.table_gradient) credit_biases(team, pass, cell);
      overlap.produce_back(team, pass, cell);
      team.sync();
    }
  }
};

}  // namespace treeproj::grammar
