"""The latent grammars beside each other on CRAFT, with paired intervals.

    pytest benchmarks/test_latent_models.py -s

Each is one member, trained on every fifth training tree (CRAFT_EVERY=1 takes them all), and scored
on the dev set. A span model learns apart from the grammar, so all rows share the first one's.
"""

import functools
import os
from dataclasses import replace

import pytest

from benchmarks.test_grammar import treebank
from benchmarks.trained import cpu_seconds, one_thread, trained
from tests.shared_data import needs_data
from treeproj_fast.grammar import Grammar, Settings, train_grammar
from treeproj_fast.trees import compare, evalb

pytestmark = needs_data

EVERY = int(os.environ.get("CRAFT_EVERY", "5"))
FIRST = Settings(members=1, dimensions=12, components=8, span_model=True)
ALONE = replace(FIRST, span_model=False, pcfg_weight=0)
ROWS = {
    "`gm-lveg-s`, d = 12, K = 8": FIRST,
    "K auto": replace(ALONE, components="auto"),
    "K = 1": replace(ALONE, components=1),
    "`gm-lveg-d`, d = 6": replace(ALONE, model="gm-lveg-d", dimensions=6),
    "`gm-lveg-f`, d = 4": replace(ALONE, model="gm-lveg-f", dimensions=4),
    "`lvg-d`, 5 subtypes": Settings("lvg-d", subtypes=5, span_model=False, pcfg_weight=0),
    "`lvg-g`, 5 subtypes": Settings("lvg-g", subtypes=5, span_model=False),
    "`cvg`, d = 5 over 4 subtypes": Settings("cvg", dimensions=5, subtypes=4),
    "d = 3": replace(ALONE, dimensions=3),
    "d = 6": replace(ALONE, dimensions=6),
    "d = 24": replace(ALONE, dimensions=24),
    "K = 2": replace(ALONE, components=2),
    "K = 16": replace(ALONE, components=16),
    "`lvg-g`, 16 subtypes": Settings("lvg-g", span_model=False),
    "3 members": replace(ALONE, members=3),
}


def grammar_for(settings, train):
    own = settings.completed("grammar", len(train))
    sizes = own.members, own.dimensions, own.components, own.subtypes, own.span_model
    name = "-".join(map(str, ("craft", EVERY, own.model, *sizes)))
    return trained(name, Grammar, lambda out: train_grammar(train, None, settings, out=out))


def counts_and_speed(grammar, dev):
    with one_thread():
        spent, parses = cpu_seconds(lambda: grammar.decode([tree.words for tree in dev]))
    rows = evalb(dev, [parse.tree for parse in parses], keep_all=True).rows
    return [row.counts for row in rows], len(dev) / spent


def rule_parameters(grammar):
    """Those that rules own. The lexicons' networks are alike, and ten times as large."""
    of_words = ("lexicon", "encoder", "word_vectors", "span_model")
    named = grammar.named_parameters()
    return sum(own.numel() for name, own in named if not any(part in name for part in of_words))


@pytest.fixture(scope="module")
def table():
    train, dev, _ = treebank("craft")
    train, dev = train[::EVERY], [tree for tree in dev if len(tree) <= 40]
    span_model, first = grammar_for(FIRST, train).span_model, {}

    def row(name):
        grammar, cells = grammar_for(ROWS[name], train), []
        for column in (None, span_model)[: 1 if grammar.settings.model == "cvg" else 2]:
            grammar.span_model = column
            counts, speed = counts_and_speed(grammar, dev)
            found = compare(counts, {"first": first.setdefault(column, counts)})
            gap = found.rivals["first"].difference
            cells += [f"{found.f1.value:.2f}", f"{gap.value:+.1f} ± {(gap.high - gap.low) / 2:.1f}"]
            cells.append(f"{speed:.0f}")
        assert found.f1.value > 70, "the plain PCFG scores about that"
        size = f"{rule_parameters(grammar) / 1000:.0f}k"
        components = f"{sum(grammar.rules.row_counts):,}" if grammar.layout.mixtures else ""
        return f"| {' | '.join([name, size, components, *cells])} |"

    print("\n| Model | Rule parameters | Components |" + " F1 | Gap | Speed |" * 2)
    row = functools.cache(row)
    row(next(iter(ROWS)))
    return row


@pytest.mark.parametrize("name", ROWS)
def test_row(name, table):
    print(f"\n{table(name)}")
