// The gated delta rule (Yang et al. 2025) over a segment's tokens, the special ones first:
//
//   S <- retention * S;   S <- S + key (strength * (value - S'key))';   out = S'query
//
// The columns of S are independent, so a lane or a pack takes its own through the whole segment.
#pragma once

#include "runtime/kernel.h"
#include "runtime/math.h"
#include "spans/segments.h"

namespace treeproj {

struct DeltaRule : Kernel {
  static constexpr const char* kName = "delta_rule";
  static constexpr Index kColumns = 32;  // of S, in an item

  View<const float, 3> query, key, value;    // [target row, head, channel]; values may have more
  View<const float, 2> retention, strength;  // [source row, value head]
  Optional<const float, 3> initial;          // S: [value head, key channel, value channel]
  Optional<float, 3> last;                   // S after the only segment
  View<const Index, 2> segments;
  View<float, 3> out;  // like value, which it may be

  TP_FIELDS(query, key, value, retention, strength, initial, last, segments, out)

  TP_INLINE Index heads() const { return value.shape[1]; }
  TP_INLINE Index depth() const { return key.shape[2]; }
  TP_INLINE Index width() const { return value.shape[2]; }
  TP_INLINE Index tiles() const { return ceil_div(width(), kColumns); }
  Index items() const { return segments.shape[0] * heads() * tiles(); }
  Index grain() const { return tiles(); }
  Index scratch_bytes() const { return sizeof(float) * depth() * kColumns; }

  void check() const {
    const Index rows = value.shape[0], key_heads = key.shape[1];
    require(key_heads > 0 && heads() % key_heads == 0, "value heads must divide among key heads");
    require(key.shape[0] == rows && query.has_shape(rows, key_heads, depth()) &&
                out.has_shape(rows, heads(), width()),
            "query, key, value and out disagree in shape");
    require(retention.shape[1] == heads() && strength.has_shape(retention.shape[0], heads()),
            "needs a retention and a strength a head");
    require(!initial || initial.has_shape(heads(), depth(), width()), "initial is misshapen");
    require(!last || (last.has_shape(heads(), depth(), width()) && segments.shape[0] == 1),
            "last is the state of a single segment");
    Segment::check_table(segments);
  }

  void check_indices() const {
    for (Index which = 0; which < segments.shape[0]; ++which) {
      Segment::at(segments, which).check(retention.shape[0], value.shape[0], true);
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index item) const {
    const Segment segment = Segment::at(segments, item / tiles() / heads());
    const Index head = item / tiles() % heads(), first = item % tiles() * kColumns;
    const Index key_head = head / (heads() / key.shape[1]);
    const auto key_at = [&](Index step) {
      return key.row(segment.target(segment.in_order(smaller(step, segment.size() - 1))), key_head);
    };
    float* state = team.template scratch<float>();  // [depth, kColumns]
    team.across(smaller(kColumns, width() - first), [&](auto at) {
      using Value = typename decltype(at)::Value;
      Value recalled{};  // S'key of the coming token, summed while S is written
      for (Index i = 0; i < depth(); ++i) {
        const Value cell = initial ? at(initial.row(head, i, first)) : Value{};
        at.put(state + i * kColumns, cell);
        recalled += cell * key_at(0)[i];
      }
      for (Index step = 0; step < segment.size(); ++step) {
        const Index token = segment.in_order(step), row = segment.target(token);
        const float *asked = query.row(row, key_head), *own = key_at(step),
                    *next = key_at(step + 1);
        const float kept = retention(segment.source(token), head);
        const Value change = (at(value.row(row, head, first)) - recalled * kept) *
                             strength(segment.source(token), head);
        Value read = recalled = Value{};
        for (Index i = 0; i < depth(); ++i) {
          const Value cell = at(state + i * kColumns) * kept + change * own[i];
          at.put(state + i * kColumns, cell);
          read += cell * asked[i], recalled += cell * next[i];
        }
        at.put(out.row(row, head, first), read);
      }
      for (Index i = 0; last && i < depth(); ++i) {
        at.put(last.row(head, i, first), at(state + i * kColumns));
      }
    });
  }
};

}  // namespace treeproj
