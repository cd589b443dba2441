// hidden = f(hidden * scale + bias) * (linear * scale + linear_bias), in place.
#pragma once

#include "runtime/kernel.h"
#include "spans/functions.h"

namespace treeproj {

struct Activate : Kernel {
  static constexpr const char* kName = "activate";
  static constexpr int kLanes = 128;

  View<float, 2> hidden;
  Optional<const float, 1> bias;
  Optional<const float, 2> linear;  // the other half of a gated feed-forward layer
  Optional<const float, 1> linear_bias;
  Optional<const float, 1> scale;  // one a row
  int function;

  TP_FIELDS(hidden, bias, linear, linear_bias, scale, function)

  Index items() const { return hidden.shape[0]; }
  TP_INLINE Index width() const { return hidden.shape[1]; }
  Index grain() const { return 1 + 32768 / width(); }

  void check() const {
    require(width() > 0, "rows must not be empty");
    check_function(function);
    for (const auto& vector : {bias, linear_bias}) {
      require(!vector || vector.has_shape(width()), "a bias must match a row");
    }
    require(!linear || linear.has_shape(items(), width()), "linear must match hidden");
    require(!scale || scale.has_shape(items()), "needs one scale a row");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index row) const {
    with_function(function, [&](auto f) { apply(team, row, f); });
  }

 private:
  template <class Team, class Apply>
  TP_BODY void apply(Team& team, Index row, Apply&& activation) const {
    float* values = hidden.row(row);
    const float* multiplier = linear ? linear.row(row) : nullptr;
    const float factor = scale ? scale(row) : 1.0f;
    team.across(width(), [&](auto at) {
      const auto affine = [&](const float* from, const float* offset) {
        return offset ? at(from) * factor + at(offset) : at(from) * factor;
      };
      auto x = activation(affine(values, bias.data));
      if (multiplier) x *= affine(multiplier, linear_bias.data);
      at.put(values, x);
    });
  }
};

}  // namespace treeproj
