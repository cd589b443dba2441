"""What a sweep is asked to do, from TOML or from Python, checked before anything else happens."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from treeproj_fast.projection.options import Options, require_choice
from treeproj_fast.trees import file_format, read_lines

HALF = "half"
"""The threshold that stands for half of each model's depth."""

_REQUIRED = ("models", "corpora", "thresholds", "out")

# Each type ends with what a message calls it. A list may be given as its one item.
_Text = Annotated[str, msgspec.Meta(min_length=1), "text in quotes"]
_Texts = Annotated[tuple[_Text, ...], "text in quotes"]
_MaybeText = Annotated[_Text | None, "text in quotes"]
_Flag = Annotated[bool, "true or false"]
_Count = Annotated[Annotated[int, msgspec.Meta(ge=1)] | None, "a whole number of at least 1"]
_ENTRIES = {"models": Annotated[tuple[_Text | dict[str, Any], ...], "text in quotes, or tables"]}


@dataclass(frozen=True)
class ModelEntry:
    """One of ``models``. The config's top level gives the default of each field but ``path``."""

    path: _Text
    revisions: _Texts = ()
    tokenizer: _MaybeText = None
    group: _MaybeText = None
    vocabulary: _MaybeText = None
    vocabulary_from: _Texts = ()
    split_punctuation: _Flag = True
    heads: _Count = None
    causal: Annotated[bool | None, "true or false"] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], "auto, float32, bfloat16 or float16"
    ] = "auto"
    device_map: _MaybeText = None


@dataclass(frozen=True)
class SweepConfig:
    """Build one with ``read`` or ``of``, which check it. Paths are relative to ``base``."""

    models: tuple[ModelEntry, ...]
    corpora: _Texts
    thresholds: Annotated[tuple[int | Literal["half"], ...], 'whole numbers or "half"']
    out: _Text
    layers: Annotated[tuple[int, ...], "whole numbers"] = (-1,)
    sample: _Count = None
    seed: Annotated[int, "a whole number"] = 0
    distance: _Text = "cosine"
    decoder: _Text = "greedy"
    score: _Text = "split"
    precision: _Text = "fp32"
    add_bos: _Flag = True
    context: Annotated[str, "text in quotes"] = ""
    chat: _Flag = False
    control: _Flag = False
    encoding: _Text = "utf-8"
    format: _MaybeText = None
    skip_bad: _Flag = False
    device: _MaybeText = None
    memory_budget: _Count = None
    shard_size: Annotated[int, msgspec.Meta(ge=1), "a whole number of at least 1"] = 2000
    keep_deleted: _Flag = True
    slurm: Annotated[dict[str, Any], "a table of submitit's parameters"] = field(
        default_factory=dict
    )
    base: Path = Path()

    @classmethod
    def read(cls, path: str | os.PathLike[str], **overrides: Any) -> "SweepConfig":
        try:
            lines = read_lines(path)
        except ValueError:
            raise ValueError(f"{path} is not UTF-8 text, which TOML must be") from None
        try:
            return cls.of(Path(path).parent, **tomllib.loads("\n".join(lines)) | overrides)
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}{_quoted(error, lines)}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def of(cls, base: str | os.PathLike[str] = ".", /, **keys: Any) -> "SweepConfig":
        """From the keys of a config file."""
        shared = {f.name: f.type for f in fields(ModelEntry) if f.name != "path"}
        types = {f.name: f.type for f in fields(cls) if f.name != "base"} | shared
        keys = _checked({k: v for k, v in keys.items() if v is not None}, types | _ENTRIES)
        if misplaced := [key for key in keys.get("slurm", ()) if key in types]:
            raise ValueError(f"{misplaced[0]} lies under [slurm]; move it above that line")
        if absent := [key for key in _REQUIRED if key not in keys]:
            raise ValueError(f"{absent[0]} is missing; every sweep needs {', '.join(_REQUIRED)}")
        defaults = {key: keys.pop(key) for key in shared if key in keys}
        models = tuple(_model_entry(entry, defaults) for entry in keys.pop("models"))
        return cls(models, **keys, base=Path(base).absolute())

    def __post_init__(self) -> None:
        Options(self.distance, self.decoder, self.score, self.seed)
        require_choice("precision", self.precision)
        file_format("", self.format)
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise ValueError(f"device must be cpu, cuda or cuda:N, not {self.device!r}")
        if self.device and any(model.device_map for model in self.models):
            raise ValueError("give device or device_map, not both")

    @property
    def folder(self) -> Path:
        return self.locate(self.out)

    def locate(self, path: str) -> Path:
        return self.base / os.path.expanduser(path)


ConfigLike = SweepConfig | str | os.PathLike[str] | None


def as_config(config: ConfigLike, keys: Mapping[str, Any]) -> SweepConfig:
    if isinstance(config, SweepConfig):
        if keys:
            raise ValueError("give a SweepConfig or keys, not both")
        return config
    return SweepConfig.of(**keys) if config is None else SweepConfig.read(config, **keys)


def _model_entry(entry: Any, defaults: dict[str, Any]) -> ModelEntry:
    table = entry if isinstance(entry, dict) else {"path": entry}
    table = _checked(table, {f.name: f.type for f in fields(ModelEntry)}, " in an entry of models")
    if "path" not in table:
        raise ValueError(f"an entry of models has no path: {entry!r}")
    model = ModelEntry(**defaults | table)
    if model.vocabulary and model.vocabulary_from:
        raise ValueError(f"{model.path} has both vocabulary and vocabulary_from; keep one")
    return model


def _checked(keys: Mapping[str, Any], types: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    checked = {}
    for key, value in keys.items():
        if key not in types:
            close = difflib.get_close_matches(key.lower(), types, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(types)}"
            raise ValueError(f"unknown key {key!r}{where}; {hint}")
        kind, *_, described = get_args(types[key])
        if get_origin(kind) is not tuple:
            plain = _plain(key, value)
        elif isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            plain = [_plain(key, value)]
        elif not (plain := [_plain(key, item) for item in value]):
            raise ValueError(f"{key} is empty")
        try:
            checked[key] = msgspec.convert(plain, types[key])
        except msgspec.ValidationError:
            raise ValueError(f"{key} takes {described}, not {value!r}") from None
    return checked


def _plain(key: str, value: Any) -> Any:
    """Python's paths and NumPy's integers as TOML would give them."""
    if isinstance(value, str | os.PathLike) and key != "context":  # that is read as it stands
        if min(text := os.fspath(value).strip(), default=" ") < " ":
            raise ValueError(
                f"{key} has a backslash that TOML read as an escape: {text!r}; write /"
            )
        return text
    return value if isinstance(value, int) or not hasattr(value, "__index__") else int(value)


def _quoted(error: Exception, lines: list[str]) -> str:
    found = re.search(r"at line (\d+)", str(error))
    line = lines[int(found[1]) - 1] if found else lines[-1]
    if "\\" in line:
        return f": {line.strip()} (write / in paths)"
    if re.search("[“”‘’\u00a0]", line):
        return f": {line.strip()} (use straight quotes and plain spaces)"
    return f": {line.strip()}"
