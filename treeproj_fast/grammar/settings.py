"""What to train, and how. Imports no torch, so that the command line can check it at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

MAX_COMPONENTS, MAX_FULL_DIMENSIONS = 64, 16
TAG_THRESHOLD = 0.004

type Task = Literal["grammar", "tagger"]
type Covariance = Literal["spherical", "diagonal", "full"]


class Model(NamedTuple):
    """A kind of grammar. Code is named as ``pkgutil.resolve_name`` reads it."""

    grammar: str | None  # (pcfg, vocabulary, settings) -> a member of a parser
    tagger: str | None  # (transitions, vocabulary, settings) -> a member of a tagger
    parser_defaults: Mapping[str, Any] = {}
    fixed: Mapping[str, int] = {}  # settings that are not the user's to choose
    generative: bool = False  # trained by EM
    covariance: Covariance = "spherical"
    parser_class: str = "treeproj_fast.grammar.parser.grammar:Grammar"


_GM_LVEG = Model(
    "treeproj_fast.grammar.weights.gaussians:MixtureGrammar.near",
    "treeproj_fast.grammar.weights.gaussians:MixtureChain",
    parser_defaults={"span_model": True, "components": "auto"},
)
_LVG = Model(
    "treeproj_fast.grammar.weights.subtypes:SubtypeGrammar",
    "treeproj_fast.grammar.weights.subtypes:SubtypeChain",
    parser_defaults={"span_model": True},
)
_COUNTED = _LVG._replace(
    generative=True, parser_defaults={}, fixed={"subtypes": 1, "members": 1, "epochs": 1}
)

MODELS = {
    "gm-lveg-s": _GM_LVEG,
    "gm-lveg-d": _GM_LVEG._replace(covariance="diagonal"),
    "gm-lveg-f": _GM_LVEG._replace(
        covariance="full", parser_defaults={**_GM_LVEG.parser_defaults, "dimensions": 8}
    ),
    "lvg-g": _LVG._replace(generative=True),
    "lvg-d": _LVG,
    "pcfg": _COUNTED._replace(tagger=None),
    "hmm": _COUNTED._replace(grammar=None),
    "cvg": Model(
        "treeproj_fast.grammar.parser.cvg:Reranker",
        None,
        parser_defaults={"dimensions": 25},
        parser_class="treeproj_fast.grammar.parser.cvg:Cvg",
    ),
}
_DEFAULTS: dict[Task, dict[str, float]] = {
    "grammar": {"components": 8, "dimensions": 12, "embedding": 64, "threshold": 1e-4},
    "tagger": {"components": 4, "dimensions": 4, "embedding": 32, "threshold": 1e-3},
}


def models_for(task: Task) -> list[str]:
    return [name for name, model in MODELS.items() if getattr(model, task)]


@dataclass(frozen=True)
class Settings:
    """``None`` is the default for the model and the task; docs/grammars.md lists those."""

    model: str = "gm-lveg-s"
    members: int | None = None
    components: int | Literal["auto"] | None = None
    lexical_components: int = 1
    dimensions: int | None = None
    subtypes: int = 16
    epochs: int | None = None
    batch: int | None = None
    rate: float = 1.0
    decay: float = 1.0
    threshold: float | None = None
    seed: int = 0
    embedding: int | None = None
    encoder: str | None = None
    freeze: bool = False
    precision: str = "bf16"
    span_model: bool | None = None
    pcfg_weight: float | None = None

    def __post_init__(self) -> None:
        if self.components != "auto":
            if isinstance(self.components, str):
                raise ValueError(f"components must be a number or auto, not {self.components!r}")
            _require("components", self.components, 1, MAX_COMPONENTS)
        for name in ("lexical_components", "subtypes", "members"):
            _require(name, getattr(self, name), 1, MAX_COMPONENTS)
        for name in ("dimensions", "embedding"):
            _require(name, getattr(self, name), 1, 256)
        for name in ("epochs", "batch"):
            _require(name, getattr(self, name), 1, math.inf)
        _require("rate", self.rate, 1e-6, 100)
        _require("decay", self.decay, 0, 100)
        _require("threshold", self.threshold, 0, 0.5)
        _require("pcfg_weight", self.pcfg_weight, 0, 1)
        _require("seed", self.seed, 0, 2**32 - 1)
        require_precision(self.precision)
        if self.freeze and not self.encoder:
            raise ValueError("freeze keeps an encoder fixed, and none was named")

    @property
    def kind(self) -> Model:
        return MODELS[self.model]

    def completed(self, task: Task, sentences: int = 0) -> "Settings":
        """These settings with a default for whatever was left open."""
        if self.model not in (names := models_for(task)):
            raise ValueError(f"unknown model {self.model!r}; choose from {', '.join(names)}")
        batch = min(32, max(4, round(sentences / 200)))  # about 200 updates an epoch, if efficient
        defaults: dict[str, Any] = {"members": 1, "epochs": 6, "batch": batch, **_DEFAULTS[task]}
        defaults["span_model"] = False
        defaults |= self.kind.parser_defaults if task == "grammar" else {}
        if self.kind.covariance == "full":
            _require("dimensions, with full covariances,", self.dimensions, 1, MAX_FULL_DIMENSIONS)
        if self.components == "auto" and (
            task == "tagger" or self.kind.grammar != _GM_LVEG.grammar
        ):
            raise ValueError("components can be auto only for a GM-LVeG parser")
        is_reranker = self.kind.parser_class != Model._field_defaults["parser_class"]
        if self.encoder:
            if self.kind.generative or is_reranker:
                raise ValueError(f"{self.model} cannot take an encoder; gm-lveg-s and lvg-d can")
            defaults |= {"epochs": 4 if self.freeze else 3, "span_model": False}
            defaults["components"] = _DEFAULTS[task]["components"]
        if self.span_model and not defaults["span_model"]:
            raise ValueError("a span model is for a GM-LVeG or LVG parser that has no encoder")
        can_lean = task == "grammar" and not (self.kind.generative or is_reranker)
        if self.pcfg_weight and not can_lean:
            raise ValueError("pcfg_weight is for a GM-LVeG or lvg-d parser")
        # Nothing else would keep exact parsing from the trees that pruning hid in training.
        defaults["pcfg_weight"] = 0.2 * (can_lean and self.span_model is False and not self.encoder)
        chosen = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **{**chosen, **self.kind.fixed})

    def as_in_version_1(self) -> "Settings":
        """With the parser's defaults of the release whose checkpoints have version 1."""
        members = 3 if self.model.startswith("gm-lveg") and not self.encoder else None
        return replace(
            self,
            members=self.members or members,
            components=self.components or 8,
            span_model=bool(self.span_model),
            pcfg_weight=self.pcfg_weight or 0.0,
        )


@dataclass(frozen=True)
class Pruning:
    """Which trees a parser looks at. docs/grammars.md explains each field."""

    threshold: float = 1e-4
    k_best: int | None = None
    components: float = 0.0
    limit: int | None = 300

    def __post_init__(self) -> None:
        _require("threshold", self.threshold, 0, 1)
        _require("k_best", self.k_best, 1, 100_000)
        _require("limit", self.limit, 1, 1 << 20)
        _require("the component cutoff", self.components, 0, 1)

    @property
    def anchors_a_word(self) -> int | None:
        """``limit`` is for the default threshold, and grows as a forest does under a lower one."""
        if self.limit is None or not self.threshold:
            return None
        return round(min(self.limit * max(Pruning.threshold / self.threshold, 1) ** 0.5, 1 << 20))


def require_precision(precision: str) -> None:
    if precision not in ("fp32", "bf16"):
        raise ValueError(f"precision must be fp32 or bf16, not {precision!r}")


def _require(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {limits}, not {value}")
