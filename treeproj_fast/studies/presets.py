"""The sizes at which the experiments run. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Any

from treeproj_fast.projection.options import require_choice

OBJECTIVES = ("seq2seq", "masked")


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < float("inf"):
            raise ValueError(f"{name} must be positive, not {value}")


@dataclass(frozen=True)
class Recipe:
    """A transformer's size and how it is trained. The default sizes are the paper's on COGS."""

    objective: str = "seq2seq"
    depth: int = 2
    decoder_depth: int = 2
    width: int = 512
    heads: int = 8
    hidden: int = 2048
    dropout: float = 0.1
    steps: int = 100_000
    every: int = 1000
    """Steps between checkpoints."""
    batch: int = 32
    rate: float = 1e-4
    warmup: int = 5000
    """The rate rises over these steps, and then falls linearly to 0 at the end."""
    evaluated: int = 25_000
    """At most this many examples of a split give its accuracy."""
    precision: str = "fp32"
    """With "bf16" the training passes run under autocast. Weights and accuracies stay float32."""
    seed: int = 0
    drop_inputs: bool = False
    """Apply dropout to the embeddings too, as the authors' code does."""
    pooled: int = 16
    """Examples are sorted by length within this many batches, which leaves little padding.
    With 1 a batch is a random sample, as in the authors' code."""
    tree_loss: float = 0.0
    """The weight of ``Projector.loss`` on each batch's sources, at half the encoder's depth."""

    def __post_init__(self) -> None:
        if self.objective not in OBJECTIVES:
            raise ValueError(f"objective must be seq2seq or masked, not {self.objective!r}")
        require_choice("precision", self.precision)
        others = ("objective", "dropout", "warmup", "precision", "seed", "drop_inputs", "tree_loss")
        require_positive(**{name: v for name, v in vars(self).items() if name not in others})
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"width must be even and divide among {self.heads} heads")
        if not 0 <= self.dropout < 1 or self.warmup < 0 or self.seed < 0:
            raise ValueError("dropout must be from 0 to below 1, and warmup and seed not negative")
        if not abs(self.tree_loss) < float("inf"):
            raise ValueError(f"tree_loss must be a finite number, not {self.tree_loss}")

    @property
    def name(self) -> str:
        return f"{self.objective}-depth{self.depth}-seed{self.seed}"


PAPER_PROBE = Recipe(decoder_depth=1, steps=30_000, rate=1e-3, warmup=10_000)
SMALL_PROBE = Recipe(
    decoder_depth=1, width=64, heads=4, hidden=128, dropout=0, steps=300, rate=5e-3, warmup=30
)


@dataclass(frozen=True)
class Preset:
    """Everything that ``run_all`` does on one data set."""

    recipe: Recipe
    probe: Recipe
    depths: tuple[int, ...] = (2, 4, 6)
    masked_depths: tuple[int, ...] = (2, 4, 6)
    seeds: int = 1
    """Of the middle depth, which the generalisation study reads."""
    sentences: int = 5000
    """Gold trees for the dynamics, the probe, the assumption and table 3."""
    perturbed: int = 500
    probed: int = 11
    """Checkpoints of a run that the probe is trained on, evenly spaced."""
    rate_over_depth: bool = False
    """Lower the rate in proportion to the depth: deep post-norm encoders fail at a high one."""

    def __post_init__(self) -> None:
        counts = ("seeds", "sentences", "perturbed", "probed")
        require_positive(depths=len(self.depths), **{name: getattr(self, name) for name in counts})

    @property
    def seeded_depth(self) -> int:
        return sorted(self.depths)[len(self.depths) // 2]

    def at_depth(self, depth: int, **fields: Any) -> Recipe:
        recipe = replace(self.recipe, depth=depth, **fields)
        if self.rate_over_depth:
            return replace(recipe, rate=recipe.rate * self.recipe.depth / depth)
        return recipe

    def recipes(self) -> list[Recipe]:
        seeds = range(self.recipe.seed, self.recipe.seed + self.seeds)
        recipes = [self.at_depth(depth) for depth in self.depths]
        recipes += [self.at_depth(self.seeded_depth, seed=seed) for seed in seeds]
        recipes += [self.at_depth(depth, objective="masked") for depth in self.masked_depths]
        return list(dict.fromkeys(recipes))


def _small(recipe: Recipe, **fields: Any) -> Preset:
    sizes: dict[str, Any] = {"masked_depths": (4,), "sentences": 1000, "probed": 6}
    return Preset(recipe, SMALL_PROBE, rate_over_depth=True, **sizes, **fields)


_PAPER = Recipe(drop_inputs=True, pooled=1)
_SMALL = Recipe(width=64, heads=4, hidden=128, dropout=0, rate=3e-3, warmup=200, evaluated=300)
_TINY = replace(_SMALL, decoder_depth=1, width=16, hidden=16, steps=9, every=3, warmup=2)
_TINY_PROBE = replace(SMALL_PROBE, width=16, hidden=16, steps=5, warmup=1)

PRESETS: dict[str, dict[str, Preset]] = {
    "paper": {
        "cogs": Preset(_PAPER, PAPER_PROBE),
        "m-pcfgset": Preset(replace(_PAPER, steps=300_000, every=2000), PAPER_PROBE),
        "geoquery": Preset(replace(_PAPER, steps=50_000, every=500), PAPER_PROBE, seeds=10),
    },
    "small": {
        "cogs": _small(replace(_SMALL, steps=2000, every=200)),
        "m-pcfgset": _small(replace(_SMALL, steps=6000, every=600), depths=(2, 4)),
        "geoquery": _small(
            replace(_SMALL, steps=1000, every=100, warmup=100, dropout=0.1), seeds=4
        ),
    },
    "tiny": dict.fromkeys(
        ("cogs", "m-pcfgset", "geoquery"),
        Preset(_TINY, _TINY_PROBE, (2,), (2,), seeds=2, sentences=200, perturbed=20, probed=3),
    ),
}


def get_preset(name: str, dataset: str) -> Preset:
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    if dataset not in PRESETS[name]:
        raise ValueError(f"unknown data set {dataset!r}; choose from {', '.join(PRESETS[name])}")
    return PRESETS[name][dataset]
