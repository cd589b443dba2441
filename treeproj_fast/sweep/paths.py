"""What the paths in a config stand for, and the runs and steps that they name."""

import glob
import os
import re
from pathlib import Path

from treeproj_fast.sweep.config import SweepConfig

STATE_DICT_SUFFIXES = (".pickle", ".pkl", ".pt", ".pth", ".bin", ".ckpt", ".safetensors")

_NUMBER = r"(?P<number>\d{1,15})(?P<thousands>k)?(?![a-z\d]|\.\d)"
_STEPS = [
    re.compile(rf"{label}{_NUMBER}", re.IGNORECASE)
    for label in (
        r"(?<![a-z])(?:global_?step|steps?|iter(?:ation)?)[-_=]?",
        r"(?<![a-z])(?:checkpoint|ckpt|chkpt)[-_=.]?",
        r"(?<![a-z])epoch[-_=]?",
        r"(?<![^/])(?:model[-_]|state[-_])?(?=\d+k?$)",
    )
]
_SEED = re.compile(r"(?<![a-z])(seed|run)([-_=]?)(\d+)", re.IGNORECASE)


def expand(config: SweepConfig, pattern: str) -> list[str]:
    """The names of what exists under a path or glob, as the config would spell them."""
    if config.locate(pattern).exists():
        found = [pattern]
    else:
        found = glob.glob(os.path.expanduser(pattern), root_dir=config.base, recursive=True)
    return sorted((Path(name).as_posix() for name in found), key=numeric_order)


def matches(pattern: str, name: str) -> bool:
    """Whether ``expand`` would give this name, if it existed."""
    whole = Path(os.path.expanduser(pattern)).as_posix()
    literal = name == Path(pattern).as_posix()
    return literal or bool(re.match(glob.translate(whole, recursive=True), name))


def is_glob(pattern: str) -> bool:
    return glob.escape(pattern) != pattern


def numeric_order(name: str) -> list[str | int]:
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def run_and_step(name: str) -> tuple[str, int | None]:
    """The last step that a name holds, and the name without it."""
    stem = name.removesuffix(next((s for s in STATE_DICT_SUFFIXES if name.endswith(s)), ""))
    for pattern in _STEPS:
        if matches := list(pattern.finditer(stem)):
            last = matches[-1]
            before, after = stem[: last.start()], stem[last.end() :]
            # What else the step's own file or folder name holds, such as a loss, varies with it.
            before = re.sub(r"(checkpoint|ckpt|epoch[-_=]?\d+)[-_]$", "", before)
            after = re.sub(r"^[^/]*?(loss|acc)[^/]*", "", after)
            run = before.rstrip("-_.@/") + after if before else after.lstrip("-_./")
            return run or ".", int(last["number"]) * (1000 if last["thousands"] else 1)
    return name, None


def group_of(run: str) -> str:
    """Runs that differ only in a seed's or run's number share a group."""
    return _SEED.sub(r"\1\2*", run)


def seed_of(run: str) -> int | None:
    found = _SEED.findall(run)
    return int(found[-1][2]) if found else None
