"""Tiny random models, a toy tokenizer, and SCI charts straight from the definition."""

import contextlib
import zlib

import torch
from torch import nn

VOCABULARY = 97
SENTENCES = [
    "owls",
    "the kettle sang",
    "a grey heron watched the slow river",
    "Noor gave the well-worn map to the pilot , and she smiled",
]


def toy_tokenizer(prefix=(3,), suffix=(4,)):
    """The authors' kind of tokenizer. Words of over five letters take two tokens."""

    def tokenizer(text, add_special_tokens=True):
        pieces = [piece for word in text.split() for piece in (word[:5], word[5:]) if piece]
        ids = [5 + zlib.crc32(piece.encode()) % (VOCABULARY - 5) for piece in pieces]
        return [*prefix, *ids, *suffix] if add_special_tokens else ids

    return tokenizer


def randomised(model, seed=0):
    """Weights large enough that attention is far from uniform, and no bias or gain is trivial."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1:
                parameter.copy_(noise * 0.15)
            else:
                parameter.add_(noise * 0.1)
    return model.eval()


def hugging_face(model_type, attention=None, **overrides):
    import transformers

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "intermediate_size": 64,
        "pad_token_id": 0,
        "bos_token_id": 3,
        "eos_token_id": 4,
    }
    config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    return randomised(transformers.AutoModel.from_config(config, attn_implementation=attention))


class Embedding(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(64, width)

    def forward(self, ids):
        return self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))


def hugging_face_forward(model):
    """states(ids, visible, threshold, layer) of a Hugging Face model, by its own mask code.

    The model is run with the span as its padding mask. The first masked block gets its states
    from an ordinary pass, and arguments that are not masks keep their ordinary values.
    """
    depth = model.config.num_hidden_layers
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList)]
    blocks = next((m for m in lists if len(m) == depth), lists[0])

    def run(ids, mask, before):
        outputs = []
        with contextlib.ExitStack() as stack:
            for block in blocks:
                hook = lambda _, args, kwargs: before(len(outputs), args, kwargs)  # noqa: E731
                stack.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
                record = lambda _, __, out: outputs.append(out if torch.is_tensor(out) else out[0])  # noqa: E731
                stack.enter_context(block.register_forward_hook(record))
            options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
            final = model(ids, attention_mask=mask.long(), **options)[0]
        return [*outputs, final]

    def states(ids, visible, threshold, layer):
        plain = {}
        run(ids, torch.ones_like(visible), lambda at, *given: plain.update({at: given}))

        def before(at, args, kwargs):
            kwargs = kwargs | {
                k: v for k, v in plain[at][1].items() if k in ("alibi", "position_ids")
            }
            return (plain[at][0][0] if at <= threshold else args[0], *args[1:]), kwargs

        return run(ids, visible, before)[layer]

    return states


def contract_forward(model):
    def states(ids, visible, threshold, layer):
        depth = model.get_encoder_layers()
        masks = [torch.zeros_like(visible)] * threshold + [~visible] * (depth - threshold)
        return model.encoder_only(ids, masks, layer_id=layer)

    return states


def defined_chart(
    states, tokens, threshold, layer=-1, distance="cosine", device="cpu", gradients=False
):
    """One masked pass for each span, with the distances in float64."""
    bounds, n = tokens.bounds, len(tokens.words)
    spans = [(i, j) for i in range(n) for j in range(i, n)]
    inside = torch.zeros(len(spans), len(tokens.ids), dtype=torch.bool)
    for row, (i, j) in enumerate(spans):
        inside[row, bounds[i] : bounds[j + 1]] = True
    visible = inside.clone()
    visible[:, : bounds[0]] = visible[:, bounds[-1] :] = True
    ids = torch.tensor([tokens.ids] * len(spans), device=device)
    with torch.set_grad_enabled(gradients):
        masked = states(ids, visible.to(device), threshold, layer).cpu().double()
    contextual = masked[spans.index((0, n - 1))]
    chart = torch.zeros(n, n, dtype=torch.float64)
    for row, span in enumerate(spans):
        u, v = masked[row, inside[row]].sum(0), contextual[inside[row]].sum(0)
        chart[span] = 1 - u @ v / u.norm() / v.norm() if distance == "cosine" else (u - v).norm()
    return chart


def assert_charts_equal_definition(projector, states, sentences, threshold, layer=-1):
    charts = projector.charts(sentences, threshold, layer=layer)
    for tokens, found in zip(projector.tokenize(sentences), charts, strict=True):
        expected = defined_chart(states, tokens, threshold, layer, device=found.device)
        error = (found.cpu() - expected).abs()
        assert (error <= (2e-6 + 0.01 * expected.abs()).clamp_max(1e-5)).all(), error.max()
    assert charts[-1].max() > 1e-5, "masking should matter"
