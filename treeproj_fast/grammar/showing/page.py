"""The page of ``treeproj grammar show``."""

import html
from collections.abc import Sequence

import torch

from treeproj_fast.document import Document
from treeproj_fast.grammar.parser.grammar import Grammar
from treeproj_fast.grammar.parser.results import LatentParse
from treeproj_fast.grammar.rules.ruleset import Symbol
from treeproj_fast.grammar.showing.atlas import Atlas, Space
from treeproj_fast.trees import Tree
from treeproj_fast.trees.drawing import xml_safe

_COLOURS = {"blue": "#0072b2", "orange": "#d55e00", "green": "#009e73", "pink": "#cc79a7"}
_WIDTH, _HEIGHT, _MARGIN = 900, 340, 30
_LETTER, _LINE, _LONGEST = 7.3, 13, 24
_MOST_POINTS, _LISTED = 200, 8


@torch.no_grad()
def grammar_page(grammar: Grammar, sentences: Sequence[str | Sequence[str]] = ()) -> bytes:
    """A self-contained HTML page. Each of the ``sentences`` is parsed and placed on its maps."""
    parses = grammar.decode(sentences, vectors=True)
    atlas, page = Atlas(grammar), Document("What the latent vectors learnt", "svg")
    rules, size = grammar.rules, grammar.gaussian_members()[0].gaussians.dimensions
    page.paragraph(
        f"A {grammar.settings.model} grammar with {rules.root} symbols and {len(rules.rules):,} "
        f"rules. Each symbol has its own space of {size} dimensions, which is cut into regions "
        "here. A symbol with @ is the first part of a longer phrase."
        + f" This is the first of its {len(grammar.members)} members."
        * (len(grammar.members) > 1),
        key=True,
    )
    page.links({f"s{symbol}": atlas.names[symbol] for symbol in atlas.spaces})
    page.heading("Sentences", 2)
    if not parses:
        page.paragraph("Pass --sentence to see a tree with each node's posterior vector.")
    for parse in parses:
        _add_sentence(page, grammar, atlas, parse)
    page.heading("Symbols that are alike", 2)
    page.paragraph(
        "A context is a rule with a gap. Two symbols score 1 if the same contexts accept them, "
        "equally often, and 0 if they share none."
    )
    alike = {
        symbol: ",  ".join(f"{atlas.names[s]} ({n:.2f})" for s, n in atlas.alike(symbol)[:4])
        for symbol in atlas.spaces
    }
    page.table(
        ["Symbol", "In a sentence", "Most alike"],
        (
            [atlas.names[symbol], round(atlas.uses[symbol], 4), text]
            for symbol, text in alike.items()
        ),
    )
    page.heading("Maps", 2)
    for symbol, space in atlas.spaces.items():
        _add_space(page, atlas.names[symbol], f"s{symbol}", space)
    return page.html()


def _add_sentence(page: Document, grammar: Grammar, atlas: Atlas, parse: LatentParse) -> None:
    words = parse.tree.words
    page.heading(" ".join(words), 3)
    if parse.last_resort:
        page.paragraph("The grammar has no parse for this sentence.")
        return
    brackets, tags, rows = [], [], []
    following = [*parse.nodes[1:], ("", -1, -1)]
    for (label, start, end), after, vectors in zip(parse.nodes, following, parse.vectors):
        is_tag = start == end != after[1]
        symbol = grammar.transcriber.number(Symbol(label, "tag" if is_tag else "phrase"))
        space, name = atlas.spaces[symbol], atlas.names[symbol]
        region = int(space.nearest(vectors[:1]))
        if is_tag:
            tags.append(f"{name}·{region + 1}")
        else:
            brackets.append((f"{name}·{region + 1}", start, end))
        vector = " ".join(f"{value:+.2f}" for value in vectors[0].tolist())
        like = " | ".join(space.regions[region].contents[:3])
        rows.append([f"{name}·{region + 1}", " ".join(words[start : end + 1]), like, vector])
    tree = Tree.unchecked(words, tuple(brackets), tuple(tags))
    caption = "Each node has the number of the region that holds its posterior mean."
    page.figure(caption, {"tree": tree.svg()})
    page.table(["Node", "Words", "Its region holds", "Posterior mean"], rows)


def _add_space(page: Document, name: str, anchor: str, space: Space) -> None:
    page.heading(name, 3, anchor)
    if len(space.regions) > 1:
        caption = (
            f"The words or right-hand sides of {name}, a dot for each Gaussian, larger if more "
            f"used. This plane holds {space.shown:.0%} of their variance."
        )
        page.figure(caption, {f"map of {name}": _map(space)})
    rows = [
        [
            f"{number},\N{NO-BREAK SPACE}{colour}",
            f"{region.share:.0%}",
            " | ".join(region.contents[:_LISTED]),
            " | ".join(region.contexts[: _LISTED // 2]),
        ]
        for number, (colour, region) in enumerate(zip(_COLOURS, space.regions), 1)
    ]
    page.table(["Region", "Share", "Holds", "Preferred by"], rows)


def _map(space: Space) -> str:
    """A label is left out where it would cover that of a more used point."""
    plane = space.plane[:_MOST_POINTS]
    low, high = plane.amin(0), plane.amax(0)
    unit = ((plane - low) / (high - low)).nan_to_num(0.5)
    places = _MARGIN + unit * (torch.tensor([_WIDTH, _HEIGHT]) - 2 * _MARGIN)
    dots, texts, taken = [], [], list[tuple[float, float, float]]()
    for (x, y), point, label in zip(places.tolist(), space.points, space.labels):
        colour = list(_COLOURS.values())[label]
        radius = 2 + 8 * (point.uses / space.points[0].uses) ** 0.4
        dots.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{radius:.1f}" fill="{colour}"/>')
        name = point.name if len(point.name) <= _LONGEST else point.name[: _LONGEST - 1] + "…"
        reach = _LETTER * len(name) / 2 + 3
        x, y = min(max(x, reach), _WIDTH - reach), y - radius - 2
        if all(abs(x - a) > reach + other or abs(y - b) > _LINE for a, b, other in taken):
            taken.append((x, y, reach))
            texts.append(f'<text x="{x:.0f}" y="{y:.0f}">{html.escape(xml_safe(name))}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        'font-family="monospace" font-size="12" text-anchor="middle">'
        f'<rect width="100%" height="100%" fill="#f6f8fa"/><g opacity="0.55">{"".join(dots)}</g>'
        f"{''.join(texts)}</svg>"
    )
