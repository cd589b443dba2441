// What the chart kernels share: the arguments, the bottom-up recurrence and the top-down walk.
#pragma once

#include "runtime/kernel.h"
#include "runtime/math.h"

namespace treeproj {

// A table by [end - start][start]. Spans of one width are adjacent, so lanes and SIMD packs run
// over starts and a recurrence needs no reduction.
struct ByWidth {
  float* cells;
  Index pitch;
  TP_INLINE float* width(Index extent) const { return cells + extent * pitch; }
  TP_INLINE float& span(Index start, Index end) const { return width(end - start)[start]; }
};

struct ChartKernel : Kernel {
  View<const float, 3> costs;  // [sentence, start, end]
  View<const Index, 1> lengths;
  Optional<const bool, 3> leaves;  // spans that are never split

  TP_FIELDS(costs, lengths, leaves)

  Index items() const { return costs.shape[0]; }
  TP_INLINE Index words() const { return costs.shape[1]; }

  void check() const {
    require(words() > 0 && costs.shape[2] == words(), "costs must be [batch, n, n]");
    require(lengths.has_shape(items()), "needs one length a chart");
    require(!leaves || leaves.has_shape(items(), words(), words()), "leaves must match costs");
  }

  void check_indices() const {
    for (Index sentence = 0; sentence < items(); ++sentence) {
      require(lengths(sentence) >= 1 && lengths(sentence) <= words(), "a length is out of range");
    }
  }

  // Lengths on a device are not checked beforehand.
  TP_INLINE Index length(Index sentence) const {
    return larger<Index>(1, smaller(lengths(sentence), words()));
  }

  TP_INLINE bool is_leaf(Index sentence, Index start, Index end) const {
    return start == end || (leaves && leaves(sentence, start, end));
  }

  struct Survey {
    bool forbidden;  // some cost is +inf
    bool invalid;    // some cost is NaN or -inf
  };

  template <class Team>
  TP_BODY Survey survey(Team& team, Index sentence) const {
    const Index n = length(sentence);
    int forbidden = 0, invalid = 0;
    for (Index start = 0; start < n; ++start) {
      const float* row = costs.row(sentence, start, start);
      team.each(n - start, [&](Index i) {
        forbidden |= row[i] == kInfinity;
        invalid |= !(row[i] > -kInfinity);
      });
    }
    return {team.max(forbidden) != 0, team.max(invalid) != 0};
  }
};

// A chart kernel with tables of its own: [sentence, table, width, start + padding].
template <int Tables>
struct TabledChartKernel : ChartKernel {
  View<float, 4> workspace;

  TP_FIELDS_AFTER(ChartKernel, workspace)

  void check() const {
    ChartKernel::check();
    require(workspace.has_shape(items(), Tables, words(), words() + kMaxPack),
            "the workspace has the wrong shape");
  }

  TP_INLINE ByWidth table(Index sentence, int which) const {
    return {workspace.row(sentence, which), workspace.stride[2]};
  }

  // inside(span) = sign * cost(span) + over_splits(extent, cursor), narrow spans first.
  template <class Team, class OverSplits>
  TP_BODY void fill(Team& team, Index sentence, ByWidth inside, float sign,
                    OverSplits&& over_splits) const {
    const Index n = length(sentence);
    for (Index extent = 0; extent < n; ++extent) {
      float* row = inside.width(extent);
      const Index count = n - extent;
      if (extent > 0) team.each_pack(count, [&](auto at) { at.put(row, over_splits(extent, at)); });
      // A lane reads back only the cells that it has just written.
      team.each(count, [&](Index start) {
        const float below = is_leaf(sentence, start, start + extent) ? 0.0f : row[start];
        row[start] = below + sign * costs(sentence, start, start + extent);
      });
      team.each(Team::kPack - 1, [&](Index pad) { row[count + pad] = 0.0f; });
      team.sync();
    }
  }
};

// The summed values of the children, for the spans at a cursor split after `left_extent`.
template <class At>
TP_INLINE auto children(ByWidth table, Index extent, Index left_extent, At at) {
  return at(table.width(left_extent)) + at(table.width(extent - 1 - left_extent) + left_extent + 1);
}

struct Split {
  float cost;
  int at;  // the last word of the left child
};

// The least cost(k) for k in [start, end), leftmost on ties.
template <class Team, class Cost>
TP_BODY Split best_split(Team& team, int start, int end, Cost&& cost) {
  Split mine{kInfinity, end - 1};
  team.each(end - start, [&](Index offset) {
    const int at = start + static_cast<int>(offset);
    const float candidate = cost(at);
    if (candidate < mine.cost) mine = {candidate, at};
  });
  const float least = team.min(mine.cost);
  return {least, team.min(mine.cost == least ? mine.at : end - 1)};
}

inline constexpr int kNoSplit = -1;

// Writes a tree's nodes in pre-order as (start, split, end). choose(start, end) gives the split, or
// kNoSplit to stop there. A node's place follows from its parent's, so no stack is needed; places
// that no node takes hold -1.
template <class Team, class Choose>
TP_BODY void descend(Team& team, const View<std::int32_t, 3>& nodes, Index sentence, int words,
                     Choose&& choose) {
  const auto place = [&](Index slot, int start, int end) {
    nodes(sentence, slot, 0) = start;
    nodes(sentence, slot, 1) = kNoSplit;
    nodes(sentence, slot, 2) = end;
  };
  team.each(nodes.shape[1], [&](Index slot) {
    slot == 0 && words > 1 ? place(slot, 0, words - 1) : place(slot, -1, -1);
  });
  for (int slot = 0; slot < words - 1; ++slot) {
    team.sync();
    const int start = nodes(sentence, slot, 0), end = nodes(sentence, slot, 2);
    if (start < 0) continue;
    const int split = choose(start, end);
    if (split == kNoSplit || !team.leader()) continue;
    nodes(sentence, slot, 1) = split;
    if (split > start) place(slot + 1, start, split);
    if (split + 1 < end) place(slot + 1 + split - start, split + 1, end);
  }
}

}  // namespace treeproj
