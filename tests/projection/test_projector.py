import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import treeproj_fast as tp
from tests.projection import tiny
from treeproj_fast import dropin
from treeproj_fast.models.packed.workspace import Buffers
from treeproj_fast.projection import engine
from treeproj_fast.projection import projector as projector_module
from treeproj_fast.projection.native import fold
from treeproj_fast.projection.native.passes import NativePasses


def paper(device="cpu", **options):
    sizes = {"depth": 3, "width": 64, "heads": 2, "hidden": 96, "positions": 40} | options
    torch.manual_seed(0)
    model = tiny.randomised(tp.PaperEncoder(tiny.VOCABULARY, **sizes))
    return tp.Projector(model.to(device), tiny.toy_tokenizer())


def corpus(count, seed=0, longest=14):
    rng = random.Random(seed)
    words = " ".join(tiny.SENTENCES).split()
    return [rng.choices(words, k=rng.randint(1, longest)) for _ in range(count)]


def assert_same_charts(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, check_device=False)


@pytest.mark.parametrize("causal", [False, True])
def test_both_distances_equal_the_definition(device, causal):
    projector = paper(device, causal=causal)
    states = tiny.contract_forward(projector.model)
    tiny.assert_charts_equal_definition(projector, states, tiny.SENTENCES, 1)
    (tokens,), (found,) = (
        projector.tokenize(tiny.SENTENCES[-1:]),
        projector.charts(tiny.SENTENCES[-1:], distance="euclidean"),
    )
    expected = tiny.defined_chart(states, tokens, 1, distance="euclidean", device=device)
    torch.testing.assert_close(found.cpu(), expected.float(), atol=1e-4, rtol=1e-5)
    assert projector.route.name == "native"


def test_the_engine_on_device_bodies(gpu):
    projector = paper(gpu, depth=2, width=8, hidden=8)
    (found,) = projector.project(["a b c"])
    with tp.kernels.use_backend("baseline"):
        (expected,) = paper(depth=2, width=8, hidden=8).project(["a b c"])
    assert (found.tree, found.score) == (expected.tree, pytest.approx(expected.score, abs=1e-5))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", {}),
        ("gpt2", {}),
        ("llama", {"num_key_value_heads": 2}),
        ("mt5", {"d_kv": 8, "d_ff": 64}),
        ("modernbert", {}),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 8}),
        ("phi3", {"num_key_value_heads": 2}),
    ],
)
def test_the_folded_block_equals_the_definition(device, monkeypatch, model_type, options):
    if device.type != "cpu":
        pytest.skip("only the CPU folds")
    monkeypatch.setattr(fold, "EFFICIENCY", 1e6)
    folded = []
    finish = fold.Fold.finish
    monkeypatch.setattr(fold.Fold, "finish", lambda *given: folded.append(1) or finish(*given))
    model = tiny.hugging_face(model_type, **options)
    projector = tp.Projector(model, tiny.toy_tokenizer(prefix=(3, 2)))
    states = tiny.hugging_face_forward(
        getattr(model, "encoder", model) if model_type == "mt5" else model
    )
    sentences = [*tiny.SENTENCES, " ".join(tiny.SENTENCES)]
    for threshold in (0, 3):
        folded.clear()
        tiny.assert_charts_equal_definition(projector, states, sentences, threshold)
        assert folded


@pytest.mark.parametrize("threshold", [0, 1])
def test_neighbours_and_the_budget_change_nothing(device, threshold):
    projector, sentences = paper(device), corpus(40) + corpus(5)
    together = projector.charts(sentences, threshold)
    assert_same_charts([projector.charts([s], threshold)[0] for s in sentences], together)
    assert together[0].data_ptr() != together[40].data_ptr()
    sampled = projector.project(sentences, threshold, score="sampled", seed=5)
    projector.memory_budget = 100_000
    assert_same_charts(projector.charts(sentences, threshold), together)
    backwards = projector.project(sentences[::-1], threshold, score="sampled", seed=5)[::-1]
    assert [r.score for r in backwards] == pytest.approx([r.score for r in sampled], abs=1e-5)


def test_repeated_spans_run_once_at_threshold_zero(monkeypatch):
    projector, sentences = paper(), ["a b c d", "a b c e", "a b c d", "a b c"]
    projector.charts(sentences)
    counts, run = [], NativePasses.run

    def counting(passes, threshold, layers, segments, rough):
        counts.append(len(segments.first))
        return run(passes, threshold, layers, segments, rough)

    monkeypatch.setattr(NativePasses, "run", counting)
    projector.charts(sentences, 1), projector.charts(sentences, 0)
    # Each call checks two spans first. "a b c" has its last special token elsewhere.
    assert counts == [2, 9 + 9 + 5, 2, 9 + 3 + 5]


def test_cky_is_refused_where_it_could_only_branch_left():
    projector = paper(causal=True)
    (costs,) = projector.charts(tiny.SENTENCES[-1:])
    assert set(tp.chart.cky(costs[None]).spans()[0]) == {(0, j) for j in range(1, len(costs))}
    for method in (projector.parse, projector.project):
        with pytest.raises(ValueError, match=r"left-branching .* each prefix has SCI 0"):
            method(tiny.SENTENCES, decoder="cky")


@pytest.mark.parametrize(
    ("causal", "decoder"), [(False, "greedy"), (True, "greedy"), (False, "cky")]
)
def test_trees_are_those_of_the_charts(device, monkeypatch, causal, decoder):
    monkeypatch.setattr(engine.Engine, "_wave_rows", 2)
    projector, sentences = paper(device, causal=causal), corpus(25)
    expected = [
        set(getattr(tp.chart, decoder)(c[None]).spans()[0]) for c in projector.charts(sentences)
    ]
    assert [tree.spans() for tree in projector.parse(sentences, decoder=decoder)] == expected
    for score in ("split", "sampled", "uniform"):
        results = projector.project(sentences, decoder=decoder, score=score)
        assert [result.tree.spans() for result in results] == expected
        assert {(r.score_kind, r.threshold, r.layer) for r in results} == {(score, 1, -1)}
        assert [list(result.words) for result in results] == sentences


@pytest.mark.parametrize("decoder", ["greedy", "cky"])
@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_bf16_rounds_the_charts_and_keeps_the_trees(monkeypatch, decoder, distance):
    monkeypatch.setattr(projector_module, "bf16_pays", lambda device: True)
    monkeypatch.setattr(engine, "_LEAST_BF16_ROWS", 0)
    exact, sentences = paper(tp.kernels.resolve_device(None)), corpus(60)
    rough = tp.Projector(exact.model, exact.tokenizer, precision="bf16")
    errors = [(a - b).abs().max() for a, b in zip(rough.charts(sentences), exact.charts(sentences))]
    assert 1e-5 < max(errors) < 2e-2
    options = {"decoder": decoder, "distance": distance}
    assert rough.parse(sentences, **options) == exact.parse(sentences, **options)


def test_bf16_leaves_little_to_float32(monkeypatch):
    monkeypatch.setattr(projector_module, "bf16_pays", lambda device: True)
    rows, measure, exact = {False: 0, True: 0}, engine.measure, paper()

    def counting(passes, *arguments):
        spans, rough = arguments[-2:]
        rows[rough] += spans.rows(passes.group)
        return measure(passes, *arguments)

    monkeypatch.setattr(engine, "measure", counting)
    tp.Projector(exact.model, exact.tokenizer, precision="bf16").parse(corpus(300))
    assert 0 < rows[False] < 0.15 * rows[True]


@pytest.mark.parametrize(("has_units", "count"), [(False, 300), (True, 3)])
def test_bf16_is_float32_where_it_would_be_slower(monkeypatch, has_units, count):
    monkeypatch.setattr(projector_module, "bf16_pays", lambda device: has_units)
    exact, sentences = paper(), corpus(count)
    rough = tp.Projector(exact.model, exact.tokenizer, precision="bf16")
    assert_same_charts(rough.charts(sentences), exact.charts(sentences), tolerance=0)


def test_a_grid_equals_separate_calls():
    projector, sentences = paper(), corpus(12)
    grid = projector.grid(sentences, [0, 1, 2], [1, -1])
    assert list(grid) == [(0, 1), (0, -1), (1, 1), (1, -1), (2, -1)]
    for (threshold, layer), results in grid.items():
        expected = projector.project(sentences, threshold, layer=layer)
        assert [r.tree for r in results] == [r.tree for r in expected]
        assert tp.t_score(results) == pytest.approx(tp.t_score(expected), abs=1e-6)


def test_tuning_finds_the_threshold_that_made_the_trees():
    projector = paper()
    tuning = projector.tune_threshold(projector.parse(corpus(30), 1), [0, 1, 2])
    assert tuning.threshold == 1
    assert tuning.t_parseval[1] == 100 > max(tuning.t_parseval[0], tuning.t_parseval[2])


def test_one_word_and_no_sentence():
    projector = paper()
    (result,) = projector.project(["owls"])
    assert (result.words, result.tree.spans(), result.score) == (("owls",), set(), 0)
    assert projector.charts(["owls"])[0].tolist() == [[0]]
    assert projector.charts([]) == projector.parse([]) == projector.project([]) == []


def test_running_out_of_memory_shrinks_the_chunks(monkeypatch):
    projector, sentences = paper(), corpus(30)
    expected, take = projector.charts(sentences), Buffers.take

    def scarce(buffers, name, rows, *rest):
        if rows > 300:
            raise torch.OutOfMemoryError
        return take(buffers, name, rows, *rest)

    monkeypatch.setattr(Buffers, "take", scarce)
    assert_same_charts(projector.charts(sentences), expected)


def test_threads_share_a_projector():
    for projector in (paper(), tp.Projector(tiny.hugging_face("albert"), tiny.toy_tokenizer())):
        batches = [corpus(6, seed) for seed in range(6)]
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(projector.charts, batches))
        assert_same_charts(found, [projector.charts(batch) for batch in batches])


@pytest.mark.parametrize(
    ("sentences", "options", "message"),
    [
        (["a b", "  "], {}, "sentence 1 .*empty"),
        ([["a", "", "b"]], {}, "sentence 0 .*the word '' yields no token"),
        (["a", "b " * 39], {}, "sentence 1 .*41 tokens, and the model has 40 positions"),
        (["b " * 513], {}, "513 words, and the limit is 512"),
        (["a b"], {"threshold": 3}, "threshold must be from 0 to 2"),
        (["a b"], {"threshold": -1}, "threshold must be from 0 to 2"),
        (["a b"], {"threshold": 1.5}, "threshold must be a whole number"),
        (["a b"], {"layer": 3}, "layer must be -1 or from 0 to 2"),
        (["a b"], {"threshold": 2, "layer": 1}, "layer 1 lies below threshold 2"),
        (["a b"], {"distance": "l1"}, "distance must be one of cosine, euclidean"),
        (["a b"], {"decoder": "best"}, "decoder must be one of"),
        (["a b"], {"score": "mean"}, "score must be one of"),
    ],
)
def test_errors_name_their_cause(sentences, options, message):
    with pytest.raises(ValueError, match=message):
        paper().project(sentences, **options)


def test_a_bare_string_is_not_taken_for_its_characters():
    with pytest.raises(TypeError, match="list of sentences"):
        paper().parse("the kettle sang")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("broken", ["kettle", "a kettle sang"])
@pytest.mark.parametrize("probed_before", [True, False])
def test_states_that_are_not_finite_name_the_sentence(bad, broken, probed_before):
    projector = paper()
    if probed_before:
        projector.charts(["a b c"])
    projector.model.input_embedding.weight.data[projector.tokenizer("kettle")[1]] = bad
    with pytest.raises(tp.SentenceError, match=r"sentence 1 .*not finite"):
        projector.project(["a b c", broken, "d e"])


def test_a_broken_model_names_the_sentence():
    projector = paper()
    projector.model.layers[1].linear1.weight.data[0, 0] = torch.nan
    with pytest.raises(tp.SentenceError, match=r"sentence 0 .*not finite"):
        projector.project(["a b c"])


def test_the_longest_sentence_allowed_recurses_nowhere():
    projector = paper(depth=1, width=8, heads=1, hidden=8, positions=600, causal=True)
    n = tp.trees.MAX_WORDS
    (result,) = projector.project([["w"] * n], 0, score="uniform")
    assert len(result.tree.spans()) == n - 1 and abs(result.score) < n
    assert tp.Tree.from_string(str(result.tree)) == result.tree
    deepest = dropin.right_branching_parse("w " * n)
    assert dropin.get_node_brackets(deepest) == {(i, n - 1): i for i in range(n - 1)}
