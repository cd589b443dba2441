// Span marginals and log Z of the distribution p(tree) ~ exp(-summed cost).
#pragma once

#include "charts/chart.h"

namespace treeproj {

struct Marginals : TabledChartKernel<4> {
  static constexpr const char* kName = "marginals";
  static constexpr int kLanes = 64;

  View<float, 3> marginals;      // like costs; every cell is written
  View<float, 1> log_partition;  // -inf if there is no tree, NaN if a cost is NaN or -inf

  TP_FIELDS_AFTER(TabledChartKernel, marginals, log_partition)

  void check() const {
    TabledChartKernel::check();
    require(marginals.has_shape(items(), words(), words()), "marginals must match costs");
    require(log_partition.has_shape(items()), "log_partition must be [batch]");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index sentence) const {
    const Index n = length(sentence);
    const bool invalid = survey(team, sentence).invalid;
    const Tables tables{table(sentence, 0), table(sentence, 1), table(sentence, 2),
                        table(sentence, 3)};
    for (Index start = 0; start < words(); ++start) {
      team.each(words(), [&](Index end) { marginals(sentence, start, end) = 0.0f; });
    }
    for (Index extent = 0; extent < n; ++extent) {
      team.each(n - extent + Team::kPack - 1, [&](Index start) {
        tables.as_left.width(extent)[start] = tables.as_right.width(extent)[start] = 0.0f;
      });
    }
    inside_pass(team, sentence, tables);
    if (team.leader()) {
      log_partition(sentence) = invalid ? NAN : tables.inside.span(0, n - 1);
      tables.as_left.span(0, n - 1) = 1.0f;
    }
    team.sync();
    outside_pass(team, sentence, tables);
  }

 private:
  // A span's mass as a left and as a right child are kept apart, so no two lanes share a cell.
  struct Tables {
    ByWidth inside, splits, as_left, as_right;
  };

  template <class Team>
  TP_BODY void inside_pass(Team& team, Index sentence, const Tables& tables) const {
    using Pack = typename Team::Pack;
    // A finite floor, since -inf - -inf is NaN.
    const Pack floor = splat<Pack>(-3e38f);
    fill(team, sentence, tables.inside, -1.0f, [&](Index extent, auto at) {
      Pack peak = floor, sum{};
      for (Index left = 0; left < extent; ++left) {
        peak = larger(peak, children(tables.inside, extent, left, at));
      }
      for (Index left = 0; left < extent; ++left) {
        sum += exponential(children(tables.inside, extent, left, at) - peak);
      }
      const Pack log_sum = peak + logarithm(sum);
      at.put(tables.splits.width(extent), larger(floor, log_sum));
      return log_sum;
    });
  }

  template <class Team>
  TP_BODY void outside_pass(Team& team, Index sentence, const Tables& tables) const {
    const Index n = length(sentence);
    for (Index extent = n - 1; extent >= 0; --extent) {
      float* passed_down = tables.as_left.width(extent);
      team.each(n - extent, [&](Index start) {
        const float summed = passed_down[start] + tables.as_right.width(extent)[start];
        const float mass = summed < 1e-20f ? 0.0f : summed;  // denormal products are slow
        marginals(sentence, start, start + extent) = mass;
        passed_down[start] = is_leaf(sentence, start, start + extent) ? 0.0f : mass;
      });
      for (Index left = 0; left < extent; ++left) {
        float* left_mass = tables.as_left.width(left);
        float* right_mass = tables.as_right.width(extent - 1 - left) + left + 1;
        team.each_pack(n - extent, [&](auto at) {
          const auto log_share =
              children(tables.inside, extent, left, at) - at(tables.splits.width(extent));
          const auto share = at(passed_down) * exponential(log_share);
          at.put(left_mass, at(left_mass) + share);
          at.put(right_mass, at(right_mass) + share);
        });
      }
      team.sync();
    }
  }
};

}  // namespace treeproj
