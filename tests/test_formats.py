import json
import pickle
import subprocess
import sys

import msgspec
import pytest
import safetensors.torch
import torch

from treeproj_fast import formats, resuming
from treeproj_fast.formats import DamagedError, Format


class Body(msgspec.Struct):
    words: list[str]
    rate: float


FORMAT, BODY = Format("toy", 2, Body), Body(["é", "\ud800", "</b>"], 0.1)


def flips(data):
    for at in range(len(data)):
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def test_a_header_survives_an_editor_and_needs_no_checksum():
    fields = json.loads(FORMAT.encode(BODY))
    saved = "\ufeff" + json.dumps(fields, indent=4).replace("\n", "\r\n")
    assert FORMAT.decode(saved.encode(), "a") == BODY
    assert FORMAT.decode('{"version": 1, "words": [], "rate": 1}', "a", format="toy") == Body([], 1)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"format": "other"}, ValueError, "a.json holds a other"),
        ({"version": 3, "words": 0}, ValueError, "later release; upgrade"),
        ({"words": [1]}, DamagedError, r"a.json is damaged: Expected `str`.*words\[0\]"),
        ({"rate": 0.2}, DamagedError, "a.json is damaged: .* checksum"),
    ],
)
def test_a_wrong_header_is_refused_with_its_cause(change, kind, message):
    with pytest.raises(ValueError, match=message) as caught:
        FORMAT.decode(json.dumps(json.loads(FORMAT.encode(BODY)) | change), "a.json")
    assert caught.type is kind and str(pickle.loads(pickle.dumps(caught.value))) == str(
        caught.value
    )


def test_no_flipped_bit_changes_a_header():
    for data in [b"", b"[]", b"\0" * 9, *flips(FORMAT.encode(BODY))]:
        try:
            assert FORMAT.decode(data, "a.json") == BODY
        except ValueError as error:
            assert "a.json" in str(error)


def test_no_flipped_bit_changes_a_tensor(tmp_path):
    path, tied = tmp_path / "a", torch.arange(6.0).view(2, 3)
    tensors = {"a": tied, "b": tied.T, "c": torch.tensor(3)}
    formats.write_tensors(path, tensors, {"note": "1"})
    whole = path.read_bytes()
    formats.write_bytes(tmp_path / "b", b"")
    assert path.stat().st_mode == (tmp_path / "b").stat().st_mode
    torch.testing.assert_close(safetensors.torch.load(whole), tensors)
    refused = 0
    for data in [whole, whole[:-1], b"", *flips(whole)]:
        path.write_bytes(data)
        try:
            found, metadata = formats.read_tensors(path)
        except DamagedError:
            refused += 1
        else:  # only the checksum's own name was hit
            torch.testing.assert_close(found, tensors, atol=0, rtol=0)
            assert metadata["note"] == "1"
    assert len(whole) - len("checksum") <= refused < len(whole) + 3


def test_a_lock_has_one_holder(tmp_path):
    path = tmp_path / "new" / ".lock"
    for _ in range(2):
        with formats.locked(path, "first"), pytest.raises(ValueError, match="second"):
            formats.locked(path, "second").__enter__()


def test_formats_imports_no_torch():
    code = "import sys, treeproj_fast.formats; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_seeded_training_resumes_to_the_same_weights(tmp_path):
    def run(steps, weight, state):
        weight = weight.detach().clone().requires_grad_()
        optimiser = torch.optim.AdamW([weight], 0.1)
        resuming.restore_optimiser(optimiser, state)
        for step in steps:
            with resuming.seeded(resuming.seed_from(7, step)):
                weight.grad = torch.randn(3)
            optimiser.step()
        formats.write_tensors(tmp_path / "a", resuming.optimiser_state(optimiser))
        return weight, formats.read_tensors(tmp_path / "a")[0]

    before = torch.get_rng_state()
    whole, _ = run(range(6), torch.ones(3), {})
    half, state = run(range(3), torch.ones(3), {})
    assert torch.equal(run(range(3, 6), half, state)[0], whole)
    assert not torch.equal(run(range(3, 6), half, {})[0], whole)
    assert torch.equal(torch.get_rng_state(), before)
