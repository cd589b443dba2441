"""Latent vector grammars: a constituency parser and a tagger."""

# So that the command line can read the settings without importing torch.
__lazy_modules__ = [
    "treeproj_fast.grammar.parser.grammar",
    "treeproj_fast.grammar.parser.results",
    "treeproj_fast.grammar.parser.training",
    "treeproj_fast.grammar.showing.page",
    "treeproj_fast.grammar.tagger.tagger",
    "treeproj_fast.grammar.tagger.training",
]

from treeproj_fast.grammar.parser.grammar import Grammar
from treeproj_fast.grammar.parser.results import Analysis, LatentParse, Parse
from treeproj_fast.grammar.parser.training import train_grammar
from treeproj_fast.grammar.settings import Pruning, Settings
from treeproj_fast.grammar.showing.page import grammar_page
from treeproj_fast.grammar.tagger.tagger import Tagger, Tagging
from treeproj_fast.grammar.tagger.training import train_tagger

__all__ = [
    "Analysis",
    "Grammar",
    "LatentParse",
    "Parse",
    "Pruning",
    "Settings",
    "Tagger",
    "Tagging",
    "grammar_page",
    "train_grammar",
    "train_tagger",
]
