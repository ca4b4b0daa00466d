"""What the upstream says of its cache and its speed, as each dialect passes it on."""

import json

import pytest

from thinkcap.chat.events import Begin, Content, Finish, add_up
from thinkcap.core import Report, Vocabulary
from thinkcap.gateway.dialects import ROUTES

from support.gateway import QUESTION

TIMINGS = {"predicted_n": 1, "predicted_ms": 20.0}
REPORT = Report(None, None, 0, 0, None, None)


def endings(route, **figures):
    """The whole reply, and the last event of the stream that has the usage."""
    body = {"input" if route == "/responses" else "messages": QUESTION, "stream_options": {"include_usage": True}}
    finish = Finish(0, "stop", None, 10, 1, REPORT, [], **figures)
    events, streamed = [Begin("toy", Vocabulary([b"a"], {})), Content(0, "a"), finish], ROUTES[route](body)
    lines = b"".join(map(streamed.stream, events)).decode().splitlines()
    last = json.loads([line for line in lines if '"thinkcap"' in line][-1].removeprefix("data: "))
    return ROUTES[route](body).whole(events[0], add_up(events)), last.get("response", last)


@pytest.mark.parametrize(
    ("route", "counts"),
    [
        ("/chat/completions", {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 7}}),
        ("/responses", {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 7, "cache_write_tokens": 0}}),
        ("/messages", {"input_tokens": 3, "cache_read_input_tokens": 7}),
        ("/api/chat", {"prompt_eval_count": 10, "prompt_eval_cached_count": 7}),
    ],
)
def test_cached_tokens_and_timings_come_back(route, counts):
    for reply in endings(route, cached_tokens=7, timings=TIMINGS):
        assert {name: reply.get("usage", reply)[name] for name in counts} == counts
        assert reply["timings"] == TIMINGS


@pytest.mark.parametrize("route", ["/chat/completions", "/messages", "/api/chat"])
def test_no_figure_is_made_up(route):
    for reply in map(json.dumps, endings(route)):
        assert "cache" not in reply and "timings" not in reply
