"""What it costs to read one long argument of a tool call, at two lengths, beside transformers' response parser.

    python benchmarks/calls.py

The argument is Python's own library, or a text made only of the format's tags. It is fed four characters at a time,
as tokens are. The peer is given plain JSON between two tags, the one format that it reads with no set-up.
"""

import json
import sysconfig
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers.utils.chat_parsing import ResponseParser

from thinkcap.core import Markers
from thinkcap.tools.derive import Writer, derive
from thinkcap.tools.format import FunctionCall
from thinkcap.tools.reader import CallReader
from thinkcap.tools.samples import tools_for

SHORT, LONG, TOKEN = 1 << 16, 1 << 20, 4


def as_json(calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call._asdict())}\n</tool_call>" for call in calls)


def as_tags(calls):
    def body(call):
        return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in call.arguments.items())

    return "\n".join(f"<tool_call>\n<function={call.name}>\n{body(call)}</function>\n</tool_call>" for call in calls)


def read(write: Writer, call: FunctionCall, tokens: list[str]) -> None:
    reader = CallReader(derive(write, Markers("<think>", "</think>", "</think>")), tools_for([call]))
    pieces = [piece for token in tokens for piece in reader.feed(token)] + reader.finish(cut_short=False)
    assert pieces[-1] == call


def read_by_peer(call: FunctionCall, tokens: list[str]) -> None:
    field = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    parser = ResponseParser({"start_anchor_pattern": r"\A", "fields": {"call": field}}, prefix="")
    for token in tokens:
        parser.feed(token)
    assert parser.finalize()[0]["call"] == call._asdict()


def seconds(reader: Callable[[FunctionCall, list[str]], None], write: Writer, argument: str) -> float:
    text = write([call := FunctionCall("save", {"text": argument})])
    tokens = [text[at : at + TOKEN] for at in range(0, len(text), TOKEN)]
    start = time.process_time()
    reader(call, tokens)
    return time.process_time() - start


def main() -> None:
    code = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-i]*.py")))
    tags = "a</parameter></function></tool_call>, <parameter=b>; " * (LONG // 32)
    rows = {
        "JSON, code": (partial(read, as_json), as_json, code),
        "Tags, code": (partial(read, as_tags), as_tags, code),
        "Tags, only tags": (partial(read, as_tags), as_tags, tags),
        "transformers: JSON, code": (read_by_peer, as_json, code),
    }
    print("| Format, argument | 64 kB, in s | 1 MB, in s | Ratio, for 16 times the length |\n|---|---|---|---|")
    for name, (reader, write, text) in rows.items():
        seconds(reader, write, "warm")
        short, long = (seconds(reader, write, text[:length]) for length in (SHORT, LONG))
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.0f} |", flush=True)


if __name__ == "__main__":
    main()
