"""The definition's states for any transformers model, by none of the package's code.

It goes by the names that transformers gives things, where the package goes by their behaviour.
Attention runs on the whole sentence under the masks that the model itself builds for the span.
Each recurrence or convolution runs on the visible tokens alone.
"""

import contextlib
import functools
import inspect
import re
from unittest import mock

import torch
from torch.utils._pytree import tree_map, tree_map_only

_BLOCK = re.compile(r"(.*\.)?(layers?|h|blocks?|albert_layer_groups|attentions)(\.\d+)+")
_MASK = re.compile("mask|position_bias")  # LongT5 adds its mask to the bias
_MIXER = re.compile(
    r".*(Mamba2?Mixer|H1Mixer|BambaMixer|MambaLayer|GatedDeltaNet|DeltaAttention"
    r"|LightningAttention|ShortConv(olution)?|CCAProjection|PLELayer|RecurrentBlock"
    r"|RwkvBlock|xLSTMBlock|ConvBertSelfAttention)"
)


def text_model(model):
    """The part of a whole model that turns token ids into states."""
    part = model.get_encoder() if model.config.is_encoder_decoder else model
    inner = (m for name, m in part.named_modules() if re.search(r"(language|text)_model$", name))
    part = next(inner, part)
    return getattr(part, "model", getattr(part, "base_model", part))


def forward(model):
    """``states(ids, visible, threshold, layer)``, as ``tiny.defined_chart`` takes it."""
    model = text_model(model)
    named = dict(model.named_modules())
    names = [name for name in named if _BLOCK.fullmatch(name) and _does_work(named[name])]
    blocks = [named[n] for n in names if not any(n.startswith(f"{other}.") for other in names)]
    mixers = [m for m in named.values() if _MIXER.fullmatch(type(m).__name__)]

    def run(ids, mask, call_block, call_mixer):
        with contextlib.ExitStack() as stack, torch.no_grad():
            for modules, call in ((mixers, call_mixer), (blocks, call_block)):
                for module in modules:
                    around = functools.partial(_call_by_name, call, module, module.forward)
                    stack.enter_context(mock.patch.object(module, "forward", around))
            options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
            return model(input_ids=ids, attention_mask=mask.long(), **options)[0]

    def states(ids, visible, threshold, layer):
        masks, outputs = [], []

        def note_masks(call, arguments):
            masks.append({name: value for name, value in arguments.items() if _MASK.search(name)})
            return call(arguments)

        def block(call, arguments):
            if len(outputs) >= threshold:
                name, given = next(iter(arguments.items()))
                arguments |= masks[len(outputs)] | {name: _scrambled(given, visible)}
            output = call(arguments)
            found = output if torch.is_tensor(output) else output[0]
            outputs.append(found.clone())
            return output

        def mixer(call, arguments):
            return (
                _alone(call, arguments, visible) if len(outputs) >= threshold else call(arguments)
            )

        run(ids, visible, note_masks, lambda call, arguments: call(arguments))
        final = run(ids, torch.ones_like(visible), block, mixer)
        return _by_token([*outputs, final][layer], *ids.shape).flatten(2)

    return states


def _does_work(module):
    return not isinstance(module, torch.nn.ModuleList)


def _call_by_name(wrapper, module, forward, *args, **kwargs):
    """Hands ``wrapper`` the call and its arguments, each under its name."""
    names = list(inspect.signature(type(module).forward).parameters)[1 : len(args) + 1]

    def call(arguments):
        keywords = {name: value for name, value in arguments.items() if name not in names}
        return forward(*(arguments[name] for name in names), **keywords)

    return wrapper(call, dict(zip(names, args, strict=True)) | kwargs)


def _alone(call, arguments, visible):
    """The call's output at the visible tokens, had it been given no others."""
    batch, tokens = visible.shape
    whole = call(arguments | {name: None for name in arguments if "mask" in name})
    whole = tree_map_only(torch.Tensor, torch.clone, whole)

    def by_token(value):
        return torch.is_tensor(value) and value.shape[:2] in ((batch, tokens), (1, tokens))

    for count in visible.sum(1).unique().tolist():
        chosen = visible & (visible.sum(1, keepdim=True) == count)

        def take(value, chosen=chosen, count=count):
            if not by_token(value):
                return value
            return value.expand(batch, *value.shape[1:])[chosen].unflatten(0, (-1, count))

        def put(full, part, chosen=chosen):
            if by_token(full):
                full[chosen] = part.flatten(0, 1)

        given = {k: None if "mask" in k else tree_map(take, v) for k, v in arguments.items()}
        tree_map(put, whole, call(given))
    return whole


def _scrambled(states, visible):
    """Noise at the hidden tokens, so that any leak shows, even one that the package shares."""
    states = states.clone()
    view = _by_token(states, *visible.shape)
    view[~visible] = torch.randn(view[~visible].shape, generator=torch.Generator().manual_seed(0))
    return states


def _by_token(states, batch, tokens):
    """A ``[batch, tokens, ...]`` view of states that may be time-first, padded or in streams."""
    states = states.movedim(list(states.shape).index(batch), 0)
    return states.movedim(2 if states.shape[1] < tokens else 1, 1)[:, :tokens]
