// The greedy tree (Murty et al., Algorithm 1) or the least-cost tree (their Eq. 4).
#pragma once

#include "charts/chart.h"

namespace treeproj {

struct Decode : TabledChartKernel<1> {
  static constexpr const char* kName = "decode";
  static constexpr int kLanes = 64;

  bool greedy;
  View<std::int32_t, 3> nodes;  // [sentence, n - 1, 3]
  // [sentence]: the tree's summed cost; inf if there is no tree, NaN if a cost is NaN or -inf.
  View<float, 1> total;

  TP_FIELDS_AFTER(TabledChartKernel, greedy, nodes, total)

  void check() const {
    TabledChartKernel::check();
    require(nodes.has_shape(items(), words() - 1, 3), "nodes must be [batch, n - 1, 3]");
    require(total.has_shape(items()), "total must be [batch]");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const int n = static_cast<int>(length(sentence));
    const Survey found = survey(team, sentence);
    // The greedy walk needs the table only to keep out of spans that hold no allowed tree.
    const bool tabled = !greedy || found.forbidden;
    const ByWidth least = table(sentence, 0);
    if (tabled) fill_least(team, sentence, least);

    const auto guide = [&](int start, int end) {
      if (!greedy) return least.span(start, end);
      return tabled && least.span(start, end) == kInfinity ? kInfinity
                                                           : costs(sentence, start, end);
    };
    float sum = costs(sentence, 0, n - 1);
    descend(team, nodes, sentence, n, [&](int start, int end) {
      if (is_leaf(sentence, start, end)) return kNoSplit;
      const Split best = best_split(team, start, end,
                                    [&](int at) { return guide(start, at) + guide(at + 1, end); });
      sum += costs(sentence, start, best.at) + costs(sentence, best.at + 1, end);
      return best.at;
    });
    if (team.leader()) total(sentence) = found.invalid ? NAN : sum;
  }

 private:
  template <class Team>
  TP_BODY void fill_least(Team& team, Index sentence, ByWidth least) const {
    fill(team, sentence, least, 1.0f, [&](Index extent, auto at) {
      auto even = children(least, extent, extent - 1, at), odd = even;
      for (Index left = 0; left + 1 < extent; left += 2) {
        even = smaller(even, children(least, extent, left, at));
        odd = smaller(odd, children(least, extent, left + 1, at));
      }
      return smaller(even, odd);
    });
  }
};

}  // namespace treeproj
