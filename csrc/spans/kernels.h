#pragma once

#include "spans/activate.h"
#include "spans/add_norm.h"
#include "spans/attention.h"
#include "spans/convolve.h"
#include "spans/delta_rule.h"
#include "spans/distance.h"
#include "spans/fold.h"
#include "spans/heads.h"
#include "spans/prefix_attention.h"
#include "spans/product.h"
#include "spans/split.h"

namespace treeproj {

using SpanKernels = KernelList<Activate, AddNorm, Attention<float>, Attention<Bf16>, Convolve,
                               DeltaRule, Distance, Fold, Heads, PrefixAttention, Product<float>,
                               Product<Bf16>, Rescale, SplitRows<float>, SplitRows<Bf16>>;

}  // namespace treeproj
