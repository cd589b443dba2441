// The linear maps after the first masked block's attention, applied once a token, not once a row:
//
//   out[row] = base[its token] + sum over (key, head) of weight * (value[key, head] @ matrix[head])
//
// An item is one sentence and one tile of columns, so the products in brackets stay in cache.
#pragma once

#include "runtime/kernel.h"
#include "runtime/tile.h"
#include "spans/segments.h"

namespace treeproj {

struct Fold : Kernel {
  static constexpr const char* kName = "fold";
  static constexpr int kLanes = 0;  // on a GPU the library's dense product is faster
  static constexpr Index kTile = 32;

  View<const float, 3> value;   // [token, key head, channel]
  View<const float, 4> matrix;  // [tile, head, channel, kTile]
  View<const float, 2> base;    // [token, tiles * kTile]
  View<const float, 1> weights;
  View<const Index, 2> segments;
  // Segments of one sentence: the first, how many, their lowest body token, how many tokens from
  // it.
  View<const Index, 2> runs;
  Index longest;  // the most body and special tokens in a run
  bool with_specials;
  View<float, 2> out;

  TP_FIELDS(value, matrix, base, weights, segments, runs, longest, with_specials, out)

  Index tiles() const { return matrix.shape[0]; }
  Index heads() const { return matrix.shape[1]; }
  Index items() const { return runs.shape[0] * tiles(); }
  Index grain() const { return runs.shape[0]; }  // a tile of the matrix stays with one core
  Index scratch_bytes() const { return sizeof(float) * longest * heads() * kTile; }

  void check() const {
    const Index tokens = value.shape[0];
    require(matrix.has_shape(tiles(), heads(), value.shape[2], kTile) && matrix.stride[2] == kTile,
            "matrix must be packed in tiles");
    require(value.shape[1] > 0 && heads() % value.shape[1] == 0, "heads must divide evenly");
    require(base.has_shape(tokens, tiles() * kTile) && out.shape[1] == base.shape[1],
            "base and out must have a column for each of the matrix");
    Segment::check_table(segments);
    require(runs.shape[1] == 4, "runs must have four columns");
    require(longest > 0 && longest <= 2 * tokens, "longest is out of range");
  }

  void check_indices() const {
    for (Index run = 0; run < runs.shape[0]; ++run) {
      const Index first = runs(run, 0), lowest = runs(run, 2), tokens = runs(run, 3);
      require(runs(run, 1) > 0 && within(first, runs(run, 1), segments.shape[0]) &&
                  within(lowest, tokens, value.shape[0]),
              "a run is out of range");
      for (Index which = first; which < first + runs(run, 1); ++which) {
        const Segment segment = Segment::at(segments, which);
        segment.check(value.shape[0], out.shape[0], with_specials);
        segment.check_weights(weights.shape[0], heads(), with_specials);
        require(within(segment.source_body - lowest, segment.body, tokens) &&
                    segment.specials == Segment::at(segments, first).specials &&
                    tokens + segment.specials <= longest,
                "a segment lies outside its run");
      }
    }
  }

  template <class Team>
  void run(Team& team, Index item) const {
    constexpr int kRows = Team::kPack == 16 ? 6 : Team::kPack == 8 ? 3 : 1;  // fills the registers
    using Sums = Tile<Team, kRows, kTile / Team::kPack>;
    const Index* run = runs.row(item % runs.shape[0]);
    const Index tile = item / runs.shape[0], pitch = heads() * kTile;
    Segment all = Segment::at(segments, run[0]);
    all.source_body = run[2], all.body = run[3];

    float* mapped = team.template scratch<float>();  // [token, head, kTile]
    for (Index head = 0; head < heads(); ++head) {
      const Index key_head = head / (heads() / value.shape[1]);
      Sums::cover(team, all.size(), [&](auto sums, Index first) {
        sums.add([&](Index i) { return value.row(all.source(first + i), key_head); },
                 matrix.row(tile, head), value.shape[2]);
        sums.write([&](Index i) { return mapped + (first + i) * pitch + head * kTile; });
      });
    }

    for (Index which = run[0]; which < run[0] + run[1]; ++which) {
      const Segment segment = Segment::at(segments, which);
      const Index row_size = segment.size() * heads(), body_size = segment.body * heads();
      Sums::cover(team, segment.queries(with_specials), [&](auto sums, Index first) {
        const float* rows = weights.row(segment.weights + first * row_size);
        sums.read([&](Index i) { return base.row(segment.source(first + i), tile * kTile); });
        sums.add([&](Index i) { return rows + i * row_size; },
                 mapped + (segment.source_body - all.source_body) * pitch, body_size);
        sums.add([&](Index i) { return rows + i * row_size + body_size; },
                 mapped + all.body * pitch, row_size - body_size);
        sums.write([&](Index i) { return out.row(segment.target(first + i), tile * kTile); });
      });
    }
  }
};

}  // namespace treeproj
