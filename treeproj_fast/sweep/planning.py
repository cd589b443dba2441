"""From a config to the work that it stands for. Every mistake in the config shows here."""

__lazy_modules__ = ["treeproj_fast.models.paper"]

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from treeproj_fast.models.paper import require_layout
from treeproj_fast.projection.options import Setting, resolve_settings
from treeproj_fast.sweep.config import HALF, ConfigLike, SweepConfig, as_config
from treeproj_fast.sweep.corpora import Corpus, find_corpora
from treeproj_fast.sweep.digests import MEANING, content_digest, digest, stamp
from treeproj_fast.sweep.sources import Source, describe, find_sources, tokenizer_digest
from treeproj_fast.sweep.store import Known, Manifest, Store, Wanted

_RESULT_OPTIONS = ("distance", "decoder", "score", "seed", "precision", "add_bos")
# These count only when they are set, so that results from before they existed keep their names.
_LATER_OPTIONS = ("context", "chat", "control")
_READERS = 8


@dataclass
class Model:
    source: Source
    files: Known = field(default_factory=lambda: Known("", 0))
    key: str = ""
    """A digest of all that its results depend on, but the corpus and the settings."""
    settings: list[Setting] = field(default_factory=list)
    fault: str | None = None

    def shard_key(self, corpus: Corpus, block: int) -> str:
        return digest(self.key, corpus.name, corpus.key, block)


@dataclass
class Plan:
    """``print(plan)`` shows the work and how much of it is left."""

    config: SweepConfig
    store: Store
    models: list[Model]
    corpora: list[Corpus]
    unstaged: dict[Corpus, pa.Table]
    known: dict[str, Known]
    """Every model that the folder has met, so that a deleted one is never forgotten."""

    def blocks(self) -> Iterator[tuple[Corpus, int]]:
        return ((corpus, block) for corpus in self.corpora for block in corpus.blocks)

    @property
    def readable(self) -> list[Model]:
        return [model for model in self.models if not model.fault]

    def wanted(self) -> Wanted:
        return {m.shard_key(*block): m.settings for m in self.readable for block in self.blocks()}

    def manifest(self) -> Manifest:
        return Manifest(
            _options(self.config) | {"sample": self.config.sample},
            {corpus.name: corpus.sentences for corpus in self.corpora},
            self.known | {model.source.name: model.files for model in self.readable},
        )

    def __str__(self) -> str:
        survey = self.store.survey(self.wanted())
        runs: dict[str, list[Model]] = {}
        total = left = 0
        for model in self.readable:
            runs.setdefault(model.source.run, []).append(model)
            for corpus, block in self.blocks():
                missing = survey.missing.get(model.shard_key(corpus, block), ())
                total += corpus.size_of(block) * len(model.settings)
                left += 0 if model.source.place.deleted else corpus.size_of(block) * len(missing)
        lines = [f"{len(self.models)} checkpoints"]
        for run, models in runs.items():
            steps = [model.source.step for model in models if model.source.step is not None]
            span = f", {len(steps)} steps from {steps[0]} to {steps[-1]}" if steps else ""
            pairs = " ".join(f"{t}/{layer}" for t, layer in models[0].settings)
            lines.append(f"  {run}: {models[0].files.depth} blocks{span}; threshold/layer {pairs}")
        lines += [f"  {m.source.name} is unreadable: {m.fault}" for m in self.models if m.fault]
        if deleted := sum(model.source.place.deleted for model in self.models):
            lines.append(f"  {deleted} of them have been deleted, and their results are kept")
        lines.append(f"{len(self.corpora)} corpora")
        for corpus in self.corpora:
            gold = "with" if corpus.has_gold else "without"
            lines.append(f"  {corpus.name}: {corpus.sentences:,} sentences, {gold} gold trees")
        lines.append(", ".join(f"{name} {value}" for name, value in _options(self.config).items()))
        lines.append(f"{total:,} rows in {self.store.folder}, of which {left:,} are to compute")
        if survey.stale:
            lines.append(f"{len(survey.stale):,} shards no longer match and will be set aside")
        return "\n".join(lines)


def plan(config: ConfigLike = None, /, **keys: Any) -> Plan:
    """What ``sweep`` would do with the same config. Writes nothing in its folder."""
    return make_plan(as_config(config, keys), dry=True, progress=False)


def make_plan(config: SweepConfig, *, dry: bool, progress: bool) -> Plan:
    store = Store(config.folder)
    known = earlier.models if (earlier := store.read_manifest()) else {}
    models = [
        Model(source) for source in find_sources(config, known if config.keep_deleted else {})
    ]
    corpora = find_corpora(config, store.cache)
    thresholds = [None if value == HALF else int(value) for value in config.thresholds]
    bar: dict[str, Any] = {"disable": None if progress else True, "leave": False}
    for model in tqdm(models, "checking", **bar):
        _inspect(model, known.get(model.source.name))
        try:
            if not model.fault:
                model.source = _with_layout(model.source, model.files)
                model.settings = resolve_settings(model.files.depth, thresholds, config.layers)
        except ValueError as error:
            raise ValueError(f"{model.source.name}: {error}") from None

    # A dry run need not read the weights of a checkpoint that has no results yet.
    unread = [m for m in models if not m.files.weights and not m.fault]
    unread = [m for m in unread if not dry or m.source.name in known]
    with ThreadPoolExecutor(_READERS) as pool:
        list(tqdm(pool.map(_read_weights, unread), "reading weights", len(unread), **bar))

    of_tokenizer = functools.cache(tokenizer_digest)
    of_words = functools.cache(lambda words: digest(words.vocabulary, words.split_punctuation))
    for model in models:
        source = model.source
        given = source.words and (of_words(source.words), source.heads, source.causal)
        tokenizer = source.tokenizer and of_tokenizer(source.tokenizer)
        options = _options(config) | ({} if source.dtype == "auto" else {"dtype": source.dtype})
        model.key = digest(MEANING, source.name, model.files.weights, given, tokenizer, options)
    unstaged = {corpus: table for corpus, table in corpora.items() if table is not None}
    return Plan(config, store, models, list(corpora), unstaged, known)


def _options(config: SweepConfig) -> dict[str, Any]:
    later = [name for name in _LATER_OPTIONS if getattr(config, name)]
    return {name: getattr(config, name) for name in (*_RESULT_OPTIONS, *later)}


def _inspect(model: Model, known: Known | None) -> None:
    source, place = model.source, model.source.place
    try:
        now = None if place.deleted else place.commit or stamp(place.files())
        if known and (not now or (known.stamp == now and known.bare == bool(source.words))):
            model.files = known
        elif now:
            model.files = source.inspect(now)
            model.files.weights = place.commit or ""
    except Exception as error:  # loaders raise almost anything on a damaged file
        model.fault = describe(error)


def _with_layout(source: Source, files: Known) -> Source:
    if not source.words:
        return source

    causal = files.causal if source.causal is None else source.causal
    if source.place.deleted:  # where the keys were never read, it was scored as bidirectional
        causal = bool(causal)
    return replace(source, causal=require_layout(source.heads, causal)[1])


def _read_weights(model: Model) -> None:
    try:
        model.files.weights = content_digest(model.source.place.files())
    except OSError as error:
        model.fault = describe(error)
