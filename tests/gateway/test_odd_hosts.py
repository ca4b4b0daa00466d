"""Hosts that bend OpenAI's API, or that behave on a request as they did not on the probes."""

import json

import openai
import pytest
from aiohttp import web

from thinkcap.gateway.policy.config import Config
from thinkcap.upstreams.servers import chat_route

from support.gateway import QUESTION
from support.hosts import DeepSeek, Groq, Host, OpenRouter, gateway_to, words
from support.standin import is_probe, refusal
from support.tool_loop import TOOLS
from support.toy import toy_tokenizer

CEILING = Config(max_budget=16)


def said(reply):
    return reply.choices[0].message.reasoning_content, reply.choices[0].message.content


def is_real(body):
    return "legs" in str(body["messages"][0])


@pytest.mark.parametrize(
    "pieces", [["1234", " +", " 5678", " =", " 6912", "\n"], [" число", " делится", " на", " три"]]
)
def test_the_answers_room_does_not_depend_on_how_the_thought_is_spelled(pieces):
    class Spelled(OpenRouter):
        def deltas(self, body):
            thought = [{"reasoning": each} for each in pieces * 200][: self.thought_tokens(body)]
            return thought + self.answer_deltas(body)

    with gateway_to(host := Spelled()) as running:
        reply = running.chat(max_tokens=200, loop_rescue=False, thinking_window=0)
    thought = reply.thinkcap["reasoning_tokens"]
    assert (thought, host.calls[1].body["max_tokens"]) == (reply.thinkcap["budget"], 200 - thought)
    assert said(reply)[0] == "".join((pieces * 200)[:thought])


def test_a_stream_with_no_finish_reason_ends_at_done():
    with gateway_to(host := OpenRouter(thought=words(20), finish_reasons=False)) as running:
        assert (said(running.chat(thinking_budget=50)), len(host.calls)) == ((words(20), "Four."), 1)


def test_a_host_that_keeps_breaking_off_is_given_up_on(monkeypatch):
    monkeypatch.setattr("thinkcap.client.retries.FIRST_PAUSE", 0)
    with gateway_to(host := OpenRouter(breaks_after=[1] * 99)) as running:
        with pytest.raises(openai.InternalServerError, match="broke off"):
            running.chat(thinking_budget=500)
        assert len(host.calls) == 9


def test_a_blank_before_the_thought_is_no_answer():
    class Blank(DeepSeek):
        def deltas(self, body):
            return [{"content": "\n"}, *super().deltas(body)]

    with gateway_to(Blank(), config=CEILING) as running:
        assert said(running.chat()) == (words(16), "Four.")


def test_a_switch_that_is_ignored_on_the_request_is_reported_or_stopped():
    class Stubborn(OpenRouter):
        def thought_tokens(self, body):
            return None if is_real(body) else super().thought_tokens(body)

    with gateway_to(Stubborn(thought=words(200))) as running:
        reply = running.chat(thinking_budget=16)
    assert said(reply) == (words(16), "Four.")
    assert {"mode": "none", "budget": None, "reasoning_tokens": 216}.items() <= reply.thinkcap.items()
    with gateway_to(host := Stubborn(), config=CEILING) as running:
        with pytest.raises(openai.BadRequestError, match="went on thinking"):
            running.chat()
        assert host.calls[1].sent < 400


def test_a_thought_that_the_client_would_have_the_host_hide_is_still_cut():
    with gateway_to(Groq(), config=CEILING) as running:
        reply = running.chat(reasoning_format="hidden")
    assert (said(reply), reply.thinkcap["reasoning_tokens"]) == ((None, "Four."), 16)


def test_our_own_bound_never_gets_a_request_refused():
    with gateway_to(host := OpenRouter(thought=words(20))) as running:
        host.refuses = lambda body: "max_tokens is over 8192" if body.get("max_tokens", 0) > 8192 else None
        assert said(running.chat(thinking_budget=5000)) == (words(20), "Four.")


def test_a_long_tool_call_is_bounded_only_by_the_request():
    with gateway_to(host := OpenRouter(thought=words(20))) as running:
        running.chat(thinking_budget=100, max_tokens=32000, tools=TOOLS)
    assert host.calls[0].body["max_tokens"] == 32000


def test_a_model_that_did_not_think_on_the_probes():
    class Adaptive(DeepSeek):
        def thought_tokens(self, body):
            return super().thought_tokens(body) if is_real(body) else 0

    with gateway_to(Adaptive(), config=CEILING) as running:
        assert said(running.chat()) == (words(16), "Four.")
    with gateway_to(host := Adaptive()) as running:
        running.chat(thinking={"type": "disabled"})
    assert host.calls[0].body["thinking"] == {"type": "disabled"}


def test_a_cap_that_is_only_an_effort_is_not_relied_on():
    class ByEffort(OpenRouter):
        def thought_tokens(self, body):
            return 0 if body.get("reasoning", {}).get("max_tokens", 99) < 10 else super().thought_tokens(body)

    with gateway_to(ByEffort()) as running:
        assert running.chat(thinking_budget=20).thinkcap["mode"] == "reask"


def test_a_probe_that_failed_is_made_again(monkeypatch):
    class Failing(OpenRouter):
        fails = True

        async def chat(self, request):
            if self.fails and is_probe(request) and {"reasoning", "reasoning_effort"} & {*await request.json()}:
                return refusal("try later", 500)
            return await super().chat(request)

    monkeypatch.setattr(chat_route, "_FAILURE_SECONDS", 0)
    with gateway_to(host := Failing(), config=CEILING) as running:
        with pytest.raises(openai.BadRequestError, match="cannot be turned off"):
            running.chat()
        host.fails = False
        assert said(running.chat()) == (words(16), "Four.")


def test_markers_that_are_split_over_chunks():
    class Split(Groq):
        def deltas(self, body):
            texts = (delta["content"] for delta in super().deltas(body))
            return [{"content": part} for text in texts for part in ((text[:3], text[3:]) if "<" in text else [text])]

    with gateway_to(host := Split(), config=CEILING) as running:
        assert said(running.chat()) == (words(16), "Four.")
        host.thought = words(5)
        assert (said(running.chat()), len(host.calls)) == ((words(5), "Four."), 3)


@pytest.mark.parametrize("status", [500, 501])
def test_a_host_that_fails_on_completions_sends_no_usage_and_has_its_thought_in_parts(status):
    class Strict(OpenRouter):
        async def completions(self, request):
            return web.Response(status=status)

        def refuses(self, body):
            names = {*body, *(name for message in body["messages"] for name in message)}
            return next((f"{name} is not permitted" for name in names & {"stream_options", "reasoning_content"}), None)

        def deltas(self, body):
            return [
                {"content": [{"thinking": [{"text": each["reasoning"]}]}]} if "reasoning" in each else each
                for each in super().deltas(body)
            ]

        def usage(self, usage, deltas):
            return None

    history = [*QUESTION, {"role": "assistant", "content": words(100), "reasoning_content": "so"}, *QUESTION]
    with gateway_to(Strict()) as running:
        reply = running.chat(history, thinking_budget=10)
    assert (said(reply), reply.thinkcap["estimated"]) == ((words(10), "Four."), True)
    assert 200 < reply.usage.prompt_tokens < 400


def test_calls_with_no_index_stay_apart():
    calls = [{"id": f"c{n}", "function": {"name": "clock", "arguments": json.dumps({"a": n})}} for n in (1, 2)]
    with gateway_to(DeepSeek(answer=[{"tool_calls": [call]} for call in calls])) as running:
        made = running.chat(tools=TOOLS, thinking_budget=5).choices[0].message.tool_calls
    assert [(call.id, json.loads(call.function.arguments)) for call in made] == [("c1", {"a": 1}), ("c2", {"a": 2})]


def test_each_choice_pays_for_its_prompt():
    with gateway_to(Host(thought=words(20))) as running:
        one, three = (running.chat(n=n).usage.prompt_tokens for n in (1, 3))
    assert three == 3 * one


def test_a_switch_that_turns_off_only_the_parser_is_not_used():
    class Unparsed(Host):
        def deltas(self, body):
            deltas = super().deltas(body)
            return [{"content": "".join(each.values())} for each in deltas] if "thinking" in body else deltas

    with (
        gateway_to(Unparsed(), tokenizer=toy_tokenizer("pre_opened").name_or_path) as running,
        pytest.raises(openai.BadRequestError, match="cannot be turned off"),
    ):
        running.chat(thinking_budget=5)
