// A segment is one masked pass: the tokens of a span (its body) and its sentence's special tokens.
// All bodies' rows come before all special rows, so the last block drops the latter with a slice.
#pragma once

#include "runtime/view.h"

namespace treeproj {

struct Segment {
  static constexpr Index kColumns = 7;

  Index body, specials;                // counts
  Index source_body, source_specials;  // first rows read
  Index target_body, target_specials;  // first rows written
  Index weights;                       // offset of its [query, key, head] attention weights

  TP_INLINE static Segment at(const View<const Index, 2>& table, Index which) {
    const Index* row = table.row(which);
    return {row[0], row[1], row[2], row[3], row[4], row[5], row[6]};
  }

  TP_INLINE Index size() const { return body + specials; }
  TP_INLINE Index queries(bool with_specials) const { return with_specials ? size() : body; }
  TP_INLINE Index source(Index token) const {
    return token < body ? source_body + token : source_specials + token - body;
  }
  TP_INLINE Index target(Index token) const {
    return token < body ? target_body + token : target_specials + token - body;
  }

  // The token at a step of a causal model's reading, in which the special tokens come first.
  TP_INLINE Index in_order(Index step) const {
    return step < specials ? body + step : step - specials;
  }

  static void check_table(const View<const Index, 2>& table) {
    require(table.shape[1] == kColumns, "the segment table has the wrong width");
  }

  void check(Index source_rows, Index target_rows, bool with_specials) const {
    require(body > 0 && within(source_body, body, source_rows) &&
                within(source_specials, specials, source_rows) &&
                within(target_body, body, target_rows) &&
                (!with_specials || within(target_specials, specials, target_rows)),
            "a segment's rows are out of range");
  }

  void check_weights(Index available, Index heads, bool with_specials) const {
    require(within(weights, queries(with_specials) * size() * heads, available),
            "a segment's attention weights are out of range");
  }
};

}  // namespace treeproj
