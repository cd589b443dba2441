"""Half-precision, offloaded and quantised models give the charts of their weights in float32."""

import copy

import pytest
import torch

import treeproj_fast as tp
from tests.projection import catalogue, tiny
from tests.projection.test_live_models import TOKENIZER, check
from treeproj_fast.models.loading import load_pretrained

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A bf16 checkpoint."""
    import tokenizers
    import transformers

    path = tmp_path_factory.mktemp("llama")
    tiny.hugging_face("llama", **SIZES).bfloat16().save_pretrained(path)
    words = {word: 5 + at for at, word in enumerate(sorted({*" ".join(tiny.SENTENCES).split()}))}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words | {"?": 1}, unk_token="?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(path)
    return path


def load(folder, **options):
    return load_pretrained(folder, torch.device("cpu"), **options)[0]


def dtypes(model):
    return {parameter.dtype for parameter in model.parameters()}


def test_a_checkpoint_keeps_its_dtype_and_gives_the_float32_charts(folder):
    kept = tp.Projector.from_pretrained(folder, device="cpu")
    widened = tp.Projector.from_pretrained(folder, device="cpu", dtype="float32")
    assert (dtypes(kept.model), dtypes(widened.model)) == ({torch.bfloat16}, {torch.float32})
    found, expected = kept.charts(tiny.SENTENCES), widened.charts(tiny.SENTENCES)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    assert kept.route.name == "native"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be auto or one of float32, bfloat16, float16"),
        ({"trust_remote_code": True}, "never runs code"),
        ({"device": "cpu", "device_map": "auto"}, "device or device_map"),
    ],
)
def test_bad_loading_options_are_refused_before_the_load(options, message):
    with pytest.raises(ValueError, match=message):
        tp.Projector.from_pretrained("no/such-model", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_offloading_to_the_cpu(folder, dtype):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(load(folder, dtype=dtype), torch.device("cpu"))
    check(model, "gathered", tiny.hugging_face_forward(load(folder, dtype="float32")))
    assert dtypes(model) == {dtype} and all(p.is_meta for p in model.parameters())


def test_offloading_to_disk(folder, tmp_path):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(["embed_tokens", "layers.0", "layers.3", "norm", "rotary_emb"], "cpu")
    places |= dict.fromkeys(["layers.1", "layers.2"], "disk")
    model = load(folder, device_map=places, offload_folder=tmp_path)
    check(model, "gathered", tiny.hugging_face_forward(load(folder, dtype="float32")))
    assert dtypes(model) == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchao_weights(folder, dtype):
    quantization = pytest.importorskip("torchao.quantization")
    model = load(folder, dtype=dtype)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    check(model, "native", tiny.hugging_face_forward(copy.deepcopy(model).float()))


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, False),
        ({"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16}, True),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, False),
        ({"load_in_8bit": True}, True),
    ],
)
def test_bitsandbytes_weights(folder, options, used):
    pytest.importorskip("bitsandbytes")
    import transformers

    def quantised(dtype):
        config = transformers.BitsAndBytesConfig(**options)
        return load(folder, dtype=dtype, quantization_config=config, device_map="cpu")

    model, dense = quantised("bfloat16"), quantised("float32").dequantize().float()
    if used:  # its first forward pass repacks the weights, and rounds their scales on some CPUs
        model(torch.tensor([[5, 6, 7]]))
    stored = copy.deepcopy({name: p.data for name, p in model.named_parameters()})
    projector = tp.Projector(model, TOKENIZER)
    expected = tp.Projector(dense, TOKENIZER).charts(tiny.SENTENCES)
    found = projector.charts(tiny.SENTENCES)
    torch.testing.assert_close(found, expected, atol=1e-2 if used else 2e-6, rtol=0)
    torch.testing.assert_close({name: p.data for name, p in model.named_parameters()}, stored)
    assert projector.route.name == "native"


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "qwen3_5_text", "gemma3_text"])
def test_half_precision_experts_and_recurrences(model_type):
    model = catalogue.build(model_type).bfloat16()
    expected = tp.Projector(copy.deepcopy(model).float(), TOKENIZER).charts(tiny.SENTENCES)
    found = tp.Projector(model, TOKENIZER).charts(tiny.SENTENCES)
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-5)
