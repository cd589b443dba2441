"""Stored files: versioned, checked when read, and whole or absent whenever the writer is killed.

Files of the first release carry no checksum, and are read without that check.
"""

from __future__ import annotations

__lazy_modules__ = ["filelock", "safetensors", "safetensors.torch"]

import hashlib
import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import msgspec
import safetensors.torch

if TYPE_CHECKING:
    from torch import Tensor

DRAFTS = ".*.draft"
"""The pattern of what a killed writer leaves behind."""
CHECKSUM = "checksum"


class DamagedError(ValueError):
    def __init__(self, path: object, cause: object) -> None:
        super().__init__(path, str(cause))

    def __str__(self) -> str:
        return "{} is damaged: {}".format(*self.args)


class _Header(msgspec.Struct):
    format: str
    version: int


@dataclass(frozen=True)
class Format[Body]:
    """A JSON object: ``format``, ``version``, the fields of ``body``, and their checksum.

    ``body`` is a type that msgspec validates, such as a Struct or ``dict[str, Any]``. Reading
    raises ValueError for another format or a later version, and DamagedError for the rest.
    """

    name: str
    version: int
    body: type[Body]

    def encode(self, body: Body, indent: int | None = None) -> bytes:
        fields = {"format": self.name, "version": self.version} | msgspec.to_builtins(body)
        return json.dumps(fields | {CHECKSUM: _of_fields(fields)}, indent=indent).encode()

    def decode(self, data: bytes | str, path: object, **implied: Any) -> Body:
        """``implied`` stands in for fields that the first release left out."""
        try:
            fields = implied | json.loads(data)
        except (ValueError, TypeError, RecursionError) as error:
            raise DamagedError(path, f"it is not a JSON object ({error})") from None
        checksum = fields.pop(CHECKSUM, None)
        try:
            header = msgspec.convert(fields, _Header)
            if header.format != self.name:
                raise ValueError(f"{path} holds a {header.format}, not a {self.name}")
            if header.version > self.version:
                raise ValueError(
                    f"{path} has version {header.version}, from a later release; "
                    "upgrade treeproj_fast"
                )
            body = msgspec.convert(fields, self.body)
        except msgspec.ValidationError as error:
            raise DamagedError(path, error) from None
        if checksum not in (None, _of_fields(fields)):
            cause = f'it does not match its checksum (if you edited it, delete "{CHECKSUM}")'
            raise DamagedError(path, cause)
        return body

    def read(self, path: Path, **implied: Any) -> Body:
        return self.decode(path.read_bytes(), path, **implied)

    def write(self, path: Path, body: Body, indent: int | None = None) -> None:
        write_bytes(path, self.encode(body, indent))


def sealed(build: Callable[[str], bytes]) -> bytes:
    """A binary file that holds the checksum of all its other bytes.

    ``build`` must put the text that it is given into the file once, as it is.
    """
    blank = uuid.uuid4().hex
    data = build(blank)
    return data.replace(blank.encode(), _around(data, blank).encode(), 1)


def check_seal(data: bytes, checksum: str | None, path: object) -> None:
    """``checksum`` is the text that was read from where ``build`` put it."""
    if checksum is not None and _around(data, checksum) != checksum:
        raise DamagedError(path, "it does not match its checksum")


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] = {}
) -> None:
    """A sealed safetensors file. It is sealed on the disk, since it may be gigabytes long."""
    path.parent.mkdir(parents=True, exist_ok=True)
    blank = uuid.uuid4().hex
    with atomic_file(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors makes files that only their owner can read
        try:
            safetensors.torch.save_file(_apart(tensors), draft, {**metadata, CHECKSUM: blank})
        except safetensors.SafetensorError as error:
            raise OSError(None, str(error)) from None
        draft.chmod(mode)
        with draft.open("rb+") as file:
            header = (size := file.read(8)) + file.read(int.from_bytes(size, "little"))
            start = header.index(blank.encode())
            file.seek(start + len(blank))
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(header[:start]))
            file.seek(start)
            file.write(digest.hexdigest()[: len(blank)].encode())


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do."""
    found = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in found.values())
    shared = {name for name, t in found.items() if users[t.untyped_storage().data_ptr()] > 1}
    return {name: tensor.clone() if name in shared else tensor for name, tensor in found.items()}


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of a safetensors file."""
    data = path.read_bytes()
    try:
        tensors = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise DamagedError(path, error) from None
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    check_seal(data, metadata.pop(CHECKSUM, None), path)
    return tensors, metadata


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Raises ``ValueError(refusal)`` if another holds the lock. The system frees it at a death."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, timeout=0))
        except filelock.Timeout:
            raise ValueError(refusal) from None
        yield


def write_bytes(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as draft:
        draft.write_bytes(data)


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a name to write to. When the block ends, that file takes the place of ``path``."""
    draft = _beside(Path(path), "draft")
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    except OSError as error:
        if error.filename in (None, str(draft)):
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder to fill. When the block ends, it takes the place of ``path``.

    A folder that was there is moved aside first, and deleted only once the new one stands.
    """
    path = Path(path)
    draft, previous = _beside(path, "draft"), _beside(path, "previous")
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _flush(file)
        if path.is_dir():
            path.rename(previous)
        draft.rename(path)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.{suffix}")


def _flush(file: Path) -> None:
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def _of_fields(fields: dict[str, Any]) -> str:
    """The same however the JSON is laid out or its lines end."""
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:32]


def _around(data: bytes, checksum: str) -> str:
    start, view = data.find(checksum.encode()), memoryview(data)
    digest = hashlib.sha256(view[:start])
    digest.update(view[start + len(checksum) :])
    return digest.hexdigest()[:32]
