"""The taggers' forward-backward against enumeration of tag sequences and numerical integration."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from tests.grammar.oracle import close, on_a_grid, sheared
from treeproj_fast.grammar import Settings, Tagger, train_tagger
from treeproj_fast.grammar.inference import lattice
from treeproj_fast.grammar.tagger.hmm import prune_tags
from treeproj_fast.grammar.weights.gaussians import MixtureChain
from treeproj_fast.grammar.words.vocabulary import Vocabulary

TAGS = ["A", "B", "C"]
BOUNDARY = len(TAGS)
GRID = torch.linspace(-12, 12, 481, dtype=torch.float64)
MODELS = [
    Settings("gm-lveg-s", components=8, dimensions=4),
    Settings("gm-lveg-d", components=3, dimensions=5, lexical_components=2),
    Settings("gm-lveg-d", components=11, dimensions=2),
    Settings("lvg-d", subtypes=3),
    Settings("lvg-g", subtypes=9),
    Settings("gm-lveg-f", components=3, dimensions=2, lexical_components=2),
    Settings("gm-lveg-s", components=5, dimensions=3, lexical_components=2),
    Settings("gm-lveg-s"),
]


def random_tagger(settings):
    torch.manual_seed(0)
    vocabulary = Vocabulary.count([["x", "y", "x", "z", "y"]], [[0, 1, 2, 2, 1]], len(TAGS))
    tagger = Tagger(
        TAGS,
        torch.rand(4, 4).softmax(1),
        vocabulary,
        replace(settings, embedding=4).completed("tagger"),
    )
    with torch.no_grad():
        for parameter in tagger.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return tagger


def density(mean, log_sigma):
    """[components, independent parts, grid], and the grid's step."""
    if log_sigma.shape[1] > mean.shape[1]:
        precision = sheared(log_sigma.double().cpu(), 2, power=-1)
        found, _, area = on_a_grid(mean.double().cpu(), 8, 81, precision_matrix=precision)
        return found[:, None].to(mean.device), area
    normal = torch.distributions.Normal(
        mean.double()[..., None], log_sigma.double().exp()[..., None]
    )
    return normal.log_prob(GRID.to(mean.device)).exp(), 0.05


def path_weight(member, emissions, path):
    """Multiplies along the path; a GM-LVeG's integrals are sums over a grid."""
    steps = list(itertools.pairwise([BOUNDARY, *path, BOUNDARY]))
    if not isinstance(member, MixtureChain):
        weights = member.weights().double().view(4, 4, member.subtypes, -1)
        message = weights[steps[0]][:, 0]
        for at, step in enumerate(steps[1:]):
            message = weights[step] @ (message * emissions[3 * at + path[at]].double().exp())
        return message.sum()
    weights = (member.prior + member.log_weight).double().exp()
    message = weights[steps[0]]
    for at, (into, out) in enumerate(itertools.pairwise(steps)):
        log_weight, mean, log_sigma = (part[3 * at + path[at]] for part in emissions)
        gaussians = [
            (member.mean[1][into], member.log_sigma[1][into]),
            (mean, log_sigma),
            (member.mean[0][out], member.log_sigma[0][out]),
        ]
        densities, areas = zip(*(density(*gaussian) for gaussian in gaussians))
        integrals = torch.einsum("adx,edx,bdx->aebd", *densities) * areas[0]
        overlaps = integrals.prod(3) * (2 * math.pi * math.sqrt(3)) ** mean.shape[1]
        message = (
            torch.einsum("a,e,aeb->b", message, log_weight.double().exp(), overlaps) * weights[out]
        )
    return message.sum()


def check_against_enumeration(settings, device, sentences):
    tagger = random_tagger(settings).to(device)
    member, expected_loss, gold, best, sure = tagger.members[0], 0, [], [], []
    for words in sentences:
        entries = torch.cartesian_prod(torch.arange(len(words)), torch.arange(3)).T
        emissions = member.lexicon(tagger.vocabulary.encode([words]), *entries)
        paths = list(itertools.product(range(3), repeat=len(words)))
        weights = torch.stack([path_weight(member, emissions, path) for path in paths])
        expected_loss += weights.sum().log() - weights[1].log()
        gold.append([TAGS[tag] for tag in paths[1]])
        padded, posteriors = [(BOUNDARY, *path, BOUNDARY) for path in paths], defaultdict(float)
        factors = [[*enumerate(p), *enumerate(itertools.pairwise(p))] for p in padded]
        for own, share in zip(factors, (weights / weights.sum()).tolist()):
            for factor in own:
                posteriors[factor] += share
        products = [math.prod(posteriors[factor] for factor in own) for own in factors]
        best.append([TAGS[tag] for tag in paths[products.index(max(products))]])
        sure += [posteriors[at, TAGS.index(tag)] for at, tag in enumerate(best[-1], 1)]
    loss, parameters = tagger.loss(sentences, gold), list(tagger.parameters())
    close(loss, expected_loss)
    for found, expected in zip(
        *(torch.autograd.grad(x, parameters) for x in (loss, expected_loss))
    ):
        close(found, expected)
    assert tagger.tag(sentences, threshold=0.0) == best
    tags, shares = zip(*tagger.decode(sentences, threshold=0.0))
    assert list(tags) == best and list(itertools.chain(*shares)) == pytest.approx(sure, abs=1e-4)


@pytest.mark.parametrize("settings", MODELS, ids=lambda settings: settings.model)
def test_loss_gradients_and_tags(settings, device):
    check_against_enumeration(settings, device, [["x", "new", "y"], ["z"], ["y", "x"]])


@pytest.mark.parametrize("settings", MODELS[1::2], ids=lambda settings: settings.model)
def test_device_bodies(settings, gpu):
    check_against_enumeration(settings, gpu, [["x", "y"], ["z"]])


def test_overlaps_that_are_not_kept_are_computed_again(monkeypatch):
    monkeypatch.setattr(lattice, "_KEPT_FLOATS", 0)
    check_against_enumeration(MODELS[1], "cpu", [["x", "y", "z"]])


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.99])
def test_hmm_pruning_against_enumeration(threshold, device):
    torch.manual_seed(1)
    transitions, scores, words = torch.rand(4, 4), torch.randn(3, 3), [2, 0, 0, 1, 2]
    expected = []
    for own in (words[:4], words[4:]):
        posteriors = torch.zeros(len(own), 3)
        for path in itertools.product(range(3), repeat=len(own)):
            steps = itertools.pairwise([BOUNDARY, *path, BOUNDARY])
            weight = math.prod(transitions[step] for step in steps) * scores[own, path].sum().exp()
            posteriors[range(len(own)), path] += weight
        posteriors /= posteriors.sum(1, keepdim=True)
        expected.append((posteriors > threshold) | (posteriors == posteriors.amax(1, keepdim=True)))
    kept = prune_tags(transitions, scores, torch.tensor(words), [4, 1], threshold)
    assert torch.equal(kept, torch.cat(expected))


def test_a_very_long_sentence_stays_finite():
    tagger, words = random_tagger(MODELS[0]), ["x", "y", "new"] * 1000
    (tags,) = tagger.tag([words])
    assert tags[300:303] == tags[2400:2403]
    assert 0 < float(tagger.loss([words], [tags]).detach()) < len(words) * math.log(3)


@pytest.mark.parametrize("model", ["gm-lveg-s", "hmm"])
def test_a_thousand_tags_that_share_transitions_are_told_apart(default_device, tmp_path, model):
    """Each stem has its own tag, whose case follows from the word before."""
    sentences = [
        ([before, f"w{stem}"], [before, f"{case}{stem}"])
        for stem in range(500)
        for before, case in (("of", "G"), ("to", "D"))
    ]
    train_tagger(sentences, None, Settings(model, epochs=1, batch=32), out=tmp_path)
    tagger, (words, tags) = Tagger.load(tmp_path, default_device), zip(*sentences[::25])
    assert len(tagger.tags) == 1002
    assert [each.tags for each in tagger.decode(words)] == list(tags)
