"""The ``treeproj`` program: its commands, and how it fails."""

import atexit
import io
import os
import sys
import warnings
from contextlib import suppress

import typer

from treeproj_fast.cli.evaluate import evaluate
from treeproj_fast.cli.grammar import app as grammar
from treeproj_fast.cli.info import info
from treeproj_fast.cli.project import project
from treeproj_fast.cli.report import report
from treeproj_fast.cli.study import app as study
from treeproj_fast.cli.sweep import sweep
from treeproj_fast.cli.tagger import app as tagger

app = typer.Typer(
    name="treeproj",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
)


@app.callback()
def treeproj() -> None:
    """Tree projections of transformers, and latent vector grammars."""


app.command("project")(project)
app.command("eval")(evaluate)
app.add_typer(grammar, name="grammar")
app.add_typer(tagger, name="tagger")
app.command("sweep")(sweep)
app.command("report")(report)
app.add_typer(study, name="study")
app.command("info")(info)


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{error}; pip install 'treeproj_fast[all]' adds every optional package"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines())


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"treeproj: warning: {message}", file=sys.stderr)


def main() -> None:
    """Run a command. A fault of the input or the installation is one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # what the readers expect, whatever the locale
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                app(prog_name="treeproj")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"treeproj: error: {_describe(error)}")


def program() -> None:
    """``main``, as a process of its own."""
    status = 1
    if "OMP_WAIT_POLICY" not in os.environ:  # else idle threads spin for as long as Python runs
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # It runs last, after the threads and the other handlers. Taking torch's objects apart one by
    # one, which would follow, is wasted on a process that is ending.
    atexit.register(lambda: _leave(status))
    try:
        main()
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise


def _leave(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
