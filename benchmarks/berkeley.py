"""The Berkeley parser 1.7, from its jar. It needs Java."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.commands import Run, run, text_file
from treeproj_fast.trees import Tree
from treeproj_fast.trees.pairing import read_parses
from treeproj_fast.trees.words import escape

_PACKAGE = "edu.berkeley.nlp.PCFGLA"


class Berkeley:
    """Trained in ``folder``, with this many cycles of splitting and merging."""

    def __init__(self, jar: Path, train: Sequence[Tree], cycles: int, folder: Path) -> None:
        self._jar, self._folder, self._grammar = jar, folder, folder / "grammar.gr"
        file = folder / "train.mrg"
        file.write_text("".join(f"( {tree} )\n" for tree in train), "utf-8")
        options = "-path", file, "-treebank", "SINGLEFILE", "-SMcycles", cycles
        self.training = self._java("GrammarTrainer", *options, "-out", self._grammar)

    def parse(self, sentences: Sequence[Sequence[str]]) -> tuple[list[Tree | None], float]:
        """The trees, and the CPU-seconds beyond those of a single sentence."""
        escaped = [list(map(escape, words)) for words in sentences]
        one, every = (
            self._java("BerkeleyParser", "-gr", self._grammar, "-inputFile", file)
            for file in (text_file(self._folder, own) for own in (escaped[:1], escaped))
        )
        (output := self._folder / "parses.mrg").write_text(every.printed, "utf-8")
        return [
            each.tree for each in read_parses(output).found
        ], every.cpu_seconds - one.cpu_seconds

    def _java(self, program: str, *arguments: object) -> Run:
        # The serial collector takes the least CPU time.
        return run(
            "java", "-XX:+UseSerialGC", "-cp", self._jar, f"{_PACKAGE}.{program}", *arguments
        )
