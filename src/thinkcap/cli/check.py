"""`thinkcap check`: which budget fields a server honours, and which promises it breaks."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from thinkcap.cli import flags
from thinkcap.cli.terminal import printable

if TYPE_CHECKING:
    from thinkcap.check.examination import Result

_STATUSES = {"pass": 0, "fail": 1, "unknown": 3}  # 2 is a usage error.
_WORDS = {"ignored": "IGNORED", "broken": "BROKEN", "unknown": "could not tell"}
_PROMISES = {
    "answer_room": "room for the answer",
    "no_stray_marker": "no stray marker",
    "no_second_turn": "no second turn",
    "stop_in_answer_only": "no stop in the thought",
}


def check(
    url: Annotated[str, Argument(help="The server's address, such as http://127.0.0.1:8080.", show_default=False)],
    model: Annotated[str | None, Option(help="The model to ask, if the server has several.")] = None,
    api_key: Annotated[str | None, Option(envvar="THINKCAP_CHECK_KEY", help="The key that the server wants.")] = None,
    tokenizer: Annotated[str | None, Option(help="The model's Hub id or folder, if the server hides it.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Show which budget fields a server honours, and which promises it breaks.

    It sends at most 16 short chats, and then tries a cut as the gateway would make it.
    The exit status is 0 for a pass, 1 for a fault and 3 if it could not tell.
    """
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise BadParameter("it holds a character that a header cannot", param_hint="--api-key")

    import asyncio

    from rich.console import Console

    from thinkcap.check.examination import examine

    with Console(stderr=True).status("asking the server"):
        result = asyncio.run(examine(url, model, api_key, tokenizer))
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print(*map(printable, _lines(result, bool(api_key))), sep="\n")
    raise Exit(_STATUSES[result.verdict])


def _lines(result: "Result", needs_key: bool) -> Iterator[str]:
    yield f"{result.model} on {result.server or 'an unknown server'} at {result.url}"
    yield from ("", "Budget fields")
    for field, verdict in result.fields.items():
        yield f"  {field:<38}{_WORDS.get(verdict, verdict)}"
    yield from ("", "Promises")
    for promise, finding in result.promises.items():
        yield f"  {_PROMISES[promise]:<24}{_WORDS.get(finding.verdict, finding.verdict)}: {finding.detail}"
    yield ""
    if result.mode:
        yield f"thinkcap would serve it in {result.mode} mode: {result.cost}."
    if result.verdict == "pass":
        yield "Pass: no budget field is ignored, and no promise is broken."
    elif result.verdict == "unknown":
        yield "Could not tell. The check needs a model that reasons at length, and a server that shows its reasoning."
    elif result.cure:
        key = ", with the server's key in THINKCAP_UPSTREAM_KEY," if needs_key else ""
        yield f"Fail. To cure it, run this{key} and point your clients at the address that it prints:"
        yield f"  {result.cure}"
    elif result.server == "thinkcap":
        yield "Fail. If the gateway runs with --mode delegate, start it without: the server's own cap keeps less."
    else:
        yield f"Fail. thinkcap could not cut a thought on this server either: {result.no_cure}"
