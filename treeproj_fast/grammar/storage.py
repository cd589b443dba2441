"""A model on disk: ``model.json``, and the safetensors file that it names.

The weights are named by their digest and written first, so replacing ``model.json`` is the one
step that changes which model a folder holds.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from treeproj_fast.formats import atomic_file

VERSION = 1
DESCRIPTION = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")

Folder = str | os.PathLike[str]


def save(
    folder: Folder, kind: str, description: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    data = pack(tensors)
    name = _name_of(data)
    with atomic_file(folder / name) as draft:
        draft.write_bytes(data)
    header = {"format": f"treeproj-{kind}", "version": VERSION, "weights": name}
    with atomic_file(folder / DESCRIPTION) as draft:
        draft.write_text(json.dumps(header | description), encoding="utf-8")
    for file in folder.iterdir():
        if _WEIGHTS.fullmatch(file.name) and file.name != name:
            file.unlink()


def load[Model](
    folder: Folder, kind: str, build: Callable[[dict[str, Any], dict[str, Tensor]], Model]
) -> Model:
    """``build(description, tensors)``, with a ValueError for whatever is wrong with the files."""
    path = Path(folder, DESCRIPTION)
    if not path.is_file():
        raise ValueError(f"{folder} holds no {kind}: there is no {DESCRIPTION} in it")
    try:
        description = json.loads(path.read_text(encoding="utf-8-sig"))
        if description["format"] != f"treeproj-{kind}":
            raise ValueError(f"it holds a {description['format']}")
        if description["version"] > VERSION:
            raise ValueError(
                f"its format is version {description['version']}; upgrade treeproj_fast"
            )
        name = description["weights"]
        if (
            not _WEIGHTS.fullmatch(name)
            or _name_of(data := Path(folder, name).read_bytes()) != name
        ):
            raise ValueError(f"{name} is damaged")
        return build(description, safetensors.torch.load(data))
    except ValueError as error:
        raise ValueError(f"cannot load a {kind} from {folder}: {error}") from None
    except (
        LookupError,
        TypeError,
        AttributeError,
        AssertionError,
        RuntimeError,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"cannot load a {kind} from {folder}: it is damaged ({error!r})") from None


def pack(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)


def _name_of(data: bytes) -> str:
    return f"weights-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
