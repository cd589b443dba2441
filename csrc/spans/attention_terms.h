// The arguments of attention within each segment of packed rows, and what its logits are.
#pragma once

#include "runtime/kernel.h"
#include "spans/functions.h"
#include "spans/segments.h"

namespace treeproj {

// On a CPU: turns logits into exp(logit - peak), and returns their sum. The rest of their last pack
// must be -inf.
template <class Team>
float exponentials(Team& team, float* logits, Index count, float peak) {
  typename Team::Pack sum{};
  team.each_pack(count, [&](auto at) {
    const auto weight = exponential(at(logits) - peak);
    at.put(logits, weight);
    sum += weight;
  });
  return team.total_of(sum);
}

// `Stored` is float or Bf16; the arithmetic is float either way.
template <class Stored>
struct AttentionTerms : Kernel {
  View<const Stored, 3> query, key, value;  // [row, head, channel]; keys may have fewer heads
  View<const Index, 2> segments;
  Index longest;                       // the most tokens in a segment
  float scale, cap;                    // no cap if 0
  Index window;                        // a query sees the keys that are nearer than this; all if 0
  bool causal;                         // the special tokens then precede the body
  bool with_specials;                  // whether special tokens are queries too
  Optional<const float, 2> bias;       // [head, key position - query position + reach]
  Optional<const Index, 1> positions;  // of the source rows, with `bias` or `window`
  // One more key for each query, which stands for a sink or a shared prefix: its logit, and its
  // value if it has one.
  Optional<const float, 2> outside_logit;
  Optional<const float, 3> outside_value;
  Optional<Stored, 3> out;     // [row, head, channel]
  Optional<float, 1> weights;  // instead of `out`, for the fold kernel

  TP_FIELDS(query, key, value, segments, longest, scale, cap, window, causal, with_specials, bias,
            positions, outside_logit, outside_value, out, weights)

  TP_INLINE Index heads() const { return query.shape[1]; }
  TP_INLINE Index channels() const { return query.shape[2]; }
  TP_INLINE Index key_head_of(Index head) const { return head / (heads() / key.shape[1]); }
  Index items() const { return segments.shape[0] * heads(); }

  void check() const {
    const Index rows = key.shape[0], key_heads = key.shape[1];
    require(key_heads > 0 && heads() % key_heads == 0, "query heads must divide among key heads");
    require(key.shape[2] == channels() && value.has_shape(rows, key_heads, channels()),
            "query, key and value disagree in shape");
    Segment::check_table(segments);
    require(longest > 0 && longest <= 2 * rows, "longest is out of range");
    require(bool(out) != bool(weights), "needs either out or weights");
    require(!out || out.has_shape(out.shape[0], heads(), channels()), "out has the wrong shape");
    require(!bias || (bias.shape[0] == heads() && bias.shape[1] % 2 == 1),
            "bias needs a row a head and an odd width");
    require(window >= 0 && (!(bias || window) || positions.has_shape(rows)),
            "a bias or a window needs a position a row");
    require(!outside_logit || outside_logit.has_shape(query.shape[0], heads()),
            "needs one outside logit a query");
    require(!outside_value || (outside_logit && out &&
                               outside_value.has_shape(query.shape[0], heads(), channels())),
            "outside_value must match query, and needs its logit and out");
  }

  void check_indices() const {
    for (Index which = 0; which < segments.shape[0]; ++which) {
      const Segment segment = Segment::at(segments, which);
      segment.check(key.shape[0], out ? out.shape[0] : INT64_MAX, with_specials);
      segment.check(with_specials ? query.shape[0] : INT64_MAX, INT64_MAX, false);
      require(within(segment.source_body, segment.body, query.shape[0]), "too few query rows");
      require(segment.size() <= longest, "a segment is longer than longest");
      if (weights) segment.check_weights(weights.shape[0], heads(), with_specials);
    }
    for (Index row = 0; (bias || window) && row < positions.shape[0]; ++row) {
      require(within(positions(row), 0, bias ? bias.shape[1] / 2 : INT32_MAX),
              "a position is out of range");
    }
  }

  // Of a segment's `token` for its `other`, from their vectors' product; -inf if that is hidden.
  // With `Plain` there is no cap, bias or window.
  template <bool Plain>
  TP_INLINE float logit(const Segment& segment, Index head, Index token, Index other,
                        float product) const {
    float found = scale * product;
    if constexpr (!Plain) {
      if (cap > 0) found = soft_cap(found, cap);
      if (bias || window) {
        const Index offset = positions(segment.source(other)) - positions(segment.source(token));
        if (bias) found += bias(head, bias.shape[1] / 2 + offset);
        if (window && (offset >= window || -offset >= window)) found = -kInfinity;
      }
    }
    const bool later =
        (token < segment.body) == (other < segment.body) ? other > token : other < segment.body;
    return causal && later ? -kInfinity : found;
  }

  TP_INLINE bool is_plain() const { return !(cap > 0 || bias || window); }

  // Whether none of the `rows` queries from `first` on sees this key of the body.
  TP_INLINE bool is_unseen(const Segment& segment, Index first, int rows, Index other) const {
    return causal && other < segment.body && (other >= first + rows || first >= segment.body);
  }
};

}  // namespace treeproj
