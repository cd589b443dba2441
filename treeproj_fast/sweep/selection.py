"""How well each measure predicts an accuracy, and which checkpoint each would choose."""

__lazy_modules__ = ["scipy.stats"]

from collections import defaultdict
from typing import Any, NamedTuple

from scipy.stats import spearmanr

MEASURES = ("t_score", "t_parseval", "sentence")


class Correlation(NamedTuple):
    """``predictor`` is a tree measure at a corpus and setting, or another accuracy."""

    accuracy: str
    predictor: str
    corpus: str | None
    threshold: int | None
    layer: int | None
    checkpoints: int
    spearman: float | None
    """None with under three checkpoints, or where either side is constant."""
    p_value: float | None
    chosen: str
    """The checkpoint that the predictor ranks highest."""
    chosen_accuracy: float
    best_accuracy: float


def correlations(
    summary: list[dict[str, Any]], accuracies: dict[str, dict[str, float]]
) -> list[Correlation]:
    """Across all runs and steps. For each accuracy, the best predictors come first."""
    predictors: dict[tuple[Any, ...], dict[str, float]] = defaultdict(dict)
    for row in summary:
        for measure in MEASURES:
            if row[measure] is not None:
                key = measure, row["corpus"], row["threshold"], row["layer"]
                predictors[key][row["model"]] = row[measure]
    predictors |= {(name, None, None, None): values for name, values in accuracies.items()}
    ranked = []
    for name, target in accuracies.items():
        found = []
        for key, values in predictors.items():
            if values is target or not (models := [m for m in values if m in target]):
                continue
            x, y = [values[m] for m in models], [target[m] for m in models]
            defined = len(models) > 2 and len(set(x)) > 1 and len(set(y)) > 1
            rho, p = map(float, spearmanr(x, y)) if defined else (None, None)
            chosen = max(models, key=values.__getitem__)
            cells = name, *key, len(models), rho, p, chosen, target[chosen], max(y)
            found.append(Correlation._make(cells))
        ranked += sorted(found, key=lambda c: 2 if c.spearman is None else -c.spearman)
    return ranked
