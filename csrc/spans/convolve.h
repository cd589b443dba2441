// A causal convolution of each channel over a segment's tokens, the special ones first.
#pragma once

#include "runtime/kernel.h"
#include "spans/functions.h"
#include "spans/segments.h"

namespace treeproj {

struct Convolve : Kernel {
  static constexpr const char* kName = "convolve";
  static constexpr int kLanes = 128;
  static constexpr Index kSlab = 512;  // channels in an item

  View<const float, 2> x;     // [source row, channel]
  View<const float, 2> taps;  // [tap, channel]; the last is the token's own
  Optional<const float, 1> bias;
  Optional<const float, 2> history;  // the rows before every segment; zeros without it
  View<const Index, 2> segments;
  bool with_specials;
  int function;
  View<float, 2> out;  // [target row, channel]

  TP_FIELDS(x, taps, bias, history, segments, with_specials, function, out)

  TP_INLINE Index channels() const { return x.shape[1]; }
  TP_INLINE Index slabs() const { return ceil_div(channels(), kSlab); }
  Index items() const { return segments.shape[0] * slabs(); }
  Index grain() const { return 8; }

  void check() const {
    require(taps.shape[1] == channels() && out.shape[1] == channels(), "the channels differ");
    require(!bias || bias.has_shape(channels()), "bias must match a row");
    require(!history || history.shape[1] == channels(), "history must match a row");
    Segment::check_table(segments);
    check_function(function);
  }

  void check_indices() const {
    for (Index which = 0; which < segments.shape[0]; ++which) {
      Segment::at(segments, which).check(x.shape[0], out.shape[0], with_specials);
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index item) const {
    const Segment segment = Segment::at(segments, item / slabs());
    const Index first = item % slabs() * kSlab, width = smaller(kSlab, channels() - first);
    const Index earliest = history ? -history.shape[0] : 0;
    // A lane reads back only what it wrote itself, so no barrier is needed.
    for (Index step = with_specials ? 0 : segment.specials; step < segment.size(); ++step) {
      float* sum = out.row(segment.target(segment.in_order(step)), first);
      team.across(width, [&](auto at) {
        at.put(sum, bias ? at(bias.row(first)) : typename decltype(at)::Value{});
      });
      for (Index back = 0; back < taps.shape[0] && step - back >= earliest; ++back) {
        const float* tap = taps.row(taps.shape[0] - 1 - back, first);
        const float* read = back > step
                                ? history.row(step - back - earliest, first)
                                : x.row(segment.source(segment.in_order(step - back)), first);
        team.across(width, [&](auto at) { at.put(sum, at(sum) + at(tap) * at(read)); });
      }
      with_function(function,
                    [&](auto f) { team.across(width, [&](auto at) { at.put(sum, f(at(sum))); }); });
    }
  }
};

}  // namespace treeproj
