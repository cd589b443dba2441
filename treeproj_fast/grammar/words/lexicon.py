"""The learned lexicon: what each word, seen or not, gives to the rules that rewrite to it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from treeproj_fast.grammar.settings import Settings
from treeproj_fast.grammar.weights.covariances import spread_size
from treeproj_fast.grammar.words import context
from treeproj_fast.grammar.words.vocabulary import ENDING, WORD, Tokens, Vocabulary

FEATURE_DROPOUT = 2.0


class Mixtures(NamedTuple):
    """Lexical rules. Means and σ are in the unit of the Gaussians that they meet."""

    log_weight: Tensor  # [rules, K]
    mean: Tensor  # [rules, K, d]
    log_sigma: Tensor  # [rules, K, spread], as ``weights/covariances.py`` has it


class WordEncoder(nn.Module):
    """A vector for each token, from its word's features. It looks at no other word."""

    drop_rates: Tensor
    tag_shares: Tensor

    def __init__(
        self, vocabulary: Vocabulary, embedding: int, dropout: tuple[float, float] = (0.3, 0.45)
    ) -> None:
        """``dropout`` is of the summed embeddings, and of the result."""
        super().__init__()
        counts, self._dropout = vocabulary.embedding_counts, dropout
        # The rarer a feature, the more often training hides it, so shared features learn too.
        rates = FEATURE_DROPOUT / (FEATURE_DROPOUT + counts)
        self.register_buffer("drop_rates", rates, persistent=False)
        self.register_buffer("tag_shares", vocabulary.tag_shares, persistent=False)
        self.embeddings = nn.Parameter(torch.zeros(len(counts), embedding))
        self.from_tags = nn.Linear(vocabulary.tags, embedding, bias=False)
        nn.init.normal_(self.from_tags.weight, std=0.5)
        self.hidden = nn.Linear(embedding, 2 * embedding)

    def forward(self, tokens: Tokens) -> Tensor:
        device = self.embeddings.device
        features = tokens.features.to(device)
        if _is_learning(self):
            kept = torch.rand(features.shape, device=device) >= self.drop_rates[features]
            features = features * kept
        vectors = functional.embedding_bag(features, self.embeddings, mode="sum")
        vectors = vectors + self.from_tags(tokens.scores.to(device).exp() * self.tag_shares)
        vectors = dropped(self, vectors, self._dropout[0])
        return dropped(self, self.hidden(vectors).relu(), self._dropout[1])


def _is_learning(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()


def dropped(module: nn.Module, values: Tensor, rate: float) -> Tensor:
    if not _is_learning(module):
        return values
    return values * (torch.rand_like(values) >= rate).float().div_(1 - rate)


class LearnedLexicon(nn.Module):
    """Some numbers for each (token, tag), and the log weight that counting gives the pair."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings, outputs: int) -> None:
        super().__init__()
        assert settings.embedding
        self.tags = vocabulary.tags
        self.encoder = WordEncoder(vocabulary, settings.embedding)
        self.output = nn.Linear(2 * settings.embedding, self.tags * outputs)
        if settings.encoder:
            self.from_context = nn.Linear(context.WIDTH, 2 * settings.embedding)

    def read(self, tokens: Tokens, places: Tensor, tags: Tensor) -> tuple[Tensor, Tensor]:
        device = self.output.weight.device
        hidden, pairs = self.encoder(tokens), (places * self.tags + tags).to(device)
        if tokens.reading is None:
            counted = tokens.scores[places, tags].to(device)
        else:
            hidden = hidden + self.from_context(tokens.reading.vectors).relu()
            counted = tokens.reading.scores.flatten().index_select(0, pairs)
        outputs = self.output(hidden).view(len(tokens.scores) * self.tags, -1)
        return outputs.index_select(0, pairs), counted[:, None]


class MixtureLexicon(LearnedLexicon):
    """A Gaussian mixture for each (token, tag)."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        assert settings.dimensions
        self.components, self.dimensions = settings.lexical_components, settings.dimensions
        self.sigmas = spread_size(settings.kind.covariance, self.dimensions)
        self._sizes = [1, self.dimensions, self.sigmas]
        super().__init__(vocabulary, settings, self.components * sum(self._sizes))

    def forward(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Mixtures:
        outputs, counted = self.read(tokens, places, tags)
        weight, mean, sigma = outputs.unflatten(1, (self.components, -1)).split(self._sizes, 2)
        # Bounded, because an overlap falls with the square of a distance and float32 ends at e^-87.
        return Mixtures(weight[..., 0] + counted, 3 * (mean / 1.5).tanh(), (0.2 * sigma).tanh())


class SubtypeLexicon(LearnedLexicon):
    """A log weight for each subtype of each (token, tag)."""

    def forward(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Tensor:
        outputs, counted = self.read(tokens, places, tags)
        return 2 * outputs + counted


class CountedLexicon(nn.Module):
    """The lexicon that EM trains: P(word | tag, x) = P(word | tag) P(x | class, tag) / P(x | tag).

    A word's class is itself if it is frequent, and otherwise its shape and ending.
    """

    classes: Tensor

    def __init__(self, vocabulary: Vocabulary, subtypes: int) -> None:
        super().__init__()
        self.register_buffer("classes", vocabulary.classes(), persistent=False)
        size = int(self.classes.max()) + 1, vocabulary.tags, subtypes
        self.log_ratio = nn.Parameter(0.3 * torch.randn(size) * (subtypes > 1))

    def forward(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Tensor:
        device = self.classes.device
        own, ending = self.classes[tokens.features[places][:, [WORD, ENDING]].to(device)].T
        rows = torch.where(own > 0, own, ending) * self.log_ratio.shape[1] + tags.to(device)
        ratios = self.log_ratio.flatten(0, 1).index_select(0, rows)
        return ratios + tokens.scores[places, tags, None].to(device)

    @torch.no_grad()
    def maximise(self, smoothing: float) -> None:
        """The M-step. The gradient holds the expected counts."""
        assert self.log_ratio.grad is not None
        counts = self.log_ratio.grad + 1e-12
        overall = counts.sum(0) / counts.sum((0, 2))[:, None]
        counts = counts + (2 * smoothing + 1e-6) * overall
        self.log_ratio.copy_((counts / counts.sum(2, keepdim=True) / overall).log())
