from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import treeproj_fast as tp
from tests.simulated_gpu import Unrecorded
from tests.studies.test_training import TINY
from treeproj_fast.models.checkpoints import load_checkpoint
from treeproj_fast.resuming import seeded
from treeproj_fast.studies import steps
from treeproj_fast.studies.decoder import PaperDecoder
from treeproj_fast.studies.optimising import Optimiser, training_batches
from treeproj_fast.studies.tasks import load_task
from treeproj_fast.studies.training import train
from treeproj_fast.studies.transformer import MaskedModel, Seq2Seq

PAIRS = [([10, *range(1, 2 + i % 8), 9], [(i + j) % 5 for j in range(i + 1)]) for i in range(20)]
BATCHES = [[0, 1, 2, 3], [19, 4, 9, 7], [5, 6], [3, 2, 1, 4], [18, 15, 0, 8], [12, 1], [0, 5, 3]]


@pytest.fixture
def device(default_device, monkeypatch):
    if default_device.type == "cpu":
        monkeypatch.setattr(steps, "Graphs", Unrecorded)
    return default_device


def _stepper(kind, recipe, device):
    with seeded(0):
        options = {"positions": 32, "dropout": recipe.dropout}
        encoder, decoder = (
            part(9, 1, 16, 2, 16, **options) for part in (tp.PaperEncoder, PaperDecoder)
        )
        model = MaskedModel(encoder) if recipe.objective == "masked" else Seq2Seq(encoder, decoder)
    return kind(model.to(device), Optimiser(model, recipe), recipe, PAIRS)


def _trained(kind, recipe, device):
    stepper = _stepper(kind, recipe, device)
    losses = [stepper.run(BATCHES[:3], 1), stepper.run(BATCHES[3:], 4)]
    return losses, stepper.model.paper_state()


def test_padding_to_a_few_shapes_changes_no_update(device):
    recipe = replace(TINY, batch=4, dropout=0)
    plain, replayed = (_trained(k, recipe, device) for k in (steps.Steps, steps.ReplayedSteps))
    torch.testing.assert_close(replayed, plain, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("objective", ["seq2seq", "masked"])
def test_a_replay_draws_and_updates_as_the_step_itself(device, objective, monkeypatch):
    recipe = replace(TINY, batch=4, objective=objective)
    replayed = _trained(steps.ReplayedSteps, recipe, device)
    monkeypatch.setattr(steps, "Graphs", Unrecorded)
    torch.testing.assert_close(replayed, _trained(steps.ReplayedSteps, recipe, device))


def test_the_masked_loss_is_the_same_at_every_position():
    model = _stepper(steps.Steps, replace(TINY, objective="masked"), "cpu").model
    with seeded(1):
        expected = model.loss(PAIRS)
    with seeded(1):
        torch.testing.assert_close(model.padded_loss(*steps.padded_pairs(PAIRS, "cpu")), expected)


@pytest.mark.parametrize("objective", ["seq2seq", "masked"])
def test_no_step_reads_a_value_back(device, objective):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not any(name in function.__name__ for name in ("local_scalar", "nonzero"))
            if function is torch.ops.aten.index.Tensor:
                assert all(index is None or index.dtype != torch.bool for index in args[1])
            return function(*args, **kwargs or {})

    stepper = _stepper(steps.ReplayedSteps, replace(TINY, batch=4, objective=objective), device)
    stepper.run(BATCHES, 1)
    with Watch():
        stepper.run(BATCHES, 2)


def test_widths_are_few_and_waste_little():
    widths = {width: steps.padded_width(width) for width in range(1, 1025)}
    assert all(width <= padded <= max(width + 7, 1.25 * width) for width, padded in widths.items())
    assert len(set(widths.values())) == 24


def test_a_run_resumes_on_each_device(toy_data, tmp_path, default_device):
    def interrupt(record):
        if record["step"] == 3:
            raise KeyboardInterrupt

    task, recipe = load_task("cogs", toy_data), replace(TINY, drop_inputs=True, pooled=1)
    whole = train(task, recipe, tmp_path / "whole", device=default_device)
    with pytest.raises(KeyboardInterrupt):
        train(task, recipe, tmp_path / "parts", device=default_device, report=interrupt)
    parts = train(task, recipe, tmp_path / "parts", device=default_device)
    assert parts[-1]["loss"] == pytest.approx(whole[-1]["loss"], rel=1e-5)
    one, other = (load_checkpoint(tmp_path / run / "step-9").state for run in ("whole", "parts"))
    torch.testing.assert_close(one, other)
    plain = train(
        task, replace(recipe, drop_inputs=False), tmp_path / "plain", device=default_device
    )
    assert plain[1]["loss"] != pytest.approx(whole[1]["loss"], rel=1e-5)


def test_unpooled_batches_mix_lengths():
    def mixed(pooled):
        batches = training_batches([index % 2 for index in range(1024)], 32, 0, pooled)
        return sum(len({index % 2 for index in next(batches)}) == 2 for _ in range(32))

    assert mixed(1) == 32 and mixed(16) <= 2
