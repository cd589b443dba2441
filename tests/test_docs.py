"""The manual's Python examples run, and its links lead somewhere."""

import importlib
import re
from pathlib import Path

import pytest

from tests.grammar import toy
from tests.shared_data import from_hub
from treeproj_fast.grammar import Settings, train_grammar
from treeproj_fast.models.checkpoints import WordTokenizer, save_checkpoint
from treeproj_fast.models.paper import PaperEncoder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def a_training_run():
    pytest.importorskip("pyarrow")
    trees = toy.treebank(6)
    Path("dev.trees").write_text("".join(f"{tree}\n" for tree in trees))
    tokenizer = WordTokenizer.from_sentences(" ".join(tree.words) for tree in trees)
    model = PaperEncoder(len(tokenizer.vocabulary), depth=3, width=16, heads=2, hidden=16)
    Path("runs/seed0").mkdir(parents=True)
    save_checkpoint("runs/seed0/checkpoint-1", model.state_dict(), tokenizer, heads=2)
    return {"model": model, "tokenizer": tokenizer, "sentences": trees, "batches": range(500)}


def a_treebank():
    pytest.importorskip("matplotlib")
    Path("gold.mrg").write_text("".join(f"{tree}\n" for tree in toy.treebank(4)))
    return {}


def a_grammar():
    pytest.importorskip("spacy")
    importlib.import_module("treeproj_fast.spacy_component")  # a checkout has no entry point
    train_grammar(toy.treebank(20), None, Settings("pcfg"), out="my-grammar")
    return {}


# The files and variables that a page's examples take for granted.
GIVEN = {"sweeps.md": a_training_run, "tree-likeness.md": a_treebank, "text.md": a_grammar}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(examples(page))
    for name in re.findall(r'from_pretrained\("([\w-]+/[\w.-]+)"', code):
        import transformers

        from_hub(transformers.AutoConfig.from_pretrained, name)
    monkeypatch.chdir(tmp_path)
    given = GIVEN.get(page.name, dict)()
    exec(compile(code, page.name, "exec"), {"__name__": "example", **given})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
