"""How `thinkcap run` shows a response: in full on a terminal, and the answer alone in a pipe."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from thinkcap.core import Delta, Response, Transcript

Show = Callable[[Delta], None]

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not drive the terminal.


def open_screen(transcript: Transcript, as_json: bool) -> AbstractContextManager[Show]:
    return _json(transcript) if as_json else _terminal(transcript) if sys.stdout.isatty() else _pipe()


@contextmanager
def _json(transcript: Transcript) -> Iterator[Show]:
    yield lambda delta: None
    print(json.dumps(transcript.response().to_dict(), ensure_ascii=False))


@contextmanager
def _pipe() -> Iterator[Show]:
    yield lambda delta: print(delta.content, end="", flush=True)
    print()


@contextmanager
def _terminal(transcript: Transcript) -> Iterator[Show]:
    console = Console()
    line = Text()  # Finished lines scroll away; only this one and the count are redrawn.
    thinking = False

    def write(text: str, style: str = "") -> None:
        nonlocal line
        line.append(_CONTROL_CODES.sub("", text), style)
        *finished, line = line.split(allow_blank=True)
        for each in finished:
            console.print(each)

    def show(delta: Delta) -> None:
        nonlocal thinking
        write(delta.reasoning, "dim")
        thinking = thinking or bool(delta.reasoning)
        if delta.content:
            write(("\n\n" if thinking else "") + delta.content)
            thinking = False
        report = transcript.machine.report(transcript.state)
        live.update(Group(line, Text(f"thought {report.reasoning_tokens}/{report.budget}", "cyan")), refresh=True)

    with Live(Text("reading the prompt", "cyan"), console=console, auto_refresh=False, transient=True) as live:
        try:
            yield show
        finally:
            live.update("")
            console.print(line)
    console.print(Text(f"\n{_summary(transcript.response())}", "cyan"), soft_wrap=True)


def _summary(response: Response) -> str:
    report = response.report
    closed = f"closed by {report.closed_by}" if report.closed_by else "no block closed"
    ending = "finished" if response.finish_reason == "stop" else "stopped at max tokens"
    return (
        f"thought {report.reasoning_tokens}/{report.budget} tokens, {closed}, {report.forced_tokens} forced, {ending}"
    )
