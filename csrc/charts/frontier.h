// Which spans the greedy decoder must learn more about before it can go on.
//
// Each span's cost is known only to lie in [costs, upper]: [0, inf) before it is computed, a narrow
// range after a low-precision pass, one value after an exact one. The walk descends wherever these
// bounds settle the split and marks spans wherever they do not.
#pragma once

#include "charts/chart.h"

namespace treeproj {

struct Frontier : ChartKernel {
  static constexpr const char* kName = "frontier";

  View<const float, 3> upper;
  bool prune;  // false asks for every split of each visited node, as the tree scores need
  View<std::int32_t, 3> nodes;  // [sentence, n - 1, 3]: the part of the tree that is settled
  // How soon each span is wanted: 0 is now, then come the half-known splits of a node, the most
  // promising first, and kLast is any other unknown span under an unsettled node. Entries are only
  // lowered, so several charts can share them.
  View<std::uint8_t, 3> turns;
  static constexpr int kLast = 8;

  TP_FIELDS_AFTER(ChartKernel, upper, prune, nodes, turns)

  void check() const {
    ChartKernel::check();
    require(upper.has_shape(items(), words(), words()), "upper must match costs");
    require(turns.has_shape(items(), words(), words()), "turns must match costs");
    require(nodes.has_shape(items(), words() - 1, 3), "nodes must be [batch, n - 1, 3]");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    descend(team, nodes, sentence, static_cast<int>(length(sentence)), [&](int start, int end) {
      if (is_leaf(sentence, start, end)) return kNoSplit;
      const Node node{*this, sentence, start, end};
      const int split = visit(team, node);
      team.sync();
      for (int i = start; split == kNoSplit && end > start + 1 && i <= end; ++i) {
        team.each(end - i + 1, [&](Index offset) { node.want_if_unknown(i, i + offset, kLast); });
      }
      return split;
    });
  }

 private:
  struct Node {
    const Frontier& chart;
    Index sentence;
    int start, end;

    TP_INLINE float low(int at) const {
      return chart.costs(sentence, start, at) + chart.costs(sentence, at + 1, end);
    }
    TP_INLINE float high(int at) const {
      return chart.upper(sentence, start, at) + chart.upper(sentence, at + 1, end);
    }
    TP_INLINE bool unknown(int i, int j) const { return chart.upper(sentence, i, j) == kInfinity; }
    TP_INLINE int unknown_sides(int at) const { return unknown(start, at) + unknown(at + 1, end); }

    TP_INLINE void want(int i, int j, int turn) const {
      std::uint8_t& entry = chart.turns(sentence, i, j);
      entry = smaller<int>(entry, turn);
    }
    TP_INLINE void want_if_unknown(int i, int j, int turn) const {
      if (unknown(i, j)) want(i, j, turn);
    }
    TP_INLINE void want_unknown(int at, int turn) const {
      want_if_unknown(start, at, turn), want_if_unknown(at + 1, end, turn);
    }
    TP_INLINE void want_shorter(int at) const {
      at - start < end - at ? want(start, at, 0) : want(at + 1, end, 0);
    }
    TP_INLINE void want_if_inexact(int i, int j) const {
      if (chart.costs(sentence, i, j) < chart.upper(sentence, i, j)) want(i, j, 0);
    }
  };

  template <class Team>
  TP_BODY int visit(Team& team, const Node& node) const {
    const Split best =
        best_split(team, node.start, node.end, [&](int at) { return node.high(at); });
    // Whether a split could still beat the best one, or tie with it from the left.
    const auto open = [&](int at) {
      return at == best.at || node.low(at) < best.cost ||
             (node.low(at) == best.cost && at < best.at);
    };
    const auto each_split = [&](auto&& body) {
      team.each(node.end - node.start, [&](Index i) { body(node.start + static_cast<int>(i)); });
    };
    const auto count = [&](auto&& holds) {
      int found = 0;
      each_split([&](int at) { found += holds(at) ? 1 : 0; });
      return team.sum(found);
    };

    if (!prune && count([&](int at) { return node.unknown_sides(at) > 0; }) > 0) {
      each_split([&](int at) { node.want_unknown(at, 0); });
      return kNoSplit;
    }
    if (count(open) == 1) return best.at;

    // Short spans are cheap, and one that is costly enough rules out its long sibling.
    const auto untouched = [&](int at) { return open(at) && node.unknown_sides(at) == 2; };
    const auto half_known = [&](int at) { return open(at) && node.unknown_sides(at) == 1; };
    if (count(untouched) > 0) {
      each_split([&](int at) {
        if (untouched(at)) node.want_shorter(at);
      });
    } else if (count(half_known) > 0) {
      each_split([&](int at) {
        if (!half_known(at)) return;
        int ahead = 0;
        for (int other = node.start; other < node.end && ahead < kLast; ++other) {
          ahead += half_known(other) && node.low(other) < node.low(at);
        }
        node.want_unknown(at, ahead);
      });
    } else {
      each_split([&](int at) {
        if (!open(at)) return;
        node.want_if_inexact(node.start, at);
        node.want_if_inexact(at + 1, node.end);
      });
    }
    return kNoSplit;
  }
};

}  // namespace treeproj
