// The Gram matrix of a Gaussian-mixture grammar, and its gradient:
//   table[row, column] = weight(row) * integral of N(x; row) N(x; column) dx
#pragma once

#include "grammar/tables.h"

namespace treeproj::grammar {

struct OverlapKernel : Kernel {
  static constexpr int kLanes = 64;

  Records<Panel> panels;
  View<const float, 1> log_weight;
  View<const float, 2> row_mean, row_variance;        // [Gaussians, d]
  View<const float, 2> column_mean, column_variance;  // [d, columns]
  View<float, 1> table;
  TP_FIELDS(panels, log_weight, row_mean, row_variance, column_mean, column_variance, table)

  Index items() const { return panels.size(); }
  TP_INLINE Index dimensions() const { return row_mean.shape[1]; }

  bool like_rows(const auto& view) const {
    return view.has_shape(log_weight.shape[0], dimensions());
  }
  bool like_columns(const auto& view) const {
    return view.has_shape(dimensions(), column_mean.shape[1]);
  }

  void check() const {
    require(like_rows(row_mean) && like_rows(row_variance), "rows must be [Gaussians, d]");
    require(like_columns(column_mean) && like_columns(column_variance),
            "columns must be [d, columns]");
  }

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
    const Index d = dimensions();
    for (Index row = 0; row < panel.rows; ++row) {
      const Index gaussian = panel.first_row + row;
      const float *mean = row_mean.row(gaussian), *variance = row_variance.row(gaussian);
      float* out = table.data + panel.offset + row * panel.width;
      const float constant = log_weight(gaussian) - 0.918938533f * d;  // log(2 pi) / 2
      // Four dimensions share a division and a logarithm; more could leave float32's range.
      for (Index first = 0; first < d; first += 4) {
        team.each_pack(panel.width, [&](auto at) {
          Pack numerator{}, denominator = splat<Pack>(1.0f);
          for (Index i = first; i < smaller(first + 4, d); ++i) {
            const Pack gap = at(column_mean.row(i) + panel.first_column) - mean[i];
            const Pack spread = at(column_variance.row(i) + panel.first_column) + variance[i];
            numerator = numerator * spread + gap * gap * denominator;
            denominator *= spread;
          }
          const Pack so_far = first ? at(out) : splat<Pack>(constant);
          at.put(out, so_far - 0.5f * (numerator / denominator + logarithm(denominator)));
        });
      }
      team.each_pack(panel.width, [&](auto at) { at.put(out, exponential(at(out))); });
    }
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
                like_rows(row_mean_gradient) && like_rows(row_variance_gradient) &&
                like_columns(column_mean_gradient) && like_columns(column_variance_gradient),
            "each gradient must have the shape of its value");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index symbol) const {
    const FlushDenormals flush;
    const Panel panel = panels[symbol];
    for (Index row = 0; row < panel.rows; ++row) {
      const Index gaussian = panel.first_row + row;
      const float* values = table.data + panel.offset + row * panel.width;
      const float* gradient = table_gradient.data + panel.offset + row * panel.width;
      const float activity = team.sum_across(
          panel.width, [&](auto at) { return larger(at(gradient), -at(gradient)); });
      if (activity == 0.0f) continue;  // most rules are in no forest of a batch
      const float total =
          team.sum_across(panel.width, [&](auto at) { return at(gradient) * at(values); });
      if (team.leader()) log_weight_gradient(gaussian) = total;
      for (Index i = 0; i < dimensions(); ++i) along(team, panel, gaussian, i, values, gradient);
    }
  }

 private:
  template <class Team>
  TP_BODY void along(Team& team, const Panel& panel, Index gaussian, Index dimension,
                     const float* values, const float* gradient) const {
    using Pack = typename Team::Pack;
    const float mean = row_mean(gaussian, dimension), variance = row_variance(gaussian, dimension);
    const float* means = column_mean.row(dimension, panel.first_column);
    const float* variances = column_variance.row(dimension, panel.first_column);
    float* by_means = column_mean_gradient.row(dimension, panel.first_column);
    float* by_variances = column_variance_gradient.row(dimension, panel.first_column);
    Pack by_mean{}, by_variance{};
    team.each_pack(panel.width, [&](auto at) {
      const Pack precision = 1.0f / (at(variances) + variance);
      const Pack pull = (at(means) - mean) * precision;
      const Pack mass = at(gradient) * at(values);
      const Pack widening = 0.5f * mass * (pull * pull - precision);
      by_mean += mass * pull;
      by_variance += widening;
      at.put(by_means, at(by_means) - mass * pull);
      at.put(by_variances, at(by_variances) + widening);
    });
    const float mean_total = team.sum(Team::total_of(by_mean));
    const float variance_total = team.sum(Team::total_of(by_variance));
    if (team.leader()) {
      row_mean_gradient(gaussian, dimension) = mean_total;
      row_variance_gradient(gaussian, dimension) = variance_total;
    }
  }
};

}  // namespace treeproj::grammar
