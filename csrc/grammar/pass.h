// What an inside-outside pass over forests or lattices is given to write to.
#pragma once

#include "grammar/block.h"

namespace treeproj::grammar {

struct PassOutputs {
  View<float, 2> workspace;  // [shards, floats]. A shard takes every shards-th sentence.
  View<float, 1> log_inside;
  // The outside pass runs if either of these is given.
  Optional<float, 1> edge_scores;     // gains each edge's log posterior
  Optional<const float, 1> weights;   // the gradient is that of sum(weights * log_inside)
  Optional<float, 2> table_gradient;  // [shards, table]
  TP_FIELDS(workspace, log_inside, edge_scores, weights, table_gradient)

  void check_outputs(Index sentences, Index table) const {
    require(log_inside.has_shape(sentences), "log_inside must be [sentences]");
    require(!weights || (weights.has_shape(sentences) && !edge_scores && table_gradient &&
                         table_gradient.has_shape(workspace.shape[0], table)),
            "weights must be [sentences], and needs a table_gradient and no edge_scores");
  }

  TP_INLINE float* gradient_of(Index shard) const {
    return weights ? table_gradient.row(shard) : nullptr;
  }
};

}  // namespace treeproj::grammar
