"""Options that ``grammar train`` and ``tagger train`` share."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from treeproj_fast.grammar.settings import Settings, Task, models_for

Out = Annotated[
    str, typer.Option("--out", metavar="DIR", help="The model's folder. A killed run resumes here.")
]
Dev = Annotated[
    str | None, typer.Option("--dev", metavar="DEV", help="Held-out data that picks the epoch.")
]
ModelFolder = Annotated[str, typer.Argument(metavar="DIR", help="A trained model's folder.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a model that is in DIR.")]
Device = Annotated[str | None, typer.Option(help="Default: the GPU if there is one.")]
Precision = Annotated[str, typer.Option(help="Of an encoder's matrix products: fp32 or bf16.")]
Exact = Annotated[bool, typer.Option("--exact", help="Prune nothing.")]

_SETTINGS = {
    "model": "One of {models}.",
    "members": "Models whose posteriors are multiplied.",
    "components": "K: the most Gaussians in a rule's mixture, or auto to learn each rule's.",
    "lexical_components": "The Gaussians in a word's mixture.",
    "dimensions": "d: the size of a latent vector.",
    "subtypes": "Subtypes of each symbol of an LVG.",
    "epochs": "Passes over the data; ten a time under EM.",
    "batch": "Sentences in an update. Default: by data size.",
    "rate": "Multiplies the learning rates.",
    "decay": "Multiplies the weight decay, or EM's smoothing.",
    "threshold": "The posterior, under the plain PCFG or HMM, that a rival must have.",
    "seed": "The same seed and thread count give the same model.",
    "span_model": "A parser's small network over labelled spans. Default: on, where it can be.",
    "pcfg_weight": "The power of the PCFG that a parser is multiplied by. 0.2 with no span model.",
    "encoder": "A Hugging Face encoder, by name or folder, that reads each word in context.",
    "freeze": "Keep the encoder as it is, and compute its states once.",
    "precision": "Of the encoder's products in training: bf16 where the device has it, or fp32.",
}


def with_settings(task: Task) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command an option for each setting, in place of its parameter ``settings``."""

    def decorate(train: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(train)
        def command(**given: Any) -> None:
            with contextlib.suppress(TypeError, ValueError):  # it may be auto
                given["components"] = int(given["components"])
            settings = Settings(**{name: given.pop(name) for name in _SETTINGS})
            settings.completed(task)
            train(settings, **given)

        _, *parameters = inspect.signature(train).parameters.values()
        of_settings = inspect.signature(Settings).parameters
        for name, text in _SETTINGS.items():
            option = typer.Option(help=text.format(models=", ".join(models_for(task))))
            field = of_settings[name]
            kind = str | None if name == "components" else field.annotation
            parameters.append(field.replace(annotation=Annotated[kind, option]))
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        return command

    return decorate


def report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
