"""Budgets where there is only a chat route: `chat`, `reask`, a host's own cap, and `none`."""

import json
import logging

import openai
import pytest

from thinkcap import Client, RequestError
from thinkcap.gateway.policy.config import Config

from support.gateway import QUESTION, add_up, eventually, gateway_before
from support.hosts import CALL, DeepSeek, Groq, Host, OpenRouter, gateway_to, hosted, words
from support.script import run_on
from support.tool_loop import LOOPS, TOOLS

HOSTS = [(DeepSeek, "chat"), (OpenRouter, "reask"), (Groq, "reask")]
A_CALL = [{"tool_calls": [CALL]}, *({"tool_calls": [{"index": 0, "function": {"arguments": each}}]} for each in "{ }")]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "sum", "schema": {"type": "object"}}}


def said(reply):
    message = reply.choices[0].message
    return message.reasoning_content, message.content, reply.choices[0].finish_reason


@pytest.mark.parametrize(("kind", "mode"), HOSTS)
def test_a_thought_is_cut_and_the_answer_sees_it(kind, mode):
    with gateway_to(host := kind()) as running:
        reply = running.chat(thinking_budget=40)
        assert add_up(list(running.chat(stream=True, thinking_budget=40))) == said(reply)
    assert said(reply) == (words(40), "Four.", "stop")
    expected = {"mode": mode, "budget": 40, "reasoning_tokens": 40, "closed_by": "budget", "estimated": True}
    assert expected.items() <= reply.thinkcap.items()
    assert reply.usage.completion_tokens_details.reasoning_tokens == 40
    first, second = host.calls[:2]
    assert first.sent < 300
    assert words(40) in host.prompt(second.body)
    assert second.body["messages"][-1]["role"] == ("assistant" if mode == "chat" else "user")


@pytest.mark.parametrize(("kind", "mode"), HOSTS)
def test_a_model_that_closes_by_itself_is_left_alone(kind, mode):
    with gateway_to(host := kind(thought=words(40), answer=words(90))) as running:
        reply = running.chat(thinking_budget=40)
    [call] = host.calls
    assert (said(reply), reply.thinkcap["closed_by"]) == ((words(40), words(90), "stop"), "model")
    assert (call.body["messages"], reply.usage.prompt_tokens) == (QUESTION, call.prompt_tokens)
    assert reply.thinkcap["estimated"] is (kind is Groq)


@pytest.mark.parametrize("kind", [DeepSeek, OpenRouter])
def test_the_usage_is_that_of_all_the_calls(kind):
    with gateway_to(host := kind()) as running:
        usage = running.chat(thinking_budget=100).usage
    assert usage.completion_tokens == 101 + 2  # The token that showed the cut to be due was paid for too.
    assert usage.prompt_tokens == pytest.approx(sum(call.prompt_tokens for call in host.calls), abs=40)
    assert usage.prompt_tokens > host.calls[1].prompt_tokens


def test_a_host_that_bills_on_after_a_disconnect_is_bounded():
    with gateway_to(host := Groq(thought=words(9000))) as running:
        running.chat(thinking_budget=40, answer_tokens=50, max_tokens=8000)
        running.chat(thinking_budget=40)
    assert [(call.billed, call.body.get("max_tokens")) for call in host.calls] == [
        *[(90, 90), (2, 8000 - 40)],
        *[(40 + 4096, 40 + 4096), (2, None)],
    ]


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("kind", [DeepSeek, OpenRouter])
def test_an_answer_that_our_bound_cuts_short_is_finished(kind, goes_on):
    with gateway_to(host := kind(thought=words(5), answer=words(60), goes_on=goes_on)) as running:
        assert said(running.chat(thinking_budget=10, answer_tokens=20)) == (words(5), words(60), "stop")
    assert words(25) in [message["content"] for message in host.calls[1].body["messages"]]


def test_a_call_or_json_that_our_bound_cuts_short_is_written_again():
    with gateway_to(host := OpenRouter(thought=words(5), answer=A_CALL)) as running:
        [call] = running.chat(thinking_budget=6, answer_tokens=1, tools=TOOLS).choices[0].message.tool_calls
        host.answer = '{"sum": 4}'
        assert said(running.chat(thinking_budget=6, answer_tokens=1, response_format=SCHEMA))[1] == '{"sum": 4}'
    assert (call.function.name, call.function.arguments, len(host.calls)) == ("clock", "{ }", 4)


def test_the_answer_has_room_with_no_budget():
    with gateway_to(OpenRouter()) as running:
        reply = running.chat(max_tokens=100)
    assert (said(reply)[1:], reply.thinkcap["closed_by"]) == (("Four.", "stop"), "answer_reserve")
    assert 60 < reply.thinkcap["reasoning_tokens"] <= 75


def test_a_thought_with_no_answer_gets_one():
    class Silent(OpenRouter):
        def answer_deltas(self, body):
            return super().answer_deltas(body) if len(self.calls) != 1 else []

    with gateway_to(Silent(thought=words(20))) as running:
        reply = running.chat(thinking_budget=100)
    assert (said(reply), reply.thinkcap["closed_by"]) == ((words(20), "Four.", "stop"), "eos")


@pytest.mark.parametrize("fields", [{"thinking_budget": 0}, {"enable_thinking": False}, {"reasoning_effort": "none"}])
@pytest.mark.parametrize(("kind", "mode"), HOSTS)
def test_thinking_is_turned_off_in_one_call(kind, mode, fields):
    with gateway_to(host := kind()) as running:
        assert said(running.chat(**fields)) == (None, "Four.", "stop")
    assert [call.sent for call in host.calls] == [2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", LOOPS)
@pytest.mark.parametrize("kind", [DeepSeek, Groq])
def test_tools_work_in_every_dialect(kind, dialect, stream):
    with gateway_to(host := kind(answer=A_CALL)) as running:
        turn = next(LOOPS[dialect](running, 30, stream))
    assert (turn.calls, turn.thought) == ([("clock", {})], words(30))
    assert "<notes>" in host.calls[-1].body["messages"][-1]["content"]  # DeepSeek takes no prefill beside tools.
    assert host.calls[-1].body["tools"] == host.calls[0].body["tools"]


def test_notes_follow_a_tools_result_or_an_image():
    called = {"role": "assistant", "reasoning": "so", "tool_calls": [CALL | {"type": "function"}]}
    history = [*QUESTION, called, {"role": "tool", "tool_call_id": "call_1", "content": "noon"}]
    image = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    with gateway_to(host := Groq()) as running:
        running.chat(history, tools=TOOLS, thinking_budget=5)
        running.chat([{"role": "user", "content": [image]}], thinking_budget=5)
    assert [message["role"] for message in host.calls[1].body["messages"]] == ["user", "assistant", "tool", "user"]
    [shown, notes] = host.calls[3].body["messages"][0]["content"]
    assert (shown, words(5) in notes["text"]) == (image, True)


def test_a_schema_is_sent_with_both_calls():
    with gateway_to(host := DeepSeek(answer='{"sum": 4}')) as running:
        reply = running.chat(thinking_budget=10, response_format=SCHEMA)
    assert (json.loads(said(reply)[1]), reply.thinkcap["mode"]) == ({"sum": 4}, "reask")
    assert [call.body["response_format"] for call in host.calls] == [SCHEMA, SCHEMA]


def test_a_hosts_own_cap_is_used_unless_more_is_asked():
    (host := OpenRouter()).has_cap = True
    with gateway_to(host) as running:
        reply = running.chat(thinking_budget=40, reasoning_effort="high")
        [call] = host.calls
        timed = running.chat(thinking_budget=40, think_seconds=60)
    assert (call.body["reasoning"], "reasoning_effort" in call.body) == ({"max_tokens": 40}, False)
    expected = {"mode": "delegate", "closed_by": "budget", "reasoning_tokens": 40, "estimated": False}
    assert (expected.items() <= reply.thinkcap.items(), timed.thinkcap["mode"]) == (True, "reask")


@pytest.mark.parametrize(("kind", "mode"), HOSTS)
def test_probes_are_few_tiny_logged_and_made_once(kind, mode, caplog):
    with caplog.at_level(logging.INFO, "thinkcap"), gateway_to(host := kind()) as running:
        running.chat(thinking_budget=5)
        first = len(host.probes)
        running.chat(thinking_budget=9, n=2)
    assert first == len(host.probes) == caplog.text.count("probing ") <= 14
    assert {probe.body["max_tokens"] for probe in host.probes} == {16}


def test_a_prefill_whose_thought_is_dropped_is_not_used():
    class Forgetful(DeepSeek):
        prompt = Host.prompt

    with gateway_to(Forgetful()) as running:
        assert running.chat(thinking_budget=5).thinkcap["mode"] == "reask"


def test_a_model_that_thinks_only_when_told_to():
    class Hybrid(Host):
        def thought_tokens(self, body):
            return None if body.get("enable_thinking") else 0

    with gateway_to(Hybrid()) as running:
        assert said(running.chat())[:2] == (None, "Four.")
        assert said(running.chat(thinking_budget=7))[:2] == (words(7), "Four.")


def test_an_effort_reaches_a_host_that_takes_it():
    for host, sent in ((OpenRouter(thought="so we see"), "low"), (Groq(thought="so we see"), None)):
        with gateway_to(host) as running:
            assert running.chat(reasoning_effort="low").thinkcap["budget"] == 1024
        assert host.calls[0].body.get("reasoning_effort") == sent


def test_where_no_way_works_a_budget_is_refused_and_a_default_is_reported(caplog):
    why = "thinking cannot be turned off"
    with gateway_to(Host(thought=words(50)), config=Config(budget=10)) as running:
        reply = running.chat()
        with pytest.raises(openai.BadRequestError, match=f"{why}.*thinking_budget -1"):
            running.chat(thinking_budget=10)
    assert (said(reply), caplog.text.count(why)) == ((words(50), "Four.", "stop"), 1)
    assert {"mode": "none", "budget": None, "reasoning_tokens": 50}.items() <= reply.thinkcap.items()
    with gateway_to(host := Host(), config=Config(max_budget=10)) as running:
        with pytest.raises(openai.BadRequestError, match=f"{why}.*ceiling"):
            running.chat()
        assert not host.calls


def test_a_hidden_thought_cannot_be_cut_but_can_be_turned_off():
    class Hidden(OpenRouter):
        def refuses(self, body):
            return "use max_completion_tokens" if "max_tokens" in body else None

        def _events(self, deltas):
            return super()._events([delta for delta in deltas if "content" in delta])

    with gateway_to(Hidden()) as running:
        with pytest.raises(openai.BadRequestError, match="does not show its thought"):
            running.chat(thinking_budget=10)
        assert running.chat(thinking_budget=0, max_tokens=9).usage.completion_tokens == 2
        assert running.chat(max_tokens=1000).thinkcap["mode"] == "none"


def test_a_refused_probe_is_not_taken_for_a_model_that_does_not_think():
    with gateway_to(host := OpenRouter(), config=Config(budget=5)) as running:
        host.refuses = lambda body: "insufficient balance"
        with pytest.raises(openai.BadRequestError, match="insufficient balance"):
            running.chat()
        del host.refuses
        assert said(running.chat())[0] == words(5)


def test_a_name_that_the_host_does_not_list_is_left_to_it():
    with gateway_to(OpenRouter()) as running:
        running.model = "vendor/thinker:nitro"
        assert said(running.chat(thinking_budget=5))[0] == words(5)
        running.model = "vendor/none"
        with pytest.raises(openai.BadRequestError, match="no such model"):
            running.chat()


@pytest.mark.parametrize("kind", [DeepSeek, OpenRouter])
@pytest.mark.parametrize("breaks_after", [[3], [3, 4], [None, 0], [None, 2], [None, 1, 3]])
def test_a_passing_fault_loses_nothing(kind, breaks_after):
    with gateway_to(host := kind(answer="It is four, I think.", breaks_after=[*breaks_after])) as running:
        reply = running.chat(thinking_budget=10)
    thought, answer, _ = said(reply)
    assert (thought.startswith(words(3)), reply.thinkcap["reasoning_tokens"]) == (True, 10)
    assert (answer, reply.thinkcap["resumes"]) == (host.answer, len(breaks_after) - breaks_after.count(None))
    assert all(words(3) in host.prompt(call.body) for call in host.calls[1:])


def test_early_closes_work():
    with hosted(host := DeepSeek(token_seconds=0.01)) as url, Client(url, model=host.model) as client:
        assert client.chat("Why?", think_seconds=0.05).report.closed_by == "deadline"
        assert client.chat("Why?", answer_within=0.2).report.closed_by == "deadline"
        with client.stream("Why?") as stream:
            next(stream)
            assert (stream.thinking, stream.report.mode) == (True, "chat")
            stream.answer_now()
            assert (stream.reply().report.closed_by, stream.reply().content) == ("request", "Four.")
        host.thought, host.token_seconds = "So I check it again. " * 400, 0
        looped = client.chat("Why?", message="Enough.")
        assert (looped.report.closed_by, looped.reasoning[-8:]) == ("loop", "\nEnough.")
        with pytest.raises(RequestError, match="trial_threshold needs steer mode"):
            client.chat("Why?", trial_threshold=0.9)


def test_a_host_that_sends_several_tokens_at_once():
    with gateway_to(OpenRouter(tokens_per_event=7)) as running:
        assert said(running.chat(thinking_budget=40))[0] == words(40)


def test_a_stray_marker_or_a_second_thought_after_the_cut_is_not_shown():
    with gateway_to(host := DeepSeek()) as running:
        running.chat(thinking_budget=5)
        host.answer = [{"reasoning_content": "but"}, *({"content": each} for each in ("\n", "</think>", "\n", "Four."))]
        assert said(running.chat(thinking_budget=5)) == (words(5), "Four.", "stop")


def test_tokens_are_counted_for_a_host():
    with gateway_to(host := OpenRouter()) as running:
        body = {"model": host.model, "messages": [{"role": "user", "content": words(500)}]}
        counted = json.loads(running.send("/v1/messages/count_tokens", body).text)
    assert 500 <= counted["input_tokens"] < 550


def test_a_model_whose_markers_were_not_found_is_budgeted():
    """Its template and vocabulary show none, but its server sends a thought."""

    def prepare(upstream):
        upstream._probed = lambda body: {"content": "42"} if "disabled" in str(body) else {"reasoning": run_on(16)}

    with gateway_before("llamacpp", "plain", prepare=prepare, config=Config(max_budget=16)) as running:
        upstream, ending = running.upstream, {"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}
        thought = [{"choices": [{"delta": {"reasoning": " so"}}]}] * 3000

        def script(path, body):
            upstream.chat_chunks = [*thought * ("thinking" not in body), ending]

        upstream.intercept = script
        reply = running.chat()
        eventually(lambda: not upstream.generating)
    assert (said(reply)[0].split(), said(reply)[1], reply.thinkcap["mode"]) == (["so"] * 16, "42", "reask")
