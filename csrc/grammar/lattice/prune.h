// Forward-backward with a plain HMM: keeps the tags whose posterior passes a threshold.
#pragma once

#include "grammar/block.h"

namespace treeproj::grammar {

struct PruneTags : Kernel {
  static constexpr const char* kName = "prune_tags";
  static constexpr int kLanes = 0;

  // [tags + 1, width], from row to column and the reverse. The last tag is the boundary.
  // Rows are padded with zeros to a multiple of kMaxPack.
  View<const float, 2> transitions, reversed;
  View<const float, 2> emissions;  // [words, width]
  View<const Index, 1> words;      // of each token
  View<const Index, 1> offsets;    // [sentences + 1]
  Index longest;
  float threshold;
  View<bool, 2> kept;  // [tokens, tags]; the likeliest tag is always kept
  TP_FIELDS(transitions, reversed, emissions, words, offsets, longest, threshold, kept)

  Index items() const { return offsets.shape[0] - 1; }
  Index grain() const { return 64; }
  Index tags() const { return kept.shape[1]; }
  Index width() const { return emissions.shape[1]; }
  Index scratch_bytes() const { return sizeof(float) * (longest + 2) * width(); }

  void check() const {
    require(tags() > 0 && width() > tags() && width() % kMaxPack == 0 &&
                transitions.has_shape(tags() + 1, width()) &&
                reversed.has_shape(tags() + 1, width()) && words.has_shape(kept.shape[0]) &&
                within(0, longest, kept.shape[0]),
            "the tables disagree");
  }

  void check_indices() const {
    for (Index i = 0; i < words.shape[0]; ++i) {
      require(within(words(i), 1, emissions.shape[0]), "a word is out of range");
    }
    for (Index i = 0; i < items(); ++i) {
      require(within(offsets(i), 0, words.shape[0]) && within(offsets(i + 1), 0, words.shape[0]) &&
                  within(0, offsets(i + 1) - offsets(i), longest),
              "a sentence is out of range");
    }
  }

  template <class Team>
  void run(Team& team, Index sentence) const {
    const FlushDenormals flush;
    const Index first = offsets(sentence), n = offsets(sentence + 1) - first;
    float *after = team.template scratch<float>(), *seen = after + width(),
          *before = seen + width();
    for (Index i = 0; i < n; ++i) {
      float* own = before + i * width();
      std::memset(own, 0, sizeof(float) * width());
      if (i > 0) multiply(team, own - width(), transitions, own);
      observe(team, i > 0 ? own : transitions.row(tags()), words(first + i), own);
    }
    std::memcpy(after, reversed.row(tags()), sizeof(float) * width());
    for (Index i = n - 1; i >= 0; --i) {
      const float* own = before + i * width();
      const float bar = threshold * team.dot(own, after, width());
      bool *row = kept.row(first + i), any = false;
      for (Index tag = 0; tag < tags(); ++tag) any |= row[tag] = own[tag] * after[tag] > bar;
      if (!any) {
        Index top = 0;
        for (Index tag = 1; tag < tags(); ++tag) {
          if (own[tag] * after[tag] > own[top] * after[top]) top = tag;
        }
        row[top] = true;
      }
      observe(team, after, words(first + i), seen);
      multiply(team, seen, reversed, after);
    }
  }

 private:
  template <class Team>
  TP_INLINE void observe(Team& team, const float* belief, Index word, float* out) const {
    const float* emission = emissions.row(word);
    const float gain = 1.0f / team.dot(belief, emission, width());
    team.each_pack(width(), [&](auto at) { at.put(out, at(belief) * at(emission) * gain); });
  }

  template <class Team>
  TP_INLINE void multiply(Team& team, const float* belief, const View<const float, 2>& matrix,
                          float* out) const {
    team.each_pack(tags(), [&](auto at) {
      typename Team::Pack even{}, odd{};
      for (Index tag = 0; tag < tags(); tag += 2) {  // an odd count ends on the boundary's 0
        even += belief[tag] * at(matrix.row(tag));
        odd += belief[tag + 1] * at(matrix.row(tag + 1));
      }
      at.put(out, even + odd);
    });
  }
};

}  // namespace treeproj::grammar
