"""What short probe passes reveal about a model: its blocks, their masks, and what follows them."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from treeproj_fast.models.hooks import watching
from treeproj_fast.models.live import LiveModel, NotFiniteError, UnsupportedModelError, first_tensor
from treeproj_fast.models.tracing import Call, trace

type Axis = Literal["batch", "token", "boundary", "fixed"]

# Two (batch, tokens) shapes: an axis is told by how its size differs between them.
_SHAPES = ((2, 7), (3, 9))
_HIDDEN_KEY = 2
# In place of a hiding value: the mask counts the visible keys before each token boundary.
_COUNTED = "counted"
_STATEFUL = ("RwkvModel", "xLSTMModel")
_POSITIONAL = re.compile(r"\brel(ative)?_|rotary")


@dataclass
class Anatomy:
    """Holds modules by name, so that it does not keep its model alive."""

    depth: int
    width: int
    causal: bool
    contextual: bool
    """Whether any token affected another. If not, the probes have shown little."""
    blocks: list[str] = field(default_factory=list)
    """In the order of their calls. Empty if only ``encoder_only`` is known."""
    head: list[str] = field(default_factory=list)
    """The modules between the last block and the output, such as a final norm."""
    masks: list[dict[int, Any]] = field(default_factory=list)
    """For each block, the arguments that are key masks and the value that hides a key."""
    axes: list[dict[int, tuple[Axis, ...]]] | None = None
    """For each block, the axes of the arguments that vary with the input, if all are understood."""
    recurrent: frozenset[int] = frozenset()
    """The blocks that mix tokens by a recurrence or a convolution, which no mask can hide from."""
    returns_tensors: bool = False
    """Whether each block returns its states and nothing else."""

    @property
    def shares_tables(self) -> bool:
        """Whether a block takes a table over the tokens that serves all the rows of a batch."""
        return any(axes[0] == "token" for block in self.axes or () for axes in block.values())

    def block_modules(self, live: LiveModel) -> list[nn.Module]:
        return [live.root.get_submodule(name) for name in self.blocks]

    def head_modules(self, live: LiveModel) -> list[nn.Module]:
        return [live.root.get_submodule(name) for name in self.head]

    def hide_keys(self, block: int, leaves: list[Any], visible: Tensor) -> None:
        """Narrow a block's masks to the ``[B, T]`` visible keys, in the model's own convention."""
        for at, hiding in self.masks[block].items():
            mask = leaves[at]
            if mask is None and visible.all():  # a single token needs no mask
                continue
            if hiding == _COUNTED:
                leaves[at] = _counts(mask.diff() * visible.to(mask.device))
                continue
            by_sentence = mask.reshape(len(visible), -1, mask.shape[-1])
            hidden = ~visible[:, None].to(mask.device)
            leaves[at] = by_sentence.masked_fill(hidden, hiding).view(mask.shape)

    def gather_tokens(
        self,
        block: int,
        leaves: list[Any],
        sentence: Tensor,
        columns: Tensor,
        *,
        alike: bool = False,
        done: dict[int, Tensor] | None = None,
    ) -> None:
        """Cut a block's arguments, bar its states, down to the ``[segment, row]`` tokens in
        ``columns``. ``done`` remembers those that blocks share."""
        assert self.axes is not None
        done = {} if done is None else done
        for at, axes in self.axes[block].items():
            if id(leaves[at]) not in done:
                done[id(leaves[at])] = _gather(leaves[at], axes, sentence, columns, alike)
            leaves[at] = done[id(leaves[at])]


def probe_ids(count: int, top: int, shift: int = 0) -> Tensor:
    """Token ids spread up to ``top``, past the few lowest, which are often special."""
    lowest = min(5, top // 2)
    return lowest + (torch.arange(count) * 7919 + shift * 104729) % (top + 1 - lowest)


def with_masks_built(ids: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Add a padded row if there is none: models pass no mask when nothing is padded."""
    if keep.shape[1] == 1 or not keep.all():
        return ids, keep
    keep = torch.cat([keep, keep[:1]])
    keep[-1, -1] = False
    return torch.cat([ids, ids[:1]]), keep


def study(live: LiveModel, top_id: int) -> Anatomy:
    """Probe a running model with token ids up to ``top_id``."""
    small = _probe(live, _SHAPES[0], top_id)
    depth = live.model.get_encoder_layers() if live.has_contract else 0
    anatomy = Anatomy(depth, live.forward(*small).shape[-1], *_direction(live, top_id))
    try:
        return _with_blocks(live, anatomy, top_id)
    except Exception as error:
        if not live.has_contract or isinstance(error, torch.OutOfMemoryError):
            raise
        return anatomy  # encoder_only takes the masks itself


def _with_blocks(live: LiveModel, anatomy: Anatomy, top_id: int) -> Anatomy:
    small, large = (_probe(live, shape, top_id) for shape in _SHAPES)
    blocks, head = _find_blocks(live, *small)
    if not blocks or (live.has_contract and len(blocks) != anatomy.depth):
        raise UnsupportedModelError(
            "found no list of blocks that map [batch, tokens, width] states to the same shape"
        )
    calls, _ = trace(live, blocks, *small)
    ids, keep = small
    narrowed = keep.clone()
    narrowed[:, _HIDDEN_KEY] = False
    masks = [
        _find_masks(*pair, narrowed) for pair in zip(calls, trace(live, blocks, ids, narrowed)[0])
    ]
    recurrent = frozenset(
        index
        for index, call in enumerate(calls)
        if not live.has_contract and _is_recurrent(live, index, call, masks[index])
    )
    if not live.has_contract and not any(masks) and not recurrent:
        raise UnsupportedModelError("its attention mask does not reach its blocks as a tensor")
    # A block with no mask acts on each token alone, or else the test for leaks refuses the model.
    unmasked = live.has_contract and not all(masks)
    axes = list(map(_find_axes, calls, trace(live, blocks, *large)[0], masks))
    if recurrent and None in axes:
        raise UnsupportedModelError(
            "it has recurrent or convolutional blocks, and their arguments cannot be split by token"
        )
    for index in recurrent:
        if _counts_positions(calls[index], masks[index], axes[index] or {}):
            raise UnsupportedModelError(
                "a block both convolves its tokens and numbers them itself, so it cannot be run on "
                "a span's tokens alone at their own positions"
            )
    names = {module: name for name, module in live.root.named_modules()}
    return replace(
        anatomy,
        depth=len(blocks),
        blocks=[names[block] for block in blocks],
        head=[names[module] for module in head],
        masks=masks,
        axes=None if unmasked or None in axes else [found for found in axes if found is not None],
        recurrent=recurrent,
        returns_tensors=all(call.returns_tensor for call in calls),
    )


def _is_recurrent(live: LiveModel, index: int, call: Call, masks: dict[int, Any]) -> bool:
    """Told by its parts: by behaviour, a decaying state looks like attention's position bias."""
    for module in call.block.modules():
        if isinstance(module, nn.RNNBase | nn.RNNCellBase):
            return True
        if isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1:
            return True
    kinds = getattr(getattr(live.model, "config", None), "layer_types", None) or []
    if index < len(kinds) and kinds[index] == "linear_attention":
        return True
    has_state = getattr(live.model, "_is_stateful", False) or type(live.model).__name__ in _STATEFUL
    return has_state and not any(call.leaves[at].dim() > 2 for at in masks)


def _counts_positions(call: Call, masks: dict[int, Any], varying: dict[int, Any]) -> bool:
    """Whether the block has a position bias, and no argument that could tell it the positions."""
    parts = (name for name, _ in call.block.named_modules())
    return varying.keys() <= masks.keys() and any(map(_POSITIONAL.search, parts))


def _counts(visible: Tensor) -> Tensor:
    return nn.functional.pad(visible.cumsum(1), (1, 0))


def _probe(live: LiveModel, shape: tuple[int, int], top_id: int) -> tuple[Tensor, Tensor]:
    ids = probe_ids(shape[0] * shape[1], top_id).view(shape).to(live.device)
    keep = torch.ones_like(ids, dtype=torch.bool)
    keep[-1, -1] = False
    return ids, keep


def _direction(live: LiveModel, top_id: int) -> tuple[bool, bool]:
    """Whether the model is causal, and whether it is contextual at all."""
    ids = probe_ids(6, top_id).repeat(4, 1).to(live.device)
    for row, column in ((1, 0), (2, -1)):
        ids[row, column] += 1 if ids[row, column] < top_id else -1
    states = live.forward(ids, torch.ones_like(ids, dtype=torch.bool))
    if not states.isfinite().all():
        raise NotFiniteError
    onward = (states[1, 1:] - states[0, 1:]).norm().item()
    backward = (states[2, :-1] - states[0, :-1]).norm().item()
    noise = 1e-6 * states[0].norm().item()
    if (states[3] - states[0]).norm() > 1000 * noise:
        raise UnsupportedModelError(
            "it gives different states for the same input: dropout is on in a part that is not "
            "one of its submodules, so put that part in eval mode"
        )
    return onward > 10 * noise and backward <= min(noise, 1e-2 * onward), onward > 10 * noise


def _find_blocks(
    live: LiveModel, ids: Tensor, keep: Tensor
) -> tuple[list[nn.Module], list[nn.Module]]:
    """The calls of the largest list of modules that map states to states, and the head."""
    events: list[tuple[nn.Module, Any, Any]] = []
    mapping: set[nn.Module] = set()

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call.of(module, args, kwargs)
        if call is not None and call.states.shape[:2] == ids.shape:
            mapping.add(module)

    def after(module: nn.Module, args: Any, output: Any) -> None:
        events.append((module, args[0] if args else None, output))

    with watching(live.modules, before, after):
        final = live.forward(ids, keep)

    lists = [m for m in live.modules if isinstance(m, nn.ModuleList | nn.Sequential)]
    for candidate in sorted(lists, key=lambda m: -sum(p.numel() for p in m.parameters())):
        members = set(candidate)
        steps = [step for step, event in enumerate(events) if event[0] in members]
        if not steps or not all(events[step][0] in mapping for step in steps):
            continue
        last = first_tensor(events[steps[-1]][2])
        current, head = last, []
        for module, given, output in events[steps[-1] + 1 :]:
            if current is final:
                break
            if given is current and not module._modules:
                current = output
                head.append(module)
            elif given is last and output is final:  # one module, whose parts are no chain
                current, head = final, [module]
        return [events[step][0] for step in steps], head
    return [], []


def _find_masks(call: Call, narrowed: Call, visible: Tensor) -> dict[int, Any]:
    """The arguments that change at the hidden key, and nowhere else but in its own row."""
    batch, tokens = _SHAPES[0]
    found: dict[int, Any] = {}
    for at, (plain, masked) in enumerate(zip(call.leaves, narrowed.leaves)):
        if at == call.states_at or not isinstance(plain, Tensor) or plain.dim() < 2:
            continue
        if not isinstance(masked, Tensor):
            continue
        if masked.dtype == torch.long and masked.equal(_counts(visible.to(masked.device))):
            found[at] = _COUNTED
        if plain.shape != masked.shape or plain.shape[-1] != tokens or len(plain) % batch:
            continue
        changed = plain != masked
        hiding = masked[..., _HIDDEN_KEY][changed[..., _HIDDEN_KEY]]
        changed[..., _HIDDEN_KEY] = False
        if plain.shape[-2] == tokens:
            changed[..., _HIDDEN_KEY, :] = False
        if len(hiding) and not changed.any():
            found[at] = hiding[0].item()
    return found


def _find_axes(
    small: Call, large: Call, masks: dict[int, Any]
) -> dict[int, tuple[Axis, ...]] | None:
    batch_sizes, token_sizes = zip(*_SHAPES)
    kinds: dict[tuple[int, ...], Axis] = {batch_sizes: "batch", token_sizes: "token"}
    kinds[tuple(size + 1 for size in token_sizes)] = "boundary"
    if small.structure != large.structure:
        return None
    found = {}
    for at, (one, other) in enumerate(zip(small.leaves, large.leaves)):
        if isinstance(one, Tensor) and isinstance(other, Tensor) and one.dim() == other.dim():
            sizes = list(zip(one.shape, other.shape))
            if any(a != b and (a, b) not in kinds for a, b in sizes):
                return None
            if one.shape != other.shape and at != small.states_at:
                found[at] = tuple(kinds.get(pair, "fixed") for pair in sizes)
                if "boundary" in found[at] and masks.get(at) != _COUNTED:
                    return None
        elif isinstance(one, Tensor) or isinstance(other, Tensor) or not _same(one, other):
            return None
    return found


def _same(one: Any, other: Any) -> bool:
    """An object that is made anew for each pass may carry tensors from block to block."""
    return one is other or (isinstance(one, int | float | str | slice) and one == other)


def _gather(
    argument: Tensor, axes: tuple[Axis, ...], sentence: Tensor, columns: Tensor, alike: bool
) -> Tensor:
    """An argument's entries for the ``[segment, row]`` tokens in ``columns``.

    Unless all segments have ``alike`` columns, a leading axis of 1 becomes the batch.
    """
    if "boundary" in axes:
        return _counts(_gather(argument.diff(), ("batch", "token"), sentence, columns, alike))
    leading = 0 if axes[0] == "fixed" and len(argument) == 1 and not alike else None
    batch_axis = axes.index("batch") if "batch" in axes else leading
    indices = []
    for axis, kind in enumerate(axes):
        shape = [1] * len(axes)
        shape[axis] = -1
        if kind == "token" and batch_axis is not None:
            shape[batch_axis] = len(columns)
            index = columns if batch_axis < axis else columns.t()
        elif kind == "token":  # shared by all segments; the check of the route tells if it may be
            index = columns[0]
        elif kind == "batch":
            index = sentence
        else:
            index = torch.arange(argument.shape[axis], device=argument.device)
        indices.append(index.reshape(shape).to(argument.device))
    return argument[tuple(indices)]
