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

BUDGETS, SHARES = (64, 128, 256, 512, 1024), (10, 5, 4)
QUESTION = [{"role": "user", "content": "Solve it."}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {}}}


def cut(model: Model, text: str, **options: Any) -> tuple[bool, bool, int]:
    """Whether the cut is at a line or sentence end, whether its ids come back, and the budget that it left unused."""
    template, markers, encode = model.format.template, model.format.table.markers, model.format.files.vocabulary.encode
    assert template
    prompt = template.render(QUESTION, tools=TOOLS, **template.switch.on)
    opening = markers.opening
    written = encode((text[:8000] if prompt.endswith(opening) else opening + text[:8000]).encode())
    request = Request(None, Thinking(options), QUESTION, tools=TOOLS)
    session = Session(make_plan(model, BudgetDefaults(), request), TokenPrompt(encode(prompt.encode())))
    while (call := session.next_call()) and not session.report().closed_by:
        session.receive(Chunk([*map(Token, written[len(call.generated) :][: call.max_tokens])], "length"))
    assert call
    thought = "".join(event.text for event in session.take_events() if isinstance(event, Reasoning))

    turn = {"role": "assistant", "content": "", "tool_calls": [CALL], **dict.fromkeys(THOUGHT_FIELDS, thought)}
    result = {"role": "tool", "name": "add", "tool_call_id": CALL["id"], "content": "4"}
    again = encode(template.render([*QUESTION, turn, result], tools=TOOLS, **template.switch.on).encode())
    cached, rest = encode(prompt.encode()) + call.generated, text.lstrip().removeprefix(thought)
    lands = re.match(r" *\n", rest) or (re.search(r"[.!?][\"')*]*\Z", thought) and re.match(r" +[^ a-z]", rest))
    return bool(lands), again[: len(cached)] == cached, options["budget"] - session.report().reasoning_tokens


def main(path: str, *names: str) -> None:
    with gzip.open(path) as lines:
        texts = [row["text"].removeprefix("<think>\n") for row in map(json.loads, lines) if not row.get("looping")]
    for name in names:
        model = Model.compiled(name, detect(read_model(name)), None)
        print(f"{name}\nbudget  window  at a sentence end  same ids  unused tokens   (of {len(texts)} thoughts)")
        for budget in BUDGETS:
            for window in (None, *sorted({min(budget // share, 64) for share in SHARES})):
                lands, same, unused = zip(*(cut(model, t, budget=budget, window=window) for t in texts), strict=True)
                print(f"{budget:>6}{window or 'default':>8}{sum(lands):>19}{sum(same):>10}{mean(unused):>15.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
