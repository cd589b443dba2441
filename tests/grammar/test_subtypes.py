"""Discrete latent grammars: against enumeration and torch-struct, and as a limit of GM-LVeGs."""

import itertools
import math
from functools import cache

import pytest
import torch

from tests.grammar import oracle
from tests.grammar.oracle import close
from treeproj_fast.grammar import Grammar, Pruning, Settings
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.rules.ruleset import ROOT, Rule, RuleSet, Symbol
from treeproj_fast.grammar.words.vocabulary import Vocabulary
from treeproj_fast.trees import Tree

NAMES = ["S", "A", "T", "U", "ROOT"]
SHAPES = ["ROOT S", "ROOT A", "S A T", "S S A", "A T U", "A U A", "S A", "A T", "A U"]
WORDS = ["a", "b", "a"]


def random_lvg(subtypes, shapes=SHAPES):
    torch.manual_seed(subtypes)
    symbols = [*(Symbol(n, "tag" if n in "TU" else "phrase") for n in NAMES[:-1]), ROOT]
    numbered = [[NAMES.index(name) for name in shape.split()] for shape in shapes]
    rules = RuleSet(symbols, [Rule(parent, tuple(below)) for parent, *below in numbered], [2, 3])
    vocabulary = Vocabulary.count([["a", "b", "a", "a"]], [[0, 1, 1, 0]], 2)
    settings = Settings("lvg-d", subtypes=subtypes, embedding=4, dimensions=1)
    return Grammar.untrained(Pcfg(rules, torch.rand(len(shapes)) + 0.1), vocabulary, settings)


def tensors_of(grammar, words):
    """(type, lhs, rhs) for each rule, and its weights as [*children, parent] subtypes."""
    member, m = grammar.members[0], grammar.settings.subtypes
    shapes, tensors = [], []
    sizes = [m ** len(rule.children) for rule in grammar.rules.rules]
    for rule, rows in zip(grammar.rules.rules, member.weights().double().split(sizes)):
        kind = "root" if rule.parent == 4 else ["unary", "binary"][len(rule.children) - 1]
        shapes.append((kind, NAMES[rule.parent], tuple(NAMES[child] for child in rule.children)))
        tensors.append(rows.view([m] * (len(rule.children) + 1)))
    for word, tag in itertools.product(sorted(set(words)), range(2)):
        shapes.append(("lexical", "TU"[tag], (word,)))
        weights = member.lexicon(grammar.encode([[word]]), torch.tensor([0]), torch.tensor([tag]))
        tensors.append(weights[0].double().exp())
    return shapes, tensors


def check_against_enumeration(subtypes, device, words):
    grammar = random_lvg(subtypes).to(device)
    shapes, tensors = tensors_of(grammar, words)

    @cache
    def inside(tree):
        weights = tensors[tree[0]]
        for child in tree[3:]:
            weights = torch.tensordot(inside(child), weights, 1)
        return weights

    trees = oracle.derivations(shapes, words)
    weights = torch.stack([inside(tree)[0] for tree in trees]).log()
    expected = weights.logsumexp(0) - weights[2]
    loss = grammar.loss([Tree.from_string(oracle.bracketed(shapes, trees[2]))])
    close(loss, expected)
    parameters = list(grammar.parameters())
    for pair in zip(*(torch.autograd.grad(value, parameters) for value in (loss, expected))):
        close(*pair)
    (parse,) = grammar.decode([words], pruning=None)
    scores = oracle.max_rule_scores(shapes, trees, weights)
    close(parse.score, max(scores.values()))
    close(parse.score, scores[str(parse.tree)])


@pytest.mark.parametrize("subtypes", [1, 3, 16, 19])
def test_loss_gradients_and_parse(subtypes, device):
    check_against_enumeration(subtypes, device, WORDS)


def test_device_bodies(gpu):
    check_against_enumeration(9, gpu, WORDS[:2])


def test_narrow_gaussians_at_one_hot_means_approach_the_lvg():
    lvg = random_lvg(2)
    shapes, tensors = tensors_of(lvg, WORDS)
    (expected,) = lvg.decode([WORDS], pruning=None)
    total, gaps = float(lvg.log_inside([WORDS]).detach()), []
    for sigma in (0.4, 0.25, 0.1):
        rules = []
        for (kind, lhs, rhs), weights in zip(shapes, tensors):
            slots, components = oracle.SLOTS[kind], []
            slots = [slot for slot in slots if slot != "parent"] + ["parent"] * (kind != "root")
            weights = weights.detach()[:, 0] if kind == "root" else weights.detach()
            children = len(rhs) * (kind != "lexical")
            for subtypes in itertools.product(range(2), repeat=len(slots)):
                weight = float(weights[subtypes]) * (4 * math.pi * sigma**2) ** children
                gaussians = [{"mu": [1 - x, x], "log_sigma": [math.log(sigma)]} for x in subtypes]
                components.append({"log_weight": math.log(weight)} | dict(zip(slots, gaussians)))
            rules.append({"type": kind, "lhs": lhs, "rhs": rhs, "components": components})
        narrow = Grammar.from_rules(rules)
        (found,) = narrow.decode([WORDS], pruning=None)
        gaps.append(abs(float(narrow.log_inside([WORDS]).detach()) - total))
    assert gaps[0] > 10 * gaps[1] > 100 * gaps[2] and gaps[2] < 1e-4
    assert found.tree == expected.tree
    close(found.score, expected.score)


@pytest.mark.filterwarnings("ignore:.*arg_constraints")
def test_a_pcfg_has_torch_structs_inside_score():
    struct = pytest.importorskip("torch_struct")
    binary = list(itertools.product(range(2), range(4), range(4)))
    shapes = ["ROOT S", "ROOT A", *(" ".join(NAMES[at] for at in rule) for rule in binary)]
    grammar, words = random_lvg(1, shapes), list("abaabbaba")
    *rules, a_t, a_u, b_t, b_u = (t.reshape(()).log() for t in tensors_of(grammar, words)[1])
    lexical = torch.stack([torch.stack([a_t, a_u] if w == "a" else [b_t, b_u]) for w in words])
    potentials = (
        lexical[None],
        torch.stack(rules[2:]).view(1, 2, 4, 4),
        torch.stack(rules[:2])[None],
    )
    close(grammar.log_inside([words]), struct.SentCFG(potentials).partition)
    counted = grammar.encode([words]).scores
    plain = struct.SentCFG((counted[None].double(), *potentials[1:])).partition
    close(grammar.pcfg.prune(counted, [len(words)], Pruning().threshold)[1], plain)
