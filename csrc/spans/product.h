// out = x @ weight.T + bias for few rows. Libraries repack the weight on each call, which costs as
// much as some 60 rows; this reads it once, where it lies.
#pragma once

#include "runtime/kernel.h"
#include "runtime/tile.h"

namespace treeproj {

template <class Stored>
struct Product : Kernel {
  static constexpr const char* kName = sizeof(Stored) == 4 ? "product" : "product_bf16";
  static constexpr int kLanes = 0;
  static constexpr Index kColumnsPerItem = 64;
  static constexpr int kColumns = 4;  // of the register tile

  View<const float, 2> x;
  View<const Stored, 2> weight;
  Optional<const float, 1> bias;
  View<float, 2> out;

  TP_FIELDS(x, weight, bias, out)

  Index columns() const { return weight.shape[0]; }
  Index items() const { return ceil_div(columns(), kColumnsPerItem); }
  Index grain() const { return 1 + 2048 / (1 + x.shape[0] * x.shape[1]); }

  void check() const {
    require(x.shape[1] == weight.shape[1], "x and weight differ in width");
    require(x.shape[1] % kMaxPack == 0 && columns() % kColumns == 0, "the weight has an odd size");
    require(out.has_shape(x.shape[0], columns()), "out has the wrong shape");
    require(!bias || bias.has_shape(columns()), "bias must match a row of out");
  }

  template <class Team>
  void run(Team& team, Index item) const {
    constexpr int kRows = Team::kPack == 16 ? 6 : Team::kPack == 8 ? 3 : 2;  // fills the registers
    const Index end = smaller((item + 1) * kColumnsPerItem, columns());
    for (Index column = item * kColumnsPerItem; column < end; column += kColumns) {
      Tile<Team, kRows, kColumns>::cover(team, x.shape[0], [&](auto sums, Index first) {
        // The first tiles each fetch one of the next columns, so memory works while they compute.
        const Index ahead = column + kColumns + smaller<Index>(first / kRows, kColumns - 1);
        const Stored* next = weight.row(smaller(ahead, columns() - 1));
        for (Index k = 0; k < x.shape[1]; k += Team::kPack) {
          __builtin_prefetch(next + k, 0, 2);
          sums.add_dots([&](int i) { return x.row(first + i) + k; },
                        [&](int j) { return weight.row(column + j) + k; });
        }
        sums.each([&](auto cell, int row, int start) {
          const Index at = column + start / Team::kPack;
          out(first + row, at) = Team::total_of(cell) + (bias ? bias(at) : 0);
        });
      });
    }
  }
};

}  // namespace treeproj
