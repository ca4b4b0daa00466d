"""A tool loop with real SmolLM3 behind llama-server."""

import json

import pytest

from support.gateway import gateway
from support.servers import MODEL_NAME, llama_server

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Think step by step inside <think> </think> before you act."}
FIELDS = {"tools": TOOLS, "thinking_budget": 12, "max_tokens": 128, "temperature": 0}
CUT = {"mode": "steer", "closed_by": "budget", "reasoning_tokens": 12}


@pytest.fixture(scope="module")
def running():
    with llama_server(model="smollm3.gguf") as url, gateway(None, MODEL_NAME, upstream=url) as running:
        yield running


def test_a_forced_close_then_a_call_its_result_and_an_answer(running):
    messages = [SYSTEM, {"role": "user", "content": "Weather in Oslo?"}]
    first = running.chat(messages, **FIELDS)
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert CUT.items() <= first.thinkcap.items()

    # Its template shows a result as the user's words, and left to choose, it calls the tool again.
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "-7 C, snow"}]
    second = running.chat(messages, tool_choice="none", **FIELDS)
    [choice] = second.choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert "-7" in choice.message.content
    assert CUT.items() <= second.thinkcap.items()


def test_a_named_tool_is_called_whatever_the_question(running):
    reply = running.chat([SYSTEM, {"role": "user", "content": "Who founded Rome?"}], tool_choice=TOOLS[0], **FIELDS)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["weather"]
    assert reply.thinkcap["reasoning_tokens"] <= FIELDS["thinking_budget"]
