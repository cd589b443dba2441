"""95% intervals and paired tests, by a bootstrap over sentences.

Every figure is a ratio of two sums over sentences. A resample takes each sentence a Poisson(1)
number of times, so only its running sums are kept, however many sentences there are.
"""

__lazy_modules__ = ["numpy", "numpy.typing"]

import functools
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 2000
_BLOCK = 128  # sentences whose weights are drawn together

type Terms = tuple[ArrayLike, ArrayLike]
"""Each sentence's share of a figure's numerator, and of its denominator."""


class Estimate(NamedTuple):
    """A figure and its 95% interval, whose ends are NaN if under two sentences count."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".4g"
        if math.isnan(self.low):
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)


class Difference(NamedTuple):
    """One figure less another on the same sentences, its 95% interval and a two-sided p-value."""

    value: float
    low: float
    high: float
    p: float

    def __format__(self, spec: str) -> str:
        estimate = Estimate(self.value, self.low, self.high)
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"
        return f"{estimate:+{spec or '.4g'}}, {p}"

    def __str__(self) -> str:
        return format(self)


def mean_terms(values: ArrayLike) -> Terms:
    """The terms of a mean over sentences, such as ``t_score``."""
    return values, np.ones(np.shape(values))


class Bootstrap:
    """Named figures over the same resamples, which depend only on the seed and sentence numbers."""

    def __init__(self, seed: int = 0) -> None:
        self.sentences = 0
        self._seed = seed % 2**64
        # [2, 1 + RESAMPLES]: numerators and denominators, the corpus's own first.
        self._sums: dict[Hashable, NDArray[np.float64]] = {}
        self._counted: dict[Hashable, int] = {}

    def add[Name: Hashable](self, figures: Mapping[Name, Terms]) -> "Bootstrap":
        """Take in the next sentences. They add nothing to a figure that is not named."""
        terms = np.array(list(figures.values()), np.float64)
        count = terms.shape[2]
        rows = terms.reshape(2 * len(figures), count)
        sums = np.zeros((len(rows), 1 + RESAMPLES))
        sums[:, 0] = rows.sum(1)
        done = 0
        while done < count:
            block, first = divmod(self.sentences + done, _BLOCK)
            weights = _weights(self._seed, block)[first : first + count - done]
            sums[:, 1:] += rows[:, done : done + len(weights)] @ weights.astype(np.float64)
            done += len(weights)
        self.sentences += count
        for name, own, denominators in zip(figures, np.split(sums, len(figures)), terms[:, 1]):
            self._sums[name] = self._sums.get(name, 0) + own
            self._counted[name] = self._counted.get(name, 0) + int(np.count_nonzero(denominators))
        return self

    def counted(self, name: Hashable) -> int:
        """How many sentences have a share in the figure's denominator."""
        return self._counted.get(name, 0)

    def estimate(self, name: Hashable) -> Estimate:
        """The figure, which is 0 if no sentence counts, and its percentile interval."""
        value, resampled = self._ratios(name)
        return Estimate(value, *_interval(resampled, self.counted(name)))

    def difference(self, first: Hashable, second: Hashable) -> Difference:
        """``first`` less ``second``. p is twice the share of resamples on the rarer side of 0."""
        (ours, our_resamples), (theirs, their_resamples) = map(self._ratios, (first, second))
        gaps = our_resamples - their_resamples
        gaps = gaps[~np.isnan(gaps)]
        # Figures that differ only by rounding tie.
        gaps[abs(gaps) <= 1e-12 * max(abs(ours), abs(theirs))] = 0
        counted = min(self.counted(first), self.counted(second))
        rarer = min(np.count_nonzero(gaps <= 0), np.count_nonzero(gaps >= 0))
        # n sentences all fall on one side by chance once in 2^(n-1) times, whatever resamples say.
        p = max(2 * (int(rarer) + 1) / (len(gaps) + 1), 2.0 ** (1 - counted))
        return Difference(ours - theirs, *_interval(gaps, counted), min(p, 1.0))

    def _ratios(self, name: Hashable) -> tuple[float, NDArray[np.float64]]:
        above, below = self._sums[name]
        ratios = np.divide(above, below, out=np.full_like(above, np.nan), where=below != 0)
        return float(ratios[0]) if below[0] else 0.0, ratios[1:]


def _interval(resampled: NDArray[np.float64], sentences: int) -> tuple[float, float]:
    if sentences < 2:
        return math.nan, math.nan
    low, high = np.percentile(resampled[~np.isnan(resampled)], [2.5, 97.5])
    return float(low), float(high)


@functools.lru_cache(maxsize=32)
def _weights(seed: int, block: int) -> NDArray[np.uint8]:
    """``[sentence, resample]``: how often each resample takes each sentence of a block."""
    draws = np.random.default_rng([seed, block]).bit_generator.random_raw(_BLOCK * RESAMPLES // 4)
    return _poisson_quantiles().take(draws.view("<u2")).reshape(_BLOCK, RESAMPLES)


@functools.cache
def _poisson_quantiles() -> NDArray[np.uint8]:
    """Looking draws up here is many times faster than NumPy's Poisson sampler."""
    below = np.cumsum([1 / (math.e * math.factorial(k)) for k in range(12)])
    return np.searchsorted(below, (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.uint8)
