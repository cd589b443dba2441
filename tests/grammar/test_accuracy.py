"""Default models on generated data where counting falls short, so that only learning passes."""

import random

from tests.grammar import toy
from treeproj_fast.grammar import Settings, train_grammar, train_tagger
from treeproj_fast.grammar.tagger.training import accuracy
from treeproj_fast.trees import evalb


def test_the_parser_learns_which_verbs_take_a_place():
    train, test = toy.treebank(150, clauses=2), toy.treebank(100, seed=1, clauses=2)

    def exact_match(model, **options):
        parses = train_grammar(train, None, Settings(model, **options)).parse(
            [t.words for t in test]
        )
        return evalb(test, parses).all.exact_match

    assert exact_match("pcfg") < 60
    assert exact_match(Settings.model, span_model=False) >= 97


def tagged_by_a_distant_word(size, seed):
    """The last word's tag follows from the first word, and no tag between them tells which."""
    rng, sentences = random.Random(seed), []
    for _ in range(size):
        first, last = rng.choice([("they", "VERB"), ("their", "NOUN")])
        between = rng.choices(["really", "often", "only"], k=rng.randint(0, 1))
        words = [first, *between, rng.choice(["work", "plan", "fish", "walk"]), "."]
        sentences.append((words, ["PRON", *["ADV"] * len(between), last, "PUNCT"]))
    return sentences


def test_the_tagger_learns_what_no_pair_of_tags_shows():
    train, (words, tags) = tagged_by_a_distant_word(400, 0), zip(*tagged_by_a_distant_word(200, 1))

    def sentences_right(model):
        return accuracy(tags, train_tagger(train, None, Settings(model)).tag(words))[1]

    assert sentences_right("hmm") < 65
    assert sentences_right(Settings.model) >= 97
