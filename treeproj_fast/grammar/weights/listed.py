"""A GM-LVeG written out rule by rule, in the form that docs/grammars.md describes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.rules.ruleset import ROOT, Rule, RuleSet, Symbol
from treeproj_fast.grammar.settings import MAX_FULL_DIMENSIONS, Covariance, Settings
from treeproj_fast.grammar.weights.covariances import matrix, spread_size
from treeproj_fast.grammar.weights.gaussians import GaussianRules, MixtureGrammar
from treeproj_fast.grammar.words.lexicon import Mixtures
from treeproj_fast.grammar.words.vocabulary import Tokens, Words

type Listing = Sequence[Mapping[str, Any]]

_WORST_CONDITION = 1000  # of a covariance whose σ are 1
_SLOTS = {
    "binary": ("parent", "left", "right"),
    "unary": ("parent", "child"),
    "lexical": ("parent",),
    "root": ("child",),
}


class ListedLexicon(nn.Module):
    """A mixture for each listed (tag, word). Any other pair has no weight."""

    absent: Tensor

    def __init__(
        self,
        pairs: list[tuple[int, str]],
        sizes: list[int],
        tags: int,
        dimensions: int,
        sigmas: int,
    ) -> None:
        super().__init__()
        self.words = {word: at for at, word in enumerate(dict.fromkeys(w for _, w in pairs), 1)}
        self.entries = torch.full((len(self.words) + 1, tags), -1)
        for at, (tag, word) in enumerate(pairs):
            if self.entries[self.words[word], tag] >= 0:
                raise ValueError(f"a lexical rule for {word!r} is listed twice")
            self.entries[self.words[word], tag] = at
        shape = len(pairs), max(sizes)
        self.register_buffer("absent", torch.arange(shape[1]) >= torch.tensor(sizes)[:, None])
        self.log_weight = nn.Parameter(torch.zeros(shape))
        self.mean = nn.Parameter(torch.zeros(*shape, dimensions))
        self.log_sigma = nn.Parameter(torch.zeros(*shape, sigmas))

    def encode(self, sentences: Sequence[Words]) -> Tokens:
        numbers = torch.tensor([self.words.get(word, 0) for word in chain.from_iterable(sentences)])
        masses = self._log_weights().detach().logsumexp(1).cpu()
        entries = self.entries[numbers]
        scores = masses[entries].masked_fill(entries < 0, -torch.inf)
        return Tokens(numbers[:, None], scores, [len(sentence) for sentence in sentences])

    def forward(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Mixtures:
        entries = self.entries[tokens.features[places, 0], tags].to(self.absent.device)
        return Mixtures(self._log_weights()[entries], self.mean[entries], self.log_sigma[entries])

    def _log_weights(self) -> Tensor:
        return self.log_weight.masked_fill(self.absent, -torch.inf)


class ListedGrammar(MixtureGrammar):
    """Its parameters are the listed numbers themselves."""

    lexicon: ListedLexicon

    def __init__(self, listing: Listing, diagonal: bool | None) -> None:
        gaussians = list(_checked_gaussians(listing))
        dimensions = len(gaussians[0]["mu"])
        uneven = any(len(set(gaussian["log_sigma"])) > 1 for gaussian in gaussians)
        if uneven and diagonal is False:
            raise ValueError("a spherical Gaussian has the same log_sigma in every dimension")
        covariance: Covariance = "diagonal" if uneven or diagonal else "spherical"
        if any("shear" in gaussian for gaussian in gaussians):
            covariance = "full"
        words = [rule for rule in listing if rule["type"] == "lexical"]
        others = [rule for rule in listing if rule["type"] != "lexical"]
        parents = [rule["lhs"] for rule in listing if rule["type"] != "root"]
        names = list(dict.fromkeys([*parents, *(name for rule in others for name in rule["rhs"])]))
        number = {name: at for at, name in enumerate(names)}
        tags = sorted({number[rule["lhs"]] for rule in words})
        symbols = [
            Symbol(name[1:], "part")
            if name[0] == "@" and at not in tags
            else Symbol(name, "phrase")
            for at, name in enumerate(names)
        ]
        rules = [
            Rule(
                len(names) if rule["type"] == "root" else number[rule["lhs"]],
                tuple(number[name] for name in rule["rhs"]),
                len(rule["components"]),
            )
            for rule in others
        ]
        above = GaussianRules(RuleSet([*symbols, ROOT], rules, tags), dimensions, covariance, 1.0)
        lexicon = ListedLexicon(
            [(tags.index(number[rule["lhs"]]), rule["rhs"][0]) for rule in words],
            [len(rule["components"]) for rule in words],
            len(tags),
            dimensions,
            spread_size(covariance, dimensions),
        )
        super().__init__(above, lexicon, lexicon.log_weight.shape[1])
        self.settings = Settings(f"gm-lveg-{covariance[0]}", members=1)
        self._outline = [{key: rule[key] for key in ("type", "lhs", "rhs")} for rule in listing]
        with torch.no_grad():
            for rule, views in zip(listing, self._views(gradients=False)):
                for component, view in zip(rule["components"], views):
                    view.pop("log_weight").fill_(component["log_weight"])
                    for slot, parts in view.items():
                        for key, target in parts.items():
                            target.copy_(torch.tensor(component[slot].get(key, [0])[: len(target)]))

    def pcfg(self) -> Pcfg:
        """Each rule's weight with its vectors integrated out: the PCFG that prunes."""
        rules, weights = self.gaussians.rules, self.gaussians.log_weight.detach().exp()
        return Pcfg(rules, torch.zeros(len(rules.rules)).index_add_(0, rules.row_rules, weights))

    def listing(self, gradients: bool) -> list[dict[str, Any]]:
        def plain(view: Any) -> Any:
            return (
                view.tolist()
                if isinstance(view, Tensor)
                else {k: plain(v) for k, v in view.items()}
            )

        return [
            rule | {"components": [plain(view) for view in views]}
            for rule, views in zip(self._outline, self._views(gradients))
        ]

    def _views(self, gradients: bool) -> Iterator[list[dict[str, Any]]]:
        """For each listed rule and component, the places of its numbers in the parameters."""

        def of(parameter: Tensor) -> Tensor:
            if not gradients:
                return parameter.detach()
            return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

        def gaussian(mean: Tensor, spread: Tensor) -> dict[str, Tensor]:
            shear = {"shear": spread[len(mean) :]} if len(spread) > len(mean) else {}
            return {"mu": mean, "log_sigma": spread[: len(mean)]} | shear

        above, lexicon, rules = self.gaussians, self.lexicon, self.gaussians.rules
        words, others = iter(range(len(lexicon.absent))), iter(range(len(rules.rules)))
        for rule in self._outline:
            slots: dict[str, tuple[Tensor, Tensor]] = {}
            if rule["type"] == "lexical":
                at = next(words)
                weights = of(lexicon.log_weight)[at, : int((~lexicon.absent[at]).sum())]
                slots["parent"] = of(lexicon.mean)[at], of(lexicon.log_sigma)[at]
            else:
                at = next(others)
                row = rules.rows_of(at).start
                weights = of(above.log_weight)[row : rules.rows_of(at).stop]
                if rule["type"] != "root":
                    slots["parent"] = of(above.parent_mean)[row:], of(above.parent_log_sigma)[row:]
                for side, slot in enumerate(_SLOTS[rule["type"]][len(slots) :]):
                    first = rules.columns_of(at, side).start
                    slots[slot] = (
                        of(above.child_mean).T[first:],
                        of(above.child_log_sigma).T[first:],
                    )
            yield [
                {"log_weight": weight}
                | {slot: gaussian(mu[k], sigma[k]) for slot, (mu, sigma) in slots.items()}
                for k, weight in enumerate(weights)
            ]


def small_listing() -> Listing:
    """Every type of rule over the words "a" and "b", with the same random Gaussians each time."""
    generator = torch.Generator().manual_seed(0)

    def component(kind: str) -> dict[str, Any]:
        values = zip(_SLOTS[kind], torch.rand(3, 2, 2, generator=generator).tolist())
        return {"log_weight": 1.0} | {s: {"mu": mu, "log_sigma": own} for s, (mu, own) in values}

    rules = "root ROOT S, binary S S S, binary S T S, unary S T, lexical T a, lexical T b"
    return [
        {"type": kind, "lhs": lhs, "rhs": rhs, "components": [component(kind), component(kind)]}
        for kind, lhs, *rhs in map(str.split, rules.split(","))
    ]


def _checked_gaussians(listing: Listing) -> Iterator[Mapping[str, Any]]:
    dimensions = None
    if not listing:
        raise ValueError("a grammar needs a root rule and a lexical rule")
    for at, rule in enumerate(listing):
        try:
            slots = _SLOTS[rule["type"]]
            if len(rule["rhs"]) != (2 if rule["type"] == "binary" else 1):
                raise ValueError(f"a {rule['type']} rule cannot have the rhs {rule['rhs']}")
            if not all(name and isinstance(name, str) for name in (rule["lhs"], *rule["rhs"])):
                raise ValueError("symbols and words must be strings")
            if not rule["components"]:
                raise ValueError("it has no components")
            for component in rule["components"]:
                for gaussian in (component[slot] for slot in slots):
                    mean, log_sigma = gaussian["mu"], gaussian["log_sigma"]
                    dimensions = dimensions or len(mean)
                    if not mean or len(mean) != dimensions or len(log_sigma) not in (1, dimensions):
                        raise ValueError(f"mu and log_sigma must have {dimensions} entries")
                    shear, count = gaussian.get("shear", ()), dimensions * (dimensions - 1) // 2
                    if "shear" in gaussian and (
                        len(shear) != count or dimensions > MAX_FULL_DIMENSIONS
                    ):
                        raise ValueError(
                            f"shear must have {count} entries, and mu at most {MAX_FULL_DIMENSIONS}"
                        )
                    numbers = component["log_weight"], *mean, *log_sigma, *shear
                    if not all(map(math.isfinite, numbers)):
                        raise ValueError("its numbers must be finite")
                    if max(map(abs, log_sigma)) > 10:
                        raise ValueError("log_sigma must be from -10 to 10")
                    if shear and _condition(shear, dimensions) > _WORST_CONDITION:
                        raise ValueError("its shear is too near singular for float32")
                    yield gaussian
        except (KeyError, TypeError, ValueError) as error:
            reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise ValueError(f"rule {at}: {reason}") from None


def _condition(shear: Sequence[float], dimensions: int) -> float:
    return float(torch.linalg.cond(matrix(torch.tensor([0.0] * dimensions + [*shear]), dimensions)))
