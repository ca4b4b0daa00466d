"""Nothing depends on where the upstream's bytes or tokens are split."""

import json
import random

import pytest

from thinkcap.chat.events import add_up
from thinkcap.chat.generation import Chunk, TokenPrompt
from thinkcap.chat.request import Request, Thinking
from thinkcap.core import Token, pick_options
from thinkcap.formats.load import format_of
from thinkcap.gateway.policy.config import Config
from thinkcap.models.model import Model
from thinkcap.session.answer import Stops
from thinkcap.session.plan import make_plan
from thinkcap.session.session import Session
from thinkcap.upstreams.http import JsonLines

from support.cases import CASES


def pieces(whole, chance):
    cuts = sorted({0, len(whole), *(chance.randint(0, len(whole)) for _ in range(chance.randint(0, len(whole))))})
    return [whole[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007


@pytest.mark.parametrize("framing", ["data: {}\n\n", "data:{}\r\n\r\n", ": ping {{\nevent: x\ndata: {}\n\n", "{}\n"])
def test_events_are_the_same_however_the_bytes_are_split(framing):
    objects = [{"text": "兔\n\u2028</th"}, {"text": "ink> {"}, {"done": True}]
    data = (
        "".join(framing.format(json.dumps(each, ensure_ascii=False)) for each in objects).encode() + b"data: [DONE]\n\n"
    )
    for seed in range(100):
        lines = JsonLines()
        assert [
            each for piece in pieces(data, random.Random(seed)) for each in json.loads(lines.feed(piece))
        ] == objects


def test_stop_strings_are_found_however_the_text_is_split():
    for seed in range(300):
        chance = random.Random(seed)
        text, strings = "".join(chance.choices("abc", k=20)), ["abca", "bcb", "cc"][: chance.randint(1, 3)]
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(strings))), None)
        expected = text if end is None else min(text[:end].removesuffix(string) for string in strings)
        stops = Stops(strings)
        assert "".join(map(stops.feed, pieces(text, chance))) + stops.flush() == expected


def steer(case, split):
    tokenizer, prompt, _, budget, max_tokens = case.arguments()
    model = Model.compiled("toy", format_of(tokenizer, frozenset(), None, None), None)
    request = Request(
        None, Thinking(pick_options({"budget": budget})), prompts=[prompt], max_tokens=max_tokens, stop=["head and"]
    )
    session = Session(make_plan(model, Config().rules("toy"), request), TokenPrompt(prompt), choice=0)
    while call := session.next_call():
        script = case.arguments()[2]
        script.serve(call)
        for tokens in split(script.output[len(call.generated) :]):
            session.receive(Chunk([*map(Token, tokens)]))
        session.receive(Chunk([], "length"))
    return add_up(session.take_events())


@pytest.mark.parametrize("name", CASES)
def test_the_reply_is_the_same_however_the_tokens_are_grouped(name):
    whole = steer(CASES[name], lambda tokens: [tokens])
    assert whole[0].content
    for chance in map(random.Random, range(5)):
        assert steer(CASES[name], lambda tokens, chance=chance: pieces(tokens, chance)) == whole
