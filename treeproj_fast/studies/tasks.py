"""The paper's three data sets, read from a folder. Imports no torch."""

import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from treeproj_fast.formats import write_bytes
from treeproj_fast.studies import pcfgset
from treeproj_fast.trees import MAX_WORDS, Tree, located, read_lines, read_trees
from treeproj_fast.trees.spans import kept_brackets

Words = tuple[str, ...]

MAX_TARGET = 1000


class Example(NamedTuple):
    source: Words
    target: Words


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Example]
    val: list[Example]
    """Held out, in domain."""
    gen: list[Example]
    """The generalisation split."""
    trees: list[Tree]
    """Gold trees of in-domain sentences."""
    other: tuple[Example, ...] = ()
    """Splits that only add to the vocabularies."""

    def __post_init__(self) -> None:
        for split in ("train", "val", "gen", "trees"):
            if not getattr(self, split):
                raise ValueError(f"{self.name}: {split} is empty")
        for source, target in self.examples:
            if not 0 < len(source) <= MAX_WORDS or len(target) > MAX_TARGET:
                raise ValueError(
                    f"{self.name}: a source has 1 to {MAX_WORDS} words and a target at most "
                    f"{MAX_TARGET}, unlike the example {' '.join(source[:8])!r}"
                )

    @property
    def examples(self) -> list[Example]:
        return [*self.train, *self.val, *self.gen, *self.other]


def load_task(name: str, data: str | Path) -> Task:
    """``cogs``, ``m-pcfgset`` or ``geoquery``, from the folder of that name under ``data``."""
    if name not in _READERS:
        raise ValueError(f"unknown data set {name!r}; choose from {', '.join(_READERS)}")
    return _READERS[name](Path(data) / name)


def write_task(task: Task, out: str | Path) -> None:
    """Write ``train.tsv``, ``val.tsv``, ``gen.tsv`` and ``gold.trees``, over no other file."""
    texts = {Path(out, "gold.trees"): "".join(f"{tree}\n" for tree in task.trees)}
    for name, split in (("train", task.train), ("val", task.val), ("gen", task.gen)):
        lines = (f"{' '.join(source)}\t{' '.join(target)}\n" for source, target in split)
        texts[Path(out, f"{name}.tsv")] = "".join(lines)
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise ValueError(f"{path} exists and holds something else; choose another folder")
    for path, text in texts.items():
        write_bytes(path, text.encode())


def _file(folder: Path, name: str) -> Path:
    packed = folder / f"{name}.gz"
    return packed if packed.exists() and not (folder / name).exists() else folder / name


def _rows(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())


def _cogs(folder: Path) -> Task:
    train, val, gen, test = (
        _tab_separated(_file(folder, f"{split}.tsv")) for split in ("train", "dev", "gen", "test")
    )
    return Task("cogs", train, val, gen, read_trees(_file(folder, "dev.trees")), tuple(test))


def _tab_separated(path: Path) -> list[Example]:
    examples = []
    for number, line in _rows(path):
        columns = [tuple(column.split()) for column in line.split("\t")]
        if len(columns) < 2 or not all(columns[:2]):
            raise ValueError(located(path, number, "expected a sentence, a tab and its meaning"))
        examples.append(Example(*columns[:2]))
    return examples


def _pcfgset(folder: Path) -> Task:
    val, gen = _parallel(folder, "val"), _parallel(folder, "gen")
    if _file(folder, "train.src").exists():
        train = _parallel(folder, "train")
    else:
        like, excluded = [e.source for e in val], [e.source for e in gen]
        train = [Example(*pair) for pair in pcfgset.generate(pcfgset.TRAINING_SIZE, like, excluded)]
    return Task("m-pcfgset", train, val, gen, [pcfgset.derivation(e.source) for e in val])


def _parallel(folder: Path, split: str) -> list[Example]:
    paths = [_file(folder, f"{split}.{side}") for side in ("src", "tgt")]
    sources, targets = ([tuple(line.split()) for _, line in _rows(path)] for path in paths)
    if len(sources) != len(targets) or not sources:
        raise ValueError(f"{paths[0]} has {len(sources)} lines and {paths[1]} has {len(targets)}")
    return list(map(Example, sources, targets))


def _geoquery(folder: Path) -> Task:
    """Names stay as the file's variables (``state_name0``), in questions, SQL and trees."""
    path = _file(folder, "geography.json")
    by_words = {
        tuple(word.lower() for word in tree.words): tree
        for tree in read_trees(_file(folder, "geo880.trees"))
    }
    splits: dict[str, list[Example]] = {"train": [], "dev": [], "test": []}
    trees: dict[Words, Tree] = {}
    try:
        for query in json.loads("\n".join(read_lines(path))):
            sql = tuple(re.findall(r"\.\w+|[^\s.]+", query["sql"][0]))
            for question in query["sentences"]:
                words = tuple(question["text"].split())
                splits[query["query-split"]].append(Example(words, sql))
                filled = [question["variables"].get(word, word).lower().split() for word in words]
                tree = by_words.get(tuple(word for name in filled for word in name))
                if tree is not None and query["query-split"] == "train":
                    kept = [at == 0 for name in filled for at in range(len(name))]
                    trees.setdefault(words, Tree(words, kept_brackets(tree.brackets, kept)))
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not text2sql-data's geography.json ({error!r})") from None
    train = splits["train"]
    random.Random(0).shuffle(train)
    held = len(train) // 5
    gold = list(trees.values())
    return Task("geoquery", train[held:], train[:held], splits["test"], gold, tuple(splits["dev"]))


_READERS: dict[str, Callable[[Path], Task]] = {
    "cogs": _cogs,
    "m-pcfgset": _pcfgset,
    "geoquery": _geoquery,
}
DATASETS = tuple(_READERS)
