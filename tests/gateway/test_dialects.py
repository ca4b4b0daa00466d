"""Anthropic Messages and OpenAI Responses, seen from the real clients."""

import json
from itertools import groupby

import anthropic
import openai
import pytest
from pydantic import TypeAdapter

from support.cases import ENDLESS
from support.gateway import QUESTION, gateway_before
from support.script import Script, run_on
from support.servers import fetch
from support.tool_loop import ANTHROPIC_TOOLS, LOOPS, RESPONSES_TOOLS, anthropic_client, hermes

THINKING = {"type": "enabled", "budget_tokens": 10}
SAY_AND_CALL = f"42\n{hermes('weather', city='Oslo')}<|im_end|>"
LOW_EFFORT = {"role": "system", "content": [], "output_config": {"effort": "low"}}
PICTURE = "data:image/png;base64,AA=="
CHAT_REPLY = [{"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}]


def messages(running, **fields):
    body = {"model": "toy", "messages": QUESTION, "max_tokens": 200, "thinking": THINKING} | fields
    with anthropic_client(running) as client:
        return client.messages.create(model="toy", messages=[], max_tokens=1, extra_body=body)


def responses(running, **fields):
    return running.client.responses.create(model="toy", extra_body={"input": "Hi", "thinking_budget": 10} | fields)


def events(running, route, **body):
    """Each event of a stream, whose name must be its type."""
    status, text = fetch(f"{running.url}/v1/{route}", {"model": "toy", "stream": True, "thinking_budget": 10} | body)
    pairs = [[line.partition(": ")[2] for line in event.split("\n")] for event in text.strip().split("\n\n")]
    assert status == 200
    assert all(json.loads(data)["type"] == name for name, data in pairs)
    return [json.loads(data) for _, data in pairs]


def first_prompt(running):
    return running.upstream.tokenizer.decode(running.upstream.calls[0][1]["prompt"])


def test_a_tool_loop_is_the_same_in_every_dialect(before):
    running, outcomes = before("llamacpp"), []

    def writes(prompt, body):
        answer = "It is warm."
        if "clock says noon" not in prompt:
            answer = f"Looking.\n{hermes('weather', city='Köln', days=2)}\n{hermes('clock')}"
        elif "weather says Oslo" not in prompt:
            answer = hermes("weather", city="Oslo")
        return Script(running.upstream.tokenizer, ENDLESS, f"{answer}<|im_end|>")

    running.upstream.writes = writes
    for loop in LOOPS.values():
        for stream in (False, True):
            running.upstream.calls = []
            outcomes.append(([*loop(running, 12, stream)], [body["prompt"] for _, body, _ in running.upstream.calls]))
    turns, prompts = outcomes[0]
    assert outcomes == [(turns, prompts)] * 6
    assert [(turn.text, turn.calls, turn.tokens[2]) for turn in turns] == [
        ("Looking.", [("weather", {"city": "Köln", "days": 2}), ("clock", {})], 12),
        ("", [("weather", {"city": "Oslo"})], 12),
        ("It is warm.", [], 12),
    ]
    assert running.upstream.tokenizer.decode(prompts[-1]).count(turns[0].thought) == 3


def test_the_events_of_messages(before):
    running = before()
    running.upstream.say(ENDLESS, SAY_AND_CALL)
    stream = events(running, "messages", messages=QUESTION, tools=ANTHROPIC_TOOLS)
    for event in stream:
        TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    kinds = [(each.get("content_block") or each.get("delta") or {}).get("type", each["type"]) for each in stream]
    assert [kind for kind, _ in groupby(kinds)] == [
        *("message_start", "thinking", "thinking_delta", "signature_delta", "content_block_stop"),
        *("text", "text_delta", "content_block_stop", "tool_use", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert [index for index, _ in groupby(each["index"] for each in stream if "index" in each)] == [0, 1, 2]
    assert stream[-2]["thinkcap"]["closed_by"] == "budget"


def test_the_events_of_responses(before):
    running = before()
    running.upstream.say(ENDLESS, SAY_AND_CALL)
    stream = events(running, "responses", input="Hi", tools=RESPONSES_TOOLS)
    for event in stream:
        TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(event)

    def item(*kinds):
        return "output_item.added", *kinds, "output_item.done"

    assert [kind.removeprefix("response.") for kind, _ in groupby(each["type"] for each in stream)] == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    assert [each["sequence_number"] for each in stream] == [*range(len(stream))]
    assert stream[-1]["response"]["output"] == [each["item"] for each in stream if each["type"].endswith("item.done")]


def test_stop_reasons(before):
    running = before()
    running.upstream.say(ENDLESS, f"42 END{run_on()}")
    stopped, cut = messages(running, stop_sequences=["END"]), messages(running)
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[1].text) == ("stop_sequence", "END", "42 ")
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 200)
    cut = responses(running, max_output_tokens=50)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["completed", "incomplete"]
    assert events(running, "responses", input="Hi", max_output_tokens=50)[-1]["type"] == "response.incomplete"


@pytest.mark.parametrize(
    ("fields", "blocks", "budget"),
    [
        ({}, ["thinking", "text"], 10),
        ({"thinking": {"type": "adaptive", "budget_tokens": 0}}, ["thinking", "text"], None),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, ["thinking", "text"], 16384),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, ["text"], 0),
        ({"thinking": {"type": "adaptive"}, "messages": [*QUESTION, LOW_EFFORT]}, ["thinking", "text"], 1024),
    ],
)
def test_thinking_settings_of_coding_clients(before, fields, blocks, budget):
    running = before()
    if budget == 0:
        running.upstream.say("42<|im_end|>", None)
    reply = messages(running, **fields)
    assert ([block.type for block in reply.content], reply.content[-1].text) == (blocks, "42")
    assert reply.thinkcap["requested_budget"] == budget


@pytest.mark.parametrize("layout", ["pre_opened", "plain"])
def test_count_tokens_generates_nothing(before, layout):
    running = before("vllm", layout)
    with anthropic_client(running) as client:
        count = client.messages.count_tokens(model="toy", messages=QUESTION, system="Be brief.", tools=ANTHROPIC_TOOLS)
    assert count.input_tokens > len("Be brief.")
    assert not running.upstream.calls
    if layout != "plain":
        assert messages(running, system="Be brief.", tools=ANTHROPIC_TOOLS).usage.input_tokens == count.input_tokens


def test_blocks_that_become_text(before):
    running = before()
    use = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "no"}], "is_error": True}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "legs"}}
    history = [
        *QUESTION,
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        {"role": "user", "content": [result, document]},
    ]
    messages(running, messages=history, metadata={"user_id": "u"}, top_k=5)
    assert "<|im_start|>tool\nError:\nno<|im_end|>\n<|im_start|>user\nNotes\nlegs<|im_end|>" in first_prompt(running)
    assert running.upstream.calls[0][1]["top_k"] == 5


def test_an_omitted_thought_comes_back_in_its_signature(before):
    running, hidden = before(), {"thinking": THINKING | {"display": "omitted"}}
    thought, [block, text] = messages(running).content[0].thinking, messages(running, **hidden).content
    deltas = [each["delta"] for each in events(running, "messages", messages=QUESTION, **hidden) if "delta" in each]
    assert (block.thinking, deltas[0]) == ("", {"type": "signature_delta", "signature": block.signature})
    running.upstream.calls = []
    foreign = {"type": "thinking", "thinking": "", "signature": "é"}
    turn = {"role": "assistant", "content": [foreign, block.to_dict(), text.to_dict()]}
    messages(running, messages=[*QUESTION, turn, *QUESTION])
    assert f"<think>\n{thought}\n</think>\n\n42" in first_prompt(running)


def test_a_deferred_tool_is_offered_once_it_is_named(before):
    running, tools = before(), [ANTHROPIC_TOOLS[0] | {"defer_loading": True}, ANTHROPIC_TOOLS[1]]
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "clock"}}

    def offered(*history):
        running.upstream.calls = []
        messages(running, messages=history, tools=tools)
        return [tool["name"] for tool in tools if tool["description"] in first_prompt(running)]

    assert offered(*QUESTION) == ["clock"]
    assert offered(*user(found)) == ["weather", "clock"]
    assert offered(*user(found), {"role": "system", "content": [removal]}) == ["weather"]


def test_a_system_message_for_one_turn_is_cleared_by_the_next(before):
    running, rules = before(), [{"role": "system", "content": each, "clear_at": "next_user_message"} for each in "%#"]
    messages(running, messages=[*QUESTION, rules[0], *QUESTION, rules[1]])
    assert [rule["content"] in first_prompt(running) for rule in rules] == [False, True]


def test_a_last_assistant_message_is_continued(before):
    running = before()
    running.upstream.say("42<|im_end|>", None)
    assert messages(running, messages=[*QUESTION, {"role": "assistant", "content": "It is"}]).content[0].text == "42"
    assert first_prompt(running).endswith("assistant\nIt is")


def test_a_schema_holds_for_the_answer_in_both(before):
    running, schema = before(), {"type": "integer"}
    messages(running, output_config={"format": {"type": "json_schema", "schema": schema}})
    responses(running, text={"format": {"type": "json_schema", "name": "n", "schema": schema}})
    formats = [body.get("response_format") for _, body, _ in running.upstream.calls]
    assert [each and each["json_schema"]["schema"] for each in formats] == [None, schema] * 2


def test_images_go_by_delegate_in_both(before):
    running = before()
    running.upstream.chat_chunks = CHAT_REPLY
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    assert messages(running, messages=[{"role": "user", "content": [image]}]).thinkcap["mode"] == "delegate"
    image = {"type": "input_image", "image_url": PICTURE}
    assert responses(running, input=[{"role": "user", "content": [image]}]).output_text == "42"
    sent = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]}]
    assert [(body["messages"], body["thinking_token_budget"]) for _, body, _ in running.upstream.calls] == [
        (sent, 10)
    ] * 2


def test_tool_choices_in_both(before):
    running = before()
    running.upstream.say(ENDLESS, f"{hermes('clock')}{hermes('clock')}<|im_end|>")
    one = {"type": "auto", "disable_parallel_tool_use": True}
    for choice in ({"type": "tool", "name": "clock"}, one, one | {"type": "any"}):
        assert [block.name for block in messages(running, tools=ANTHROPIC_TOOLS, tool_choice=choice).content[1:]] == [
            "clock"
        ]
    named = {"type": "function", "name": "clock"}
    assert [item.name for item in responses(running, tools=RESPONSES_TOOLS, tool_choice=named).output[1:]] == ["clock"]


def test_a_namespace_is_flattened_for_the_model_and_restored(before):
    running, tools = before(), [{"type": "namespace", "name": "town", "description": "", "tools": RESPONSES_TOOLS}]
    running.upstream.say(ENDLESS, f"{hermes('town__clock')}<|im_end|>")
    call = responses(running, tools=tools).output[-1]
    assert (call.namespace, call.name) == ("town", "clock")
    running.upstream.calls = []
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    responses(running, tools=tools, input=[*QUESTION, call.to_dict(), result])
    assert hermes("town__clock") in first_prompt(running)


def user(*blocks):
    return [{"role": "user", "content": [*blocks]}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": user({"type": "text"})}, r"messages\.0\.content\.0 is malformed"),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budgt_tokens": 5}}, "did you mean thinking.budget_tokens"),
    ],
)
def test_messages_refuses_by_name(before, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refused:
        messages(before(), **fields)
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "invalid_request_error")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id needs stored responses"),
        ({"conversation": "conv_1"}, "conversation needs stored responses"),
        ({"background": True}, "background needs stored responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, r"input\.0 needs stored responses"),
        ({"input": [{"type": "function_call", "name": "clock"}]}, r"input\.0 is malformed"),
        ({"input": user({"type": "input_file", "file_id": "f"})}, r"input\.0\.content\.0 must be text"),
        ({"input": []}, "input"),
    ],
)
def test_responses_refuses_by_name(before, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        responses(before(), **fields)


def test_a_stored_response_cannot_be_fetched(before):
    with pytest.raises(openai.BadRequestError, match="keeps none"):
        before().client.responses.retrieve("resp_1")


def test_a_fault_in_mid_stream_reaches_each_client(before):
    running = before()
    running.upstream.say(ENDLESS, "<tool_call>{42<|im_end|>")
    for name, error in (("messages", anthropic.APIStatusError), ("responses", openai.APIError)):
        with pytest.raises(error, match="broken tool call"):
            next(LOOPS[name](running, 10, stream=True))
    failed = events(running, "responses", input="Hi", tools=RESPONSES_TOOLS)[-1]["response"]
    assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")


def test_the_key_comes_in_x_api_key():
    with gateway_before("vllm", api_key="key") as running:
        running.upstream.say(ENDLESS)
        assert messages(running).content[-1].text == "42"
        with anthropic_client(running, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as refused:
            client.messages.count_tokens(model="toy", messages=QUESTION)
    assert refused.value.body["error"]["type"] == "authentication_error"
