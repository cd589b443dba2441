"""A model's folder: ``model.json``, the file of weights that it names, and a checkpoint.

The weights are named by their digest and written first, so replacing ``model.json`` is the one
step that changes which model a folder holds. One writer at a time may have the folder.
"""

__lazy_modules__ = ["huggingface_hub"]

import functools
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar, Self, TypedDict

import huggingface_hub
import msgspec
import safetensors.torch
from torch import Tensor

from treeproj_fast import formats
from treeproj_fast.grammar.settings import Settings, Task

_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

type Folder = str | os.PathLike[str]


class Epoch(TypedDict):
    loss: float  # a sentence and member
    dev_score: float | None
    seconds: float  # of CPU time, without the dev score


class Description(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What ``model.json`` says of any model."""

    task: ClassVar[Task]
    weights: str = ""
    settings: Settings
    history: list[Epoch]
    encoder: tuple[str, str, dict[str, str], tuple[int, ...]] | None = None  # a ``Recipe``

    @classmethod
    def format(cls) -> formats.Format[Self]:
        return formats.Format(f"treeproj-{cls.task}", 3, cls)


def reserved(folder: Path) -> AbstractContextManager[None]:
    refusal = f"another training or save is writing to {folder}; wait for it, or use another folder"
    return formats.locked(folder / ".lock", refusal)


def write(folder: Path, description: Description, tensors: dict[str, Tensor]) -> None:
    """The folder must be ``reserved``."""
    formats.write_tensors(unnamed := folder / ".weights.safetensors.unnamed.draft", tensors)
    with unnamed.open("rb") as file:
        description.weights = _name_of(hashlib.file_digest(file, "sha256").hexdigest())
    unnamed.replace(folder / description.weights)
    description.format().write(folder / "model.json", description)
    for old in folder.iterdir():
        if _WEIGHTS.fullmatch(old.name) and old.name != description.weights:
            old.unlink()


def read[Told: Description, Model](
    folder: Folder, told: type[Told], build: Callable[[Told, dict[str, Tensor]], Model]
) -> Model:
    """``build(description, tensors)``, with a ValueError for whatever is wrong with the files."""
    folder = _local(folder)
    if not (path := Path(folder, "model.json")).is_file():
        raise ValueError(f"{folder} holds no {told.task}: there is no {path.name} in it")
    description = told.format().read(path)
    if not _WEIGHTS.fullmatch(name := description.weights):
        raise formats.DamagedError(path, "it names no file of weights")
    data = Path(folder, name).read_bytes()
    if _name_of(hashlib.sha256(data).hexdigest()) != name:
        raise formats.DamagedError(Path(folder, name), "it does not match the digest in its name")
    try:
        return build(description, safetensors.torch.load(data))
    except ValueError as error:
        raise ValueError(f"cannot load a {told.task} from {folder}: {error}") from None
    except (LookupError, RuntimeError, safetensors.SafetensorError) as error:
        raise formats.DamagedError(path, f"it does not fit its weights ({error!r})") from None


def _local(folder: Folder) -> Folder:
    """A hub's copy for ``owner/name``, unless that could be a path here."""
    if not (isinstance(folder, str) and _HUB_NAME.fullmatch(folder)) or Path(folder).exists():
        return folder
    if Path(folder).parent.is_dir():
        raise ValueError(f"there is no folder {folder}")
    try:
        files = ["model.json", "weights-*.safetensors"]
        return huggingface_hub.snapshot_download(folder, allow_patterns=files)
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"{folder} is no folder here, nor could the hub give it: {cause}"
        ) from None


def _name_of(digest: str) -> str:
    return f"weights-{digest[:16]}.safetensors"


class _Progress(msgspec.Struct):
    fingerprint: str
    history: list[tuple[float, float | None, float]]


_PROGRESS = formats.Format("treeproj-checkpoint", 2, _Progress)
# Version 1 had no header, but these three entries in the file's metadata.
_VERSION_1 = '{{"version": {version}, "fingerprint": "{fingerprint}", "history": {history}}}'


class Checkpoint:
    """An unfinished training in a ``reserved`` folder."""

    def __init__(self, folder: Path, settings: Settings, data: Iterable[object]) -> None:
        # Later fields count only where they are used, so that version 1 still matches.
        later = [] if settings.encoder else ["encoder", "freeze", "precision"]
        later += [name for name in ("span_model", "pcfg_weight") if not getattr(settings, name)]
        fields = {name: value for name, value in asdict(settings).items() if name not in later}
        self.path, self._fields, self._data = folder / "checkpoint.safetensors", fields, data

    @functools.cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self._fields).encode())
        for item in self._data:
            digest.update(ascii(item).encode())
        return digest.hexdigest()

    def is_there(self) -> bool:
        """Whether the folder holds this very run."""
        return self.path.exists() and bool(self.read(overwrite=True)[1])

    def read(self, overwrite: bool) -> tuple[dict[str, Tensor], list[Epoch]]:
        """This run's latest state, or nothing. What is not this run's needs ``overwrite``."""
        folder = self.path.parent
        if not self.path.exists():
            if (folder / "model.json").exists() and not overwrite:
                raise ValueError(f"{folder} already holds a model; pass --overwrite to replace it")
            return {}, []
        try:
            tensors, metadata = formats.read_tensors(self.path)
            header = metadata.get("header") or _VERSION_1.format_map(defaultdict(str, metadata))
            progress = _PROGRESS.decode(header, self.path, format=_PROGRESS.name)
            if progress.fingerprint != self._fingerprint:
                raise ValueError(
                    f"{folder} holds an unfinished run on other data or settings, "
                    "which that run's command resumes"
                )
        except ValueError as error:
            if overwrite:
                return {}, []
            raise ValueError(f"{error}; pass --overwrite to start afresh") from None
        return tensors, [Epoch(loss=a, dev_score=b, seconds=c) for a, b, c in progress.history]

    def write(self, tensors: dict[str, Tensor], history: list[Epoch]) -> None:
        rows = [(epoch["loss"], epoch["dev_score"], epoch["seconds"]) for epoch in history]
        header = _PROGRESS.encode(_Progress(self._fingerprint, rows)).decode()
        formats.write_tensors(self.path, tensors, {"header": header})

    def mapped(self) -> dict[str, Tensor]:
        """What was just written or read. It takes memory only once it is read."""
        return safetensors.torch.load_file(self.path)

    def remove(self) -> None:
        drafts = self.path.parent.glob(formats.DRAFTS.replace("*", "*.safetensors.*"))
        for file in (self.path, *drafts):
            file.unlink(missing_ok=True)
