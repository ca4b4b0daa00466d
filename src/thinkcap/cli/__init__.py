"""The `thinkcap` command. Each subcommand imports what is heavy only once it runs."""

import atexit
import gc
import io
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from thinkcap.cli.check import check
from thinkcap.cli.inspect import inspect
from thinkcap.cli.run import run
from thinkcap.cli.serve import serve
from thinkcap.cli.stats import stats
from thinkcap.cli.terminal import Complaints, complain
from thinkcap.cli.tune import tune
from thinkcap.core import ThinkcapError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (run, inspect, check, tune, stats):
    app.command()(command)
app.command(context_settings={"auto_envvar_prefix": "THINKCAP"})(serve)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """One thinking budget for reasoning LLMs, with room left for the answer."""
    if show_version or context.invoked_subcommand is None:
        print(f"thinkcap {version('thinkcap')}" if show_version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status. A fault of the user's gets one line and no traceback."""
    if arguments is None:  # The process is ours. A start makes many objects and little garbage.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    logging.lastResort = Complaints(logging.WARNING)  # Only `serve` sets up a log of its own.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model writes any character, and the locale may lack it.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        return app(arguments, prog_name="thinkcap", standalone_mode=False) or 0
    except ThinkcapError as error:
        complain(error.with_flags())
        return 1
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # typer has no public name for the base of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        complain(error.format_message())
        return 2
