"""``Grammar``: words, then the coarse candidates, the members' weights, posteriors and a tree."""

import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, Literal, NamedTuple, cast, overload

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import filled_slices, within_memory
from treeproj_fast.grammar import storage
from treeproj_fast.grammar.inference.chart import Arena, Charts
from treeproj_fast.grammar.inference.chart_plan import ChartPlan
from treeproj_fast.grammar.inference.forest import Forests
from treeproj_fast.grammar.inference.interface import Best, Inference
from treeproj_fast.grammar.parser import kbest, ranking, results
from treeproj_fast.grammar.parser.candidates import Guides, attempts, checked_guides, prune
from treeproj_fast.grammar.parser.given import Brackets, Given, Tags
from treeproj_fast.grammar.parser.results import Analysis, LatentParse, Parse
from treeproj_fast.grammar.parser.vectors import posterior_means
from treeproj_fast.grammar.product import Product
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.rules.ruleset import Rule, RuleSet, Symbol
from treeproj_fast.grammar.rules.treebank import Transcriber, binarise
from treeproj_fast.grammar.settings import Pruning, Settings, Task, require_precision
from treeproj_fast.grammar.weights import listed
from treeproj_fast.grammar.weights.gaussians import MixtureGrammar
from treeproj_fast.grammar.weights.member import Layout, Member
from treeproj_fast.grammar.words.context import Context, new_context
from treeproj_fast.grammar.words.span_model import SpanModel
from treeproj_fast.grammar.words.vocabulary import Sentences, Tokens, Vocabulary, Words, words_of
from treeproj_fast.resuming import seeded
from treeproj_fast.trees import MAX_WORDS, Tree

DEFAULT_PRUNING = Pruning()

_BATCH_TOKENS = {"cpu": 2000, "cuda": 16_000}
_CPU_CHART_BYTES = 256 << 20
_EXACT_LIMIT_FLOATS = 1 << 31
_UNPRUNED_FOREST_WORDS = 40
_MOST_PARSES = 10_000


class Search(NamedTuple):
    """What a call wants of each sentence."""

    given: Given
    top: int
    posteriors: bool


class Batch(NamedTuple):
    """Some sentences of a call, and what says which of their trees are candidates."""

    indices: list[int]
    tokens: Tokens
    pruning: Pruning | None
    guides: Guides
    arena: Arena


class _Description(storage.Description):
    task: ClassVar[Task] = "grammar"
    symbols: tuple[Symbol, ...] = ()
    tags: tuple[int, ...] = ()
    rules: tuple[Rule, ...] = ()
    words: tuple[str, ...] = ()
    listing: tuple[dict[str, Any], ...] = ()  # in place of all those


class Grammar(Product):
    """Get one from ``train_grammar``, ``Grammar.load`` or ``Grammar.from_rules``."""

    task = "grammar"

    def __init__(
        self,
        pcfg: Pcfg,
        vocabulary: Vocabulary | listed.ListedLexicon,
        members: Sequence[Member],
        settings: Settings,
        context: Context | None = None,
    ) -> None:
        super().__init__(members, settings, context)
        self.use(pcfg)
        self._counted = vocabulary.encode
        self.vocabulary = vocabulary if isinstance(vocabulary, Vocabulary) else None

    def use(self, pcfg: Pcfg) -> None:
        """Its rules must be those of the members."""
        self.rules, self.pcfg, self.transcriber = pcfg.rules, pcfg, Transcriber(pcfg.rules)
        self._plan: ChartPlan | None = None

    @staticmethod
    def untrained(
        pcfg: Pcfg, vocabulary: Vocabulary, settings: Settings, encoder: Any = None
    ) -> "Grammar":
        """``encoder`` is the recipe of a stored one."""
        new_member = pkgutil.resolve_name(settings.kind.grammar or "")
        with seeded(settings.seed):
            members = [new_member(pcfg, vocabulary, settings) for _ in range(settings.members or 1)]
            context = new_context(settings, vocabulary, len(pcfg.rules.symbols), encoder)
            parser = pkgutil.resolve_name(settings.kind.parser_class)
            grammar = parser(pcfg, vocabulary, members, settings, context)
            if settings.span_model and settings.embedding:
                symbols = len(pcfg.rules.symbols)
                grammar.span_model = SpanModel(vocabulary, symbols, settings.embedding).eval()
        return grammar

    @staticmethod
    def from_rules(rules: listed.Listing, diagonal: bool | None = None) -> "Grammar":
        """A GM-LVeG with exactly these rules. It is spherical if they allow it, unless told."""
        member = listed.ListedGrammar(rules, diagonal)
        return Grammar(member.pcfg(), member.lexicon, [member], member.settings)

    def to_rules(self, gradients: bool = False) -> list[dict[str, Any]]:
        """The rules that ``from_rules`` was given, with their present values or gradients."""
        if not isinstance(member := self.members[0], listed.ListedGrammar):
            raise ValueError("a trained lexicon covers every word, so its rules cannot be listed")
        return member.listing(gradients)

    def stored(self) -> tuple[storage.Description, dict[str, Tensor]]:
        told, rules = _Description(**self.told()), self.rules
        if self.vocabulary is None:
            told.listing = tuple(self.to_rules())
            return told, {}
        told.symbols, told.tags, told.rules = rules.symbols, rules.tags, rules.rules
        told.words = tuple(self.vocabulary.words)
        tensors = {"rule_weights": self.pcfg.weights, "word_counts": self.vocabulary.counts}
        return told, tensors | self.state_dict()

    @classmethod
    def load(
        cls,
        folder: storage.Folder,
        device: str | torch.device | None = None,
        precision: str = "fp32",
    ) -> "Grammar":
        """With ``precision="bf16"`` an encoder's matrix products are rounded, where that pays."""

        def build(told: _Description, tensors: dict[str, Tensor]) -> Grammar:
            settings = told.settings.as_in_version_1().completed(cls.task)
            if told.listing:
                return cls.from_rules(told.listing, settings.kind.covariance != "spherical")
            pcfg = Pcfg(RuleSet(told.symbols, told.rules, told.tags), tensors.pop("rule_weights"))
            words = Vocabulary(told.words, tensors.pop("word_counts"), len(told.tags))
            grammar = cls.untrained(pcfg, words, settings, told.encoder)
            grammar.load_state_dict(tensors)
            grammar.history = told.history
            return grammar

        require_precision(precision)
        target = kernels.resolve_device(device)
        return storage.read(folder, _Description, build).use_precision(precision).to(target)

    @property
    def whole_hyphens(self) -> bool:
        """Whether raw text should keep *well-known* as one word for this grammar."""
        return not self.vocabulary or self.vocabulary.whole_hyphens

    def gaussian_members(self) -> Sequence[MixtureGrammar]:
        if not isinstance(self.members[0], MixtureGrammar):
            model = self.settings.model
            raise ValueError(f"only a GM-LVeG has latent vectors, and this grammar is {model}")
        return cast("Sequence[MixtureGrammar]", self.members)

    def encode(self, sentences: Sequence[Words]) -> Tokens:
        if self.vocabulary:
            sentences = list(map(self.vocabulary.respelled, sentences))
        return self.in_context(self._counted(sentences), sentences)

    def parse(self, sentences: Sentences, **options: Any) -> list[Tree]:
        """The trees of ``decode``, with a warning if any is a last resort."""
        parses = self.decode(sentences, **options)
        if flat := [at for at, parse in enumerate(parses) if parse.last_resort]:
            warnings.warn(f"no parse for sentences {flat}: their trees are flat", stacklevel=2)
        return [parse.tree for parse in parses]

    @overload
    def decode(
        self, sentences: Sentences, *, vectors: Literal[True], **options: Any
    ) -> list[LatentParse]: ...
    @overload
    def decode(self, sentences: Sentences, **options: Any) -> list[Parse]: ...
    def decode(self, sentences: Sentences, *, vectors: bool = False, **options: Any) -> list[Any]:
        """Each sentence's max-rule-product parse, and with ``vectors`` where its nodes lie in
        the latent space. The options are those of ``analyse``."""
        members = self.gaussian_members() if vectors else ()
        found = self._search(sentences, 1, posteriors=False, **options)
        if not vectors:
            return [analysis.parses[0] for analysis, _ in found]
        binarised = options.get("binarised", False)
        return [self._located(members, own.parses[0], best, binarised) for own, best in found]

    def analyse(self, sentences: Sentences, top: int = 1, **options: Any) -> list[Analysis]:
        """Each sentence's ``top`` parses, and unless ``posteriors=False`` its brackets'.

        ``pruning=None`` is exact, and gives only the best. Every parse has the given ``tags`` and
        ``brackets``. ``span_scores`` has an [n, n] tensor for each sentence, whose [i, j] is added
        to the log weight that pruning gives every tree with the span (i, j); -inf rules the span
        out. With ``binarised``, trees keep the nodes that binarising made.
        """
        return [analysis for analysis, _ in self._search(sentences, top, **options)]

    @torch.no_grad()
    def _search(
        self,
        sentences: Sentences,
        top: int,
        *,
        posteriors: bool = True,
        pruning: Pruning | None = DEFAULT_PRUNING,
        span_scores: Sequence[Tensor] | None = None,
        tags: Tags = None,
        brackets: Brackets = None,
        binarised: bool = False,
    ) -> list[tuple[Analysis, Best]]:
        words = words_of(sentences, self.word_limit(pruning))
        search = Search(Given(self.rules, words, tags, brackets), top, posteriors)
        if not 1 <= top <= _MOST_PARSES:
            raise ValueError(f"top must be from 1 to {_MOST_PARSES}, not {top}")
        if pruning is None and (top > 1 or posteriors or any(search.given.required)):
            raise ValueError("exact mode has no top parses, posteriors or required brackets")

        def work(batch: Batch) -> list[ranking.Ranked]:
            tokens = search.given.restricted(batch.tokens, batch.indices)
            guides = search.given.guided(batch.guides, batch.indices)
            return self._ranked(batch._replace(tokens=tokens, guides=guides), search)

        found = dict.fromkeys(range(len(words)), ranking.Ranked())
        for attempt in attempts(pruning, checked_guides(span_scores, words, pruning)):
            missing = {at: words[at] for at, own in found.items() if not own.parses}
            found |= self._in_batches(work, missing, *attempt, charts=len(self.members))
        return [self._analysis(at, words[at], own, search, binarised) for at, own in found.items()]

    def log_inside(self, sentences: Sentences) -> Tensor:
        """[sentences] exact log Z, differentiable; -inf with no parse. A product gives the mean."""
        words = words_of(sentences, self.word_limit(None))
        return self._log_insides(words, None, lambda batch: self._candidates(batch, None))

    def log_score(self, trees: Sequence[Tree]) -> Tensor:
        """[trees] log weights, differentiable; -inf for a tree that the rules cannot derive."""

        def gold(batch: Batch) -> Forests:
            anchors = self.gold_anchors([trees[at] for at in batch.indices], batch.tokens)
            return self.forests(batch.tokens, gold=anchors)

        return self._log_insides(
            words_of([t.words for t in trees], MAX_WORDS), DEFAULT_PRUNING, gold
        )

    def loss(self, trees: Sequence[Tree], pruning: Pruning | None = None) -> Tensor:
        """The sum over the trees of log Z - log score. Pruning always keeps the given tree."""
        words = words_of([tree.words for tree in trees], MAX_WORDS)
        gold = self.gold_anchors(trees, tokens := self.encode(words))
        for at, anchors in enumerate(gold):
            if not len(anchors):
                raise ValueError(f"the grammar cannot derive tree {at}: {trees[at]}")
        if pruning is None:
            return self.log_inside(words).sum() - self.log_score(trees).sum()
        rivals = self._rival_anchors(tokens, gold, pruning)
        forests = self.forests(tokens, gold=gold, rivals=rivals, cutoff=pruning.components)
        return torch.stack(list(self.losses(forests))).mean()

    def word_limit(self, pruning: Pruning | None = DEFAULT_PRUNING) -> int:
        """The most words that a sentence may have. With no pruning, memory sets it."""
        if plan := self._chart_plan(pruning):
            needs = (plan.floats_needed(n + 1, len(self.members)) for n in range(MAX_WORDS))
            return sum(need <= _EXACT_LIMIT_FLOATS for need in needs)
        return MAX_WORDS if pruning and pruning.threshold else _UNPRUNED_FOREST_WORDS

    def gold_anchors(self, trees: Sequence[Tree], tokens: Tokens) -> list[np.ndarray]:
        """A tree that the grammar cannot derive has none."""
        pairs = zip(trees, tokens.scores.isfinite().split(tokens.lengths))
        return [self.transcriber.anchors(binarise(tree), own.numpy()) for tree, own in pairs]

    def forests(self, tokens: Tokens, **contents: Any) -> Forests:
        return Forests(self.rules, self.layout, tokens, self.device, **contents)

    def scored(
        self, tokens: Tokens, anchors: Sequence[np.ndarray], cutoff: float = 0.0
    ) -> list[ranking.Scored]:
        forests = self.forests(tokens, rivals=anchors, cutoff=cutoff, name_edges=True)
        return ranking.scored(forests, self.potentials(forests))

    # A grammar that wraps another, as a CVG does, replaces these five.

    @property
    def layout(self) -> Layout:
        return self.members[0].layout

    def stages(self) -> list["Grammar"]:
        """What to train, in order."""
        return [self]

    def rivals(self, tokens: Tokens, gold: Sequence[np.ndarray]) -> Sequence[Any]:
        """What training sets against each gold tree. Each has ``nbytes``, and never changes."""
        return self._rival_anchors(tokens, gold, Pruning(self.settings.threshold or 0.0))

    def training_losses(
        self, tokens: Tokens, gold: Sequence[np.ndarray], rivals: Sequence[Any]
    ) -> Iterator[Tensor]:
        return self.losses(self.forests(tokens, gold=gold, rivals=rivals))

    def _ranked(self, batch: Batch, search: Search) -> list[ranking.Ranked]:
        required = [search.given.required[at] for at in batch.indices]
        if not (batch.pruning and (search.top > 1 or search.posteriors or any(required))):
            candidates = self._candidates(batch, batch.arena)
            decoded = candidates.decode(self.potentials(candidates))
            return [ranking.Ranked([best] if best.nodes else ()) for best in decoded]
        anchors, found = self._anchors(batch, search.given), []
        for own, scored in zip(
            required, self.scored(batch.tokens, anchors, batch.pruning.components)
        ):
            parses = [scored.best]
            if own or search.top > 1:
                derived = ranking.best_parses(self.rules, scored, own, search.top)
                parses = [Best(kbest.nodes_of(self.rules, each), each.score) for each in derived]
            found.append(ranking.ranked(self.rules, scored, parses))
        return found

    def _anchors(self, batch: Batch, given: Given) -> list[np.ndarray]:
        each = zip(self._pruned(batch.tokens, batch.pruning, batch.guides), batch.indices)
        return [ranking.without_parts(self.rules, keys, given.required[at]) for keys, at in each]

    def _candidates(self, batch: Batch, arena: Arena | None) -> Inference[list[Best]]:
        _, tokens, pruning, guides, _ = batch
        if plan := self._chart_plan(pruning):
            return Charts(plan, tokens, len(self.members), arena)
        anchors = self._pruned(tokens, pruning, guides)
        return self.forests(tokens, rivals=anchors, cutoff=pruning.components if pruning else 0.0)

    def _rival_anchors(
        self, tokens: Tokens, gold: Sequence[np.ndarray], pruning: Pruning
    ) -> list[np.ndarray]:
        return list(map(_merged, self._pruned(tokens, pruning), gold))

    def _pruned(
        self, tokens: Tokens, pruning: Pruning | None, guides: Guides = None
    ) -> list[np.ndarray]:
        """Coarse to fine: the k best are the first member's, among what the threshold leaves."""
        anchors = prune(self.pcfg, tokens, pruning, self.device, guides)
        if not (pruning and pruning.k_best):
            return anchors
        with torch.no_grad():
            forests = self.forests(tokens, rivals=anchors, name_edges=True)
            scored = ranking.scored(forests, islice(self.potentials(forests), 1))
        best = (kbest.k_best(self.rules, own.keys, own.scores, pruning.k_best) for own in scored)
        return [kbest.within_constituents(self.rules, *each) for each in zip(anchors, best)]

    def _chart_plan(self, pruning: Pruning | None) -> ChartPlan | None:
        """Unpruned mixtures fill dense charts; all else is forests."""
        if pruning or not self.layout.mixtures:
            return None
        if self._plan is None or self._plan.device != self.device:
            self._plan = ChartPlan(self.rules, self.device)
        return self._plan

    def _in_batches[Result](
        self,
        work: Callable[[Batch], Iterable[Result]],
        words: dict[int, Words],
        pruning: Pruning | None,
        guides: Guides = None,
        charts: int = 1,
    ) -> dict[int, Result]:
        """Each sentence's result. If memory runs out, the rest go on in smaller batches."""
        sizes = {at: len(own) for at, own in words.items()}
        room = _BATCH_TOKENS[self.device.type] if pruning and pruning.threshold else 0
        done: dict[int, Result] = {}
        if plan := self._chart_plan(pruning):
            longest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
            sizes = {at: plan.floats_needed(sizes[at], charts) for at in longest_first}
            room = kernels.working_bytes(self.device, _CPU_CHART_BYTES) // 4

        def attempt(room: int) -> dict[int, Result]:
            pending, arena = list(sizes)[len(done) :], Arena(room, self.device)
            for part in filled_slices([sizes[at] for at in pending], room):
                tokens = self.encode([words[at] for at in pending[part]])
                own = guides and [guides[at] for at in pending[part]]
                done.update(
                    zip(pending[part], work(Batch(pending[part], tokens, pruning, own, arena)))
                )
            return done

        return within_memory(
            attempt, min(room, sum(sizes.values())), min(sizes.values(), default=0)
        )

    def _log_insides(
        self,
        words: list[Words],
        pruning: Pruning | None,
        candidates: Callable[[Batch], Inference[list[Best]]],
    ) -> Tensor:
        def work(batch: Batch) -> Tensor:
            own = candidates(batch)
            return torch.stack([own.log_inside(each) for each in self.potentials(own)]).mean(0)

        found = self._in_batches(work, dict(enumerate(words)), pruning)
        return (
            torch.stack([found[at] for at in sorted(found)])
            if found
            else torch.zeros(0, device=self.device)
        )

    def _analysis(
        self, index: int, words: Words, found: ranking.Ranked, search: Search, binarised: bool
    ) -> tuple[Analysis, Best]:
        """With the nodes of its best parse, unless that is a last resort."""
        if not found.parses:
            shares = self.vocabulary.tag_shares.log() if self.vocabulary else 0.0
            scores = search.given.restricted(self.encode([words]), [index]).candidate_scores
            flat = results.last_resort(self.pcfg, scores + shares, search.given.required[index])
            tree = self.transcriber.tree(words, flat.nodes, binarised)
            return Analysis([Parse(tree, flat.score, True)], []), Best()
        parses = [
            Parse(self.transcriber.tree(words, nodes, binarised), score / len(self.members), False)
            for nodes, score in found.parses
        ]
        return Analysis(parses, results.brackets_of(self.rules, found)), found.parses[0]

    @torch.no_grad()
    def _located(
        self, members: Sequence[MixtureGrammar], parse: Parse, best: Best, binarised: bool
    ) -> LatentParse:
        found = torch.zeros(0, len(members), members[0].gaussians.dimensions)
        nodes = [node for node in best.nodes if node[0] != self.rules.root]
        if nodes:
            tokens = self.encode([parse.tree.words])
            found = torch.stack([posterior_means(own, tokens, nodes) for own in members], 1)
        return results.with_vectors(self.rules, parse, nodes, found, binarised)

    @staticmethod
    def small_case(device: torch.device) -> list[Tensor]:
        """log Z, and the scores of the pruned and the exact parses, which need the outside pass."""
        grammar, text = (
            Grammar.from_rules(listed.small_listing()).to(device),
            ["a b a a b", "b", "a b"],
        )
        parses = grammar.decode(text) + grammar.decode(text, pruning=None)
        return [grammar.log_inside(text).detach(), torch.tensor([parse.score for parse in parses])]


def _merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The union of two ascending arrays. ``np.union1d`` would hash them, and ignore their order."""
    keys = np.sort(np.concatenate([first, second]), kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]
