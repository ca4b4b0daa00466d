"""Seeded damage to clients' bodies and to upstreams' replies: no 500, no hang, and nothing left running."""

import json
import logging
import os
import random
from copy import deepcopy

import pytest
from aiohttp import web

from thinkcap.gateway.dialects import ROUTES

from support.cases import ENDLESS
from support.gateway import QUESTION, eventually, gateway_before
from support.standin import KINDS

ROUNDS = int(os.environ.get("THINKCAP_FUZZ_ROUNDS", "8"))
ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 1e308, 1 << 70, "", "x", "\0", "-1", "</think>", "9" * 5000, "[" * 2000),
    *([], [[]], [None], [-1], [1 << 70], ["x"], [{}], {}, {"": None}, {"type": []}, {"9" * 5000: 1}, {"²": 1}),
    *({"messages": 1}, {"tools": 1}, {"self": 1}, '{"a":' * 2000 + "1" + "}" * 2000),
]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SAMPLING = {"model": "toy", "stream": False, "temperature": 1, "thinking_budget": 3}
OPENAI = SAMPLING | {"max_tokens": 40, "n": 1, "seed": 1, "stop": ["x"]}
NOT_EVERYWHERE = [{"logit_bias": {"5": 1}}, {"logprobs": True}, {"grammar": "root ::= x"}, {"stream": True}, {}, {}]


def history(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [
        *QUESTION,
        {"role": "assistant", "content": "so", "reasoning_content": "so", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "2"},
    ]


MESSAGES = {
    "model": "toy",
    "system": [{"type": "text", "text": "so"}],
    "tools": [{"name": "add", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "messages": [
        *QUESTION,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "so", "signature": ""},
                {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "2"}]},
    ],
}
OLLAMA = {"model": "toy", "stream": False, "think": True, "options": {"num_predict": 40, "stop": ["x"], "seed": 1}}
BODIES = {
    "/api/chat": OLLAMA | {"messages": history({"a": 1}), "tools": TOOLS, "keep_alive": "5m"},
    "/api/generate": OLLAMA | {"prompt": "so <think>", "raw": True, "thinking_budget": 3, "format": SCHEMA},
    "/chat/completions": OPENAI
    | {"messages": history('{"a": 1}'), "tools": TOOLS, "tool_choice": "auto", "chat_template_kwargs": {}}
    | {"reasoning": {"effort": "low"}},
    "/completions": OPENAI
    | {"prompt": ["so <think>"], "stream_options": {"include_usage": True}}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "/messages": MESSAGES | SAMPLING | {"max_tokens": 40, "stop_sequences": ["x"], "metadata": {"user_id": "u"}},
    "/messages/count_tokens": MESSAGES,
    "/responses": SAMPLING
    | {"instructions": "so", "tools": [{"type": "function", **FUNCTION}], "text": {"format": {"type": "text"}}}
    | {
        "max_output_tokens": 40,
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "so"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "so"}]},
            {"type": "function_call", "call_id": "a", "name": "add", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "a", "output": "2"},
        ],
    },
}
BODIES["/responses/input_tokens"] = BODIES["/responses"]


def places(value):
    for key in [*value] if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(value, chance):
    """One part is dropped or replaced. Half of the time it is at the top, where most fields are."""
    value = json.loads(json.dumps(value))
    holder, key = chance.choice([each for each in places(value) if each[0] is value or chance.random() < 0.5])
    if chance.random() < 0.1:
        del holder[key]
    else:
        holder[key] = deepcopy(chance.choice(ODD_VALUES))
    return value


@pytest.fixture
def _no_fault_is_unexpected(caplog):
    caplog.set_level(logging.INFO, "thinkcap.requests")
    yield
    lines = [json.loads(each.message) for each in caplog.get_records("call") if each.name == "thinkcap.requests"]
    assert {line["error"] for line in lines if line["status"] == 500} == set()
    assert {200} < {line["status"] for line in lines}


def assert_nothing_runs(running):
    eventually(lambda: running.gateway.open_requests == running.upstream.generating == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_bodies_that_once_ended_in_a_500(before, kind):
    odd = [{"logit_bias": {"9" * 5000: 1}}, {"messages": history(ODD_VALUES[-1])}]
    odd += [{"chat_template_kwargs": {name: 1}} for name in ("messages", "self")]
    ask = {"model": "toy", "messages": QUESTION, "thinking_budget": 2}
    assert 500 not in [before(kind).send("/chat/completions", ask | fields).status for fields in odd]


@pytest.mark.parametrize("route", BODIES)
def test_no_value_in_a_body_reaches_the_log(before, caplog, route):
    caplog.set_level(logging.INFO, "thinkcap.requests")
    running, body, sent = before(), json.loads(json.dumps(BODIES[route])), 0
    for holder, key in [*places(body)]:
        kept, holder[key] = holder[key], "tulip"
        running.send(route, body)
        holder[key], sent = kept, sent + 1
    eventually(lambda: len(caplog.messages) >= sent)
    assert [line for line in caplog.messages if "tulip" in line.replace('"model":"tulip"', "")] == []


def test_every_dialect_is_fuzzed():
    assert BODIES.keys() == ROUTES.keys()


@pytest.mark.usefixtures("_no_fault_is_unexpected")
@pytest.mark.parametrize("route", BODIES)
def test_damaged_bodies(before, route):
    chance = random.Random(route)
    for kind in KINDS:
        running = before(kind)
        sound = running.send(route, BODIES[route])
        assert sound.status == 200, sound.text
        for _ in range(ROUNDS):
            running.send(route, damaged(BODIES[route] | chance.choice(NOT_EVERYWHERE), chance))
        assert_nothing_runs(running)


@pytest.mark.usefixtures("_no_fault_is_unexpected")
@pytest.mark.parametrize(("kind", "mode"), [*((kind, "steer") for kind in KINDS), ("llamacpp", "delegate")])
def test_damaged_replies(kind, mode):
    chance, odds = random.Random(kind), [0]

    def sometimes_damaged(value):
        return damaged(value, chance) if value and isinstance(value, dict) and chance.random() < odds[0] else value

    def prepare(upstream):
        @web.middleware
        async def damage(request, handler):
            reply = await handler(request)
            return web.json_response(sometimes_damaged(json.loads(reply.body))) if is_whole(reply) else reply

        def is_whole(reply):
            return reply.status == 200 and reply.content_type == "application/json"

        app, stream = upstream.application(), upstream._stream
        app.middlewares.append(damage)
        upstream.application = lambda: app
        upstream._stream = lambda request, body, events, **options: stream(
            request, body, [*map(sometimes_damaged, events)], **options
        )
        upstream.say(ENDLESS)
        call = {"index": 0, "id": "a", "function": {"name": "add", "arguments": "{}"}}
        deltas = [{"reasoning_content": "so"}, {"content": "42"}, {"tool_calls": [call]}]
        usage = {"prompt_tokens": 5, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}
        upstream.chat_chunks = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]
        upstream.chat_chunks += [{"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}]

    with gateway_before(kind, prepare=prepare, mode=mode) as running:
        assert running.send("/completions", BODIES["/completions"]).status == 200
        odds[0] = 0.15
        for number in range(ROUNDS * 2):
            chance.seed(f"{kind} {number}")  # So that a round does not depend on how far the last one was read.
            route = chance.choice([*BODIES])
            scored = {"logprobs": True} if route == "/chat/completions" and chance.random() < 0.5 else {}
            running.send(route, BODIES[route] | scored | ({"stream": True} if chance.random() < 0.5 else {}))
        assert_nothing_runs(running)


def test_an_absurd_token_count_from_llama_cpp_does_not_hang(before):
    running = before("llamacpp")
    [token] = running.upstream.tokenizer.encode(" so")

    async def miscount(request, sent):
        return None if sent else {"content": " so", "tokens": [token], "tokens_predicted": 1 << 62}

    running.upstream.interfere = miscount
    assert running.chat(thinking_budget=3).choices[0].message.reasoning.startswith("so")
