// The innermost part of a matrix product: a tile of sums that live in registers.
#pragma once

#include "runtime/math.h"

namespace treeproj {

// Arguments named `left`, `right`, `from` and `to` give the address of a row, by its number.
template <class Team, int Rows, int Packs>
struct Tile {
  using Pack = typename Team::Pack;
  Pack cells[Rows][Packs] = {};

  // body(cell, row, the column where the cell starts)
  template <class Body>
  TP_INLINE void each(Body&& body) {
    // Along the shorter side first, so that fewer operands wait in registers.
    for (int i = 0; i < (Rows > Packs ? Rows : Packs); ++i) {
      for (int j = 0; j < (Rows > Packs ? Packs : Rows); ++j) {
        const int row = Rows > Packs ? i : j, pack = Rows > Packs ? j : i;
        body(cells[row][pack], row, pack * Team::kPack);
      }
    }
  }

  TP_INLINE void read(auto&& from) {
    each([&](Pack& cell, int row, int column) { cell = load<Pack>(from(row) + column); });
  }

  TP_INLINE void write(auto&& to) {
    each([&](Pack& cell, int row, int column) { store(to(row) + column, cell); });
  }

  // Only the first `columns` of each row; with `keep`, added to what is there.
  TP_INLINE void write(auto&& to, int columns, bool keep) {
    float results[Rows][Packs * Team::kPack];
    write([&](int row) { return results[row]; });
    for (int row = 0; row < Rows; ++row) {
      float* out = to(row);
      const auto put = [&](auto at) {
        at.put(out, keep ? at(results[row]) + at(out) : at(results[row]));
      };
      for (int i = 0; i < Packs * Team::kPack; i += Team::kPack) {
        if (i + Team::kPack <= columns) put(Cursor<Pack>{i});
      }
      for (int i = columns - columns % Team::kPack; i < columns; ++i) put(Cursor<float>{i});
    }
  }

  // cells += left[Rows, depth] @ packed[depth, Packs * kPack], whose rows lie `pitch` apart
  TP_INLINE void add(auto&& left, const float* packed, Index depth,
                     Index pitch = Packs * Team::kPack) {
    const float* rows[Rows];
    for (int row = 0; row < Rows; ++row) rows[row] = left(row);
    for (Index k = 0; k < depth; ++k, packed += pitch) {
      each([&](Pack& cell, int row, int column) {
        cell += rows[row][k] * load<Pack>(packed + column);
      });
    }
  }

  // For left @ right.T with neither packed. A cell is then one entry: the total of its floats.
  TP_INLINE void add_dots(auto&& left, auto&& right) {
    Pack inputs[Rows];
    for (int row = 0; row < Rows; ++row) inputs[row] = load<Pack>(left(row));
    for (int column = 0; column < Packs; ++column) {
      Pack shared = load<Pack>(right(column));
#if defined(__AVX2__)
      asm("" : "+v"(shared));  // else it is loaded again for each row
#endif
      for (int row = 0; row < Rows; ++row) cells[row][column] += inputs[row] * shared;
    }
  }

  // body(a tile of zeros, its first row) over `count` rows: whole tiles, then a shorter one.
  template <class Body>
  static TP_INLINE void cover(Team& team, Index count, Body&& body, Index first = 0) {
    const Index whole = (count - first) / Rows;
    team.each(whole, [&](Index i) { body(Tile{}, first + i * Rows); });
    if constexpr (Rows > 1) {
      Tile<Team, Rows - 1, Packs>::cover(team, count, body, first + whole * Rows);
    }
  }
};

}  // namespace treeproj
