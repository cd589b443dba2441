"""Tree structure in transformers and grammars, on native kernels.

Names load on first use, so that the command line starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treeproj_fast import chart as chart
    from treeproj_fast import grammar as grammar
    from treeproj_fast import sweep as sweep
    from treeproj_fast import trees as trees
    from treeproj_fast.dropin import TreeProjection as TreeProjection
    from treeproj_fast.models.live import UnsupportedModelError as UnsupportedModelError
    from treeproj_fast.models.paper import PaperEncoder as PaperEncoder
    from treeproj_fast.models.stack import Stack as Stack
    from treeproj_fast.models.tokens import SentenceError as SentenceError
    from treeproj_fast.projection.projector import Projection as Projection
    from treeproj_fast.projection.projector import Projector as Projector
    from treeproj_fast.projection.projector import t_score as t_score
    from treeproj_fast.trees import Summary as Summary
    from treeproj_fast.trees import Text as Text
    from treeproj_fast.trees import Tree as Tree

_SUBMODULES = ["chart", "grammar", "kernels", "sweep", "trees"]
_HOMES = {
    "PaperEncoder": "models.paper",
    "Projection": "projection.projector",
    "Projector": "projection.projector",
    "SentenceError": "models.tokens",
    "Stack": "models.stack",
    "Summary": "trees",
    "Text": "trees",
    "Tree": "trees",
    "TreeProjection": "dropin",
    "UnsupportedModelError": "models.live",
    "t_score": "projection.projector",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_SUBMODULES, *_HOMES]
