"""Where cuts fall in recorded thoughts, and whether a cut thought comes back with the ids that the server has cached.

python benchmarks/landing.py THOUGHTS.jsonl.gz MODEL...

Each line of THOUGHTS has a `text`, and those that are `looping` are left out.
"""

import gzip
import json
import re
import sys
from statistics import mean
from typing import Any

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Reasoning
from thinkcap.chat.generation import Chunk, TokenPrompt
from thinkcap.chat.request import Request, Thinking
from thinkcap.core import Token
from thinkcap.formats.detect import detect
from thinkcap.formats.load import read_model
from thinkcap.formats.template import THOUGHT_FIELDS
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan
from thinkcap.session.session import Session

BUDGETS = (64, 128, 256, 512)
QUESTION = [{"role": "user", "content": "Solve it."}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {}}}


def cut(model: Model, text: str, in_engine: bool, **options: Any) -> tuple[bool, bool, bool, int]:
    """Whether the cut is at a sentence end or inside a number, whether its ids come back, and the unused budget."""
    template, markers, encode = model.format.template, model.format.table.markers, model.format.files.vocabulary.encode
    assert template
    prompt = template.render(QUESTION, tools=TOOLS, **template.switch.on)
    opening = markers.opening
    written = encode((text[:8000] if prompt.endswith(opening) else opening + text[:8000]).encode())
    request = Request(None, Thinking(options), QUESTION, tools=TOOLS)
    plan = make_plan(model, BudgetDefaults(), request)
    session = Session(plan, TokenPrompt(encode(prompt.encode())), steers_itself=in_engine)
    while (call := session.next_call()) and not session.report().closed_by:
        session.receive(Chunk([*map(Token, written[len(call.generated) :][: call.max_tokens])], "length"))
    assert call
    thought = "".join(event.text for event in session.take_events() if isinstance(event, Reasoning))

    turn = {"role": "assistant", "content": "", "tool_calls": [CALL], **dict.fromkeys(THOUGHT_FIELDS, thought)}
    result = {"role": "tool", "name": "add", "tool_call_id": CALL["id"], "content": "4"}
    again = encode(template.render([*QUESTION, turn, result], tools=TOOLS, **template.switch.on).encode())
    cached, rest = encode(prompt.encode()) + call.generated, text.lstrip().removeprefix(thought)
    lands = re.match(r" *\n", rest) or (re.search(r"[.!?][\"')*]*\Z", thought) and re.match(r" +[^ a-z]", rest))
    splits = re.search(r"\d[.,]?\Z", thought) and re.match(r"\d" if thought[-1] in ".," else r"[.,]?\d", rest)
    unused = options["budget"] - session.report().reasoning_tokens
    return bool(lands), bool(splits), again[: len(cached)] == cached, unused


def main(path: str, *names: str) -> None:
    with gzip.open(path) as lines:
        texts = [row["text"].removeprefix("<think>\n") for row in map(json.loads, lines) if not row.get("looping")]
    for name in names:
        model = Model.compiled(name, detect(read_model(name)), None)
        print(f"{name}, of {len(texts)} thoughts")
        print("budget  cut by           at a sentence end  inside a number  same ids  unused tokens")
        for budget in BUDGETS:
            ways = {"session": (False, None), "session, a fifth": (False, budget // 5), "table": (True, None)}
            for way, (in_engine, window) in ways.items():
                cuts = (cut(model, text, in_engine, budget=budget, window=window) for text in texts)
                lands, splits, same, unused = zip(*cuts, strict=True)
                print(f"{budget:>6}  {way:<16}{sum(lands):>18}{sum(splits):>17}{sum(same):>10}{mean(unused):>15.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
