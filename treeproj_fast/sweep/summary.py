"""The stored tables' columns, and corpus scores with their intervals from the shards."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from treeproj_fast.sweep.corpora import Corpus
from treeproj_fast.sweep.planning import Model, Plan
from treeproj_fast.sweep.store import Survey, at_setting
from treeproj_fast.sweep.tables import read_table
from treeproj_fast.trees import BASELINES

RESAMPLES, CONFIDENCE = 1000, 95
_CELLS_AT_ONCE = 1 << 18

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
    ]
)
SUMMARY = pa.schema(
    [
        *_MODEL,
        ("group", pa.string()),
        *_SETTING,
        ("sentences", pa.int64()),
        ("failed", pa.int64()),
        ("score_kind", pa.string()),
        *[
            (measure + end, pa.float64())
            for measure in ("t_score", "t_parseval")
            for end in ("", "_low", "_high")
        ],
        *[(f"baseline_{kind}", pa.float64()) for kind in BASELINES],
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
    baselines = {
        corpus: read_table(corpus.staged, ["index", *BASELINES])[0].sort_by("index")
        for corpus in plan.corpora
    }
    for model in plan.models:
        name, unfinished = model.source.name, bool(model.fault)
        for corpus in () if model.fault else plan.corpora:
            keys = [model.shard_key(corpus, block) for block in corpus.blocks]
            missing = {setting for key in keys for setting in survey.missing.get(key, ())}
            unfinished |= bool(missing) and not model.source.place.deleted
            if not (settings := [each for each in model.settings if each not in missing]):
                continue
            table, failed = _gather([path for key in keys for path in survey.good[key]])
            rows = _corpus_rows(
                plan, replace(model, settings=settings), corpus, table, baselines[corpus]
            )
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


def _gather(shards: list[Path]) -> tuple[pa.Table, list[tuple[int, int, str]]]:
    tables = []
    failed: dict[int, tuple[int, int, str]] = {}
    for path in shards:
        table, notes = read_table(path, ["threshold", "layer", "index", "score", *_COUNTS])
        tables.append(table)
        failed |= {index: (index, line, cause) for index, line, cause in notes["failures"]}
    return pa.concat_tables(tables).sort_by("index"), sorted(failed.values())


def _corpus_rows(
    plan: Plan, model: Model, corpus: Corpus, table: pa.Table, baselines: pa.Table
) -> Iterator[dict[str, Any]]:
    source = model.source
    rows: dict[int, list[tuple[dict[str, Any], np.ndarray]]] = {}
    ordered = []
    for setting in model.settings:
        part = table.filter(at_setting(table, setting))
        row = {"model": source.name, "run": source.run, "step": source.step, "group": source.group}
        row |= {"corpus": corpus.name, "score_kind": plan.config.score, **setting._asdict()}
        row |= {"sentences": len(part), "failed": corpus.sentences - len(part)}
        ordered.append(row)
        if not len(part):
            continue
        # Both measures are ratios of sums over sentences.
        terms = [part["score"].to_numpy(), np.ones(len(part))]
        if corpus.has_gold:
            matched, gold, test = (part[name].to_numpy() for name in _COUNTS)
            terms += [200.0 * matched, gold + test]
            at = np.searchsorted(baselines["index"].to_numpy(), part["index"].to_numpy())
            for kind in BASELINES:
                found = 200.0 * baselines[kind].to_numpy()[at].sum()
                row[f"baseline_{kind}"] = found / max(terms[-1].sum(), 1)
        rows.setdefault(len(part), []).append((row, np.stack(terms, 1)))
    for alike in rows.values():
        _add_measures(alike, plan.config.seed)
    return iter(ordered)


def _add_measures(rows: list[tuple[dict[str, Any], np.ndarray]], seed: int) -> None:
    """Percentile bootstrap over sentences. Settings and checkpoints get the same resamples."""
    terms = np.concatenate([terms for _, terms in rows], 1)
    size = max(_CELLS_AT_ONCE // len(terms), 1)
    resampled = [
        _resamples(len(terms), seed, first, min(size, RESAMPLES - first)) @ terms
        for first in range(0, RESAMPLES, size)
    ]
    sums = np.vstack([terms.sum(0), *resampled])
    ratios = sums[:, ::2] / np.maximum(sums[:, 1::2], 1)
    low, high = np.percentile(ratios[1:], [50 - CONFIDENCE / 2, 50 + CONFIDENCE / 2], axis=0)
    found = zip(ratios[0], low, high)
    for row, own in rows:
        for measure in ("t_score", "t_parseval")[: own.shape[1] // 2]:
            row |= zip((measure, f"{measure}_low", f"{measure}_high"), next(found))


@functools.lru_cache(maxsize=32)
def _resamples(sentences: int, seed: int, first: int, count: int) -> np.ndarray:
    """``[count, sentences]``: how often each resample draws each sentence."""
    draws = np.random.default_rng([seed % 2**64, first]).integers(
        sentences, size=(count, sentences)
    )
    draws += np.arange(count)[:, None] * sentences
    return np.bincount(draws.ravel(), minlength=draws.size).astype(np.uint8).reshape(draws.shape)
