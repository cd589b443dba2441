"""The Gaussian-mixture kernels against the authors' recorded outputs, and against enumeration."""

import json
import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.grammar import oracle
from tests.grammar.oracle import close
from tests.shared_data import GOLDEN
from treeproj_fast.grammar import Grammar, Pruning
from treeproj_fast.grammar.inference.chart import Charts
from treeproj_fast.grammar.parser import candidates, kbest
from treeproj_fast.grammar.rules.ruleset import Kind, anchor_of
from treeproj_fast.trees import Tree

RECORDED = json.loads((GOLDEN / "gm_lveg.json").read_text())["grammars"]
# The chart, and a forest from which nothing is pruned.
ROUTES = pytest.mark.parametrize("pruning", [None, Pruning(0.0)], ids=["chart", "forest"])


def check_recorded(kind, pruning, device, count=5):
    case = RECORDED[kind]
    grammar, sentences = Grammar.from_rules(case["rules"]).to(device), case["sentences"][:count]
    words = [sentence["words"] for sentence in sentences]
    gold = [Tree.from_string(sentence["gold_tree"]) for sentence in sentences]
    parses = grammar.decode(words, pruning=pruning, binarised=True)
    assert [f"(ROOT {p.tree})" for p in parses] == [s["max_rule_parse"] for s in sentences]
    close([p.score for p in parses], [s["max_rule_log_product"] for s in sentences])
    loss = grammar.loss(gold, pruning)
    close(loss, sum(s["log_inside"] - s["log_gold_tree_score"] for s in sentences))
    loss.backward()
    return grammar, words, gold


@ROUTES
@pytest.mark.parametrize("kind", RECORDED)
def test_recorded_scores_parses_and_gradients(kind, pruning, device):
    case = RECORDED[kind]
    grammar, words, gold = check_recorded(kind, pruning, device)
    close(grammar.log_inside(words), [s["log_inside"] for s in case["sentences"]], 1e-5)
    close(grammar.log_score(gold), [s["log_gold_tree_score"] for s in case["sentences"]], 1e-5)
    expected = [a | b for a, b in zip(case["rules"], case["gradient_of_summed_nll"])]
    close(oracle.numbers(grammar.to_rules(gradients=True)), oracle.numbers(expected))


def test_running_out_of_memory_shrinks_the_batches_of_charts(monkeypatch, device):
    case = RECORDED["diagonal"]
    grammar = Grammar.from_rules(case["rules"]).to(device)
    words = [sentence["words"] for sentence in case["sentences"]] * 3
    expected, decode, most = grammar.parse(words, pruning=None), Charts.decode, 2

    def scarce(charts, members):
        if charts.count > most:
            raise torch.OutOfMemoryError
        return decode(charts, members)

    monkeypatch.setattr(Charts, "decode", scarce)
    assert grammar.parse(words, pruning=None) == expected
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        grammar.parse(words, pruning=None)


@ROUTES
def test_device_bodies_equal_the_cpu_kernels(pruning, gpu):
    found, *_ = check_recorded("diagonal", pruning, gpu, count=3)
    with oracle.on_cpu():
        expected, *_ = check_recorded("diagonal", pruning, "cpu", count=3)
    close(*(oracle.numbers(grammar.to_rules(gradients=True)) for grammar in (found, expected)))


@settings(max_examples=8)
@given(
    st.integers(0, 10**6), st.sampled_from([1, 3, 19]), st.sampled_from([1, 2, 5]), st.booleans()
)
def test_random_grammars_against_enumeration(device, seed, components, dimensions, diagonal):
    rules = oracle.random_rules(seed, components, dimensions, diagonal)
    check_random_grammar(device, seed, rules, oracle.Enumeration(rules), diagonal)


@settings(max_examples=3)
@example(0, 16)
@given(st.integers(0, 10**6), st.sampled_from([3, 5]))
def test_full_covariances_against_enumeration(device, seed, dimensions):
    rules = oracle.random_rules(seed, 3, dimensions, full=True)
    check_random_grammar(device, seed, rules, oracle.Enumeration(rules))


def test_full_covariances_against_numerical_integration(default_device):
    rules = oracle.random_rules(1, full=True)
    check_random_grammar(default_device, 1, rules, oracle.Integration(rules))


def test_full_covariances_on_device_bodies(gpu):
    rules, found = oracle.random_rules(2, 2, 3, full=True), []
    for device, backend in (("cpu", oracle.on_cpu()), (gpu, nullcontext())):
        with backend:
            grammar = Grammar.from_rules(rules).to(device)
            grammar.log_score([Tree.from_string("(S (A (T a) (T b)))")]).sum().backward()
            found.append(oracle.numbers(grammar.to_rules(gradients=True)))
    assert found[0].any()
    close(*found)


def check_random_grammar(device, seed, rules, listed, diagonal=None):
    rng = random.Random(seed)
    sentences = [rng.choices(oracle.WORDS, k=length) for length in (3, 1, 2)]
    forests = [listed.trees(words) for words in sentences]
    totals = torch.stack([weights.logsumexp(0) for _, weights in forests])
    picks = [rng.randrange(len(trees)) for trees, _ in forests]
    gold = [
        Tree.from_string(oracle.bracketed(listed.shapes, t[p])) for (t, _), p in zip(forests, picks)
    ]
    grammar = Grammar.from_rules(rules, diagonal).to(device)

    def check(found, expected):
        close(found, expected)
        grammar.zero_grad()
        found.backward()
        (gradient,) = torch.autograd.grad(expected, listed.values, retain_graph=True)
        close(oracle.numbers(grammar.to_rules(gradients=True)), gradient)

    mix = torch.tensor([0.5, -2.0, 1.0])
    check(grammar.log_inside(sentences) @ mix.to(device), totals @ mix.double())
    loss = totals.sum() - sum(weights[pick] for (_, weights), pick in zip(forests, picks))
    check(grammar.loss(gold, Pruning(0.0)), loss)
    scores = [oracle.max_rule_scores(listed.shapes, *forest) for forest in forests]
    for pruning in (None, Pruning(0.0)):
        for parse, expected in zip(grammar.decode(sentences, pruning=pruning), scores):
            close(parse.score, max(expected.values()))
            close(parse.score, expected[str(parse.tree)])


def anchor_weight(grammar, tokens, key):
    start, _, number, _ = anchor_of(key)
    step = grammar.rules.steps[number]
    if step.kind == Kind.LEXICAL:
        return float(tokens.scores[start, grammar.rules.tags.index(step.parent)])
    rules = [step.rule, step.inner_rule][: 1 + (step.kind == Kind.CHAIN)]
    return float(grammar.pcfg.weights[rules].log().sum())


@example(6425, 0.3)  # a likely rule under unary chains that are each unlikely
@given(st.integers(0, 10**6), st.sampled_from([0.3, 0.05, 1e-3]))
def test_pcfg_pruning_and_k_best_against_enumeration(device, seed, threshold):
    check_pruning(device, seed, threshold)


def test_pcfg_pruning_on_device_bodies(gpu):
    check_pruning(gpu, 5, 1e-3)


@pytest.mark.parametrize("limit", [None, 1])
def test_device_bodies_prune_as_the_cpu_does_past_one_tile(gpu, limit):
    grammar, lengths = Grammar.from_rules(chain_grammar(0.0)), [34, 1, 5]
    guides = [3 * torch.randn(n, n, generator=oracle.rng(n)) for n in lengths]
    given = torch.zeros(sum(lengths), 1), lengths, 0.02, guides, limit, None
    kept, totals = grammar.pcfg.prune(*given, gpu)
    with oracle.on_cpu():
        expected, expected_totals = grammar.pcfg.prune(*given)
    close(totals, expected_totals)
    assert [own.tolist() for own in kept] == [own.tolist() for own in expected]
    assert len(kept[0]) >= 2 * 34


def check_pruning(device, seed, threshold):
    rules, rng = oracle.random_rules(seed), random.Random(seed)
    words, guide = rng.choices(oracle.WORDS, k=3), torch.randn(3, 3, generator=oracle.rng(seed))
    shapes = [(rule["type"], rule["lhs"], tuple(rule["rhs"])) for rule in rules]
    masses = [math.log(sum(math.exp(c["log_weight"]) for c in r["components"])) for r in rules]
    trees = oracle.derivations(shapes, words)
    weights = torch.tensor([sum(masses[node[0]] for node in oracle.nodes(t)) for t in trees])
    spans = [{node[1:3] for node in oracle.nodes(tree)} for tree in trees]
    guided = weights + torch.tensor([sum(guide[span] for span in own) for own in spans])
    grammar = Grammar.from_rules(rules)
    labels = [symbol.label for symbol in grammar.rules.symbols]
    order = [(i, j) for i in range(3) for j in range(i, 3)]
    phi = (seed % 3) * torch.randn(len(order), len(labels), generator=oracle.rng(seed + 1))
    for at, tree in enumerate(trees):
        for rule, start, end, *_ in oracle.nodes(tree)[1:]:
            guided[at] += phi[order.index((start, end)), labels.index(shapes[rule][1])]
    tokens, posteriors = grammar.encode([words]), {}
    for tree, share in zip(trees, guided.softmax(0).tolist()):
        gold = Tree.from_string(oracle.bracketed(shapes, tree))
        for key in grammar.gold_anchors([gold], tokens)[0].tolist():
            posteriors[key] = posteriors.get(key, 0.0) + share

    (kept,), total = grammar.pcfg.prune(tokens.scores, [3], threshold, [guide], None, phi, device)
    close(total[0], guided.logsumexp(0))
    assert kept.tolist() == sorted(key for key, share in posteriors.items() if share > threshold)

    (everything,) = candidates.prune(grammar.pcfg, tokens, Pruning(0.0), device)
    scores = [anchor_weight(grammar, tokens, key) for key in everything.tolist()]
    parses = kbest.k_best(grammar.rules, everything, np.array(scores), 30)
    close([parse.score for parse in parses], weights.sort(descending=True).values[:30])


def chain_grammar(log_weight, dimensions=1):
    """S -> S S | a, where every overlap is 1: a sentence has Catalan many equal trees."""
    gaussian = {"mu": [0.0] * dimensions, "log_sigma": [-0.5 * math.log(4 * math.pi)]}
    shapes = [("root", "ROOT", ["S"]), ("binary", "S", ["S", "S"]), ("lexical", "S", ["a"])]
    return [
        {"type": kind, "lhs": lhs, "rhs": rhs}
        | {"components": [{"log_weight": log_weight} | dict.fromkeys(oracle.SLOTS[kind], gaussian)]}
        for kind, lhs, rhs in shapes
    ]


@pytest.mark.parametrize("log_weight", [-70.0, 70.0])
def test_400_words_neither_underflow_nor_overflow(log_weight):
    n, grammar = 400, Grammar.from_rules(chain_grammar(log_weight))
    catalan = math.lgamma(2 * n - 1) - math.lgamma(n) - math.lgamma(n + 1)
    total = grammar.log_inside([["a"] * n])[0]
    assert float(total.detach()) == pytest.approx(catalan + 2 * n * log_weight, rel=1e-6)
    total.backward()
    counts = [rule["components"][0]["log_weight"] for rule in grammar.to_rules(gradients=True)]
    assert counts == pytest.approx([1, n - 1, n], rel=1e-3)
    (parse,) = grammar.decode([["a"] * n], pruning=Pruning(1e-3))
    assert not parse.last_resort and len(parse.tree.brackets) == n - 1
    close(grammar.log_score([parse.tree]), [2 * n * log_weight])


def test_component_pruning_drops_only_light_components():
    case = RECORDED["spherical"]
    grammar, words = Grammar.from_rules(case["rules"]), [case["sentences"][4]["words"]]
    exact, slight, heavy = (
        grammar.decode(words, pruning=Pruning(0.0, components=cutoff))[0]
        for cutoff in (0.0, 1e-5, 0.5)
    )
    assert slight.tree == exact.tree
    close(slight.score, exact.score, 1e-2)
    assert abs(heavy.score - exact.score) > 0.05 and not heavy.last_resort


def test_the_callers_span_scores_steer_the_parse():
    grammar, words = (
        Grammar.from_rules(RECORDED["spherical"]["rules"]),
        "he saw the man with the fish",
    )
    assert (2, 6) not in grammar.parse([words])[0].spans()
    guide = torch.zeros(7, 7)
    guide[1, 3] = guide[0, 3] = -torch.inf
    assert (2, 6) in grammar.parse([words], span_scores=[guide])[0].spans()
    nothing = torch.full((7, 7), -torch.inf)
    assert grammar.parse([words], span_scores=[nothing]) == grammar.parse([words])
    with pytest.raises(ValueError, match=r"must be \[7, 7\]"):
        grammar.parse([words], span_scores=[torch.zeros(6, 6)])


def test_too_much_pruning_is_retried_and_no_parse_is_a_last_resort():
    grammar = Grammar.from_rules(RECORDED["spherical"]["rules"])
    sentences = ["fish saw fish with stars", "with with", "he saw unicorns"]
    for pruning in (Pruning(0.99), Pruning(k_best=2), None):
        parses = grammar.decode(sentences, pruning=pruning)
        assert [parse.last_resort for parse in parses] == [False, True, True]
        assert [" ".join(parse.tree.words) for parse in parses] == sentences
    assert grammar.log_inside(sentences).isfinite().tolist() == [True, False, False]
    with pytest.warns(UserWarning, match=r"no parse for sentences \[1, 2\]"):
        grammar.parse(sentences)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "ternary"}, "rule 1: 'ternary' is missing or unknown"),
        ({"rhs": ["S"]}, "rule 1: a binary rule cannot"),
        ({"components": []}, "rule 1: it has no components"),
        ({"components": [{"log_weight": 0.0}]}, "rule 1: 'parent' is missing"),
    ],
)
def test_a_bad_rule_is_named(change, message):
    rules = chain_grammar(0.0)
    rules[1] |= change
    with pytest.raises(ValueError, match=message):
        Grammar.from_rules(rules)


@pytest.mark.parametrize("full", [False, True])
def test_listed_rules_survive_saving(tmp_path, full):
    rules = oracle.random_rules(0, dimensions=3, full=full)
    Grammar.from_rules(rules).save(tmp_path)
    close(oracle.numbers(Grammar.load(tmp_path).to_rules()), oracle.numbers(rules), 1e-6)
