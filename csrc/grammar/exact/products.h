// Matrix products of a chart with each symbol's panel of the overlap table, in one launch.
#pragma once

#include "grammar/tables.h"
#include "runtime/tile.h"

namespace treeproj::grammar {

// Up to kStrip columns of one product:
//   outputs[m, output + j] = sum of inputs[m, input + k] * panel[offset + k * down + j * across]
struct Strip {
  Int symbol, offset, down, across, depth, columns, input, output;
};

struct PanelProducts : Kernel {
  static constexpr const char* kName = "panel_products";
  static constexpr int kLanes = 128;
  static constexpr Int kStrip = 16, kDepth = 256;

  Records<Strip> strips;  // no two may share an output
  Records<Panel> panels;
  View<const float, 1> table;
  View<const float, 2> inputs;
  View<float, 2> outputs;
  bool add;
  TP_FIELDS(strips, panels, table, inputs, outputs, add)

  Index items() const { return strips.size(); }
  Index grain() const { return 8; }
  Index scratch_bytes() const { return sizeof(float) * kStrip * kDepth; }

  void check() const { require(inputs.shape[0] == outputs.shape[0], "the tables disagree"); }

  void check_indices() const {
    for (Index i = 0; i < items(); ++i) {
      const Strip& strip = strips[i];
      require(within(strip.symbol, 1, panels.size()) && within(strip.columns - 1, 1, kStrip) &&
                  strip.down > 0 && strip.across > 0 &&
                  within(strip.input, strip.depth, inputs.shape[1]) &&
                  within(strip.output, strip.columns, outputs.shape[1]),
              "a strip is out of range");
      const Index reach =
          Index(strip.depth - 1) * strip.down + Index(strip.columns - 1) * strip.across;
      require(!strip.depth || within(Index(panels[strip.symbol].offset) + strip.offset, reach + 1,
                                     table.shape[0]),
              "a strip lies outside the table");
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index item) const {
    constexpr int kPacks = kStrip / Team::kPack;
    using Sums = Tile<Team, Team::kGpu ? 1 : 12 / kPacks, kPacks>;
    const FlushDenormals flush;
    const Strip strip = strips[item];
    float* packed = team.template scratch<float>();
    for (Int first = 0; first < larger(strip.depth, 1); first += kDepth) {
      const Int depth = smaller(kDepth, strip.depth - first);
      const float* source =
          table.data + panels[strip.symbol].offset + strip.offset + Index(first) * strip.down;
      team.each(depth, [&](Index k) {
        const float* from = source + k * strip.down;
        if (strip.across == 1 && strip.columns == kStrip) {
          memcpy(packed + k * kStrip, from, sizeof(float) * kStrip);
          return;
        }
        for (Index j = 0; j < kStrip; ++j) {
          packed[k * kStrip + j] = j < strip.columns ? from[j * strip.across] : 0.0f;
        }
      });
      team.sync();
      Sums::cover(team, inputs.shape[0], [&](auto sums, Index row) {
        sums.add([&](int i) { return inputs.row(row + i, strip.input + first); }, packed, depth);
        const auto out = [&](int i) { return outputs.row(row + i, strip.output); };
        sums.write(out, strip.columns, add || first > 0);
      });
      team.sync();
    }
  }
};

}  // namespace treeproj::grammar
