"""Requests that token prompts cannot carry, and models that do not reason."""

import openai
import pytest
from aiohttp import web

from thinkcap.gateway.policy.config import Config

from support.gateway import add_up, gateway_before
from support.script import run_on
from support.tool_loop import LOOPS, TOOLS, hermes

PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file://cat.png"}}]}]


def chunks(*deltas, finish_reason="stop"):
    ending = {"choices": [{"delta": {}, "finish_reason": finish_reason}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 300, "completion_tokens": 80}}
    return [*({"choices": [{"delta": delta}]} for delta in deltas), ending, usage]


def with_plugin(body):
    section = body.get("vllm_xargs") or body.get("custom_params") or {}
    if not isinstance(section.get("thinking_budget", 0), int):
        return "thinkcap: thinking_budget must be a whole number"
    return "no reasoning parser" if "thinking_token_budget" in body else None


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llamacpp", {"reasoning_budget_tokens": 70, "reasoning_budget_message": "\n"}),
        ("vllm", {"thinking_token_budget": 70}),
        ("tensorrt_llm", {"thinking_token_budget": 70}),
    ],
)
def test_an_image_goes_to_the_upstreams_own_cap_with_the_budget_in_force(before, kind, fields):
    running = before(kind)
    running.upstream.chat_chunks = chunks({"reasoning": run_on(70)}, {"content": "42 EN"}, {"content": "D so"})
    reply = running.chat(PICTURE, thinking_budget=500, max_tokens=100)
    [(_, body, _)] = running.upstream.calls
    assert (fields | {"messages": PICTURE, "max_tokens": 100}).items() <= body.items()
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (run_on(70), "42 END so")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (300, 80)
    assert {"mode": "delegate", "budget": 70, "closed_by": "answer_reserve"}.items() <= reply.thinkcap.items()
    assert add_up(list(running.chat(PICTURE, stream=True, stop="END")))[1:] == ("42 ", "stop")


@pytest.mark.parametrize(("kind", "section"), [("vllm", "vllm_xargs"), ("sglang", "custom_params")])
def test_the_plugin_is_preferred_and_markers_are_split_without_a_parser(kind, section):
    with gateway_before(kind, mode="delegate") as running:
        running.upstream.chat_refusal, running.upstream.chat_message = with_plugin, {"content": "so we"}
        running.upstream.chat_chunks = chunks({"content": "so we\n"}, {"content": "</think>\n\n42"})
        message = running.chat(thinking_budget=50, **{section: {"theirs": 1}}).choices[0].message
    assert (message.reasoning, message.content) == ("so we", "42")
    assert running.upstream.calls[0][1][section] == {"theirs": 1, "thinking_budget": 50, "thinking_tools": 0}


@pytest.mark.parametrize("kind", ["sglang", "ollama"])
def test_a_budget_that_the_upstream_would_ignore_is_refused(before, kind):
    with pytest.raises(openai.BadRequestError, match="no budget can be kept"):
        before(kind).chat(PICTURE, thinking_budget=50)


def test_no_budget_is_reported_where_none_was_in_force(before):
    running = before("sglang")
    running.upstream.chat_chunks = chunks({"reasoning": " so we" * 9}, {"content": "42"})
    report = running.chat(PICTURE, thinking_budget=-1, max_tokens=20).thinkcap
    assert (report["mode"], report["budget"], report["closed_by"]) == ("none", None, "model")


def test_a_delegated_stream_that_breaks_off_is_an_error(before):
    running = before()
    running.upstream.chat_chunks = chunks({"content": "4"}, {"content": "2"})

    async def hang_up(request, sent):
        return request.transport.abort() or web.Response() if sent else None

    running.upstream.interfere = hang_up
    with pytest.raises(openai.InternalServerError, match="broke off"):
        running.chat(PICTURE)


def test_a_plain_model_passes_through_unless_a_budget_is_named():
    with gateway_before("llamacpp", "plain", config=Config(budget=100)) as running:
        assert running.chat(logprobs=True, reasoning_effort="high").echo == {
            "messages": [{"role": "user", "content": "How many legs?"}],
            "model": "toy",
            "stream": False,
            "logprobs": True,
            "reasoning_effort": "high",
        }
        with pytest.raises(openai.BadRequestError, match="budget cannot be enforced"):
            running.chat(thinking_budget=5)


def test_calls_that_cannot_be_read_go_to_the_upstreams_parser(before):
    running, function = before("llamacpp", "named_channel"), {"name": "clock", "arguments": "{"}
    pieces = [{"index": 0, "id": "c1", "function": function}], [{"index": 0, "function": {"arguments": "}"}}]
    running.upstream.chat_chunks = chunks({"reasoning": "so"}, *({"tool_calls": each} for each in pieces))
    reply = running.chat(tools=TOOLS, tool_choice="required", thinking_budget=50)
    [call], [(_, body, _)] = reply.choices[0].message.tool_calls, running.upstream.calls
    assert (call.id, call.function.arguments, reply.choices[0].finish_reason) == ("c1", "{}", "tool_calls")
    assert (reply.thinkcap["mode"], body["tools"], body["tool_choice"]) == ("delegate", TOOLS, "required")
    with pytest.raises(openai.BadRequestError, match=r"does not list tools.*own cap is ruled out"):
        before("ollama", "named_channel").chat(tools=TOOLS, thinking_budget=50)


def test_a_call_that_the_upstream_leaves_in_the_text_is_read_here(before):
    running = before()
    running.upstream.chat_chunks = chunks(*({"content": character} for character in f"42\n{hermes('clock')}"))
    [choice] = running.chat(PICTURE, tools=TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls[0].function.name) == ("42", "clock")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["messages", "responses"])
def test_a_plain_model_serves_the_other_dialects_from_its_chat_route(before, dialect, stream):
    running, function = before("vllm", "plain"), {"name": "weather", "arguments": '{"city":'}
    pieces = [{"index": 0, "id": "c1", "function": function}], [{"index": 0, "function": {"arguments": '"Oslo"}'}}]
    running.upstream.chat_chunks = chunks(
        {"reasoning": "so"}, {"content": "42"}, *({"tool_calls": each} for each in pieces), finish_reason="tool_calls"
    )
    turn = next(LOOPS[dialect](running, -1, stream))
    assert (turn.text, turn.calls, turn.tokens[:2]) == ("42", [("weather", {"city": "Oslo"})], (300, 80))
