// Where two transitions meet at one tag of a token, there is a matrix: a row for each component of
// each edge that enters, and a column for each component of each edge that leaves. The columns'
// numbers are gathered side by side, so that every lane has work however few the components are.
#pragma once

#include "grammar/lattice/lattice.h"

namespace treeproj::grammar {

// One pack of columns.
template <class V>
struct Columns {
  const float* data;
  Index stride;
  TP_INLINE V operator[](Index field) const { return load<V>(data + field * stride); }
};

struct Meeting {
  Candidate here;
  const Candidate *sources, *targets;
  Index source_count, target_count, width, stride;
  float *columns, *column_gradient;  // [fields, stride]
  float* row_gradient;               // [sources, components, size]

  template <class V>
  TP_INLINE Columns<V> at(Index column) const {
    return {columns + column, stride};
  }
};

// A tagger's weights. `Chain` (see chains.h) says what the `size` numbers of a component are.
// `table` holds, before kMaxPack floats of padding:
//   [tags, components]              the weights of the edges that start a sentence
//   [tags, tags, size, components]  transitions, as they leave their first tag
//   [tags, tags, components, size]  as they enter their second, if Chain::kEnters
//   [emissions, lexical_components, size]
template <class Chain>
struct ChainTable {
  View<const float, 1> table;
  Int tags, components, size, lexical_components;  // tags counts the boundary
  TP_FIELDS(table, tags, components, size, lexical_components)

  void check() const {
    require(within(tags - 2, 1, 4095) && within(components - 1, 1, 64) &&
                within(size - 1, 1, 1024) && within(lexical_components - 1, 1, 64),
            "tags, components, size or lexical_components is out of range");
  }

  Index emissions() const { return (table.shape[0] - kMaxPack - emission(0)) / column_size(); }
  TP_INLINE Index column_size() const { return Index(lexical_components) * size; }

  TP_INLINE Index entering(const Meeting& meeting, Index source) const {
    return transition(tags * tags + meeting.sources[source].tag * tags + meeting.here.tag);
  }

  template <class Team>
  TP_BODY void gather(Team& team, const Meeting& meeting) const {
    using Pack = typename Team::Pack;
    const float* emitted = table.data + emission(meeting.here.emission);
    const auto copy = [&](Index target, Index k) {
      const float* from = table.data + leaving(meeting, target) + k;
      float* to = meeting.columns + target * components + k;
      each_field([&](Index field, Index own) {
        store(to + field * meeting.stride,
              Chain::joined(load<Pack>(from + own * components), emitted[field]));
      });
    };
    if constexpr (Team::kGpu) {
      team.each(meeting.width, [&](Int column) { copy(column / components, column % components); });
    } else {  // a pack runs over its target's end, and the next one overwrites that
      for (Index target = 0; target < meeting.target_count; ++target) {
        for (Index k = 0; k < components; k += Team::kPack) copy(target, k);
      }
      if (meeting.width % Team::kPack == 0) return;
      each_field([&](Index field, Index own) {
        store(meeting.columns + field * meeting.stride + meeting.width,
              splat<Pack>(Chain::absent(own)));
      });
    }
  }

  // Adds a meeting's gradients to the table's. Candidates may share a tag, so lanes do not
  // divide them: each takes some numbers of all of them.
  template <class Team>
  TP_BODY void scatter(Team& team, const Meeting& meeting, float* gradient) const {
    for (Index source = 0; Chain::kEnters && source < meeting.source_count; ++source) {
      const float* from = meeting.row_gradient + source * components * size;
      float* to = gradient + entering(meeting, source);
      team.across(components * size, [&](auto at) { at.put(to, at(to) + at(from)); });
    }
    team.each(size, [&](Index own) {
      for (Index field = own; field < column_size(); field += size) {
        const Index emitted = emission(meeting.here.emission) + field;
        const float* from = meeting.column_gradient + field * meeting.stride;
        float total = 0.0f;
        for (Index target = 0; target < meeting.target_count; ++target, from += components) {
          const Index first = leaving(meeting, target) + own * components;
          for (Index k = 0; k < components; ++k) {
            gradient[first + k] += from[k] * Chain::slope(table(emitted));
            total += from[k] * Chain::slope(table(first + k));
          }
        }
        gradient[emitted] += total;
      }
    });
  }

 private:
  TP_INLINE Index transition(Index number) const { return (tags + number * size) * components; }

  TP_INLINE Index leaving(const Meeting& meeting, Index target) const {
    return transition(meeting.here.tag * tags + meeting.targets[target].tag);
  }

  TP_INLINE Index emission(Index number) const {
    return transition(Index(1 + Chain::kEnters) * tags * tags) + number * column_size();
  }

  // body(field of a column, that of its transition)
  TP_INLINE void each_field(auto&& body) const {
    for (Index first = 0; first < column_size(); first += size) {
      for (Index own = 0; own < size; ++own) body(first + own, own);
    }
  }
};

}  // namespace treeproj::grammar
