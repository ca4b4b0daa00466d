"""Requests that ask for no output, for the thought inside the answer, or for a prompt exactly as it is."""

import json

import pytest

from thinkcap.gateway.policy.config import Config

from support.gateway import QUESTION, add_up, gateway_before
from support.tool_loop import anthropic_client


def first_prompt(running):
    prompt, running.upstream.calls = running.upstream.calls[0][1]["prompt"], []
    return prompt


def test_no_tokens_warms_the_cache_with_the_real_prompt(before):
    running = before()
    with anthropic_client(running) as client:
        client.messages.create(model="toy", messages=QUESTION, max_tokens=100)
        real = first_prompt(running)
        reply = client.messages.create(model="toy", messages=QUESTION, max_tokens=0)
    assert first_prompt(running) == real
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert add_up([*running.chat(max_tokens=0, stream=True)]) == ("", "", "length")


@pytest.mark.parametrize("is_operators", [True, False])
def test_an_answer_reserve_does_not_change_a_warm_up(is_operators):
    reserve = {"answer_tokens": 200}
    settings, fields = (reserve, {}) if is_operators else ({}, reserve | {"thinking_budget": 4})
    with gateway_before("vllm", config=Config(**settings)) as running:
        running.upstream.say("so</think>42<|im_end|>")
        running.chat(max_tokens=500, **fields)
        real = first_prompt(running)
        running.chat(max_tokens=0, **fields)
        assert first_prompt(running) == real


def test_input_tokens_generates_nothing(before):
    running = before()
    count = running.client.responses.input_tokens.count(model="toy", input="Hi")
    assert (count.object, running.upstream.calls) == ("response.input_tokens", [])
    reply = running.client.responses.create(model="toy", input="Hi", max_output_tokens=50)
    assert reply.usage.input_tokens == count.input_tokens


@pytest.mark.parametrize("fields", [{"reasoning_format": "none"}, {"separate_reasoning": False}])
def test_the_thought_stays_in_the_content_if_asked(before, fields):
    running = before("llamacpp")
    expected = f"<think>\n{running.chat(thinking_budget=3).choices[0].message.reasoning}\n</think>\n\n42"
    assert running.chat(thinking_budget=3, **fields).choices[0].message.content == expected
    assert add_up([*running.chat(thinking_budget=3, stream=True, **fields)]) == ("", expected, "stop")


@pytest.mark.parametrize("text", ["so <think>", "<|im_start|>so <think>"])
@pytest.mark.parametrize("adds", [True, False])
def test_a_raw_prompt_gets_no_start_token_if_asked(before, monkeypatch, text, adds):
    running = before()
    ids, start = (running.upstream.tokenizer.encode(each) for each in (text, "<|im_start|>"))
    replies = {text: {"tokens": start + ids}}
    monkeypatch.setattr(running.upstream, "intercept", lambda _, body: replies.get(str(body.get("prompt"))))
    reply = running.send("/v1/completions", {"prompt": text, "thinking_budget": 2, "add_special_tokens": adds})
    assert json.loads(reply.text)["choices"][0]["text"] == "42"
    assert first_prompt(running) == start * adds + ids


@pytest.mark.parametrize(
    ("fields", "keeps_switch"),
    [
        ({"thinking_budget": 0, "chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"thinking_budget": 0, "reasoning_effort": "high"}, True),
        ({"after_tool_budget": 0}, True),
        ({"after_tool_budget": 0, "thinking_budget": 0}, False),
        ({"thinking_budget": 0}, False),
    ],
)
def test_a_quick_turn_leaves_the_switch_as_other_turns_have_it(before, fields, keeps_switch):
    running = before()
    running.upstream.requests = []
    running.upstream.say("42<|im_end|>", None)
    message = running.chat([*QUESTION, {"role": "tool", "content": "2"}], **fields).choices[0].message
    assert (message.reasoning, message.content) == (None, "42")
    [options] = [body.get("chat_template_kwargs", {}) for _, body in running.upstream.requests if "messages" in body]
    assert options.get("enable_thinking", True) is keeps_switch
