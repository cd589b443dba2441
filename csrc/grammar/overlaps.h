// The Gram matrix of a Gaussian-mixture grammar, and its gradient:
//   table[row, column] = weight(row) * integral of N(x; row) N(x; column) dx
#pragma once

#include "grammar/bordered.h"
#include "grammar/tables.h"

namespace treeproj::grammar {

struct OverlapKernel : Kernel {
  static constexpr int kLanes = 64;
  static constexpr Int kMaxDimensions = 256;

  // A Gaussian has one variance, one a dimension, or its covariance's lower triangle.
  Records<Panel> panels;
  View<const float, 1> log_weight;
  View<const float, 2> row_mean, row_variance;        // [Gaussians, d], [Gaussians, variances]
  View<const float, 2> column_mean, column_variance;  // [d, columns], [variances, columns]
  View<float, 1> table;
  TP_FIELDS(panels, log_weight, row_mean, row_variance, column_mean, column_variance, table)

  Index items() const { return panels.size(); }
  TP_INLINE Int dimensions() const { return row_mean.shape[1]; }
  TP_INLINE Int variances() const { return row_variance.shape[1]; }

  bool fit(const auto& rows, const auto& columns, Index fields) const {
    return rows.has_shape(log_weight.shape[0], fields) &&
           columns.has_shape(fields, column_mean.shape[1]);
  }

  void check() const {
    require(within(row_mean.shape[1] - 1, 1, kMaxDimensions) &&
                fit(row_mean, column_mean, dimensions()) &&
                fit(row_variance, column_variance, variances()),
            "rows must be [Gaussians, d], columns [d, columns], and d at most 256");
    require(variances() == 1 || variances() == dimensions() ||
                (variances() == triangle(dimensions()) && dimensions() <= kMaxFullDimensions),
            "a Gaussian has 1 or d variances, or a covariance of up to 16 dimensions");
  }

  // A row's Gaussian and a pack of columns'. Their overlap is N(gap; 0, spread).
  template <class V>
  struct Pairs {
    const OverlapKernel& k;
    Index row, column;

    TP_INLINE V gap(Int i) const {
      return load<V>(k.column_mean.row(i, column)) - k.row_mean(row, i);
    }
    TP_INLINE V spread(Int i) const {
      return load<V>(k.column_variance.row(i, column)) + k.row_variance(row, i);
    }
    TP_INLINE Bordered<V> system() const {
      const Int size = k.variances();
      return {k.dimensions(), [&](Int i) { return i < size ? spread(i) : gap(i - size); }};
    }
  };

  void check_indices() const {
    check_panels(panels, table.shape[0], log_weight.shape[0]);
    for (Index i = 0; i < items(); ++i) {
      require(within(panels[i].first_column, panels[i].width, column_mean.shape[1]),
              "a panel lies outside the Gaussians");
    }
  }
};

struct Overlaps : OverlapKernel {
  static constexpr const char* kName = "overlaps";

  template <class Team>
  TP_BODY void run(Team& team, Index symbol) const {
    using Pack = typename Team::Pack;
    const Panel panel = panels[symbol];
    for (Index row = 0; row < panel.rows; ++row) {
      const Index gaussian = panel.first_row + row;
      float* out = table.data + panel.offset + row * panel.width;
      const float constant = log_weight(gaussian) - 0.918938533f * dimensions();  // log(2 pi) / 2
      if (constant == -kInfinity) {
        team.each_pack(panel.width, [&](auto at) { at.put(out, Pack{}); });
        continue;
      }
      team.each_pack(panel.width, [&](auto at) {
        at.put(out, cost(Pairs<Pack>{*this, gaussian, panel.first_column + at.index}));
      });
      team.each_pack(panel.width,
                     [&](auto at) { at.put(out, exponential(constant - 0.5f * at(out))); });
    }
  }

 private:
  // gap . spread^-1 gap + log det spread
  template <class V>
  TP_INLINE V cost(const Pairs<V>& pairs) const {
    const Int d = dimensions();
    V total{};
    if (variances() == 1) {
      for (Int i = 0; i < d; ++i) total += pairs.gap(i) * pairs.gap(i);
      return total / pairs.spread(0) + float(d) * logarithm(pairs.spread(0));
    }
    if (variances() > d) {
      Bordered<V> system = pairs.system();
      total = system.sweep(false);
      return total + system.quadratic_form();
    }
    // Four dimensions share a division and a logarithm; more could leave float32's range.
    for (Int first = 0; first < d; first += 4) {
      V numerator{}, denominator = splat<V>(1.0f);
      for (Int i = first; i < smaller(first + 4, d); ++i) {
        numerator = numerator * pairs.spread(i) + pairs.gap(i) * pairs.gap(i) * denominator;
        denominator *= pairs.spread(i);
      }
      total += numerator / denominator + logarithm(denominator);
    }
    return total;
  }
};

struct OverlapGradients : OverlapKernel {
  static constexpr const char* kName = "overlap_gradients";

  View<const float, 1> table_gradient;
  // All start as zeros.
  View<float, 1> log_weight_gradient;
  View<float, 2> row_mean_gradient, row_variance_gradient;
  View<float, 2> column_mean_gradient, column_variance_gradient;
  TP_FIELDS_AFTER(OverlapKernel, table_gradient, log_weight_gradient, row_mean_gradient,
                  row_variance_gradient, column_mean_gradient, column_variance_gradient)

  void check() const {
    OverlapKernel::check();
    require(table_gradient.has_shape(table.shape[0]) &&
                log_weight_gradient.has_shape(log_weight.shape[0]) &&
                fit(row_mean_gradient, column_mean_gradient, dimensions()) &&
                fit(row_variance_gradient, column_variance_gradient, variances()),
            "each gradient must have the shape of its value");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index symbol) const {
    using Pack = typename Team::Pack;
    const FlushDenormals flush;
    const Panel panel = panels[symbol];
    const Int d = dimensions();
    Pack sums[2 * kMaxDimensions];  // a row's gradient: by its mean, then by its variances
    for (Index row = 0; row < panel.rows; ++row) {
      const Index gaussian = panel.first_row + row;
      const float* values = table.data + panel.offset + row * panel.width;
      const float* gradient = table_gradient.data + panel.offset + row * panel.width;
      const auto size = [&](auto at) { return larger(at(gradient), -at(gradient)); };
      // Most rules are in no forest of a batch, and the others meet few columns.
      if (team.sum_across(panel.width, size) == 0.0f) continue;
      Pack total{};
      for (Int i = 0; i < d + variances(); ++i) sums[i] = Pack{};
      team.each_pack(panel.width, [&](auto at) {
        if (Team::total_of(size(at)) == 0.0f) return;
        const Pack mass = at(gradient) * at(values);
        total += mass;
        credit(Pairs<Pack>{*this, gaussian, panel.first_column + at.index}, mass, sums);
      });
      const auto put = [&](float& target, Pack parts) {
        const float sum = team.sum(Team::total_of(parts));
        if (team.leader()) target = sum;
      };
      put(log_weight_gradient(gaussian), total);
      for (Int i = 0; i < d; ++i) put(row_mean_gradient(gaussian, i), sums[i]);
      for (Int i = 0; i < variances(); ++i) put(row_variance_gradient(gaussian, i), sums[d + i]);
    }
  }

 private:
  // `mass` is the gradient by the log of the overlap.
  template <class V>
  TP_INLINE void credit(const Pairs<V>& pairs, V mass, V* sums) const {
    const Int d = dimensions();
    const auto to_means = [&](Int i, V pull) {
      float* column = column_mean_gradient.row(i, pairs.column);
      sums[i] += mass * pull;
      store(column, load<V>(column) - mass * pull);
    };
    const auto to_variances = [&](Int i, V squared_pull, V precision) {
      float* column = column_variance_gradient.row(i, pairs.column);
      const V widening = 0.5f * mass * (squared_pull - precision);
      sums[d + i] += widening;
      store(column, load<V>(column) + widening);
    };
    if (variances() == 1) {
      const V precision = 1.0f / pairs.spread(0);
      V squares{};
      for (Int i = 0; i < d; ++i) {
        const V pull = pairs.gap(i) * precision;
        to_means(i, pull), squares += pull * pull;
      }
      to_variances(0, squares, float(d) * precision);
    } else if (variances() == d) {
      for (Int i = 0; i < d; ++i) {
        const V precision = 1.0f / pairs.spread(i), pull = pairs.gap(i) * precision;
        to_means(i, pull), to_variances(i, pull * pull, precision);
      }
    } else {
      Bordered<V> system = pairs.system();
      system.sweep(true);
      for (Int i = 0; i < d; ++i) to_means(i, system.solution(i));
      system.each_moment(to_variances);
    }
  }
};

}  // namespace treeproj::grammar
