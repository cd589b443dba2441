// What is done to each head's vector on its own, in place and in this order: an RMS norm, rotary
// positions (channel i is paired with i + half of the rotated channels), and a gate.
#pragma once

#include "runtime/kernel.h"
#include "spans/functions.h"

namespace treeproj {

struct Heads : Kernel {
  static constexpr const char* kName = "heads";

  View<float, 3> vectors;         // [row, head, channel]
  Optional<const float, 2> gain;  // [head, channel]; without it there is no norm
  float epsilon;
  Optional<const Index, 1> positions;
  Optional<const float, 2> cosines, sines;  // [position, half]
  Optional<const float, 3> gate;            // multiplies by function(gate)
  Optional<const Index, 1> gate_rows;       // the gate's row for each row, if not the same
  int function;

  TP_FIELDS(vectors, gain, epsilon, positions, cosines, sines, gate, gate_rows, function)

  TP_INLINE Index rows() const { return vectors.shape[0]; }
  TP_INLINE Index heads() const { return vectors.shape[1]; }
  TP_INLINE Index channels() const { return vectors.shape[2]; }
  TP_INLINE Index half() const { return cosines.shape[1]; }
  Index items() const { return rows() * heads(); }
  Index grain() const { return 1 + 32768 / channels(); }

  void check() const {
    require(channels() > 0, "heads must not be empty");
    require(!gain || gain.has_shape(heads(), channels()), "gain must match a row");
    require(!cosines || (positions.has_shape(rows()) && sines.has_shape(cosines.shape[0], half())),
            "cosines need sines to match, and one position a row");
    require(2 * half() <= channels(), "the tables are wider than a head");
    require(!gate_rows || (gate && gate_rows.has_shape(rows())),
            "gate_rows needs a gate and one entry a row");
    require(!gate || gate.has_shape(gate_rows ? gate.shape[0] : rows(), heads(), channels()),
            "gate must match vectors");
    check_function(function);
  }

  void check_indices() const {
    for (Index row = 0; row < rows(); ++row) {
      require(!cosines || within(positions(row), 1, cosines.shape[0]),
              "a position is out of range");
      require(!gate_rows || within(gate_rows(row), 1, gate.shape[0]), "a gate row is out of range");
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index item) const {
    const Index row = item / heads(), head = item - row * heads();
    float* own = vectors.row(row, head);
    if (gain) {
      const float squares = team.sum_across(channels(), [&](auto at) { return at(own) * at(own); });
      const float factor = 1.0f / ::sqrtf(squares / channels() + epsilon);
      team.across(channels(), [&](auto at) { at.put(own, at(own) * factor * at(gain.row(head))); });
    }
    if (cosines) {
      const float *cosine = cosines.row(positions(row)), *sine = sines.row(positions(row));
      team.sync();
      team.across(half(), [&](auto at) {
        const auto x = at(own), y = at(own + half());
        at.put(own, x * at(cosine) - y * at(sine));
        at.put(own + half(), y * at(cosine) + x * at(sine));
      });
      team.sync();
    }
    if (!gate) return;
    const float* opening = gate.row(gate_rows ? gate_rows(row) : row, head);
    with_function(function, [&](auto f) {
      team.across(channels(), [&](auto at) { at.put(own, at(own) * f(at(opening))); });
    });
  }
};

}  // namespace treeproj
