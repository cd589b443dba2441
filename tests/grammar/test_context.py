"""Span potentials against enumeration, and grammars that read through an encoder."""

import random
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.grammar import oracle, toy
from tests.grammar.oracle import close
from tests.projection import tiny
from treeproj_fast.grammar import Grammar, Pruning, Settings, Tagger, train_grammar, train_tagger
from treeproj_fast.grammar.inference.chart import Charts
from treeproj_fast.grammar.inference.chart_plan import ChartPlan
from treeproj_fast.grammar.parser.candidates import prune
from treeproj_fast.grammar.tagger.training import accuracy
from treeproj_fast.grammar.words.layers import BiLstm
from treeproj_fast.grammar.words.spans import SpanOdds
from treeproj_fast.models import word_states
from treeproj_fast.models.word_states import WordStates
from treeproj_fast.trees import Tree, evalb

ROUTES = pytest.mark.parametrize("route", ["forest", "chart"])


def check_span_potentials(device, seed, components, scale, lengths, route):
    rules, rng = oracle.random_rules(seed, components), random.Random(seed)
    listed, grammar = oracle.Enumeration(rules), Grammar.from_rules(rules).to(device)
    sentences = [rng.choices(oracle.WORDS, k=n) for n in lengths]
    spans = [(s, i, j) for s, n in enumerate(lengths) for i in range(n) for j in range(i, n)]
    labels = [symbol.label for symbol in grammar.rules.symbols]
    phi = (
        scale * torch.randn(len(spans), len(labels), generator=oracle.rng(seed))
    ).requires_grad_()

    def potential(sentence, tree):
        below_root = oracle.nodes(tree)[1:]
        places = [(spans.index((sentence, *n[1:3])), listed.shapes[n[0]][1]) for n in below_root]
        return sum(phi[span, labels.index(label)].double() for span, label in places)

    forests = []
    for number, words in enumerate(sentences):
        trees, weights = listed.trees(words)
        forests.append((trees, weights + torch.stack([potential(number, t) for t in trees])))
    expected = torch.stack([weights.logsumexp(0) for _, weights in forests])

    tokens = grammar.encode(sentences)
    anchors = prune(grammar.pcfg, tokens, Pruning(0.0), grammar.device)
    tokens = tokens._replace(spans=SpanOdds(2 * phi.to(device), 0.5, 1.0))
    if route == "forest":
        inference = grammar.forests(tokens, rivals=anchors)
    else:
        inference = Charts(ChartPlan(grammar.rules, grammar.device), tokens, 1, None)
    found = inference.log_inside(*grammar.potentials(inference))
    close(found, expected)
    mix = torch.tensor([0.5, -2.0, 1.0])[: len(lengths)]
    by_rules, by_phi = torch.autograd.grad(expected @ mix.double(), [listed.values, phi])
    (found @ mix.to(device)).backward()
    close(phi.grad, by_phi)
    close(oracle.numbers(grammar.to_rules(gradients=True)), by_rules)
    with torch.no_grad():
        for best, forest in zip(inference.decode(grammar.potentials(inference)), forests):
            close(best.score, max(oracle.max_rule_scores(listed.shapes, *forest).values()))


@ROUTES
@settings(max_examples=5)
@given(st.integers(0, 10**6), st.sampled_from([1, 11]), st.sampled_from([1.0, 6.0]))
def test_span_potentials_against_enumeration(device, route, seed, components, scale):
    check_span_potentials(device, seed, components, scale, (3, 1, 2), route)


@ROUTES
def test_span_potentials_on_device_bodies(gpu, route):
    check_span_potentials(gpu, 0, 2, 1.0, (2, 1) if route == "forest" else (2,), route)


def save_encoder(folder, model_type="bert", **sizes):
    import tokenizers
    import transformers

    letters = [chr(code) for code in range(33, 127)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "put", "knew", "on", "##er", "##ish"]
    pieces += letters + [f"##{letter}" for letter in letters]
    model = tokenizers.models.WordPiece({piece: at for at, piece in enumerate(pieces)})
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    transformers.TokenizersBackend(tokenizer_object=backend, **special).save_pretrained(folder)
    sizes = {"vocab_size": len(pieces), "num_hidden_layers": 6} | sizes
    tiny.hugging_face(model_type, **sizes).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), max_position_embeddings=64)


@pytest.mark.parametrize(
    ("model_type", "is_native"), [("bert", True), ("modernbert", True), ("mpnet", False)]
)
def test_word_states_are_the_models_own(default_device, tmp_path, model_type, is_native):
    import transformers

    states = WordStates.from_pretrained(save_encoder(tmp_path, model_type)).to(default_device)
    whole = transformers.AutoModel.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    sentences, expected = [["the", "taller", "man", "knew", "-LRB-"], ["on"]], []
    for words in (["the", "taller", "man", "knew", "("], ["on"]):
        tokens = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        hidden = [*whole(tokens["input_ids"], output_hidden_states=True).hidden_states[2:6]]
        hidden[-1] = getattr(whole, "final_norm", torch.nn.Identity())(hidden[-1])
        mean = sum(torch.nn.functional.layer_norm(each[0], [32]) for each in hidden) / 4
        owners = torch.tensor([-1 if word is None else word for word in tokens.word_ids()])
        expected += [mean[owners == word].mean(0) for word in range(len(words))]
    close(states(sentences), torch.stack(expected))
    with torch.no_grad():
        close(states(sentences), torch.stack(expected))
    assert list(states._is_native.values()) == [is_native]


def test_activations_that_are_computed_again_give_the_same_gradients(encoder, monkeypatch):
    states, found = WordStates.from_pretrained(encoder), []
    for rows in (8, 800):
        monkeypatch.setitem(word_states._KEPT_ROWS, "cpu", rows)
        loss = states([["the", "man"], ["knew"], ["put", "on", "the"]])[:, 0].sum()
        found.append(torch.autograd.grad(loss, [w for w in states.parameters() if w.requires_grad]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_the_bilstm_reads_each_sentence_alone(default_device):
    torch.manual_seed(0)
    layer, lengths = BiLstm(5, 6).to(default_device), [3, 70, 1, 30, 40, 9]
    rows = torch.randn(sum(lengths), 5, device=default_device)
    expected = [
        torch.cat([layer.onward(own)[0], layer.backward(own.flip(0))[0].flip(0)], 1)
        for own in rows.split(lengths)
    ]
    close(layer(rows, np.array(lengths)), torch.cat(expected), 1e-3)


def test_a_long_sentence_is_read_in_windows_that_overlap(encoder):
    states, rng = WordStates.from_pretrained(encoder), random.Random(0)
    words = rng.choices(["the", "put", "knew", "on"], k=600)
    with torch.no_grad():
        found = states([["on"], words])[1:]
        close(found[:46], states([words[:62]])[:46])
        close(found[47:77], states([words[31:93]])[16:46])
        close(found[-31:], states([words[-62:]])[-31:])


def told_by_the_last_word(size, seed):
    """Where the phrase attaches follows from a word that no rule over it can see."""
    rng, trees = random.Random(seed), []
    for _ in range(size):
        thing, place = "(NP (DT the) (NN cat))", "(PP (IN on) (NP (DT the) (NN mat)))"
        last = rng.choice(["put", "knew"])
        rest = f"{thing} {place}" if last == "put" else f"(NP {thing} {place})"
        trees.append(Tree.from_string(f"(S (NP (PRP she)) (VP (VBD saw) {rest}) (RB {last}))"))
    return trees


@pytest.mark.parametrize("options", [{"freeze": True}, {"members": 2}])
def test_a_parser_learns_from_context_and_loads_from_its_folder_alone(tmp_path, options):
    name = save_encoder(tmp_path / "encoder", num_hidden_layers=1)
    test = told_by_the_last_word(10, 1)
    # With one subtype, no latent state can carry the last word to the phrase.
    chosen = Settings("lvg-d", subtypes=1, encoder=name, epochs=12, batch=3, rate=2, **options)
    grammar = train_grammar(told_by_the_last_word(30, 0), None, chosen, out=tmp_path / "out")
    before = WordStates.from_pretrained(name).state_dict()
    after = grammar.context.encoder.state_dict()
    assert all(before[key].equal(after[key].cpu()) for key in before) == chosen.freeze
    shutil.rmtree(name)
    loaded, words = Grammar.load(tmp_path / "out"), [tree.words for tree in test]
    assert loaded.decode(words) == grammar.decode(words)
    for pruning in (Pruning(), None):
        assert evalb(test, loaded.parse(words, pruning=pruning)).all.exact_match == 100
    close(loaded.loss(test[:2]), loaded.loss(test[:2], Pruning(1e-9)), 1e-3)


def test_a_step_of_fine_tuning_on_each_device(default_device, encoder):
    trees, chosen = toy.treebank(3), Settings(encoder=encoder, epochs=1)
    grammar = train_grammar(trees, trees, chosen, device=default_device)
    tagger = train_tagger(toy.tagged(trees), None, chosen, device=default_device)
    words, tags = zip(*toy.tagged(trees))
    found = [grammar.loss(trees, Pruning()), tagger.loss(words, tags)]
    sum(found).backward()
    close(found[0], grammar.cpu().loss(trees, Pruning()), 1e-2)
    close(found[1], tagger.cpu().loss(words, tags), 1e-2)


def test_a_killed_fine_tuning_resumes_to_the_same_model(encoder, tmp_path):
    trees, chosen = toy.treebank(8), Settings(encoder=encoder, epochs=2)

    def kill(line):
        if line.startswith("epoch 1"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_grammar(trees, None, chosen, out=tmp_path, report=kill, device="cpu")
    resumed = train_grammar(trees, None, chosen, out=tmp_path, device="cpu")
    unbroken = train_grammar(trees, None, chosen, device="cpu")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_tagger_learns_from_context(encoder, tmp_path, freeze):
    def sentences(size, seed):
        lasts = random.Random(seed).choices(["put", "knew"], k=size)
        return [(["fish", *["on"] * 2, last], [last.upper(), *"PP", "V"]) for last in lasts]

    chosen = Settings(encoder=encoder, freeze=freeze, epochs=3, batch=2, rate=3)
    train_tagger(sentences(40, 0), None, chosen, out=tmp_path)
    words, tags = zip(*sentences(10, 1))
    assert accuracy(tags, Tagger.load(tmp_path).tag(words)) == (100, 100)


def test_settings_that_cannot_go_together_are_refused():
    with pytest.raises(ValueError, match="none was named"):
        Settings(freeze=True)
    for model in ("cvg", "lvg-g"):
        with pytest.raises(ValueError, match="cannot take an encoder"):
            replace(Settings(encoder="any"), model=model).completed("grammar")


def test_with_no_encoder_transformers_is_not_imported():
    code = (
        "import sys; from tests.grammar import toy; from treeproj_fast.grammar import *;"
        "train_grammar(toy.treebank(4), None, Settings(epochs=1)).parse(['she knew a bad idea']);"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)
