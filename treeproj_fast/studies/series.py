"""A series of checkpoints, named as a sweep names them."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treeproj_fast import kernels
from treeproj_fast.projection.projector import Projector
from treeproj_fast.studies.training import run_checkpoints
from treeproj_fast.sweep.config import SweepConfig
from treeproj_fast.sweep.sources import Source, find_sources

Name = str | os.PathLike[str]
Models = Name | Sequence[Name]
"""Hub names, checkpoint folders, training runs' folders or globs; or one sweep config."""


def sweep_config(models: Models, **keys: Any) -> SweepConfig:
    """A config for these models. ``keys`` override a config file's."""
    names = [models] if isinstance(models, str | os.PathLike) else list(models)
    # The models can be found without these three, which every config must have.
    keys = {"corpora": ["-"], "thresholds": [0], "out": "-"} | keys
    keys = {key: value for key, value in keys.items() if value is not None}
    if len(names) == 1 and Path(names[0]).suffix == ".toml":
        return SweepConfig.read(names[0], **keys)
    found: list[str] = []
    for name in names:
        steps = f"{glob.escape(os.fspath(name))}/step-*[0-9]"  # a glob, to match deleted ones too
        found.append(steps if run_checkpoints(Path(name)) else os.fspath(name))
    return SweepConfig.of(models=found, **keys)


def each_model(models: Models, device: str | None = None) -> Iterator[tuple[Source, Projector]]:
    config = sweep_config(models, device=device)
    for source in find_sources(config):
        loaded = source.load(kernels.resolve_device(config.device))
        yield source, Projector(*loaded, precision=config.precision, add_bos=config.add_bos)
