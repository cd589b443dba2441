// Bias, residual and norm in one pass over each row. Outputs may alias inputs of the same row.
#pragma once

#include "runtime/kernel.h"
#include "runtime/math.h"

namespace treeproj {

struct AddNorm : Kernel {
  static constexpr const char* kName = "add_norm";

  View<const float, 2> update;
  Optional<const float, 1> bias;
  float weight;  // of update + bias
  Optional<const float, 2> residual;
  Optional<const Index, 1> residual_rows;  // the residual's row for each row, if not the same
  Optional<float, 2> sum;                  // weight * (update + bias) + residual
  Optional<float, 2> normed;               // its layer norm, or RMS norm if not `centred`
  Optional<float, 1> inverse_scale;        // what the norm multiplied each row by
  Optional<const float, 1> gain, shift;
  float epsilon;
  bool centred;

  TP_FIELDS(update, bias, residual, residual_rows, sum, normed, inverse_scale, gain, shift, weight,
            epsilon, centred)

  Index items() const { return update.shape[0]; }
  TP_INLINE Index width() const { return update.shape[1]; }
  Index grain() const { return 1 + 32768 / width(); }

  void check() const {
    require(width() > 0, "rows must not be empty");
    require(sum || normed || items() == 0, "needs sum or normed");
    for (const auto& vector : {bias, gain, shift}) {
      require(!vector || vector.has_shape(width()), "bias, gain and shift must match a row");
    }
    for (const auto& output : {sum, normed}) {
      require(!output || output.has_shape(items(), width()), "outputs must match update");
    }
    require(!residual_rows || (residual && residual_rows.has_shape(items())),
            "residual_rows needs a residual and one entry a row");
    require(!residual || residual.has_shape(residual_rows ? residual.shape[0] : items(), width()),
            "residual must match update");
    require(!inverse_scale || inverse_scale.has_shape(items()), "needs one scale a row");
  }

  void check_indices() const {
    for (Index row = 0; residual_rows && row < items(); ++row) {
      require(within(residual_rows(row), 1, residual.shape[0]), "a residual row is out of range");
    }
  }

  // A lane reads back only what it wrote itself, so no barrier is needed.
  template <class Team>
  TP_BODY void run(Team& team, Index row) const {
    const float* own = update.row(row);
    const float* carried =
        residual ? residual.row(residual_rows ? residual_rows(row) : row) : nullptr;
    float* added = sum ? sum.row(row) : normed.row(row);
    const float total = team.sum_across(width(), [&](auto at) {
      auto x = at(own);
      if (bias) x += at(bias.data);
      x *= weight;
      if (carried) x += at(carried);
      at.put(added, x);
      return x;
    });
    if (!normed) return;
    const float mean = centred ? total / width() : 0.0f;
    const float squares = team.sum_across(width(), [&](auto at) {
      const auto deviation = at(added) - mean;
      return deviation * deviation;
    });
    const float factor = 1.0f / ::sqrtf(squares / width() + epsilon);
    if (inverse_scale && team.leader()) inverse_scale(row) = factor;
    float* result = normed.row(row);
    team.across(width(), [&](auto at) {
      auto x = (at(added) - mean) * factor;
      if (gain) x *= at(gain.data);
      if (shift) x += at(shift.data);
      at.put(result, x);
    });
  }
};

}  // namespace treeproj
