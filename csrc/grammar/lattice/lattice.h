// The tags that a tagger considers. Sentences lie end to end, with one boundary position around
// each, whose only candidate is the last tag. An edge joins two candidates of neighbours.
#pragma once

#include "grammar/block.h"

namespace treeproj::grammar {

struct Candidate {
  Int tag, emission;
};

struct LatticeKernel : Kernel {
  View<const Index, 1> bounds;            // [sentences + 1] positions
  View<const Index, 1> first_candidates;  // [positions + 1]
  View<const Index, 1> first_edges;  // [positions]: to the next position, by source, then target
  Records<Candidate> candidates;
  TP_FIELDS(bounds, first_candidates, first_edges, candidates)

  TP_INLINE Index sentences() const { return bounds.shape[0] - 1; }
  TP_INLINE Index count(Index position) const {
    return first_candidates(position + 1) - first_candidates(position);
  }
  TP_INLINE const Candidate* at(Index position) const {
    return candidates.at(first_candidates(position));
  }

  void check() const {
    require(bounds.shape[0] > 0 && first_edges.shape[0] > 0 &&
                first_candidates.has_shape(first_edges.shape[0] + 1),
            "the lattice's tables disagree");
  }

  // Returns the number of edges.
  Index check_lattice() const {
    const Index positions = first_edges.shape[0];
    Index edges = 0;
    for (Index i = 0; i <= positions; ++i) {
      require(within(first_candidates(i), 0, candidates.size()) && (i == 0 || count(i - 1) > 0),
              "a position has no candidates");
    }
    for (Index i = 0; i < positions; ++i) {
      require(first_edges(i) == edges, "first_edges does not count the edges");
      if (i + 1 < positions) edges += count(i) * count(i + 1);
    }
    for (Index i = 0; i <= sentences(); ++i) {
      require(within(bounds(i), 1, positions) && count(bounds(i)) == 1 &&
                  (i == 0 || bounds(i) > bounds(i - 1) + 1),
              "a sentence is out of range");
    }
    return edges;
  }
};

// The path with the greatest sum of edge scores.
struct LatticeDecode : LatticeKernel {
  static constexpr const char* kName = "lattice_decode";

  View<const float, 1> edge_scores;
  View<float, 1> best;    // workspace [candidates]
  View<Int, 1> previous;  // workspace [candidates]
  View<Int, 1> tags;      // [positions]; boundaries are not written
  TP_FIELDS_AFTER(LatticeKernel, edge_scores, best, previous, tags)

  Index items() const { return sentences(); }
  Index grain() const { return 64; }

  void check() const {
    LatticeKernel::check();
    require(best.has_shape(candidates.size()) && previous.has_shape(candidates.size()) &&
                tags.has_shape(first_edges.shape[0]),
            "an output has the wrong shape");
  }

  void check_indices() const {
    require(edge_scores.has_shape(check_lattice()), "edge_scores must be [edges]");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const Index start = bounds(sentence), end = bounds(sentence + 1);
    for (Index position = start + 1; position <= end; ++position) {
      const float* before = &best(first_candidates(position - 1));
      const float* scores = &edge_scores(first_edges(position - 1));
      team.each(count(position), [&](Index target) {
        float peak = -kInfinity;
        Int chosen = 0;
        for (Int source = 0; source < count(position - 1); ++source) {
          const float score = (position == start + 1 ? 0.0f : before[source]) +
                              scores[source * count(position) + target];
          if (score > peak) peak = score, chosen = source;
        }
        best(first_candidates(position) + target) = peak;
        previous(first_candidates(position) + target) = chosen;
      });
      team.sync();
    }
    if (!team.leader()) return;
    for (Index position = end, chosen = 0; position > start + 1; --position) {
      chosen = previous(first_candidates(position) + chosen);
      tags(position - 1) = at(position - 1)[chosen].tag;
    }
  }
};

}  // namespace treeproj::grammar
