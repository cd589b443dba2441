// One segment's attention for one head on a warp. A few lanes share a query, each with 16 of its
// channels in registers, so that even a short segment fills the warp. The softmax is kept running.
#pragma once

#include "spans/attention_terms.h"

namespace treeproj {

template <class Stored, class Team>
struct GpuAttention {
  static constexpr int kWide = 4, kChannels = 16;  // in a load, and in a lane

  const AttentionTerms<Stored>& terms;
  Team& team;
  Segment segment;
  Index head, key_head;
  int sharing;  // the lanes of a query: a power of two

  // With `Whole`, a head fills its lanes and every row is aligned.
  template <bool Whole>
  TP_BODY void attend() const {
    const int queries = segment.queries(terms.with_specials), size = segment.size();
    const int at_once = team.lanes() / sharing;
    for (int first = 0; first < queries; first += at_once) {
      const int slot = first + team.lane() / sharing, token = smaller(slot, queries - 1);
      const Index row = segment.source(token);
      float asked[kChannels], sums[kChannels] = {}, peak = -1e30f, mass = 0;
      read<Whole>(terms.query.row(row, head), asked);
      if (terms.outside_logit) peak = terms.outside_logit(row, head), mass = 1;
      if (terms.outside_value) read<false>(terms.outside_value.row(row, head), sums);
      for (int other = 0; other < size; ++other) {
        if (terms.is_unseen(segment, first, at_once, other)) continue;
        float key[kChannels], value[kChannels], products[2] = {};
        read<Whole>(terms.key.row(segment.source(other), key_head), key);
        read<Whole>(terms.value.row(segment.source(other), key_head), value);
        for (int i = 0; i < kChannels; ++i) products[i % 2] += asked[i] * key[i];
        const float product = team.sum_among(sharing, products[0] + products[1]);
        const float logit = terms.template logit<false>(segment, head, token, other, product);
        const float smaller_share = ::expf(-::fabsf(logit - peak));
        const float kept = logit > peak ? smaller_share : 1, own = logit > peak ? 1 : smaller_share;
        peak = larger(peak, logit), mass = mass * kept + own;
        for (int i = 0; i < kChannels; ++i) sums[i] = sums[i] * kept + own * value[i];
      }
      if (slot < queries) write<Whole>(terms.out.row(segment.target(token), head), sums, 1 / mass);
    }
  }

 private:
  // Neighbouring lanes take neighbouring loads.
  TP_BODY int channel_of(int i) const {
    return (i / kWide * sharing + (team.lane() & (sharing - 1))) * kWide + i % kWide;
  }

  template <bool Whole, class T>
  TP_BODY void read(const T* from, float (&into)[kChannels]) const {
    for (int i = 0; i < kChannels; i += kWide) {
      if constexpr (Whole) {
        const auto wide = *reinterpret_cast<const Wide<T, kWide>*>(from + channel_of(i));
        for (int j = 0; j < kWide; ++j) into[i + j] = load<float>(wide.parts + j);
      } else {
        for (int j = i; j < i + kWide; ++j) {
          into[j] = channel_of(j) < terms.channels() ? load<float>(from + channel_of(j)) : 0.0f;
        }
      }
    }
  }

  template <bool Whole>
  TP_BODY void write(Stored* to, const float (&sums)[kChannels], float factor) const {
    for (int i = 0; i < kChannels; i += kWide) {
      Wide<Stored, kWide> wide;
      for (int j = 0; j < kWide; ++j) store(wide.parts + j, sums[i + j] * factor);
      if constexpr (Whole) {
        *reinterpret_cast<decltype(wide)*>(to + channel_of(i)) = wide;
      } else {
        for (int j = 0; j < kWide; ++j) {
          if (channel_of(i + j) < terms.channels()) to[channel_of(i + j)] = wide.parts[j];
        }
      }
    }
  }
};

}  // namespace treeproj
