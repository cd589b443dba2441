"""A sweep's folder: its lock, its manifest, and which shards in it are still good.

A shard holds one checkpoint's results on one block of a corpus, at one or more settings. Its name
is a digest of all that those results depend on, then a digest of the settings.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import msgspec
import numpy as np
import pyarrow as pa

from treeproj_fast.formats import DRAFTS, DamagedError, Format, locked, write_bytes
from treeproj_fast.projection.options import Setting
from treeproj_fast.sweep.digests import DIGEST_LENGTH, content_digest, digest
from treeproj_fast.sweep.outputs import Outputs
from treeproj_fast.sweep.tables import Notes, as_csv, read_notes, read_table, write_table

_SHARD_NAME = re.compile(rf"([0-9a-f]{{{DIGEST_LENGTH}}})-[0-9a-f]{{8}}\.parquet")

type Wanted = Mapping[str, Collection[Setting]]


class Known(msgspec.Struct):
    """What a sweep has learnt from a model's files, which holds while ``stamp`` does."""

    stamp: str
    depth: int
    weights: str = ""
    """A digest of the files' bytes, or the hub's commit."""
    bare: bool = False
    causal: bool | None = None
    """What a bare state dict's keys say."""


class Manifest(msgspec.Struct):
    options: dict[str, Any]
    corpora: dict[str, int]
    models: dict[str, Known]


_MANIFEST = Format("treeproj_fast.sweep", 1, Manifest)


@dataclass
class Survey:
    good: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    stale: list[Path] = field(default_factory=list)
    reusable: list[tuple[str, str, list[Setting]]] = field(default_factory=list)
    """The key, the file's name and the wanted settings of shards that are or will be set aside."""
    missing: dict[str, list[Setting]] = field(default_factory=dict)
    damaged: list[Path] = field(default_factory=list)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = folder / "sweep.json"
        self.sentences = folder / "sentences"
        self.aside = folder / "set-aside"
        self.cache = folder / "cache"
        self.summary = folder / "summary.parquet"
        self.failures = folder / "failures.parquet"
        self.outputs = Outputs(folder)
        self.notices: list[str] = []
        """What was done here that the user should hear of."""

    @property
    def tables(self) -> list[Path]:
        names = self.summary, self.failures
        return [*names, *(name.with_suffix(".csv") for name in names)]

    def read_manifest(self) -> Manifest | None:
        """None for a folder that a sweep may start in."""
        ours = self.sentences, self.aside, self.cache, *self.tables
        taken = [path for path in ours if path.exists()]  # first: a rival writes the manifest first
        try:
            return _MANIFEST.read(self.manifest)
        except (FileNotFoundError, DamagedError) as error:
            if _shards(self.sentences):
                return self._recovered_manifest()
            if isinstance(error, DamagedError):
                raise ValueError(
                    f"{self.manifest} is not a sweep's manifest; choose another out"
                ) from None
        if taken:
            raise ValueError(f"{taken[0]} exists and is not a sweep's; choose another out")
        return None

    def _recovered_manifest(self) -> Manifest:
        self.notices.append(f"{self.manifest} was damaged or missing, and is written again")
        with suppress(FileNotFoundError, DamagedError):
            return Manifest(
                {},
                {},
                msgspec.convert(read_notes(self.summary).get("models", {}), dict[str, Known]),
            )
        return Manifest({}, {}, {})

    @contextmanager
    def claimed(self, manifest: Manifest) -> Iterator[None]:
        with locked(self.folder / ".sweep.lock", f"another sweep is running in {self.folder}"):
            self.outputs.claim()
            _MANIFEST.write(self.manifest, manifest, indent=1)
            for folder in self.sentences, self.cache, self.folder:
                folder.mkdir(exist_ok=True)
                for draft in filter(Path.is_file, folder.glob(DRAFTS)):
                    draft.unlink(missing_ok=True)
            yield

    def shard(self, key: str, settings: Collection[Setting]) -> Path:
        return self.sentences / f"{key}-{digest(sorted(settings))[:8]}.parquet"

    def survey(self, wanted: Wanted) -> Survey:
        """Changes nothing. No two ``good`` shards hold the same row."""
        survey, present, aside = Survey(), _shards(self.sentences), _shards(self.aside)
        for key, settings in wanted.items():
            lacking, spare = set(settings), aside.get(key, [])
            for path in present.pop(key, []):
                if (held := _settings_of(path)) and held <= lacking:
                    survey.good[key].append(path)
                    lacking -= held
                else:
                    survey.stale.append(path)
                    survey.damaged += [] if held else [path]
                    spare = [path, *(other for other in spare if other.name != path.name)]
            for path in spare:
                if lacking and (common := lacking & _settings_of(path)):
                    survey.reusable.append((key, path.name, sorted(common)))
                    lacking -= common
            if lacking:
                survey.missing[key] = [setting for setting in settings if setting in lacking]
        survey.stale += [path for paths in present.values() for path in paths]
        return survey

    def tidy(self, wanted: Wanted) -> Survey:
        """Leave in ``sentences`` just the wanted rows. Other shards are set aside, not deleted."""
        survey = self.survey(wanted)
        if survey.stale:
            self._withdraw()
            self.aside.mkdir(exist_ok=True)
        self.notices += [f"{path} was damaged, and is set aside" for path in survey.damaged]
        for path in survey.stale:
            path.replace(self.aside / path.name)
        for key, name, settings in survey.reusable:
            target = self.shard(key, settings)
            if target.name == name:
                (self.aside / name).replace(target)
            else:
                table, notes = read_table(self.aside / name)
                kept = np.any([at_setting(table, setting) for setting in settings], axis=0)
                notes["settings"] = settings
                write_table(target, table.filter(kept), **notes)
            survey.good[key].append(target)
        return survey

    def finish(self, summary: pa.Table, failures: pa.Table, /, **notes: Unpack[Notes]) -> None:
        """Write the tables. A report of other results goes first, lest it look current."""
        texts = {self.summary: as_csv(summary), self.failures: as_csv(failures)}
        if texts != {path: _csv_of(path) for path in texts}:
            self._withdraw()
        self._keep_edits()
        write_table(self.failures, failures)
        write_table(self.summary, summary, **notes)
        for path, text in texts.items():
            write_bytes(path.with_suffix(".csv"), text)

    def _withdraw(self) -> None:
        if self.outputs.move_to(self.aside / "report"):
            self.notices.append(
                f"the report is out of date, and has moved to {self.aside / 'report'}"
            )
        self._keep_edits()
        for table in reversed(self.tables):
            table.unlink(missing_ok=True)

    def _keep_edits(self) -> None:
        for table in self.summary, self.failures:
            path = table.with_suffix(".csv")
            if path.exists() and path.read_bytes() != _csv_of(table):
                kept = path.replace(path.with_stem(f"{path.stem}-{content_digest([path])[:8]}"))
                self.notices.append(
                    f"{path} differed from {table.name}, and is kept as {kept.name}"
                )


def _csv_of(path: Path) -> bytes | None:
    with suppress(FileNotFoundError, DamagedError):
        return as_csv(read_table(path)[0])
    return None


def at_setting(table: pa.Table, setting: Setting) -> np.ndarray:
    thresholds, layers = table["threshold"].to_numpy(), table["layer"].to_numpy()
    return (thresholds == setting.threshold) & (layers == setting.layer)


def _shards(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in sorted(folder.glob("*.parquet")):
        if name := _SHARD_NAME.fullmatch(path.name):
            found[name[1]].append(path)
    return found


def _settings_of(path: Path) -> set[Setting]:
    """None of them, if the file is damaged."""
    try:
        return {Setting(*pair) for pair in read_notes(path)["settings"]}
    except DamagedError:
        return set()
