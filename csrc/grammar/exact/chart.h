// The unpruned chart of a Gaussian-mixture grammar. grammar/inference/chart.py drives it.
// A span's row holds its inside function's overlap with every child slot, divided by 2^exponent.
#pragma once

#include "grammar/tables.h"

namespace treeproj::grammar {

struct ChartKernel : Kernel {
  static constexpr int kLanes = 128;

  View<const Int, 1> lengths;
  // [sentences, extent]: the number of the span that starts the sentence. One-word spans come
  // first, and have rows in `words`; the others have the wide symbols' columns only, in `wide`.
  View<const Int, 2> first_spans;
  View<const float, 3> words, wide;  // [members, spans, columns]
  View<Int, 2> exponents;            // [members, spans]
  View<const float, 2> potentials;   // [spans, symbols]: a factor for each such node
  TP_FIELDS(lengths, first_spans, words, wide, exponents, potentials)

  Index items() const { return lengths.shape[0]; }
  TP_INLINE Index members() const { return words.shape[0]; }
  TP_INLINE Index tokens() const { return words.shape[1]; }
  TP_INLINE Index spans() const { return tokens() + wide.shape[1]; }

  void check() const {
    require(first_spans.shape[0] == items() && first_spans.shape[1] <= kMaxWords && members() > 0 &&
                wide.shape[0] == members() && wide.shape[2] <= words.shape[2] &&
                exponents.has_shape(members(), spans()) && potentials.shape[0] == spans(),
            "the chart's tables disagree");
  }

  void check_spans() const {
    for (Index sentence = 0; sentence < items(); ++sentence) {
      const Index n = lengths(sentence);
      require(n > 0 && n <= first_spans.shape[1] && within(first_spans(sentence, 0), n, tokens()),
              "a sentence is out of range");
      for (Index extent = 1; extent < n; ++extent) {
        require(within(first_spans(sentence, extent) - tokens(), n - extent, wide.shape[1]),
                "a span is out of range");
      }
    }
  }

  TP_INLINE const float* row_of(Index member, Index span) const {
    return span < tokens() ? words.row(member, span) : wide.row(member, span - tokens());
  }

  // The children of a span whose left child has extent `left`.
  struct Children {
    Index left, right;
  };

  TP_INLINE Children children(Index sentence, Index start, Index extent, Index left) const {
    return {first_spans(sentence, left) + start,
            first_spans(sentence, extent - 1 - left) + start + left + 1};
  }
};

}  // namespace treeproj::grammar
