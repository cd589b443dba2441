"""Imports point down the list in docs/architecture.md."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "treeproj_fast"
LEVELS = [
    {"__main__"},
    {"cli", "dropin", "spacy_component"},
    {"studies"},
    {"sweep"},
    {"projection", "grammar"},
    {"models"},
    {"chart"},
    {"trees"},
    {"batching", "resuming", "document"},
    {"formats"},
    {"kernels", "formats", "resuming"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported_names(path):
            package, part, *rest = [*name.split("."), ""]
            if package == "treeproj_fast" and part != own:
                assert LEVEL[part] > LEVEL[own], f"{path} imports {name}"
                assert "_native" not in rest, f"{path} imports the extension"
