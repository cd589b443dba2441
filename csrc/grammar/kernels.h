#pragma once

#include "grammar/coarse/prune.h"
#include "grammar/exact/decode.h"
#include "grammar/exact/products.h"
#include "grammar/exact/splits.h"
#include "grammar/forest/build.h"
#include "grammar/forest/decode.h"
#include "grammar/forest/mixtures.h"
#include "grammar/forest/subtypes.h"
#include "grammar/lattice/chains.h"
#include "grammar/lattice/pass.h"
#include "grammar/lattice/prune.h"
#include "grammar/overlaps.h"

namespace treeproj::grammar {

using ForestKernels = KernelList<Prune, BuildForest, ForestPass<MixtureOverlap>,
                                 ForestPass<SubtypeOverlap>, ForestDecode>;
using ExactKernels = KernelList<PanelProducts, SplitSums, SplitGradients, ChartDecode>;
using TaggerKernels =
    KernelList<PruneTags, LatticePass<MixtureChain<false>>, LatticePass<MixtureChain<true>>,
               LatticePass<SubtypeChain>, LatticeDecode>;
using Kernels = decltype(KernelList<Overlaps, OverlapGradients>{} + ForestKernels{} +
                         ExactKernels{} + TaggerKernels{});

}  // namespace treeproj::grammar
