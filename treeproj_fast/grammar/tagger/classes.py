"""In a large tag set, rare tags share their transitions, whose number is the square of the tags'.

A tag keeps its own lexical weights and Gaussians, and those tell it from the rest of its class.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MOST_APART = 256
_CLASSES = 96


class TagClasses(NamedTuple):
    of_tag: Tensor  # [tags + 1]; the boundary is the last class
    log_shares: Tensor  # [tags] log P(tag | class)
    transitions: Tensor  # between the classes


def tag_classes(tags: Sequence[str], shares: Tensor, transitions: Tensor) -> TagClasses | None:
    """A frequent tag heads a class, and a rare one joins the head whose name starts most alike."""
    if len(tags) <= MOST_APART:
        return None
    heads = [tags[at] for at in shares.argsort(descending=True, stable=True)[:_CLASSES]]

    def nearest(tag: str) -> int:
        likeness = [(head == tag, _shared_start(head, tag)) for head in heads]
        return likeness.index(max(likeness))

    of_tag = torch.tensor([*map(nearest, tags), _CLASSES])
    members = functional.one_hot(of_tag).float()
    weights = members * functional.pad(shares, (0, 1), value=1.0)[:, None]
    weights /= weights.sum(0)
    return TagClasses(of_tag, weights.sum(1)[:-1].log(), weights.T @ transitions @ members)


def _shared_start(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second)))
