// Attention of every row to the tokens that all segments share before them, such as a context.
// Keys and values are packed in tiles, so that both halves run as matrix products.
#pragma once

#include "runtime/kernel.h"
#include "runtime/tile.h"
#include "spans/functions.h"

namespace treeproj {

struct PrefixAttention : Kernel {
  static constexpr const char* kName = "prefix_attention";
  static constexpr Index kTile = 32;
  static constexpr Index kQueries = 12;  // in an item
  static constexpr Index kKeys = 256;    // whose scores are held at once

  View<const float, 3> query;  // [row, head, channel]
  View<const float, 4> key;    // [key head, tile of tokens, channel, kTile]
  View<const float, 4> value;  // [key head, tile of channels, token, kTile]
  View<const Index, 1> positions;
  float scale, cap;                // no cap if 0
  Index window;                    // a query sees this many positions, its own included; all if 0
  Optional<const float, 1> sinks;  // each head's logit for a key that has no value
  View<float, 3> out;              // like query
  View<float, 2> log_mass;         // [row, head]: the log of the sum of exp(logit)

  TP_FIELDS(query, key, value, positions, scale, cap, window, sinks, out, log_mass)

  TP_INLINE Index channels() const { return query.shape[2]; }
  TP_INLINE Index tokens() const { return value.shape[2]; }
  TP_INLINE Index pitch() const { return round_up(channels(), kTile); }
  TP_INLINE Index sharing() const { return query.shape[1] / key.shape[0]; }
  // Of one key head. Its items are consecutive, so that its keys and values stay in cache.
  TP_INLINE Index queries() const { return query.shape[0] * sharing(); }
  Index items() const { return key.shape[0] * ceil_div(queries(), kQueries); }
  Index grain() const { return 8; }
  Index scratch_bytes() const { return sizeof(float) * kQueries * (kKeys + 2 * pitch()); }

  void check() const {
    const Index rows = query.shape[0], heads = query.shape[1], key_heads = key.shape[0];
    require(key_heads > 0 && heads % key_heads == 0, "query heads must divide among key heads");
    require(key.has_shape(key_heads, ceil_div(tokens(), kTile), channels(), kTile) &&
                value.has_shape(key_heads, pitch() / kTile, tokens(), kTile) &&
                (channels() == 1 || key.stride[2] == kTile) &&
                (tokens() == 1 || value.stride[2] == kTile),
            "key and value must be packed in tiles");
    require(positions.has_shape(rows) && window >= 0, "needs one position a row, and a window");
    require(!sinks || sinks.has_shape(heads), "needs one sink a head");
    require(out.has_shape(rows, heads, channels()) && log_mass.has_shape(rows, heads),
            "out and log_mass must match query");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index item) const {
    const Index blocks = ceil_div(queries(), kQueries), key_head = item / blocks;
    float* asked = team.template scratch<float>();  // [kQueries, pitch]
    float* mixed = asked + kQueries * pitch();      // [kQueries, pitch]
    float* scores = mixed + kQueries * pitch();     // [kQueries, kKeys]
    // The last item repeats its last query, so that every tile is whole.
    const auto each_query = [&](auto&& body) {
      for (int slot = 0; slot < kQueries; ++slot) {
        const Index at = smaller(item % blocks * kQueries + slot, queries() - 1);
        body(slot, at / sharing(), key_head * sharing() + at % sharing());
      }
    };

    float peaks[kQueries], masses[kQueries];
    each_query([&](int slot, Index row, Index head) {
      const float* own = query.row(row, head);
      team.across(channels(), [&](auto at) { at.put(asked + slot * pitch(), at(own) * scale); });
      team.each(pitch(), [&](Index i) { mixed[slot * pitch() + i] = 0; });
      peaks[slot] = sinks ? sinks(head) : kFloor, masses[slot] = sinks ? 1 : 0;
    });
    for (Index first = 0; first < tokens(); first += kKeys) {
      const Index count = smaller(kKeys, tokens() - first);
      team.sync();
      for (Index done = 0; done < count; done += kTile) {
        multiply(team, asked, pitch(), key.row(key_head, (first + done) / kTile), channels(),
                 scores + done, kKeys, false);
      }
      team.sync();
      each_query([&](int slot, Index row, Index) {
        const Index hidden = window ? positions(row) - window + 1 - first : 0;
        const float kept =
            weigh(team, scores + slot * kKeys, count, hidden, peaks[slot], masses[slot]);
        float* sum = mixed + slot * pitch();
        team.each_pack(pitch(), [&](auto at) { at.put(sum, at(sum) * kept); });
      });
      team.sync();
      for (Index done = 0; done < pitch(); done += kTile) {
        multiply(team, scores, kKeys, value.row(key_head, done / kTile, first), count, mixed + done,
                 pitch(), true);
      }
    }
    each_query([&](int slot, Index row, Index head) {
      const float normaliser = masses[slot] > 0 ? 1 / masses[slot] : 0;
      team.across(channels(), [&](auto at) {
        at.put(out.row(row, head), at(mixed + slot * pitch()) * normaliser);
      });
      if (team.leader()) log_mass(row, head) = larger(kFloor, peaks[slot] + ::logf(masses[slot]));
    });
  }

 private:
  // Stands for the log of no mass: -inf less -inf would be NaN.
  static constexpr float kFloor = -1e30f;

  // to[kQueries, kTile] = left[kQueries, depth] @ packed[depth, kTile], plus `to` with `keep`.
  // On a GPU a lane has one column.
  template <class Team>
  TP_BODY static void multiply(Team& team, const float* left, Index left_pitch, const float* packed,
                               Index depth, float* to, Index to_pitch, bool keep) {
    constexpr int kRows = Team::kPack == 8 ? 3 : Team::kPack == 4 ? 1 : kQueries;  // in registers
    for (int first = 0; first < kQueries; first += kRows) {
      Tile<Team, kRows, Team::kGpu ? 1 : kTile / Team::kPack> sums;
      const auto result = [&](int row) { return to + (first + row) * to_pitch + team.lane(); };
      if (keep) sums.read(result);
      sums.add([&](int row) { return left + (first + row) * left_pitch; }, packed + team.lane(),
               depth, kTile);
      sums.write(result);
    }
  }

  // Turns products into exp(logit - peak), with 0 for the first `hidden`, and updates the running
  // peak and mass. Returns the factor by which earlier sums shrink.
  template <class Team>
  TP_BODY float weigh(Team& team, float* scores, Index count, Index hidden, float& peak,
                      float& mass) const {
    using Pack = typename Team::Pack;
    const Index padded = round_up(count, kTile);
    if (cap > 0) team.each_pack(count, [&](auto at) { at.put(scores, soft_cap(at(scores), cap)); });
    team.each(smaller(hidden, count), [&](Index i) { scores[i] = -kInfinity; });
    team.each(padded - count, [&](Index i) { scores[count + i] = -kInfinity; });
    team.sync();
    Pack tops = splat<Pack>(peak), sum{};
    team.each_pack(padded, [&](auto at) { tops = larger(tops, at(scores)); });
    const float top = team.max(team.largest_of(tops)), kept = ::expf(peak - top);
    team.each_pack(padded, [&](auto at) {
      const auto weight = exponential(at(scores) - top);
      at.put(scores, weight);
      sum += weight;
    });
    peak = top, mass = mass * kept + team.sum(team.total_of(sum));
    return kept;
  }
};

}  // namespace treeproj
