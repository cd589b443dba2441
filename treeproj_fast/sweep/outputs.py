"""Reports and figures lie among a user's files, so only what we wrote is ever replaced."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from treeproj_fast.formats import DamagedError, Format, write_bytes
from treeproj_fast.sweep.digests import bytes_digest

_FIGURE = re.compile(r"(training|models|settings|chart|tree|accuracy)(-[a-z0-9-]+)?\.(svg|pdf|png)")
_MARKS = {
    "report.html": b"default-src 'none'; img-src data:; style-src 'unsafe-inline'",
    "correlations.csv": b'"accuracy","predictor","corpus","threshold","layer","checkpoints"',
    "results.json": b'"format": "treeproj_fast.study"',
}


class _Record(msgspec.Struct):
    files: dict[str, list[str]]
    """By name, the digests of what we wrote there: two, in case a kill came between."""


_RECORD = Format("treeproj_fast.outputs", 1, _Record)


class Outputs:
    def __init__(self, folder: Path) -> None:
        self.folder, self._record = folder, folder / ".outputs.json"

    def claim(self) -> None:
        """Start the record, before anything else makes the folder look like ours."""
        _RECORD.write(self._record, _Record(self._written()))

    def require_free(self, names: Iterable[str]) -> None:
        written = self._written()
        for name in names:
            if (path := self.folder / name).exists() and not _is_one_of(
                path, written.get(name, [])
            ):
                raise ValueError(
                    f"{path} was not written by treeproj, or has been edited, and would be "
                    "replaced; move or rename it"
                )

    def write(self, files: Mapping[str, bytes]) -> None:
        """All of them, or none if any would replace a user's file."""
        self.require_free(files)
        written = self._written()
        for name, data in files.items():
            now = [self.folder / name] if (self.folder / name).exists() else []
            written[name] = list(map(bytes_digest, [data, *map(Path.read_bytes, now)]))
        _RECORD.write(self._record, _Record(written))
        for name, data in files.items():
            write_bytes(self.folder / name, data)

    def move_to(self, folder: Path) -> bool:
        """Move there what we drew from a sweep, and say whether there was any."""
        written = self._written()
        written.pop("results.json", None)
        inside = (path for top in ("*", "figures/*") for path in self.folder.glob(top))
        names = {path: path.relative_to(self.folder).as_posix() for path in inside}
        ours = [p for p, name in names.items() if name in written and _is_one_of(p, written[name])]
        for path in ours:
            (folder / names[path]).parent.mkdir(parents=True, exist_ok=True)
            path.replace(folder / names[path])
        return bool(ours)

    def _written(self) -> dict[str, list[str]]:
        with suppress(FileNotFoundError, DamagedError):
            return _RECORD.read(self._record).files
        # The first release kept no record, so its files are known by their contents.
        held = [name for name in _MARKS if (self.folder / name).is_file()]
        names = [name for name in held if _MARKS[name] in (self.folder / name).read_bytes()[:400]]
        if "report.html" in names:
            figures = (path.name for path in self.folder.glob("figures/*"))
            names += [f"figures/{name}" for name in figures if _FIGURE.fullmatch(name)]
        if "results.json" in names or (self.folder / "sweep.json").exists():
            names += ["dynamics.png", "findings.png"]
        paths = {name: self.folder / name for name in names}
        return {n: [bytes_digest(path.read_bytes())] for n, path in paths.items() if path.is_file()}


def _is_one_of(path: Path, digests: list[str]) -> bool:
    return path.is_file() and bytes_digest(path.read_bytes()) in digests
