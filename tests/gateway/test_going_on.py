"""A conversation can always go on: broken histories, unfinished thoughts, hints, and OpenAI's other kinds of tool."""

import json

import openai
import pytest
from pydantic import TypeAdapter

from thinkcap import Client

from support.cases import ENDLESS
from support.gateway import QUESTION
from support.servers import fetch
from support.standin import KINDS
from support.tool_loop import RESPONSES_TOOLS, TOOLS, hermes

THOUGHT = "we add one more leg"  # Five tokens.
UNFINISHED = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": THOUGHT}]
PATCH, GRAMMAR = '*** Begin\n+print("é")\n', {"syntax": "lark", "definition": "start: /.+/"}


def post(running, route, **body):
    running.upstream.calls = []
    status, text = fetch(f"{running.url}/v1/{route}", {"model": "toy", "thinking_budget": 8} | body)
    assert status == 200, text
    if not body.get("stream"):
        return json.loads(text)
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def responses_events(running, **body):
    stream = post(running, "responses", stream=True, **body)
    for event in stream:
        TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(event)
    return stream


def joined(stream, kind):
    return "".join(event["delta"] for event in stream if event["type"] == f"response.{kind}.delta")


def first_prompt(running):
    prompt = running.upstream.calls[0][1]["prompt"]
    return prompt if isinstance(prompt, str) else running.upstream.tokenizer.decode(prompt)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"city": "Os', 'invalid_arguments>\n{"city": "Os\n'),
        ("[1, 2]", "invalid_arguments>\n[1, 2]\n"),
        ("null", "invalid_arguments>\nnull\n"),
        ('{"city": "\\ud800"}', "\\ud800"),
        ('{"a":' * 300 + "1" + "}" * 300, 'invalid_arguments>\n{"a":{"a":'),
        ('{"a":' + "[" * 1500 + "]" * 1500 + "}", 'invalid_arguments>\n{"a":[[['),
        ({"city": "Oslo"}, "city>\nOslo\n"),
        (" ", "<function=weather>\n</function>"),
    ],
    ids=["cut off", "list", "null", "half a character", "deep", "too deep to parse", "object", "blank"],
)
def test_a_broken_call_is_shown_to_the_model_as_it_was_written(before, arguments, shown):
    running, call = before("vllm", "xml_calls"), {"name": "weather", "arguments": arguments}
    turn = {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]}
    post(
        running, "chat/completions", messages=[*QUESTION, turn, {"role": "tool", "tool_call_id": "a", "content": "No"}]
    )
    prompt = first_prompt(running)
    assert shown in prompt
    output = {"type": "function_call_output", "call_id": "a", "output": "No"}
    post(running, "responses", input=[*QUESTION, {"type": "function_call", "call_id": "a", **call}, output])
    assert first_prompt(running) == prompt


def test_a_call_needs_no_id_name_or_object(before):
    running = before()
    turn = {"role": "assistant", "tool_calls": [{"id": None, "function": {"name": None}}, {}]}
    post(running, "chat/completions", messages=[*QUESTION, turn, *QUESTION])
    assert first_prompt(running).count(hermes("unnamed")) == 2
    turn = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": '{"cut'}]}
    post(running, "messages", messages=[*QUESTION, turn, *QUESTION])
    assert hermes("clock", invalid_arguments='{"cut') in first_prompt(running)


@pytest.mark.parametrize("kind", KINDS)
def test_a_thought_that_is_handed_back_goes_on_within_the_budget(before, kind):
    running = before(kind)
    reply = post(running, "chat/completions", messages=UNFINISHED, continue_final_message=True)
    assert first_prompt(running).endswith(f"legs?<|im_end|>\n<|im_start|>assistant\n<think>\n{THOUGHT}")
    message = reply["choices"][0]["message"]
    assert (len(message["reasoning_content"].split()), message["content"]) == (3, "42")
    assert (reply["thinkcap"]["reasoning_tokens"], reply["usage"]["completion_tokens_details"]) == (
        8,
        {"reasoning_tokens": 3},
    )


@pytest.mark.parametrize(
    ("layout", "opening"),
    [
        ("tags", "assistant\n<think>\n"),
        ("channels", "<|start|>assistant<|channel|>analysis<|message|>"),
        ("named_channel", "<|turn>model\n<|channel>thought\n"),
    ],
)
def test_the_thought_is_opened_where_the_prompt_does_not(before, layout, opening):
    running = before("vllm", layout)
    reply = post(running, "chat/completions", messages=UNFINISHED, max_tokens=40)
    assert first_prompt(running).endswith(opening + THOUGHT)
    assert reply["thinkcap"]["reasoning_tokens"] == 8


@pytest.mark.parametrize("budget", [0, 3])
def test_a_thought_that_has_spent_the_budget_is_closed_at_once(before, budget):
    running = before()
    running.upstream.say("42<|im_end|>", None)
    post(running, "chat/completions", messages=UNFINISHED, thinking_budget=budget, max_tokens=40)
    assert first_prompt(running).endswith(f"assistant\n<think>\n{THOUGHT}\n</think>\n\n")


def test_every_api_hands_a_thought_back(before):
    running, ending = before(), f"<think>\n{THOUGHT}"
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT}]}
    counted = post(running, "messages/count_tokens", messages=[*QUESTION, turn])
    assert post(running, "messages", messages=[*QUESTION, turn])["usage"]["input_tokens"] == counted["input_tokens"]
    assert first_prompt(running).endswith(ending)
    post(running, "responses", input=[*QUESTION, {"type": "reasoning", "content": [{"type": "x", "text": THOUGHT}]}])
    assert first_prompt(running).endswith(ending)
    running.upstream.calls = []
    with Client(running.upstream.url, mode="delegate") as client:
        reply = client.chat(UNFINISHED, budget=8)
    assert first_prompt(running).endswith(ending)
    assert (reply.report.reasoning_tokens, len(reply.reasoning.split()), reply.content) == (8, 3, "42")


def test_a_new_turn_can_be_asked_for_after_a_thought(before):
    running = before()
    post(running, "chat/completions", messages=UNFINISHED, add_generation_prompt=True)
    assert first_prompt(running).endswith("<|im_end|>\n<|im_start|>assistant\n<think>\n")


@pytest.mark.parametrize(
    ("route", "hints"),
    [
        (
            "chat/completions",
            {"verbosity": "low", "prediction": {"type": "content", "content": "42"}, "logit_bias": {}, "store": True}
            | {"prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}, "modalities": ["text"]},
        ),
        (
            "responses",
            {
                "text": {"verbosity": "low"},
                "truncation": "auto",
                "store": True,
                "access_programs": {"cyber": "standard"},
            }
            | {"include": ["web_search_call.results"], "image": {"context_compression": "auto"}, "user": "u"},
        ),
        (
            "messages",
            {"thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}}
            | {"server_timeout_minutes": 15, "fallback_credit_token": "t", "speed": "fast", "service_tier": "auto"},
        ),
    ],
)
def test_hints_change_nothing_before_an_upstream_that_refuses_unknown_fields(before, route, hints):
    running, question = before("ollama"), {"input" if route == "responses" else "messages": QUESTION}
    post(running, route, **question)
    without = [body for _, body, _ in running.upstream.calls]
    post(running, route, **question, **hints)
    assert [body for _, body, _ in running.upstream.calls] == without


def test_allowed_tools_are_the_only_ones_offered(before):
    running, clock = before(), {"type": "function", "function": {"name": "clock"}}
    running.upstream.say(ENDLESS, f"{hermes('clock')}<|im_end|>")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    reply = post(running, "chat/completions", messages=QUESTION, tools=TOOLS, tool_choice=choice)
    prompt = first_prompt(running)
    assert ("The time." in prompt, "weather" in prompt, reply["choices"][0]["finish_reason"]) == (
        True,
        False,
        "tool_calls",
    )
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "clock"}]}
    post(running, "responses", input=QUESTION, tools=RESPONSES_TOOLS, tool_choice=choice)
    assert first_prompt(running) == prompt
    with pytest.raises(openai.BadRequestError, match="allows 'clock', which is not in tools"):
        running.client.responses.create(model="toy", input="Hi", tools=RESPONSES_TOOLS[:1], tool_choice=choice)


def test_a_custom_tool_takes_text_in_responses(before):
    running, tools = before(), [{"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}]
    running.upstream.say(ENDLESS, f"{hermes('patch', input=PATCH)}<|im_end|>")
    stream = responses_events(running, input=QUESTION, tools=tools)
    call = stream[-1]["response"]["output"][-1]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", PATCH)
    assert joined(stream, "custom_tool_call_input") == PATCH
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Applied"}
    assert post(running, "responses", input=[*QUESTION, call, output], tools=tools)["output"][-1]["input"] == PATCH
    for text in (GRAMMAR["definition"], json.dumps({"input": PATCH}, ensure_ascii=False), "tool\nApplied"):
        assert text in first_prompt(running)


def test_a_custom_tool_takes_text_in_a_chat(before):
    running, tools = before(), [{"type": "custom", "custom": {"name": "patch", "format": {"grammar": GRAMMAR}}}]
    running.upstream.say(ENDLESS, f"{hermes('patch', input=PATCH)}<|im_end|>")
    message = running.chat(tools=tools, thinking_budget=8).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "patch", "input": PATCH}
    stream = post(
        running, "chat/completions", messages=[*QUESTION, message.to_dict(), *QUESTION], tools=tools, stream=True
    )
    calls = [call for chunk in stream for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [call["custom"] for call in calls] == [{"name": "patch", "input": PATCH}]
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in first_prompt(running)


def test_a_stateless_client_is_shown_a_summary_and_sends_the_thought_back_encoded(before):
    running = before()
    stream = responses_events(running, input=QUESTION, store=False)
    item = stream[-1]["response"]["output"][0]
    thought = item["content"][0]["text"]
    assert joined(stream, "reasoning_summary_text") == item["summary"][0]["text"] == thought
    sent_back = {"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}
    usual = post(running, "responses", input=[*QUESTION, sent_back, {"role": "assistant", "content": "42"}, *QUESTION])
    assert f"<think>\n{thought}\n</think>\n\n42" in first_prompt(running)
    assert usual["output"][0]["summary"] == []  # Clients that read both would show the thought twice.


@pytest.mark.parametrize("cut", [True, False])
def test_responses_scores_the_tokens_of_its_text(before, cut):
    running, answer = before(), "so we count é 42"
    running.upstream.say(*(ENDLESS, f"{answer}<|im_end|>") if cut else (f"so\n</think>\n\n{answer}<|im_end|>", None))
    asked = {"input": QUESTION, "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    whole, stream = post(running, "responses", **asked), responses_events(running, **asked)
    entries = whole["output"][-1]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == answer
    assert {(entry["logprob"], len(entry["top_logprobs"])) for entry in entries} == {(-0.25, 2)}
    assert [
        entry for each in stream if each["type"].endswith("output_text.delta") for entry in each["logprobs"]
    ] == entries
    assert stream[-1]["response"]["output"][-1]["content"][0]["logprobs"] == entries
