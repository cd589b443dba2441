"""Files of tagged sentences, and ``treeproj eval --tags``."""

__lazy_modules__ = ["numpy"]

from collections.abc import Sequence
from typing import Any

import numpy as np

from treeproj_fast.trees import (
    Bootstrap,
    Sentence,
    Tree,
    file_format,
    located,
    read_conllu,
    read_sentences,
)
from treeproj_fast.trees.pairing import check_files
from treeproj_fast.trees.recall import Recall, breakdown
from treeproj_fast.trees.source import Skip, source_name
from treeproj_fast.trees.statistics import Terms

_COLUMNS = ("upos", "xpos")


def checked_column(column: str) -> str:
    if column.lower() not in _COLUMNS:
        raise ValueError(f"--column must be upos or xpos, not {column!r}")
    return column.lower()


def read_tagged(
    path: str, encoding: str, format: str | None, column: str, on_skip: Skip, on_bad: Skip
) -> list[Sentence]:
    """Each has a tree with tags."""
    kind = file_format(path, format)
    if kind == "trees":
        tagged = read_sentences(path, encoding, format=kind, on_skip=on_skip, on_bad=on_bad)
        for _, line, tree in tagged:
            if tree is None or tree.tags is None:
                raise ValueError(located(path, line, "the tree has no tags"))
    elif kind == "conllu":
        tagged = []
        for sentence in read_conllu(path, encoding, on_bad):
            tags, words = tuple(tag.strip() for tag in sentence.column(column)), sentence.words
            for row, tag in zip(sentence.word_rows, tags):
                if tag in ("_", ""):
                    line = sentence.line + row - sentence.word_rows[0]
                    fault = f"the {column.upper()} column has no tag; --column chooses the column"
                    raise ValueError(located(path, line, fault))
            tagged.append(Sentence(words, sentence.line, Tree.unchecked(words, (), tags)))
    else:
        raise ValueError(f"{path} would be read as plain text, which has no tags; pass --format")
    if not tagged:
        raise ValueError(f"{source_name(path)} holds no sentence")
    return tagged


def tags_of(sentences: Sequence[Sentence]) -> list[tuple[str, ...]]:
    return [sentence.tree.tags for sentence in sentences if sentence.tree and sentence.tree.tags]


def tagging_report(
    files: Sequence[Sequence[Sentence]], paths: Sequence[str], by_label: bool, seed: int
) -> tuple[dict[str, Any], list[str], dict[str, Recall]]:
    """The first file is gold. Gives a JSON record, lines of text and each tag's recall."""
    for sentences, path in zip(files[1:], paths[1:]):
        check_files(files[0], sentences, paths[0], path)
    gold, *tested = map(tags_of, files)
    recalled = [
        [[((a, at, at), a == b) for at, (a, b) in enumerate(zip(*pair))] for pair in zip(gold, own)]
        for own in tested
    ]
    lengths, figures = np.array(list(map(len, gold))), dict[tuple[int, str], Terms]()
    for system, own in enumerate(recalled):
        right = np.array([sum(found for _, found in sentence) for sentence in own])
        figures[system, "accuracy"] = 100 * right, lengths
        figures[system, "sentence_accuracy"] = 100 * (right == lengths), np.ones(len(gold))
    bootstrap = Bootstrap(seed).add(figures)
    record: dict[str, Any] = {"sentences": len(gold), "words": int(lengths.sum())}
    lines = [f"{len(gold)} sentences, {lengths.sum()} words; 95% intervals in brackets"]
    for name in ("accuracy", "sentence_accuracy"):
        figure = bootstrap.estimate((0, name))
        record[name] = figure.value
        record.setdefault("intervals", {})[name] = figure[1:]
        lines.append(f"{name.replace('_', ' ')} {figure:.2f}")
        if len(tested) > 1:
            rival, gap = bootstrap.estimate((1, name)), bootstrap.difference((0, name), (1, name))
            record.setdefault("against", {})[name] = {"against": rival, "difference": gap}
            lines[-1] += f"; against {rival:.2f}; test - against {gap:.2f}"
    by_tag = breakdown(*recalled, labelled=True, seed=seed).by_label if by_label else {}
    return record, lines, by_tag
