"""Trees, their file formats, bracket scores, baselines and drawings. Imports no torch."""

from treeproj_fast.trees.baselines import BASELINES, baseline
from treeproj_fast.trees.comparison import compare
from treeproj_fast.trees.conllu import ConlluSentence, read_conllu
from treeproj_fast.trees.evalb_params import COLLINS, EvalbParams
from treeproj_fast.trees.labelled import EvalbScore, EvalbSummary, evalb
from treeproj_fast.trees.parseval import (
    CONVENTIONS,
    BracketScore,
    Convention,
    Counts,
    Reference,
    baseline_counts,
    baseline_scores,
    bracket_counts,
    bracket_score,
    bracket_terms,
)
from treeproj_fast.trees.raw import split_text
from treeproj_fast.trees.reading import (
    MAX_DEPTH,
    MAX_WORDS,
    Sentence,
    file_format,
    read_sentences,
    read_trees,
    within_limits,
)
from treeproj_fast.trees.source import located, read_lines
from treeproj_fast.trees.statistics import Bootstrap, Difference, Estimate, mean_terms
from treeproj_fast.trees.summary import Summary
from treeproj_fast.trees.text import Text
from treeproj_fast.trees.tree import Tree
from treeproj_fast.trees.words import plain_words

__all__ = [
    "BASELINES",
    "COLLINS",
    "CONVENTIONS",
    "MAX_DEPTH",
    "MAX_WORDS",
    "Bootstrap",
    "BracketScore",
    "ConlluSentence",
    "Convention",
    "Counts",
    "Difference",
    "Estimate",
    "EvalbParams",
    "EvalbScore",
    "EvalbSummary",
    "Reference",
    "Sentence",
    "Summary",
    "Text",
    "Tree",
    "baseline",
    "baseline_counts",
    "baseline_scores",
    "bracket_counts",
    "bracket_score",
    "bracket_terms",
    "compare",
    "evalb",
    "file_format",
    "located",
    "mean_terms",
    "plain_words",
    "read_conllu",
    "read_lines",
    "read_sentences",
    "read_trees",
    "split_text",
    "within_limits",
]
