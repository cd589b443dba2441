"""EVALB's parameter files."""

from dataclasses import dataclass
from typing import Any

from treeproj_fast.trees.source import Source, located, read_lines, source_name

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class EvalbParams:
    """The settings of a ``.prm`` file, with EVALB's defaults."""

    name: str = "custom"
    labelled: bool = True
    cutoff: int = 40
    max_errors: int = 10  # how many sentences with other words than the gold ones are tolerated
    delete_labels: tuple[str, ...] = ()
    delete_labels_for_length: tuple[str, ...] = ()
    equal_labels: Pairs = ()
    equal_words: Pairs = ()
    quote_labels: tuple[str, ...] = ()


COLLINS = EvalbParams(
    name="COLLINS",
    max_errors=0,
    delete_labels=("TOP", "-NONE-", ",", ":", "``", "''", "."),
    delete_labels_for_length=("-NONE-",),
    equal_labels=(("ADVP", "PRT"),),
)

_NUMBERS = {"LABELED": "labelled", "CUTOFF_LEN": "cutoff", "MAX_ERROR": "max_errors"}
_LABELS = {"DELETE_LABEL": "delete_labels", "DELETE_LABEL_FOR_LENGTH": "delete_labels_for_length"}
_LABELS |= {"QUOTE_LABEL": "quote_labels"}
_PAIRS = {"EQ_LABEL": "equal_labels", "EQ_WORD": "equal_words"}


def get_params(params: Source | EvalbParams, encoding: str = "utf-8") -> EvalbParams:
    """The settings that ``"collins"`` names, or those in a parameter file."""
    if isinstance(params, EvalbParams):
        return params
    if isinstance(params, str) and params.lower() == "collins":
        return COLLINS
    settings: dict[str, Any] = {}
    for number, line in enumerate(read_lines(params, encoding), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        match line.split():
            case ["DEBUG", _]:
                pass
            case [key, value] if key in _NUMBERS and value.isdecimal():
                settings[_NUMBERS[key]] = bool(int(value)) if key == "LABELED" else int(value)
            case [key, label] if key in _LABELS:
                settings[_LABELS[key]] = (*settings.get(_LABELS[key], ()), label)
            case [key, first, second] if key in _PAIRS:
                settings[_PAIRS[key]] = (*settings.get(_PAIRS[key], ()), (first, second))
            case _:
                raise ValueError(located(params, number, f"not an EVALB setting: {line.strip()!r}"))
    if not settings:
        raise ValueError(f"{source_name(params)}: no EVALB settings in this file")
    return EvalbParams(name=source_name(params), **settings)
