"""The definition: the model's own whole forward pass under the T-shaped mask."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treeproj_fast.models.anatomy import Anatomy, probe_ids, with_masks_built
from treeproj_fast.models.live import LiveModel, NotFiniteError, UnsupportedModelError
from treeproj_fast.models.tracing import Call, trace

_THRESHOLDS_TRIED = 8


def masked_states(
    live: LiveModel,
    anatomy: Anatomy,
    ids: Tensor,
    keep: Tensor,
    visible: Tensor,
    threshold: int,
    layers: Sequence[int] = (-1,),
) -> dict[int, Tensor]:
    """``[B, T, d]`` states at each layer of a running model.

    Blocks below ``threshold`` see the keys in ``keep``, and the others those in ``visible``. States
    outside ``visible`` mean nothing.
    """
    if live.has_contract:
        masks = [~keep] * threshold + [~visible] * (anatomy.depth - threshold)
        return {layer: live.model.encoder_only(ids, masks, layer_id=layer) for layer in layers}
    if not anatomy.recurrent or (anatomy.causal and not anatomy.shares_tables):
        return _masked_pass(live, anatomy, ids, keep, visible, threshold, layers)
    # A convolution would read the padding after a short span.
    kinds = torch.arange(len(ids), device=ids.device) if anatomy.shares_tables else visible.sum(1)
    alike = [(kinds == kind).nonzero()[:, 0] for kind in kinds.unique()]
    parts = [
        _masked_pass(live, anatomy, ids[rows], keep[rows], visible[rows], threshold, layers)
        for rows in alike
    ]
    place = torch.cat(alike).argsort()
    return {layer: torch.cat([part[layer] for part in parts])[place] for layer in layers}


def _masked_pass(
    live: LiveModel,
    anatomy: Anatomy,
    ids: Tensor,
    keep: Tensor,
    visible: Tensor,
    threshold: int,
    layers: Sequence[int],
    disturb: Callable[[Tensor], None] | None = None,
) -> dict[int, Tensor]:
    """``disturb`` may change the states that enter the first masked block."""
    batch = len(ids)
    ids, keep = with_masks_built(ids, keep)
    visible = torch.cat([visible, visible[: len(ids) - batch]])
    sentence = torch.arange(len(ids), device=ids.device)
    compact = anatomy.recurrent.intersection(range(threshold, anatomy.depth))
    if compact:  # such blocks get the visible tokens alone, then padding
        columns = (~visible).argsort(dim=1, stable=True)[:, : int(visible.sum(1).max())]

    def edit(block: int, call: Call) -> None:
        if disturb and block == threshold:
            disturb(call.states)
        if block < threshold:
            return
        anatomy.hide_keys(block, call.leaves, visible)
        # A hidden token that can see no key turns NaN, and 0 * NaN would spread it.
        lost = ~visible[..., None].to(call.states.device) & call.states.isnan()
        call.leaves[call.states_at] = call.states.masked_fill(lost, 0)
        if block in compact:
            anatomy.gather_tokens(block, call.leaves, sentence, columns)
            call.leaves[call.states_at] = call.states.to(ids.device)[sentence[:, None], columns]

    def finish(block: int, states: Tensor) -> Tensor:
        if block not in compact:
            return states
        spread = states.new_zeros((*ids.shape, states.shape[-1]))
        return spread.index_put_((sentence[:, None], columns), states)

    blocks = anatomy.block_modules(live)
    calls, final = trace(live, blocks, ids, keep, edit, finish=finish, kept=layers)
    outputs = [*(call.output for call in calls), final]
    return {layer: outputs[layer][:batch].to(ids.device) for layer in layers}  # type: ignore[index]


def require_tight_mask(live: LiveModel, anatomy: Anatomy, top_id: int) -> None:
    """Refuse a model in which hidden tokens still reach the visible ones."""
    # A block may hand the next one more than states, such as the keys that it chose with no mask.
    hands_on = not (anatomy.returns_tensors or live.has_contract)
    for threshold in range(min(anatomy.depth, _THRESHOLDS_TRIED) if hands_on else 1):
        if _leaks(live, anatomy, top_id, threshold):
            raise UnsupportedModelError(
                "its attention mask does not take effect: hidden tokens still change the others "
                "(through a hook, a part that mixes tokens outside attention, or an ignored mask)"
            )


def _leaks(live: LiveModel, anatomy: Anatomy, top_id: int, threshold: int) -> bool:
    ids = probe_ids(8, top_id).repeat(2, 1).to(live.device)
    keep = torch.ones_like(ids, dtype=torch.bool)
    visible = keep.clone()
    visible[:, [2, 6]] = False

    def disturb(states: Tensor) -> None:
        # The embedding may mix neighbours, which the definition allows: vary the states after it.
        states[1] = torch.where(visible[1, :, None], states[0], states[0].roll(1, 0))

    if live.has_contract:
        ids[1] = torch.where(visible[1], ids[1], probe_ids(8, top_id, shift=1).to(live.device))
        states = masked_states(live, anatomy, ids, keep, visible, 0)[-1]
    else:
        states = _masked_pass(live, anatomy, ids, keep, visible, threshold, [-1], disturb)[-1]
    one, other = states[:, visible[0]]
    if not states[:, visible[0]].isfinite().all() and not live.forward(ids, keep).isfinite().all():
        raise NotFiniteError
    return not (one - other).norm() <= 1e-5 * one.norm()
