"""SCI and the loss have the gradients of the definition: one masked pass a span, under autograd."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import treeproj_fast as tp
from tests.projection import catalogue, tiny
from tests.projection.test_live_models import TOKENIZER, paper_encoder
from treeproj_fast.kernels import matmul
from treeproj_fast.models.tokens import Tokenized
from treeproj_fast.projection import gradients

SENTENCES = tiny.SENTENCES
GROUPED = {"num_key_value_heads": 2}
MODELS = {
    "bert": {},
    "gpt2": {},
    "llama": GROUPED,
    "mixtral": {**GROUPED, "num_local_experts": 3},
    "t5": {"d_kv": 8, "d_ff": 64},  # its blocks share a bias that has gradients
    "deberta": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "bloom": {},
}
# For tiny models: all is kept; chunks are checkpointed; blocks are too.
BUDGETS = {"kept": None, "chunks": 2 << 20, "blocks": 200_000}


def build(name):
    """A model, and the definition's states."""
    if name.startswith("paper"):
        model = paper_encoder()
        for layer in model.layers:
            layer.causal = name == "paper-causal"
        return model, tiny.contract_forward(model)
    model = tiny.hugging_face(name, **MODELS[name])
    return model, tiny.hugging_face_forward(model.get_encoder() if name == "t5" else model)


def split_score(chart, spans, start, end):
    """Of the binary tree with these spans."""
    if start == end:
        return 0
    costs = [chart[start, k] + chart[k + 1, end] for k in range(start, end)]
    parts = spans | {(word, word) for word in range(start, end + 1)}
    (split,) = [k for k in range(start, end) if {(start, k), (k + 1, end)} <= parts]
    below = split_score(chart, spans, start, split) + split_score(chart, spans, split + 1, end)
    return sum(costs) / len(costs) - costs[split - start] + below


def defined_loss(projector, states, trees, threshold=2, sentences=SENTENCES, **options):
    device, total = next(projector.model.parameters()).device, 0
    for tokens, tree in zip(projector.tokenize(sentences), trees, strict=True):
        chart = tiny.defined_chart(
            states, tokens, threshold, device=device, gradients=True, **options
        )
        total -= split_score(chart, tree.spans(), 0, len(tree) - 1)
    return total / len(trees)


def gradient_of(loss, model):
    model.zero_grad()
    loss.backward()
    trained = [p for p in model.parameters() if p.requires_grad]
    return [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in trained]


def assert_same_gradients(found, expected, tolerance=1e-4):
    """For each weight. The floor is for those whose gradient is only rounding, like a key bias."""
    floor = 1e-2 * max(part.norm() for part in expected)
    assert floor > 0
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * max(other.norm(), floor)


def check_loss(model, states, threshold=2, budget=None, **options):
    projector = tp.Projector(model, TOKENIZER, memory_budget=budget)
    trees = projector.parse(SENTENCES, threshold, **options)
    expected = defined_loss(projector, states, trees, threshold, **options)
    loss = projector.loss(SENTENCES, None, threshold, **options)
    assert loss.shape == () and loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(gradient_of(loss, model), gradient_of(expected, model))
    return projector


@pytest.mark.parametrize("name", [*MODELS, "paper", "paper-causal"])
def test_gradients_equal_the_definition(default_device, name):
    model, states = build(name)
    check_loss(model.to(default_device), states)


@pytest.mark.parametrize("name", ["t5", "llama", "paper"])
@pytest.mark.parametrize("budget", ["chunks", "blocks"])
def test_checkpoints_change_no_gradient(default_device, name, budget):
    model, states = build(name)
    check_loss(model.to(default_device), states, budget=BUDGETS[budget])


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize("route", ["blas", "onednn"])
def test_each_matrix_route_other_settings_and_distance(monkeypatch, name, route):
    if route not in matmul.rates():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "rates", lambda: {"blas": 1.0, route: 2.0})
    check_loss(*build(name), threshold=0, layer=2, distance="euclidean")


@pytest.mark.parametrize("budget", BUDGETS)
def test_lora_in_a_training_setup(default_device, budget):
    peft = pytest.importorskip("peft")
    base, states = build("llama")
    base.enable_input_require_grads()
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False, lora_dropout=0.5
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, config).eval().to(default_device)
    projector = check_loss(model, states, budget=BUDGETS[budget])
    assert projector.route.name in ("native", "gathered"), projector.route
    expected = gradient_of(projector.loss(SENTENCES), model)
    assert_same_gradients(gradient_of(projector.loss(SENTENCES), model.train()), expected)
    assert all((p.grad is not None) == ("lora" in name) for name, p in model.named_parameters())


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize("budget", BUDGETS)
def test_autocast_and_dropout_change_nothing(default_device, name, budget):
    model, states = build(name)
    projector = tp.Projector(model.to(default_device), TOKENIZER, memory_budget=BUDGETS[budget])
    expected = gradient_of(defined_loss(projector, states, projector.parse(SENTENCES)), model)
    model.train()
    random_state = torch.get_rng_state()
    with torch.autocast(default_device.type, torch.bfloat16):
        loss = projector.loss(SENTENCES)
    assert loss.dtype == torch.float32
    assert_same_gradients(gradient_of(loss, model), expected)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("budget", ["kept", "blocks"])
def test_half_precision_weights_get_the_float32_gradients_rounded(name, budget):
    model = build(name)[0].bfloat16()
    widened = copy.deepcopy(model).float()
    expected = gradient_of(tp.Projector(widened, TOKENIZER).loss(SENTENCES), widened)
    loss = tp.Projector(model, TOKENIZER, memory_budget=BUDGETS[budget]).loss(SENTENCES)
    assert_same_gradients(gradient_of(loss, model), expected, tolerance=3e-2)


def test_bf16_products_give_nearly_the_same_gradients(default_device):
    model = build("bert")[0].to(default_device)
    exact, rough = (tp.Projector(model, TOKENIZER, precision=kind) for kind in ("fp32", "bf16"))
    trees = exact.parse(SENTENCES)
    found, expected = (gradient_of(p.loss(SENTENCES, trees), model) for p in (rough, exact))
    assert_same_gradients(found, expected, tolerance=0.1)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "gemma4_text"])
def test_gradients_of_recurrences_and_shared_keys_match_a_finite_difference(model_type):
    model = catalogue.build(model_type)
    projector = tp.Projector(model, TOKENIZER)
    trees = projector.parse(SENTENCES, 1)
    gradient = gradient_of(projector.loss(SENTENCES, trees, 1), model)
    small = tp.Projector(model, TOKENIZER, memory_budget=BUDGETS["blocks"])
    # Two float32 runs are compared, and a recurrence amplifies the rounding of each.
    assert_same_gradients(gradient_of(small.loss(SENTENCES, trees, 1), model), gradient, 5e-4)
    length = torch.cat([part.flatten() for part in gradient]).norm().item()

    @torch.no_grad()
    def moved(step):
        for parameter, part in zip(model.parameters(), gradient, strict=True):
            parameter += step / length * part
        return projector.loss(SENTENCES, trees, 1).item()

    assert (moved(1e-4) - moved(-2e-4)) / 2e-4 == pytest.approx(length, rel=1e-2)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_sci_is_the_charts_entry_in_the_order_given(default_device, name):
    model, states = build(name)
    projector = tp.Projector(model.to(default_device), TOKENIZER)
    spans = [[(0, 0)], [], [(3, 6), (0, 2), (3, 4), (3, 6), (0, 6)], [(11, 11), (2, 9)]]
    options = {"context": "Said the pilot"}
    charts = [
        tiny.defined_chart(states, tokens, 2, device=default_device, gradients=True)
        for tokens in projector.tokenize(SENTENCES, **options)
    ]
    expected = torch.stack([chart[span] for chart, own in zip(charts, spans) for span in own])
    found = projector.sci(SENTENCES, spans, **options)
    with torch.no_grad():
        plain = torch.cat(projector.sci(SENTENCES, spans, **options))
    assert list(map(len, found)) == list(map(len, spans)) and not plain.requires_grad
    for values in (torch.cat(found), plain):
        torch.testing.assert_close(values.cpu().double(), expected, atol=1e-6, rtol=0)
    both = (gradient_of(values.square().sum(), model) for values in (torch.cat(found), expected))
    assert_same_gradients(*both)


def test_a_distance_of_ones_own_may_have_weights():
    model, _ = build("bert")
    projector, scale = tp.Projector(model, TOKENIZER), torch.tensor(3.0, requires_grad=True)
    plain = projector.loss(SENTENCES, distance="euclidean")
    scaled = projector.loss(SENTENCES, distance=lambda u, v: scale * (u - v).norm(dim=1))
    assert_same_gradients(gradient_of(scaled / 3, model), gradient_of(plain, model))
    assert scale.grad.item() == pytest.approx(plain.item() / 3, rel=1e-4)


def test_the_loss_of_the_models_own_trees_is_minus_t_score():
    projector = tp.Projector(build("bert")[0], TOKENIZER)
    with torch.inference_mode():
        loss = projector.loss(SENTENCES)
    assert loss.item() == pytest.approx(-tp.t_score(projector.project(SENTENCES)), abs=1e-6)


def test_given_trees_are_right_binarised():
    model, states = build("bert")
    projector = tp.Projector(model, TOKENIZER)
    tree = tp.Tree.from_string(
        "(S (NP (D a) (J grey) (N heron)) (V saw) (NP (NP (D the) (N eel))))"
    )
    expected = defined_loss(projector, states, [tree.right_binarised()], sentences=[tree])
    found = projector.loss([tree], [tree])
    assert_same_gradients(gradient_of(found, model), gradient_of(expected, model))


def test_words_that_share_a_token_are_one_leaf():
    projector = tp.Projector(build("bert")[0], TOKENIZER)
    leaves = Tokenized(tuple("abcd"), (3, 10, 11, 12, 13, 4), (1, 2, 3, 4, 5))
    joined = leaves._replace(words=tuple("abBcd"), groups=((1, 2),))
    cutting = tp.Tree.from_spans("abBcd", [(0, 4), (0, 3), (0, 1), (2, 3)])
    expected = projector.loss([leaves], [tp.Tree.from_spans("abcd", [(0, 3), (0, 2), (1, 2)])])
    assert projector.loss([joined], [cutting]).item() == expected.item() != 0


def test_sentences_with_no_choice_give_zero_gradients():
    model, _ = build("bert")
    loss = tp.Projector(model, TOKENIZER).loss(["owls", "owls hunt"])
    assert loss.item() == 0 and not any(part.any() for part in gradient_of(loss, model))


class LiveBytes(TorchDispatchMode):
    """The most memory that the tensors made under it take at any one time."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in given:
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize(("depth", "words", "budget"), [(4, 18, 700_000), (24, 12, 400_000)])
def test_a_step_stays_within_the_budget(depth, words, budget):
    """In the deeper model, one sentence's contextual pass is already too much."""
    model = tiny.hugging_face("bert", num_hidden_layers=depth).requires_grad_(False)
    model.embeddings.LayerNorm.requires_grad_()  # the weights' gradients are not in the budget
    sentence, spans = " ".join("ab" * (words // 2)), [(0, j) for j in range(words)]

    def peak(memory_budget):
        projector = tp.Projector(model, TOKENIZER, memory_budget=memory_budget)
        projector.parse(["a b"])  # the first call on a machine times its matrix routes
        with LiveBytes() as memory:
            torch.cat(projector.sci([sentence] * 2, [spans] * 2)).sum().backward()
        return memory.peak

    assert peak(budget) <= budget < peak(None) / 2


def test_running_out_of_memory_halves_the_budget(monkeypatch):
    model, states = build("bert")
    stock, calls = gradients.GradientRunner.distances, []

    def failing_once(self, *args):
        calls.append(self.budget.total)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return stock(self, *args)

    monkeypatch.setattr(gradients.GradientRunner, "distances", failing_once)
    check_loss(model, states, budget=1_500_000)
    assert calls[:3] == [1_500_000, 1_500_000, 750_000]


def test_offloaded_weights_must_be_frozen():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(build("bert")[0], torch.device("cpu"))
    with pytest.raises(ValueError, match="offloaded, so its gradient would be lost"):
        tp.Projector(model, TOKENIZER).loss(SENTENCES)


@pytest.mark.parametrize(
    ("sentences", "trees", "message"),
    [
        ([], None, "at least one sentence"),
        (["a b"], [], "got 0 trees for 1 sentences"),
        (["a b"], ["(X a b)"], "a Tree for each sentence"),
        (["a b"], tp.Tree.from_string("(X a b)"), "a Tree for each sentence"),
        (["a b c"], [tp.Tree.from_string("(X a b)")], "it has 3 words, and its tree has 2"),
    ],
)
def test_bad_trees_are_refused(sentences, trees, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tp.Projector(paper_encoder(), TOKENIZER).loss(sentences, trees)
