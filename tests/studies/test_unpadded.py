"""Leaving out a batch's padding changes neither its loss nor its gradients."""

import pytest
import torch

from treeproj_fast import PaperEncoder
from treeproj_fast.kernels import matmul
from treeproj_fast.resuming import seeded
from treeproj_fast.studies import unpadded
from treeproj_fast.studies.decoder import PaperDecoder
from treeproj_fast.studies.optimising import PADDING
from treeproj_fast.studies.transformer import MaskedModel, Seq2Seq, cross_entropy, padded_pairs


@pytest.mark.parametrize("route", [name for name in ("blas", "onednn") if name in matmul.rates()])
@pytest.mark.parametrize("longest_target", [7, 9], ids=["same shape", "other shape"])
@pytest.mark.parametrize("masked", [False, True])
def test_loss_and_gradients(monkeypatch, route, longest_target, masked):
    monkeypatch.setattr(unpadded, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(matmul, "route", lambda device: route)
    torch.manual_seed(0)
    sizes = {"depth": 2, "width": 16, "heads": 2, "hidden": 32, "dropout": 0.1}
    encoder = PaperEncoder(10, **sizes)
    model = MaskedModel(encoder) if masked else Seq2Seq(encoder, PaperDecoder(10, **sizes))
    lengths = [(5, 2), (1, longest_target), (2, 1), (1, 3)]
    pairs = [([11, *range(1, a + 1), 10], [*range(b)]) for a, b in lengths]
    sides, found = padded_pairs(pairs, model.device), []
    for masks in ([side != PADDING for side in sides], None):
        with seeded(0):
            if masks:
                with unpadded.Unpadded(*masks):
                    loss = cross_entropy(*model.predict(*sides))
            else:
                loss = model.loss(pairs)
        found.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
