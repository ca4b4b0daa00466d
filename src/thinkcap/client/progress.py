"""Shows on stderr how far a long job has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

_SPEED_SECONDS = 1800  # The time left is estimated over this period, since one reply can take minutes.


@contextmanager
def progress_bar(unit: str, total: int | None, done: int = 0, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each item. A file or a pipe gets a line for each percent in place of a bar."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True, force_jupyter=False)  # In its notebook mode, rich draws nothing without ipywidgets.
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        speed_estimate_period=_SPEED_SECONDS,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, failures = bar.add_task(unit, total=total, completed=done), 0

    def advance(failed: bool = False) -> None:
        nonlocal done, failures
        done, failures = done + 1, failures + failed
        label = f"{unit}, {failures} failed" if failures else unit
        bar.update(task, advance=1, description=label)
        whole = total or 10 ** max(len(str(done)), 3)  # With no total, the lines thin out as the count grows.
        if shown and not console.is_interactive and 100 * done // whole > 100 * (done - 1) // whole:
            print(f"{done}/{total or '?'} {label}", file=sys.stderr, flush=True)

    with bar if shown and console.is_interactive else nullcontext():
        yield advance
