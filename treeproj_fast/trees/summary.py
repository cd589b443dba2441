"""Whether a model's projections are more tree-like than chance: each figure beside its rivals."""

import random
from collections.abc import Sequence
from typing import Protocol

from treeproj_fast.trees.baselines import BASELINES
from treeproj_fast.trees.pairing import check_trees
from treeproj_fast.trees.parseval import CONVENTIONS, Reference, bracket_terms
from treeproj_fast.trees.statistics import Bootstrap, Difference, Estimate, Terms, mean_terms
from treeproj_fast.trees.tables import aligned
from treeproj_fast.trees.tree import Tree

REPORTED_CONVENTIONS = ("t_parseval", "sentence")
"""Both, since a final full stop sinks the right-branching baseline under ``t_parseval``."""


class Scored(Protocol):
    """What a summary reads of a projection."""

    @property
    def tree(self) -> Tree: ...
    @property
    def score(self) -> float: ...
    @property
    def score_kind(self) -> str: ...


class Summary:
    """``t_score`` and, with gold trees, ``t_parseval`` and ``sentence`` F1, with 95% intervals.

    The systems are ``"model"``, ``"control"`` if given, and for bracket scores the baselines.
    ``add`` takes further sentences, and keeps nothing that grows with their number.
    """

    def __init__(
        self,
        projections: Sequence[Scored] = (),
        gold: Sequence[Tree] | None = None,
        control: Sequence[Scored] | None = None,
        *,
        seed: int = 0,
    ) -> None:
        self.systems: dict[str, list[str]] = {}
        """Each measure's systems, the model first."""
        self._score_kinds: set[str] = set()
        self._bootstrap = Bootstrap(seed)
        self._rngs = {name: random.Random(seed) for name in REPORTED_CONVENTIONS}
        self.add(projections, gold, control)

    @property
    def sentences(self) -> int:
        return self._bootstrap.sentences

    def add(
        self,
        projections: Sequence[Scored],
        gold: Sequence[Tree] | None = None,
        control: Sequence[Scored] | None = None,
    ) -> None:
        """The next sentences' projections, with their gold trees and the control's projections."""
        if not (projections or gold or control):
            return
        found = {"model": projections} | ({} if control is None else {"control": control})
        systems = {"t_score": list(found)}
        if gold is not None:
            systems |= {name: [*found, *BASELINES] for name in REPORTED_CONVENTIONS}
        if self.systems and systems != self.systems:
            raise ValueError("give gold trees, and a control, for all the sentences or for none")
        kinds = self._score_kinds | {each.score_kind for own in found.values() for each in own}
        if len(kinds) > 1:
            raise ValueError(f"a summary holds one kind of score, not {', '.join(sorted(kinds))}")
        if control is not None and len(control) != len(projections):
            raise ValueError(f"{len(projections)} projections, but {len(control)} of the control")
        trees = {system: [each.tree for each in own] for system, own in found.items()}
        for own in trees.values():
            check_trees(trees["model"] if gold is None else gold, own, self.sentences + 1)

        terms: dict[tuple[str, str], Terms] = {
            ("t_score", system): mean_terms([each.score for each in own])
            for system, own in found.items()
        }
        self._bootstrap.add(terms | ({} if gold is None else self._bracket_terms(gold, trees)))
        self.systems, self._score_kinds = systems, kinds

    def _bracket_terms(
        self, gold: Sequence[Tree], trees: dict[str, list[Tree]]
    ) -> dict[tuple[str, str], Terms]:
        terms: dict[tuple[str, str], Terms] = {}
        for name, rng in self._rngs.items():
            references = [Reference(tree, name) for tree in gold]
            counts = {s: list(map(Reference.counts, references, own)) for s, own in trees.items()}
            counts |= {k: [each.baseline_counts(k, rng) for each in references] for k in BASELINES}
            terms |= {(name, system): bracket_terms(rows, name) for system, rows in counts.items()}
        return terms

    def estimate(self, measure: str, system: str = "model") -> Estimate:
        """``"t_score"``, ``"t_parseval"`` or ``"sentence"``, with its 95% interval."""
        return self._bootstrap.estimate(self._figure(measure, system))

    def difference(self, measure: str, against: str = "control") -> Difference:
        """The model's figure less another system's, by a paired bootstrap."""
        rival = self._figure(measure, against)
        return self._bootstrap.difference(self._figure(measure, "model"), rival)

    def _figure(self, measure: str, system: str) -> tuple[str, str]:
        if system not in self.systems.get(measure, ()):
            held = "; ".join(f"{name} of {', '.join(own)}" for name, own in self.systems.items())
            raise ValueError(f"this summary has no {measure} of {system}, only: {held}")
        return measure, system

    def __repr__(self) -> str:
        lines = []
        for measure, (_, *rivals) in self.systems.items():
            if measure == "t_score":
                title, digits = f"t_score ({min(self._score_kinds)})", ".4g"
            else:
                title, digits = str(CONVENTIONS[measure]), ".2f"
            if not self._bootstrap.counted((measure, "model")):
                lines.append(f"{title}: no sentence has a bracket to score")
                continue
            lines.append(f"{title}: {self.estimate(measure):{digits}}")
            lines += aligned(
                [
                    f"  {rival}",
                    f"{self.estimate(measure, rival):{digits}}",
                    f"model - {rival}",
                    f"{self.difference(measure, rival):{digits}}",
                ]
                for rival in rivals
            )
        return "\n".join(lines) or "no sentences"
