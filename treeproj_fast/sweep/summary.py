"""The stored tables' columns, and corpus scores with their intervals from the shards."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from treeproj_fast.sweep.corpora import Corpus, sentence_f1
from treeproj_fast.sweep.planning import Model, Plan
from treeproj_fast.sweep.selection import MEASURES
from treeproj_fast.sweep.store import Survey, at_setting
from treeproj_fast.sweep.tables import read_table, with_columns
from treeproj_fast.trees import BASELINES, Bootstrap, Reference, Tree, mean_terms
from treeproj_fast.trees.statistics import Terms

ENDS = ("", "_low", "_high")
BASELINE_PREFIXES = {"t_parseval": "baseline_", "sentence": "sentence_baseline_"}
_MODEL = [("model", pa.string()), ("run", pa.string()), ("step", pa.int64())]
_SETTING = [("corpus", pa.string()), ("threshold", pa.int32()), ("layer", pa.int32())]
_SENTENCE = [("index", pa.int64()), ("line", pa.int64())]
_COUNTS = ["matched", "gold_brackets", "test_brackets"]
SENTENCES = pa.schema(
    [
        *_MODEL,
        *_SETTING,
        *_SENTENCE,
        ("tree", pa.string()),
        ("score", pa.float64()),
        ("score_kind", pa.string()),
        *[(name, pa.int32()) for name in _COUNTS],
        ("sentence_f1", pa.float64()),
        ("control_tree", pa.string()),
        ("control_score", pa.float64()),
        ("control_matched", pa.int32()),
        ("control_sentence_f1", pa.float64()),
    ]
)
_READ = [name for name in SENTENCES.names[4:] if name not in ("control_tree", "score_kind")]
_FIGURES = [
    *MEASURES,
    *(prefix + kind for prefix in BASELINE_PREFIXES.values() for kind in BASELINES),
    *(f"control_{measure}" for measure in MEASURES),
]
SUMMARY = pa.schema(
    [
        *_MODEL,
        ("group", pa.string()),
        *_SETTING,
        ("sentences", pa.int64()),
        ("failed", pa.int64()),
        ("score_kind", pa.string()),
        *[(name + end, pa.float64()) for name in _FIGURES for end in ENDS],
        *[(f"{name}_gain{end}", pa.float64()) for name in MEASURES for end in (*ENDS, "_p")],
    ]
)
FAILURES = pa.schema(
    [("model", pa.string()), ("corpus", pa.string()), *_SENTENCE, ("cause", pa.string())]
)


def summarise(
    plan: Plan, survey: Survey, faults: dict[str, str]
) -> tuple[pa.Table, pa.Table, dict[str, dict[str, list[str]]]]:
    """The summary, the failures, and by model and corpus the shards that hold example charts.

    A checkpoint has rows only for the corpora and settings that it has finished.
    """
    summary, failures = [SUMMARY.empty_table()], [FAILURES.empty_table()]
    examples: dict[str, dict[str, list[str]]] = {}
    golds = {corpus: _Gold(corpus, plan.config.seed) for corpus in plan.corpora}
    for model in plan.models:
        name, unfinished = model.source.name, bool(model.fault)
        for corpus in () if model.fault else plan.corpora:
            keys = [model.shard_key(corpus, block) for block in corpus.blocks]
            missing = {setting for key in keys for setting in survey.missing.get(key, ())}
            unfinished |= bool(missing) and not model.source.place.deleted
            if not (settings := [each for each in model.settings if each not in missing]):
                continue
            table, failed = _gather(corpus, [survey.good[key] for key in keys])
            rows = _corpus_rows(plan, replace(model, settings=settings), golds[corpus], table)
            summary.append(pa.Table.from_pylist(list(rows), SUMMARY))
            if failed:
                records = [dict(zip(FAILURES.names, (name, corpus.name, *f))) for f in failed]
                failures.append(pa.Table.from_pylist(records, FAILURES))
            shards = survey.good[keys[corpus.example_block]]
            examples.setdefault(name, {})[corpus.name] = [path.name for path in shards]
        if unfinished:
            cause = model.fault or faults.get(name, "its shards did not reach the sweep's folder")
            failures.append(pa.Table.from_pylist([{"model": name, "cause": cause}], FAILURES))
    whole = [pa.concat_tables(tables).combine_chunks() for tables in (summary, failures)]
    return whole[0], whole[1], examples


def _gather(
    corpus: Corpus, shards: list[list[Path]]
) -> tuple[pa.Table, list[tuple[int, int, str]]]:
    """``shards`` has those of each block."""
    tables = []
    failed: dict[int, tuple[int, int, str]] = {}
    for block, paths in enumerate(shards):
        for path in paths:
            table, notes = read_table(path)
            if corpus.has_gold and "sentence_f1" not in table.column_names:
                table = _with_sentence_f1(table, corpus, block)
            tables.append(with_columns(table, SENTENCES).select(_READ).drop_columns("tree"))
            failed |= {index: (index, line, cause) for index, line, cause in notes["failures"]}
    return pa.concat_tables(tables).sort_by("index"), sorted(failed.values())


def _with_sentence_f1(table: pa.Table, corpus: Corpus, block: int) -> pa.Table:
    """For a shard of the first release, from its trees."""
    indices, _, trees = corpus.read(block)
    gold = dict(zip(indices, trees))
    values = [
        sentence_f1(Reference(gold[index], "sentence").counts(Tree.from_string(tree)))
        for index, tree in zip(table["index"].to_pylist(), table["tree"].to_pylist())
    ]
    return table.append_column("sentence_f1", pa.array(values, pa.float64()))


class _Gold:
    """A corpus's baselines. They are the same for all models that scored the same sentences."""

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self.corpus, self._seed = corpus, seed
        names = ["index", *BASELINES, *(f"sentence_{kind}" for kind in BASELINES)]
        self._staged = read_table(corpus.staged, names)[0].sort_by("index")
        self._latest: tuple[pa.ChunkedArray | None, dict[str, float]] = None, {}

    def baselines(self, part: pa.Table) -> dict[str, float]:
        if self.corpus.has_gold and not part["index"].equals(self._latest[0]):
            rows = self._staged.take(np.searchsorted(self._staged["index"], part["index"]))
            terms: dict[str, Terms] = {}
            for kind in BASELINES:
                found = _bracket_terms(part, rows[kind], rows[f"sentence_{kind}"])
                terms |= {BASELINE_PREFIXES[name] + kind: found[name] for name in found}
            bootstrap = Bootstrap(self._seed).add(terms)
            figures = {n + end: v for n in terms for end, v in zip(ENDS, bootstrap.estimate(n))}
            self._latest = part["index"], figures
        return self._latest[1]


def _corpus_rows(
    plan: Plan, model: Model, gold: _Gold, table: pa.Table
) -> Iterator[dict[str, Any]]:
    source, corpus = model.source, gold.corpus
    prefixes = ("", "control_") if plan.config.control else ("",)
    rows: list[dict[str, Any]] = []
    # By the number of sentences, since a bootstrap takes in many figures as cheaply as one.
    alike: dict[int, dict[tuple[int, str], Terms]] = {}
    for number, setting in enumerate(model.settings):
        part = table.filter(at_setting(table, setting))
        row = {"model": source.name, "run": source.run, "step": source.step, "group": source.group}
        row |= {"corpus": corpus.name, "score_kind": plan.config.score, **setting._asdict()}
        rows.append(row | {"sentences": len(part), "failed": corpus.sentences - len(part)})
        for prefix in prefixes if len(part) else ():
            found = {"t_score": mean_terms(part[f"{prefix}score"].to_numpy())}
            if corpus.has_gold:
                found |= _bracket_terms(
                    part, part[f"{prefix}matched"], part[f"{prefix}sentence_f1"]
                )
            alike.setdefault(len(part), {}).update({(number, prefix + n): found[n] for n in found})
            rows[-1] |= gold.baselines(part)
    for terms in alike.values():
        bootstrap = Bootstrap(plan.config.seed).add(terms)
        for number, name in terms:
            rows[number] |= zip((name + end for end in ENDS), bootstrap.estimate((number, name)))
            if (control := (number, f"control_{name}")) in terms:
                gain = bootstrap.difference((number, name), control)
                rows[number] |= zip((f"{name}_gain{end}" for end in (*ENDS, "_p")), gain)
    # An interval over fewer than two sentences is NaN, which is stored as no value.
    return (
        {name: None if value != value else value for name, value in row.items()} for row in rows
    )


def _bracket_terms(part: pa.Table, matched: Any, sentence: Any) -> dict[str, Terms]:
    brackets = part["gold_brackets"].to_numpy() + part["test_brackets"].to_numpy()
    f1 = sentence.to_numpy()
    pooled = 200.0 * matched.to_numpy(), brackets
    return {"t_parseval": pooled, "sentence": (np.nan_to_num(f1), ~np.isnan(f1))}
