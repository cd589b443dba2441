"""The checkpoints that a config names: finding, identifying and loading them."""

__lazy_modules__ = ["huggingface_hub", "torch", "treeproj_fast.models"]

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from treeproj_fast.models import checkpoints, loading, paper
from treeproj_fast.sweep.config import ModelEntry, SweepConfig
from treeproj_fast.sweep.digests import content_digest
from treeproj_fast.sweep.paths import (
    STATE_DICT_SUFFIXES,
    expand,
    group_of,
    is_glob,
    matches,
    numeric_order,
    run_and_step,
)
from treeproj_fast.sweep.store import Known
from treeproj_fast.trees import read_lines, read_sentences

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TRAINERS_FILE = re.compile(r"\.|optimizer|scheduler|scaler|rng_state|train|events\.|README")


@dataclass(frozen=True)
class Place:
    """An absolute path, or a hub name with the commit that its revision stood for."""

    where: str
    commit: str | None = None
    deleted: bool = False
    """An earlier sweep scored it, and its weights are no longer there."""

    def files(self) -> list[Path]:
        """The local files on which the model depends."""
        if self.commit:
            return []
        path = Path(self.where)
        if path.is_file():
            return [path]
        return sorted(p for p in path.iterdir() if p.is_file() and not _TRAINERS_FILE.match(p.name))


@dataclass(frozen=True)
class Source:
    name: str
    run: str
    step: int | None
    group: str
    place: Place
    tokenizer: Place | None
    words: "checkpoints.WordTokenizer | None"
    """For a bare state dict, which records none of this and the next two."""
    heads: int | None
    causal: bool | None
    dtype: str = "auto"
    device_map: str | None = None

    def inspect(self, stamp: str) -> Known:
        """All that a sweep must know of the files, but for their digest."""

        if not self.words:
            return Known(stamp, loading.stored_depth(self.place.where, self.place.commit))
        state = checkpoints.read_state_dict(self.place.where)
        return Known(
            stamp, paper.encoder_depth(state), bare=True, causal=paper.causal_by_keys(state)
        )

    def load(self, device: "torch.device") -> tuple[Any, Any]:

        if self.words:
            if self.device_map:
                raise ValueError("device_map: only for Hugging Face models")
            found = checkpoints.load_state_dict(
                self.place.where, self.words, heads=self.heads, causal=self.causal
            )
            dtype = None if self.dtype == "auto" else loading.named_dtype(self.dtype)
            return found.encoder().to(device, dtype), self.words
        other = (self.tokenizer.where, self.tokenizer.commit) if self.tokenizer else None
        options = {"dtype": self.dtype, "device_map": self.device_map}
        return loading.load_pretrained(
            self.place.where, device, self.place.commit, other, **options
        )


def find_sources(config: SweepConfig, known: Mapping[str, Known] = {}) -> list[Source]:
    """In the order of the config's entries, and within each by run and step.

    Those of ``known`` that the config names are found even if they have been deleted.
    """
    found: dict[str, Source] = {}
    for entry in config.models:
        tokenizer = _tokenizer_place(config, entry.tokenizer) if entry.tokenizer else None
        words = functools.cache(functools.partial(_word_tokenizer, config, entry))
        sources = []
        for name, place in _places(config, entry, known).items():
            run, step = run_and_step(name)
            bare = not place.commit and Path(place.where).is_file()
            if place.deleted:  # the first release did not record which were bare
                bare = known[name].bare or name.endswith(STATE_DICT_SUFFIXES)
            rest = tokenizer, words() if bare else None, entry.heads, entry.causal
            source = Source(name, run, step, entry.group or group_of(run), place, *rest)
            sources.append(replace(source, dtype=entry.dtype, device_map=entry.device_map))
        for source in sorted(sources, key=lambda s: (numeric_order(s.run), s.step or 0)):
            found.setdefault(source.name, source)
    return list(found.values())


def tokenizer_digest(place: Place) -> str:
    files = (path for path in place.files() if path.suffix not in STATE_DICT_SUFFIXES)
    return place.commit or content_digest(files)


def _places(config: SweepConfig, entry: ModelEntry, known: Mapping[str, Known]) -> dict[str, Place]:
    paths = {name: config.locate(name) for name in expand(config, entry.path)}
    if entry.path not in paths and is_glob(entry.path):  # logs and results lie among checkpoints
        paths = {
            name: path
            for name, path in paths.items()
            if (path.is_dir() or path.suffix in STATE_DICT_SUFFIXES) and path != config.folder
        }
    places = {name: Place(str(path)) for name, path in paths.items()}
    for name, earlier in known.items():
        is_local = earlier.stamp != earlier.weights  # on the hub both are the commit
        if is_local and matches(entry.path, name) and not _holds_weights(config.locate(name)):
            places[name] = Place(str(config.locate(name)), deleted=True)
    if places:
        return places
    if not entry.revisions:
        return {entry.path: _on_hub(config, "models", entry.path, None, "config.json")}
    return {
        f"{entry.path}@{revision}": _on_hub(config, "models", entry.path, revision, "config.json")
        for revision in entry.revisions
    }


def _holds_weights(path: Path) -> bool:
    files = Place(str(path)).files() if path.exists() else []
    return path.is_file() or any(file.suffix in STATE_DICT_SUFFIXES for file in files)


def _tokenizer_place(config: SweepConfig, name: str) -> Place:
    if config.locate(name).is_dir():
        return Place(str(config.locate(name)))
    return _on_hub(config, "tokenizer", name, None, "tokenizer_config.json")


def _on_hub(config: SweepConfig, key: str, name: str, revision: str | None, file: str) -> Place:
    absent = f"{key}: {name} matches no model in {config.base}"
    if not _HUB_NAME.fullmatch(name) or config.locate(name.split("/")[0]).exists():
        raise ValueError(absent)

    try:
        return Place(
            name, Path(huggingface_hub.hf_hub_download(name, file, revision=revision)).parent.name
        )
    except Exception as error:
        at = f" at revision {revision}" if revision else ""
        raise ValueError(f"{absent}, nor one on the hub{at} ({describe(error)})") from error


def _word_tokenizer(config: SweepConfig, entry: ModelEntry) -> "checkpoints.WordTokenizer":

    if entry.vocabulary:
        lines = read_lines(config.locate(entry.vocabulary), config.encoding)
        words = [line.strip() for line in lines if line.strip()]
        return checkpoints.WordTokenizer(words, entry.split_punctuation)
    if not entry.vocabulary_from:
        raise ValueError(
            f"{entry.path} names bare state dicts, which hold no vocabulary; "
            "give vocabulary (a word a line) or vocabulary_from (files of sentences)"
        )
    texts = (
        " ".join(sentence.words)
        for name in entry.vocabulary_from
        for sentence in read_sentences(config.locate(name), config.encoding)
    )
    return checkpoints.WordTokenizer.from_sentences(texts, entry.split_punctuation)


def describe(error: BaseException) -> str:
    """A failure's cause, on one line."""
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, ValueError) else f"{type(error).__name__}: {text}"
