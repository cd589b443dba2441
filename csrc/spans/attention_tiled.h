// One long segment's attention for one head on a CPU. Its keys and values are packed first, so that
// both halves run as matrix products.
#pragma once

#include <vector>

#include "runtime/tile.h"
#include "spans/attention_terms.h"

namespace treeproj {

template <class Stored, class Team>
class TiledAttention {
 public:
  static bool suits(const AttentionTerms<Stored>& terms, const Segment& segment) {
    return segment.size() >= kShortest && terms.is_plain() && !terms.causal && terms.out &&
           !terms.outside_logit;
  }

  static void run(const AttentionTerms<Stored>& terms, Team& team, const Segment& segment,
                  Index head) {
    const Index size = segment.size(), channels = terms.channels();
    const Index pitch = round_up(size, kColumns), width = round_up(channels, kColumns);
    static thread_local std::vector<float> memory;
    memory.assign(pitch * channels + size * width + kRows * (pitch + width), 0.0f);
    float *keys = memory.data(), *values = keys + pitch * channels;  // [tile, depth, kColumns]
    float *scores = values + size * width, *vectors = scores + kRows * pitch;
    for (Index other = 0; other < size; ++other) {
      const Stored* key = terms.key.row(segment.source(other), terms.key_head_of(head));
      const Stored* value = terms.value.row(segment.source(other), terms.key_head_of(head));
      float* column = keys + other / kColumns * kColumns * channels + other % kColumns;
      for (Index i = 0; i < channels; ++i) column[i * kColumns] = load<float>(key + i);
      for (Index i = 0; i < channels; i += kColumns) {
        team.across(smaller(kColumns, channels - i),
                    [&](auto at) { at.put(values + i * size + other * kColumns, at(value + i)); });
      }
    }
    const Index queries = segment.queries(terms.with_specials);
    for (Index first = 0; first < queries; first += kRows) {
      const Index rows = smaller<Index>(kRows, queries - first);
      for (Index row = 0; row < rows; ++row) {
        const Stored* query = terms.query.row(segment.source(first + row), head);
        team.across(channels,
                    [&](auto at) { at.put(vectors + row * width, at(query) * terms.scale); });
      }
      multiply(vectors, width, keys, channels, scores, pitch);
      float normalisers[kRows];
      for (Index row = 0; row < rows; ++row) {
        normalisers[row] = 1 / exponentiate(team, scores + row * pitch, size, pitch);
      }
      multiply(scores, pitch, values, size, vectors, width);
      for (Index row = 0; row < rows; ++row) {
        Stored* result = terms.out.row(segment.target(first + row), head);
        team.across(channels,
                    [&](auto at) { at.put(result, at(vectors + row * width) * normalisers[row]); });
      }
    }
  }

 private:
  using Pack = typename Team::Pack;
  static constexpr int kRows = 6;
  static constexpr Index kColumns = 2 * Team::kPack, kShortest = 24;

  // to[kRows, columns] = left[kRows, depth] @ packed
  static void multiply(const float* left, Index left_pitch, const float* packed, Index depth,
                       float* to, Index columns) {
    for (Index done = 0; done < columns; done += kColumns) {
      Tile<Team, kRows, 2> sums;
      sums.add([&](int row) { return left + row * left_pitch; }, packed + done * depth, depth);
      sums.write([&](int row) { return to + row * columns + done; });
    }
  }

  // Turns logits into exp(logit - peak), and returns their sum.
  static float exponentiate(Team& team, float* scores, Index size, Index pitch) {
    for (Index i = size; i < pitch; ++i) scores[i] = -kInfinity;
    Pack peaks = splat<Pack>(-kInfinity);
    team.each_pack(size, [&](auto at) { peaks = larger(peaks, at(scores)); });
    return exponentials(team, scores, size, team.largest_of(peaks));
  }
};

}  // namespace treeproj
