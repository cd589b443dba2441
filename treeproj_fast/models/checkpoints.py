"""Checkpoints of the paper's transformer: our folders, and the authors' state dicts.

A folder holds ``checkpoint.json``, ``weights.safetensors`` under the authors' key names and,
if the trainer gave any, ``trainer.safetensors``.
"""

import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from treeproj_fast.formats import Format, atomic_folder, read_tensors, write_tensors
from treeproj_fast.models.paper import PaperEncoder, causal_by_keys, encoder_depth, require_layout

DESCRIPTION, WEIGHTS, TRAINER = "checkpoint.json", "weights.safetensors", "trainer.safetensors"

PAD = "<pad>"
_PIECE = re.compile(r"\w+|[^\w\s]")


class _Description(msgspec.Struct):
    heads: Annotated[int, msgspec.Meta(ge=1)]
    causal: bool
    split_punctuation: bool
    vocabulary: tuple[str, ...]
    extra: dict[str, Any]


_FORMAT = Format("treeproj_fast.checkpoint", 1, _Description)


class WordTokenizer:
    """The authors' kind of tokenizer. A word's id is its place in ``vocabulary``.

    The next two ids end and start a sentence. Each punctuation mark is a token of its own, unless
    ``split_punctuation`` is off. A word outside the vocabulary is ``<UNK>`` or ``<unk>`` if the
    vocabulary has one of them, and a ``KeyError`` if not.
    """

    def __init__(self, vocabulary: Sequence[str], split_punctuation: bool = True) -> None:
        self.vocabulary, self.split_punctuation = tuple(vocabulary), split_punctuation
        self._ids: dict[str, int] = {}
        for index, word in enumerate(self.vocabulary):
            if not isinstance(word, str) or self._ids.setdefault(word, index) != index:
                raise ValueError(f"a vocabulary holds distinct strings; entry {index} is {word!r}")
        self._ids.pop(PAD, None)
        self._unknown = self._ids.get("<UNK>", self._ids.get("<unk>"))

    @classmethod
    def from_sentences(
        cls, sentences: Iterable[str], split_punctuation: bool = True
    ) -> "WordTokenizer":
        """The vocabulary that the authors build: ``<pad>``, then every token in sorted order."""
        pieces = {piece for text in sentences for piece in _split(text, split_punctuation)}
        return cls([PAD, *sorted(pieces - {PAD})], split_punctuation)

    def __call__(self, text: str, add_special_tokens: bool = True) -> list[int]:
        pieces = _split(text, self.split_punctuation)
        if self._unknown is None:
            ids = [self._ids[piece] for piece in pieces]
        else:
            ids = [self._ids.get(piece, self._unknown) for piece in pieces]
        end = len(self.vocabulary)
        return [end + 1, *ids, end] if add_special_tokens else ids


def _split(text: str, split_punctuation: bool) -> list[str]:
    return _PIECE.findall(text) if split_punctuation else text.split()


@dataclass(frozen=True)
class Checkpoint:
    """``state`` may hold a decoder or a masked-LM head too; ``extra`` is the trainer's own."""

    state: dict[str, Tensor]
    tokenizer: WordTokenizer
    heads: int
    causal: bool
    extra: dict[str, Any]

    def encoder(self) -> PaperEncoder:
        try:
            model = PaperEncoder.from_state_dict(self.state, self.heads, causal=self.causal)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"the weights do not form the paper's encoder: {error}") from None
        _require_fit(self.state, self.tokenizer)
        return model


def save_checkpoint(
    folder: str | Path,
    state: Mapping[str, Tensor],
    vocabulary: Sequence[str] | WordTokenizer,
    *,
    heads: int,
    causal: bool | None = None,
    extra: Mapping[str, Any] | None = None,
    trainer_tensors: Mapping[str, Tensor] | None = None,
) -> Path:
    """Write a checkpoint folder, whole or not at all. It may replace only another checkpoint.

    ``extra`` is any JSON. ``trainer_tensors``, such as an optimiser's moments, go in a file of
    their own that projection never reads. ``causal`` is by default true for the keys of the
    authors' language model alone.
    """
    folder = Path(folder)
    if folder.exists() and not is_checkpoint(folder) and any(folder.iterdir()):
        raise ValueError(f"{folder} holds files and is not a checkpoint, so it is left as it is")
    tokenizer = vocabulary if isinstance(vocabulary, WordTokenizer) else WordTokenizer(vocabulary)
    _require_fit(state, tokenizer)
    causal = bool(causal_by_keys(state) if causal is None else causal)
    words = tokenizer.split_punctuation, tokenizer.vocabulary
    description = _Description(heads, causal, *words, dict(extra or {}))
    with atomic_folder(folder) as draft:
        (draft / DESCRIPTION).write_bytes(_FORMAT.encode(description))
        write_tensors(draft / WEIGHTS, state)
        if trainer_tensors:
            write_tensors(draft / TRAINER, trainer_tensors)
    return folder


def is_checkpoint(folder: str | Path) -> bool:
    return all((Path(folder) / name).is_file() for name in (DESCRIPTION, WEIGHTS))


def load_checkpoint(folder: str | Path) -> Checkpoint:
    found = _FORMAT.read(Path(folder, DESCRIPTION))
    tokenizer = WordTokenizer(found.vocabulary, found.split_punctuation)
    state, _ = read_tensors(Path(folder, WEIGHTS))
    return Checkpoint(state, tokenizer, found.heads, found.causal, found.extra)


def load_trainer_tensors(folder: str | Path) -> dict[str, Tensor]:
    """The ``trainer_tensors`` that were saved with a checkpoint, if any."""
    path = Path(folder) / TRAINER
    return read_tensors(path)[0] if path.exists() else {}


def load_state_dict(
    path: str | Path,
    tokenizer: WordTokenizer,
    *,
    heads: int | None = None,
    causal: bool | None = None,
) -> Checkpoint:
    """One of the authors' ``checkpoint_1000.pickle`` files, as ``from_state_dict`` reads it."""
    state = read_state_dict(path)
    heads, causal = require_layout(heads, causal_by_keys(state) if causal is None else causal)
    return Checkpoint(state, tokenizer, heads, causal, {})


def read_state_dict(path: str | Path) -> dict[str, Tensor]:
    """No code in the file is run."""
    if Path(path).suffix == ".safetensors":
        return read_tensors(Path(path))[0]
    with Path(path).open("rb") as file:
        mappable = zipfile.is_zipfile(file)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # a damaged pickle raises almost anything
        kind = type(error).__name__
        raise ValueError(f"{path} is damaged, or holds more than tensors ({kind})") from error
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    ):
        raise ValueError(f"{path} is not a state dict, which maps names to tensors")
    return state


def _require_fit(state: Mapping[str, Tensor], tokenizer: WordTokenizer) -> None:
    encoder_depth(state)
    words = len(state["input_embedding.weight"]) - 2
    if words != len(tokenizer.vocabulary):
        raise ValueError(
            f"the model was trained with a vocabulary of {words} words, "
            f"and this one has {len(tokenizer.vocabulary)}"
        )
