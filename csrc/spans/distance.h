// Pools each span's context-free and contextual states and measures the distance between them.
#pragma once

#include "runtime/kernel.h"
#include "runtime/math.h"

namespace treeproj {

struct Distance : Kernel {
  static constexpr const char* kName = "distance";
  static constexpr int kLanes = 128;

  View<const float, 2> context_free, contextual;
  View<const Index, 2> spans;  // first context-free row, first contextual row, tokens, cell of out
  bool cosine;                 // or Euclidean
  View<float, 1> out;

  TP_FIELDS(context_free, contextual, spans, cosine, out)

  Index items() const { return spans.shape[0]; }
  TP_INLINE Index width() const { return contextual.shape[1]; }
  Index grain() const { return 1 + 4096 / width(); }
  Index scratch_bytes() const { return 2 * sizeof(float) * width(); }

  void check() const {
    require(width() > 0 && context_free.shape[1] == width(), "the states differ in width");
    require(spans.shape[1] == 4, "spans must have four columns");
  }

  void check_indices() const {
    for (Index span = 0; span < items(); ++span) {
      require(within(spans(span, 0), spans(span, 2), context_free.shape[0]) &&
                  within(spans(span, 1), spans(span, 2), contextual.shape[0]) &&
                  within(spans(span, 3), 1, out.shape[0]),
              "a span is out of range");
    }
  }

  // A lane reads back only what it wrote itself, so no barrier is needed.
  template <class Team>
  TP_BODY void run(Team& team, Index span) const {
    // Pooling the differences keeps small distances accurate between large sums.
    float* reference = team.template scratch<float>();
    float* change = reference + width();
    team.across(width(), [&](auto at) {
      const typename decltype(at)::Value zero{};
      at.put(reference, zero), at.put(change, zero);
    });
    for (Index token = 0; token < spans(span, 2); ++token) {
      const float* alone = context_free.row(spans(span, 0) + token);
      const float* in_context = contextual.row(spans(span, 1) + token);
      team.across(width(), [&](auto at) {
        at.put(reference, at(reference) + at(in_context));
        at.put(change, at(change) + (at(alone) - at(in_context)));
      });
    }
    const auto squared_norm = [&](auto vector) {
      return team.sum_across(width(), [&](auto at) { return vector(at) * vector(at); });
    };
    float distance;
    if (cosine) {  // half the squared distance of the unit vectors: 1 - cos would cancel
      const float u = unit(squared_norm([&](auto at) { return at(reference); }));
      const float v = unit(squared_norm([&](auto at) { return at(reference) + at(change); }));
      distance =
          0.5f * squared_norm([&](auto at) { return at(reference) * (v - u) + at(change) * v; });
    } else {
      distance = ::sqrtf(squared_norm([&](auto at) { return at(change); }));
    }
    if (team.leader()) out(spans(span, 3)) = distance;
  }

 private:
  // A length that overflowed must not pass for a distance of 0.
  TP_INLINE static float unit(float squares) {
    return squares < kInfinity ? 1.0f / ::sqrtf(squares) : NAN;
  }
};

}  // namespace treeproj
