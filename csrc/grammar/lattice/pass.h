// Forward-backward over lattices: log Z, its gradient, and edge scores, each the log
// posterior of an edge plus that of its target.
//
// A message is a weight for each component of an edge. At a token, `Overlap` gives the matrix from
// the components of an incoming edge to those of an outgoing one, with the emission between them.
#pragma once

#include "grammar/lattice/lattice.h"
#include "grammar/pass.h"

namespace treeproj::grammar {

// A tag at a token, between two others.
struct Triple {
  Int before, tag, after, emission;
};

// `table` starts with [tags, width] weights for the edges that leave a sentence's first boundary.
struct ChainTable {
  // Rows of a matrix that are computed together, so that their long chains of arithmetic overlap.
  static constexpr int kRows = 4;

  View<const float, 1> table;
  Int tags, components;  // tags counts the boundary
  TP_FIELDS(table, tags, components)

  TP_INLINE Index width() const { return round_up(components, kBlock); }
  TP_INLINE Index pairs() const { return Index(tags) * tags; }

  void check() const {
    require(tags > 1 && tags <= 4096 && components > 0 && components <= 64,
            "tags or components is out of range");
  }
};

template <class Overlap>
struct LatticePass : LatticeKernel, PassOutputs {
  static constexpr const char* kName = Overlap::kName;
  static constexpr int kRows = Overlap::kRows;

  Overlap overlap;
  bool keep_matrices;  // in the workspace, for the backward pass
  TP_FIELDS_AFTER(LatticeKernel, overlap, keep_matrices, static_cast<PassOutputs&>(*this))

  Index items() const { return workspace.shape[0]; }

  void check() const {
    LatticeKernel::check();
    overlap.check();
    check_outputs(sentences(), overlap.table.shape[0]);
  }

  void check_indices() const {
    const Index edges = check_lattice(), emissions = overlap.emissions();
    require(!edge_scores || edge_scores.has_shape(edges), "edge_scores must be [edges]");
    for (Index i = 0; i < candidates.size(); ++i) {
      require(within(candidates[i].tag, 1, overlap.tags) &&
                  within(candidates[i].emission, 1, emissions),
              "a candidate is out of range");
    }
    for (Index sentence = 0; sentence < sentences(); ++sentence) {
      const Index start = bounds(sentence), end = bounds(sentence + 1);
      Index floats = end - start + 2 * (first_edges(end) - first_edges(start)) * overlap.width();
      for (Index i = start + 1; i < end; ++i) floats += matrix_floats(i);
      require(floats <= workspace.shape[1], "workspace is too small");
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index shard) const {
    const FlushDenormals flush;
    for (Index sentence = shard; sentence < sentences(); sentence += workspace.shape[0]) {
      const Index start = bounds(sentence), end = bounds(sentence + 1);
      const Index size = (first_edges(end) - first_edges(start)) * overlap.width();
      float* memory = workspace.row(shard);
      Pass pass{
          start, end, memory, memory + size, memory + 2 * size, memory + 2 * size + end - start};
      const double total = forward(team, pass);
      if (team.leader()) log_inside(sentence) = total;
      if ((weights || edge_scores) && total > -kInfinity && total < kInfinity) {
        backward(team, pass, weights ? weights(sentence) : 1.0f, gradient_of(shard));
      }
      team.sync();
    }
  }

 private:
  // Forward messages sum to 1 / gain at each position. Backward ones are d log Z / d forward.
  struct Pass {
    Index start, end;
    float *forward, *backward, *gains, *matrices;
  };

  TP_INLINE Index matrix_floats(Index position) const {
    if (!keep_matrices) return 0;
    return count(position - 1) * count(position) * count(position + 1) * overlap.components *
           overlap.width();
  }

  TP_INLINE Index leaving(const Pass& pass, Index position) const {
    return (first_edges(position) - first_edges(pass.start)) * overlap.width();
  }

  template <class Team>
  TP_BODY double forward(Team& team, Pass& pass) const {
    using Eight = Block<Team>;
    const Index width = overlap.width(), components = overlap.components;
    double log_total = 0.0, product = 1.0;
    float gain = 1.0f;
    for (Index position = pass.start; position < pass.end; ++position) {
      const Index own = count(position), targets = count(position + 1);
      const Index sources = position > pass.start ? count(position - 1) : 0;
      float* out = pass.forward + leaving(pass, position);
      const float* in = out - sources * own * width;
      Eight mass;
      team.each(own * targets, [&](Index edge) {
        const Index middle = Int(edge) / Int(targets);
        const Candidate here = at(position)[middle];
        const Int after = at(position + 1)[edge - middle * targets].tag;
        for (Index c = 0; c < width; c += kBlock) {
          Eight sum = sources ? Eight{} : Eight::from(overlap.table.data + after * width + c);
          for (Index source = 0; source < sources; ++source) {
            const Triple triple{at(position - 1)[source].tag, here.tag, after, here.emission};
            const float* message = in + (source * own + middle) * width;
            float* matrix =
                pass.matrices + (source * own * targets + edge) * components * width + c;
            for (Index k = 0; k < components; k += kRows) {
              Eight rows[kRows];
              overlap.rows(triple, k, c, rows);
              for (int i = 0; i < kRows; ++i) {
                if (k + i >= components) break;
                if (keep_matrices) rows[i].put(matrix + (k + i) * width);
                sum += rows[i] * (message[k + i] * gain);
              }
            }
          }
          sum.put(out + edge * width + c);
          mass += sum;
        }
      });
      const float total = team.sum(mass.total());
      gain = 1.0f / total;
      if (team.leader()) pass.gains[position - pass.start] = gain;
      if (sources) pass.matrices += matrix_floats(position);
      team.sync();
      if (total == 0.0f) return -kInfinity;
      product *= total;
      if (product < 1e-200 || product > 1e200) log_total += ::log(product), product = 1.0;
    }
    return log_total + ::log(product);
  }

  template <class Team>
  TP_BODY void backward(Team& team, Pass& pass, float weight, float* gradient) const {
    using Eight = Block<Team>;
    const Index width = overlap.width(), components = overlap.components;
    team.each(count(pass.end - 1) * width, [&](Index i) {
      pass.backward[leaving(pass, pass.end - 1) + i] =
          weight * pass.gains[pass.end - 1 - pass.start];
    });
    team.sync();
    for (Index position = pass.end - 1; position > pass.start; --position) {
      if (edge_scores) score_edges(team, pass, position);
      pass.matrices -= matrix_floats(position);
      const Index own = count(position), targets = count(position + 1);
      const Index in = leaving(pass, position - 1);
      const float* out = pass.backward + leaving(pass, position);
      const float gain = pass.gains[position - 1 - pass.start];
      each_entering(team, position, gradient != nullptr, [&](Index edge) {
        const Index source = Int(edge) / Int(own), middle = edge - source * own;
        const Candidate here = at(position)[middle];
        for (Index k = 0; k < components; k += kRows) {
          Eight sums[kRows];
          for (Index target = 0; target < targets; ++target) {
            const Triple triple{at(position - 1)[source].tag, here.tag,
                                at(position + 1)[target].tag, here.emission};
            const float* kept = pass.matrices + (edge * targets + target) * components * width;
            for (Index c = 0; c < width; c += kBlock) {
              const Eight outer = Eight::from(out + (middle * targets + target) * width + c);
              Eight rows[kRows];
              if (!keep_matrices) overlap.rows(triple, k, c, rows);
              for (int i = 0; i < kRows; ++i) {
                if (k + i >= components) break;
                sums[i] +=
                    outer * (keep_matrices ? Eight::from(kept + (k + i) * width + c) : rows[i]);
              }
              for (Index i = k; gradient && i < smaller(k + kRows, components); ++i) {
                overlap.credit(triple, i, c, outer * (pass.forward[in + edge * width + i] * gain),
                               gradient);
              }
            }
          }
          for (int i = 0; i < kRows; ++i)
            pass.backward[in + edge * width + k + i] = sums[i].total() * gain;
        }
        for (Index k = round_up(components, kRows); k < width; ++k)
          pass.backward[in + edge * width + k] = 0.0f;
      });
      team.sync();
    }
    if (edge_scores) score_edges(team, pass, pass.start);
    if (!gradient) return;
    team.each(width, [&](Index c) {
      for (Index i = 0; i < count(pass.start + 1); ++i) {
        gradient[at(pass.start + 1)[i].tag * width + c] += pass.backward[i * width + c];
      }
    });
  }

  // body(edge) for the edges into a position. Whatever of the table they meet there is their tag's
  // alone, so with `by_tag` no two lanes add to one gradient.
  template <class Team>
  TP_INLINE void each_entering(Team& team, Index position, bool by_tag, auto&& body) const {
    const Index own = count(position), edges = count(position - 1) * own;
    if constexpr (!Team::kGpu) return team.each(edges, body);
    const auto owner = [&](Index edge) { return by_tag ? at(position)[edge % own].tag : edge; };
    for (Index edge = 0;; ++edge) {
      while (edge < edges && owner(edge) % team.lanes() != team.lane()) ++edge;
      if (edge == edges) return;
      body(edge);
    }
  }

  template <class Team>
  TP_BODY void score_edges(Team& team, const Pass& pass, Index position) const {
    const Index width = overlap.width(), sources = count(position), targets = count(position + 1);
    if (sources * targets == 1) return;  // its posterior is 1
    const auto posterior = [&](Index edge) {
      const Index first = leaving(pass, position) + edge * width;
      Block<Team> mass;
      for (Index c = first; c < first + width; c += kBlock) {
        mass += Block<Team>::from(pass.forward + c) * Block<Team>::from(pass.backward + c);
      }
      return larger(mass.total(), 1e-18f);
    };
    team.each(targets, [&](Index target) {
      float of_tag = targets == 1 ? 1.0f : 0.0f;
      for (Index i = 0; targets > 1 && i < sources; ++i) of_tag += posterior(i * targets + target);
      for (Index edge = target; edge < sources * targets; edge += targets) {
        edge_scores(first_edges(position) + edge) += logarithm(posterior(edge) * of_tag);
      }
    });
  }
};

}  // namespace treeproj::grammar
