// One segment's attention for one head on a CPU: a few queries at a time share each key and value.
#pragma once

#include <type_traits>

#include "spans/attention_terms.h"

namespace treeproj {

template <class Stored, class Team>
struct CpuAttention {
  const AttentionTerms<Stored>& terms;
  Team& team;
  Segment segment;
  Index head, key_head;
  Index pitch;  // of the scores, which are the team's scratch

  // The queries from `first` on, `Rows` at a time and then fewer.
  template <int Rows>
  void attend(Index first) const {
    float* scores = team.template scratch<float>();
    for (; first + Rows <= segment.queries(terms.with_specials); first += Rows) {
      for (int row = 0; row < Rows; ++row) prefetch(first + row, (head + 1) % terms.heads());
      float peaks[Rows], outside[Rows], normalisers[Rows];
      terms.is_plain() ? score<true>(first, scores, peaks) : score<false>(first, scores, peaks);
      for (int row = 0; row < Rows; ++row) {
        outside[row] = 0;
        if (terms.outside_logit) {
          const float logit = terms.outside_logit(segment.source(first + row), head);
          peaks[row] = larger(peaks[row], logit);
          outside[row] = ::expf(logit - peaks[row]);
        }
        store(scores + row * pitch + segment.size(), splat<typename Team::Pack>(-kInfinity));
        const float mass = exponentials(team, scores + row * pitch, segment.size(), peaks[row]);
        normalisers[row] = 1 / (mass + outside[row]);
      }
      if (terms.out) mix(first, scores, outside, normalisers);
      for (int row = 0; !terms.out && row < Rows; ++row) {
        const Index heads = terms.heads();
        float* own = terms.weights.row(segment.weights + (first + row) * segment.size() * heads);
        for (Index other = 0; other < segment.size(); ++other) {
          own[other * heads + head] = scores[row * pitch + other] * normalisers[row];
        }
      }
    }
    if constexpr (Rows > 1) attend<Rows / 2>(first);
  }

 private:
  // Logits, and each row's largest.
  template <bool Plain, int Rows>
  void score(Index first, float* scores, float (&peaks)[Rows]) const {
    const Stored* asked[Rows];
    for (int row = 0; row < Rows; ++row) {
      asked[row] = terms.query.row(segment.source(first + row), head), peaks[row] = -kInfinity;
    }
    for (Index other = 0; other < segment.size(); ++other) {
      float products[Rows] = {};
      if (!terms.is_unseen(segment, first, Rows, other)) {
        const Stored* key = terms.key.row(segment.source(other), key_head);
        team.dots(asked, key, terms.channels(), products);
      }
      for (int row = 0; row < Rows; ++row) {
        const float logit =
            terms.template logit<Plain>(segment, head, first + row, other, products[row]);
        scores[row * pitch + other] = logit;
        peaks[row] = larger(peaks[row], logit);
      }
    }
  }

  template <int Rows>
  void mix(Index first, const float* scores, const float (&outside)[Rows],
           const float (&normalisers)[Rows]) const {
    // `Packs` runs of channels at once, from the cursor's on, hide the latency of each sum.
    const auto write = [&](auto at, Index channel, auto packs) {
      constexpr int kPacks = decltype(packs)::value;
      typename decltype(at)::Value sums[Rows][kPacks] = {};
      for (Index other = 0; other < segment.size(); ++other) {
        if (terms.is_unseen(segment, first, Rows, other)) continue;
        const Stored* offered = terms.value.row(segment.source(other), key_head, channel);
        for (int pack = 0; pack < kPacks; ++pack) {
          const auto part = at(offered + pack * Team::kPack);
          for (int row = 0; row < Rows; ++row) {
            sums[row][pack] += scores[row * pitch + other] * part;
          }
        }
      }
      for (int row = 0; row < Rows; ++row) {
        Stored* result = terms.out.row(segment.target(first + row), head, channel);
        for (int pack = 0; pack < kPacks; ++pack) {
          auto sum = sums[row][pack];
          if (terms.outside_value) {
            const float* offered = terms.outside_value.row(segment.source(first + row), head);
            sum += outside[row] * at(offered + channel + pack * Team::kPack);
          }
          at.put(result + pack * Team::kPack, sum * normalisers[row]);
        }
      }
    };
    Index done = 0;
    for (; done + 2 * Team::kPack <= terms.channels(); done += 2 * Team::kPack) {
      write(Cursor<typename Team::Pack>{0}, done, std::integral_constant<int, 2>{});
    }
    team.across(terms.channels() - done,
                [&](auto at) { write(at, done, std::integral_constant<int, 1>{}); });
  }

  // A head's vectors lie a whole row apart, which a CPU does not foresee.
  void prefetch(Index token, Index next_head) const {
    const Index row = segment.source(token), next_key_head = terms.key_head_of(next_head);
    for (Index at = 0; at < terms.channels(); at += 64 / sizeof(Stored)) {
      __builtin_prefetch(terms.query.row(row, next_head, at));
      __builtin_prefetch(terms.key.row(row, next_key_head, at));
      __builtin_prefetch(terms.value.row(row, next_key_head, at));
      if (terms.out) __builtin_prefetch(terms.out.row(segment.target(token), next_head, at), 1);
    }
  }
};

}  // namespace treeproj
