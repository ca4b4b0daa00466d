"""What must stay out of the log: the text of prompts and replies, and control codes."""

import io
import json
import logging
from urllib.parse import quote

import pytest
from aiohttp import web

from thinkcap import FormatError, ModelError, UpstreamError
from thinkcap.gateway.ops import logs
from thinkcap.gateway.ops.stats import summarise

from support.faults import at
from support.gateway import QUESTION, eventually
from support.tool_loop import TOOLS

CHAT, SECRET = "/v1/chat/completions", "tulip-4417"
CONTROLS = "\x1b[2J\x07\r\x7f\x9b\u202e\u2028"


class Log(io.StringIO):
    def lines(self, count):
        eventually(lambda: self.getvalue().count("\n") >= count)
        assert SECRET not in self.getvalue()
        assert self.getvalue().replace("\n", "").isprintable()
        return [*map(json.loads, self.getvalue().splitlines())]


@pytest.fixture
def running(before):
    return before()


@pytest.fixture
def log(running, caplog):
    caplog.set_level(logging.INFO, "thinkcap")
    handler = logging.StreamHandler(Log())
    handler.setFormatter(logs._JsonFormatter())
    logging.getLogger().addHandler(handler)
    yield handler.stream
    logging.getLogger().removeHandler(handler)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"thinking_message": f"{SECRET}</think>"}, "the message"),
        ({"thinking_message": [SECRET]}, "thinking_message must be text"),
        ({"reasoning_effort": SECRET}, "reasoning_effort must be none, minimal, low, medium, high, xhigh, max"),
    ],
)
def test_a_refused_value_is_quoted_to_its_client_alone(running, log, fields, cause):
    assert SECRET in running.send(f"{CHAT}?q={SECRET}", {"messages": QUESTION, **fields}).text
    assert log.lines(1)[-1]["error"] == cause


@pytest.mark.parametrize(
    ("position", "words", "cause"),
    [
        (0, "bad", "the upstream answered 400"),
        (2, "bad", "the upstream answered 400"),
        (0, "over the context length", "prompt is too long"),
    ],
)
def test_an_upstreams_echo_goes_to_the_client_alone(running, log, position, words, cause):
    async def echo(request):
        error = {"error": {"message": f"{SECRET} is {words}{CONTROLS}", "code": 400}}
        return error if position else web.json_response(error, status=400)

    running.upstream.interfere = at(position, echo)
    assert SECRET in running.send(CHAT, {"messages": QUESTION, "stream": True}).text
    assert log.lines(1)[-1]["error"] == cause


def test_a_broken_call_is_not_logged(running, log):
    broken = f'<tool_call>\n{{"pin": "{SECRET}" "tries": 3}}\n</tool_call><|im_end|>'
    running.upstream.say(f"so\n</think>\n\n{broken}", broken)
    assert running.send(CHAT, {"messages": QUESTION, "tools": TOOLS}).status == 502
    assert "tool call" in log.lines(1)[-1]["error"]


def test_control_codes_are_escaped_and_stats_reads_them_back(running, log):
    running.send(f"/{quote(CONTROLS)}%ff")
    running.send(CHAT, {"model": CONTROLS, "messages": QUESTION, "thinking_budget": 2})
    logs.log.warning("waiting: %s", CONTROLS)
    lines = log.lines(3)
    assert any(line.get("path", "").startswith(f"/{CONTROLS}") for line in lines)
    assert any(line.get("message") == f"waiting: {CONTROLS}" for line in lines)
    assert summarise(io.BytesIO(log.getvalue().encode())).models["toy"].answers == 1


def test_other_modules_lines_keep_their_cause_and_lose_what_they_quote(log):
    logs.log.warning("a trial failed: %s", UpstreamError(f"the upstream answered 500: {SECRET}"))
    logs.log.warning("%s", FormatError(f"the model's vocabulary cannot spell {SECRET.encode()!r}"))
    logs.log.warning("%s", ModelError("cannot load qwen3:8b: no such file", settings=("tokenizer",)))
    logging.getLogger("library").warning("cannot read %s", SECRET)
    logging.getLogger("asyncio").error(f"Exception in callback send({SECRET})", exc_info=ValueError(SECRET))
    assert [line["message"] for line in log.lines(5)] == [
        "a trial failed: the upstream answered 500",
        "the model's vocabulary cannot spell",
        "cannot load qwen3:8b: no such file (see --tokenizer)",
        "library: cannot read %s",
        "asyncio: Exception in callback send",
    ]
