"""The steps of ``treeproj study train``, beside the same model and batches in plain torch."""

import copy
import itertools

import pytest
import torch

from benchmarks.report import seconds
from tests.shared_data import DATA, needs_data
from treeproj_fast import PaperEncoder
from treeproj_fast.resuming import seed_from, seeded
from treeproj_fast.studies.decoder import PaperDecoder
from treeproj_fast.studies.optimising import Optimiser, training_batches
from treeproj_fast.studies.presets import get_preset
from treeproj_fast.studies.steps import ReplayedSteps, Steps
from treeproj_fast.studies.tasks import load_task
from treeproj_fast.studies.training import encode, tokenizers
from treeproj_fast.studies.transformer import Seq2Seq


@needs_data
@pytest.mark.parametrize(("preset", "count"), [("small", 100), ("paper", 6)])
def test_steps(timed, report, workloads, preset, count):
    task, recipe = load_task("cogs", DATA), get_preset(preset, "cogs").recipe
    source, target = tokenizers(task)
    pairs, shape = encode(task.train, source, target), (recipe.width, recipe.heads, recipe.hidden)
    model = Seq2Seq(
        PaperEncoder(len(source.vocabulary), recipe.depth, *shape, dropout=recipe.dropout),
        PaperDecoder(len(target.vocabulary), recipe.decoder_depth, *shape, dropout=recipe.dropout),
    ).to(workloads.device)
    lengths = [len(a) + len(b) for a, b in pairs]
    endless = training_batches(lengths, recipe.batch, workloads.seed, recipe.pooled)
    batches, peer = (
        list(itertools.islice(endless, count * workloads.size(1, 20))),
        copy.deepcopy(model),
    )
    kind = ReplayedSteps if workloads.device.type == "cuda" else Steps
    steps, optimiser = kind(model, Optimiser(model, recipe), recipe, pairs), Optimiser(peer, recipe)
    losses = []

    def plain():
        losses.clear()
        for step, batch in enumerate(batches, 1):
            with seeded(seed_from(recipe.seed, step), workloads.device):
                loss = peer.loss([pairs[index] for index in batch])
            optimiser.update(loss, step)
            losses.append(loss.detach())

    ours, loss = timed(lambda: steps.run(batches, 1), rounds=2)
    theirs = seconds(plain, 2)
    assert float(loss) == pytest.approx(float(torch.stack(losses).mean()), rel=0.05)
    work = f"`study train`, COGS, the `{preset}` preset: {len(batches)} steps"
    report.speed(work, ours, "plain torch with fused Adam", theirs, 2)
