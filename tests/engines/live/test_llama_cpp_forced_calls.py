"""Forced, strict calls from a model that is far too small to write one unaided."""

import json

import jsonschema_rs
import pytest

from support.gateway import gateway
from support.servers import MODEL_NAME, llama_server
from support.toy import CALL_LAYOUTS, PRE_OPENED


def tool(name, /, **properties):
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}


TOOLS = [
    tool("weather", city={"type": "string"}, unit={"enum": ["C", "F"]}),
    tool("person", name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 130}),
    tool("shop", items={"type": "array", "items": {"type": "string"}, "maxItems": 3}, urgent={"type": "boolean"}),
]
QUESTIONS = ["Is it warm in Oslo?", "Ada is 36 years old.", "Buy milk and eggs today.", "Who founded Rome?", "Hello."]
CHOICES = [
    {"tools": TOOLS, "tool_choice": "required"},
    {"tools": TOOLS[1:2], "tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "shop"}}},
]


@pytest.fixture(scope="module", params=[PRE_OPENED, CALL_LAYOUTS["xml_calls"].template], ids=["json", "tags"])
def running(request):
    with llama_server("--chat-template", request.param) as url, gateway(None, MODEL_NAME, upstream=url) as running:
        yield running


@pytest.mark.parametrize("choice", CHOICES, ids=["any", "only", "weather", "shop"])
@pytest.mark.parametrize(("seed", "question"), [*enumerate(QUESTIONS)])
def test_a_forced_strict_call_is_valid(running, choice, seed, question):
    messages = [{"role": "user", "content": question}]
    [reply] = running.chat(messages, thinking_budget=8, max_tokens=256, temperature=0.7, seed=seed, **choice).choices
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in choice["tools"]}
    for call in reply.message.tool_calls:
        jsonschema_rs.validate(schemas[call.function.name], json.loads(call.function.arguments))
