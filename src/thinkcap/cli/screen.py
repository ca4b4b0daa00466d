"""How `thinkcap run` shows a reply: in full on a terminal, and the answer alone in a pipe."""

import re
import sys

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from thinkcap.cli.terminal import complain, printable, printable_json
from thinkcap.client.reply import Reply
from thinkcap.client.sync_client import Stream

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not drive the terminal.


def say_loading(name: str) -> None:
    if sys.stderr.isatty():
        Console(stderr=True).print(Text(f"loading {printable(name)}", "cyan"), soft_wrap=True)


def show(stream: Stream, as_json: bool) -> Reply:
    if sys.stdout.isatty() and not as_json:
        _show_on_terminal(stream)
        return stream.reply()
    if as_json:
        print(printable_json(stream.reply().to_dict()))
    else:
        for delta in stream:
            print(delta.content, end="", flush=True)
        print(flush=True)
    if (reply := stream.reply()).finish_reason == "length":
        complain("the answer ran out of tokens; raise --max-tokens, or lower --budget")
    return reply


def _show_on_terminal(stream: Stream) -> None:
    console = Console()
    line = Text()  # Finished lines scroll away; only this one and the count are redrawn.
    after_thought = False
    with Live(Text("reading the prompt", "cyan"), console=console, auto_refresh=False, transient=True) as live:
        try:
            for delta in stream:
                line.append(_CONTROL_CODES.sub("", delta.reasoning), "dim")
                line.append("\n\n" if after_thought and delta.content else "")
                line.append(_CONTROL_CODES.sub("", delta.content))
                after_thought = bool(delta.reasoning)
                *finished, line = line.split(allow_blank=True)
                for each in finished:
                    console.print(each)
                count = f"thought {report.reasoning_tokens}/{report.budget}" if (report := stream.report) else ""
                live.update(Group(line, Text(count, "cyan")), refresh=True)
        finally:
            live.update("")
            console.print(line)
    console.print(Text(f"\n{_summary(stream.reply())}", "cyan"), soft_wrap=True)


def _summary(reply: Reply) -> str:
    report, ending = reply.report, "stopped at max tokens" if reply.finish_reason == "length" else "finished"
    if report.mode in ("delegate", "none"):
        return f"thought {report.reasoning_tokens} tokens, {ending}"
    closed = f"closed by {report.closed_by}" if report.closed_by else "no block closed"
    spent = f"{report.forced_tokens} forced" if report.mode == "steer" else f"in {report.mode} mode"
    spent += f", {report.trial_tokens} in trials" if report.trials else ""
    return f"thought {report.reasoning_tokens}/{report.budget} tokens, {closed}, {spent}, {ending}"
