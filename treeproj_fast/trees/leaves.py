"""What a file's leaves are, decided once from its first trees.

``(A b c)`` may be a phrase of two untagged words, a word and its lemma, or a word with a space.
"""

from collections.abc import Sequence

from treeproj_fast.trees.labels import category
from treeproj_fast.trees.nodes import Nodes
from treeproj_fast.trees.spans import NO_LABEL

SAMPLE = 100


def is_doubtful(tree: Nodes) -> bool:
    """Whether other trees are needed to tell how to read this one."""
    return tree.historical or not (
        tree.is_tagged() or tree.leaves() is None or _is_unlabelled(tree)
    )


class Leaves:
    def __init__(self, sample: Sequence[Nodes]) -> None:
        sample = [tree for tree in sample if not _is_unlabelled(tree)]
        each = [own for tree in sample if (own := tree.leaves())]
        leaves = [words for own in each for words in own.values()]
        singles = [words[0] for words in leaves if len(words) == 1]
        pairs = [(words[0].casefold(), words[1].casefold()) for words in leaves if len(words) == 2]
        may_have_tags = bool(sample) and len(each) >= 0.8 * len(sample)
        self._lemma_follows = may_have_tags and len(pairs) >= 0.7 * len(leaves) and _alike(pairs)
        joined = [_halves(word) for word in singles if "-" in word]
        self._lemma_joined = (
            any(tree.historical for tree in sample)
            and len(joined) >= 0.7 * len(leaves)
            and _alike([(word.casefold().lstrip("$"), lemma.casefold()) for word, lemma in joined])
        )
        self._tagged = may_have_tags and len(singles) >= max(0.7 * len(leaves), 6)
        self._untagged = 2 * sum(tree.is_tagged() for tree in sample) <= len(sample) and not (
            self._tagged or self._lemma_follows
        )
        self._phrases = {
            category(label)
            for tree in sample
            for parents in [() if self._untagged and not tree.is_tagged() else set(tree.parents)]
            for node, label in enumerate(tree.labels)
            if node not in parents and tree.starts[node] <= tree.ends[node]
        } - {NO_LABEL}

    def read(self, tree: Nodes) -> tuple[Nodes, bool]:
        """The tree with its words alone at the leaves, and whether those have tags."""
        is_tagged = tree.is_tagged()
        if is_tagged and self._untagged:
            return tree, not any(self._is_phrase(tree, node) for node in tree.parents)
        if not is_tagged and (leaves := tree.leaves()) and not _is_unlabelled(tree):
            several = [node for node, words in leaves.items() if len(words) > 1]
            if self._lemma_follows:
                if long := [words for words in leaves.values() if len(words) > 2]:
                    raise ValueError(
                        f"this file's leaves are (tag word lemma), but one has {long[0]}"
                    )
                return tree.with_words({node: words[0] for node, words in leaves.items()}), True
            if self._tagged and not any(self._is_phrase(tree, node) for node in several):
                tree = tree.with_words({node: " ".join(words) for node, words in leaves.items()})
                is_tagged = True
        if self._lemma_joined:
            tree.words = [_halves(word)[0] for word in tree.words]
        return tree, is_tagged

    def _is_phrase(self, tree: Nodes, node: int) -> bool:
        return category(tree.labels[node]) in self._phrases


def _is_unlabelled(tree: Nodes) -> bool:
    return tree.labels[0] == NO_LABEL and len(set(tree.labels)) == 1


def _halves(token: str) -> tuple[str, str]:
    """Of ``word-lemma``. A word and its lemma mostly have as many hyphens as each other."""
    parts = token.split("-")
    size = (len(parts) + 1) // 2
    return "-".join(parts[:size]) or token, "-".join(parts[size:])


def _alike(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether these are words and their lemmas."""
    initials = sum(word[:1] == lemma[:1] for word, lemma in pairs)
    return 2 * initials >= len(pairs) and any(word == lemma for word, lemma in pairs)
