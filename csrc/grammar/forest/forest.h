// A parse forest, laid out for one pass up and one pass down. Indices count within a sentence.
//
// A production is a rule over a span, with an edge for each split. A cell gathers the productions
// of one symbol and span into an inside function, and evaluates it on the child slots that read
// it. Those values are blocks of eight components; an edge names the first block of each child.
#pragma once

#include "grammar/tables.h"

namespace treeproj::grammar {

// The first blocks hold ones, and stand for the missing children of unary and lexical rules.
inline constexpr Int kMaxComponents = 64, kUnitBlocks = kMaxComponents / kBlock;

struct Edge {
  Int left, right;
};

struct Production {
  Int kind, rule, first_edge, edges;
  Int components, row;  // its rows in the symbol's panel; a lexical rule's are looked up
  Int rows_before;      // the components of all earlier productions
  Int block;            // where its values are kept
};

// Reads productions [first, last). An earlier cell has computed those before `fresh`.
struct Cell {
  Int symbol, start, end, first, fresh, last, first_block, blocks;
};

// Where a sentence's forest lies. It has no cells if there is no parse; the last is the root's.
struct Extent {
  Int first_token, words;
  Int first_cell, cells, first_production, productions, first_edge, edges, first_block, blocks;
  Int production_blocks, widest_cell;
};

struct Forest {
  Extent extent;
  const Cell* cells;
  const Production* productions;
  const Edge* edges;
  const Int* columns;  // of each block, in its symbol's panel
};

template <class T>
struct ForestTables : Kernel {
  Records<Extent, T> extents;
  Records<Cell, T> cells;
  Records<Production, T> productions;
  Records<Edge, T> edges;
  View<T, 1> columns;
  TP_FIELDS(extents, cells, productions, edges, columns)

  TP_INLINE Forest forest(Index sentence) const {
    const Extent extent = extents[sentence];
    return {extent, cells.at(extent.first_cell), productions.at(extent.first_production),
            edges.at(extent.first_edge), columns.data + extent.first_block};
  }

  void check_extent(const Extent& extent, Index tokens) const {
    require(extent.words > 0 && extent.words <= kMaxWords &&
                within(extent.first_token, extent.words, tokens) &&
                within(extent.first_cell, extent.cells, cells.size()) &&
                within(extent.first_production, extent.productions, productions.size()) &&
                within(extent.first_edge, extent.edges, edges.size()) &&
                within(extent.first_block, extent.blocks, columns.shape[0]) &&
                extent.blocks >= kUnitBlocks && extent.production_blocks >= 0 &&
                extent.widest_cell >= 0,
            "a forest lies outside its tables");
  }

  void check_forest(const Forest& forest, Index tokens, Index symbols) const {
    const Extent& extent = forest.extent;
    check_extent(extent, tokens);
    Index rows = 0;
    for (Int i = 0; i < extent.productions; ++i) {
      const Production& production = forest.productions[i];
      require(production.components > 0 && production.components <= kMaxComponents &&
                  production.rows_before == rows && production.edges > 0 &&
                  within(production.first_edge, production.edges, extent.edges),
              "a production is out of range");
      const Int size = blocks_of(production.components);
      bool valid = within(production.block, size, extent.production_blocks);
      for (Int e = production.first_edge; e < production.first_edge + production.edges; ++e) {
        valid &= within(forest.edges[e].left, size, extent.blocks) &
                 within(forest.edges[e].right, size, extent.blocks);
      }
      require(valid, "an edge is out of range");
      rows += production.components;
    }
    for (Int i = 0; i < extent.cells; ++i) {
      const Cell& cell = forest.cells[i];
      require(within(cell.symbol, 1, symbols) && cell.start >= 0 && cell.start <= cell.end &&
                  cell.end < extent.words && cell.first >= 0 && cell.first <= cell.fresh &&
                  cell.fresh <= cell.last && cell.first < cell.last &&
                  cell.last <= extent.productions && cell.blocks > 0 &&
                  within(cell.first_block, cell.blocks, extent.blocks) &&
                  rows_of(forest, cell) <= extent.widest_cell,
              "a cell is out of range");
    }
  }

  static TP_INLINE Int rows_of(const Forest& forest, const Cell& cell) {
    const Production& last = forest.productions[cell.last - 1];
    return last.rows_before + last.components - forest.productions[cell.first].rows_before;
  }
};

}  // namespace treeproj::grammar
