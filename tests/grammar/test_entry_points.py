"""Every call that the package makes to a grammar kernel, replayed with one argument spoiled.

Each replay must return or raise ValueError. AddressSanitizer turns a stray access into a failure.
"""

import random
from contextlib import suppress

import pytest
import torch

from tests.grammar import toy
from treeproj_fast import kernels
from treeproj_fast.grammar import Settings, train_grammar, train_tagger


@pytest.fixture(scope="module")
def calls():
    found, run, trees = {}, kernels.run, toy.treebank(8)

    def record(name, **arguments):
        copies = {k: v.clone() if torch.is_tensor(v) else v for k, v in arguments.items()}
        found[name, "weights" in arguments] = copies
        run(name, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "run", record)
        for model in ("lvg-d", "gm-lveg-d", "gm-lveg-f"):
            settings = Settings(model, members=1, epochs=1, subtypes=2, dimensions=2, embedding=2)
            train_tagger(toy.tagged(trees), toy.tagged(trees), settings, device="cpu")
            grammar = train_grammar(trees, trees, settings, device="cpu")
        grammar.parse([trees[0].words], pruning=None)
    return found


def spoiled(value, rng):
    if not torch.is_tensor(value):
        return rng.choice([-1, 0, 1, 7, 600]) if type(value) is int else value
    way = rng.randrange(5)
    if way == 0 or not value.numel():
        return value[:-1].clone()
    if way == 1:
        return value[..., :-1].clone()
    value = value.clone()
    flat = value.view(-1)
    # The front of a forest's tables is the part in use.
    at = rng.randrange(min(len(flat), rng.choice([24, 200, len(flat)])))
    if value.is_floating_point():
        flat[at] = rng.choice([torch.nan, torch.inf, -torch.inf, -1.0])
    else:
        flat[at] = rng.choice([-1, 0, int(flat[at]) % 2**30 + 1, 9, 10**6, 2**31 - 1])
    return value


def test_a_damaged_argument_is_refused_or_harmless(calls):
    rng = random.Random(0)
    assert len({name for name, _ in calls}) == 16
    for (name, _), arguments in calls.items():
        returned = 0
        for key in [*arguments] * 8:
            copies = {k: v.clone() if torch.is_tensor(v) else v for k, v in arguments.items()}
            with suppress(ValueError):
                kernels.run(name, **copies | {key: spoiled(arguments[key], rng)})
                returned += 1
        assert 0 < returned < 8 * len(arguments), name
