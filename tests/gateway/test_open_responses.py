"""Responses against the schemas of the Open Responses specification."""

import json
import re

import jsonschema_rs
import pytest

from support.cases import ENDLESS
from support.shared import shared_path
from support.tool_loop import hermes

CLOCK = {"type": "function", "name": "clock"}
ANSWERS = {
    "text": ({}, "42"),
    "cut_short": ({"max_output_tokens": 20}, "42 " * 30),
    "call": ({"tools": [CLOCK, {"type": "web_search"}], "tool_choice": CLOCK}, hermes("clock")),
    "allowed": ({"tools": [CLOCK], "tool_choice": {"type": "allowed_tools", "tools": [CLOCK]}}, "42"),
    "summary": ({"reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}, "top_logprobs": 2}, "42"),
    "schema": ({"reasoning": {"effort": "minimal"}, "text": {"format": {"type": "json_schema", "schema": {}}}}, "42"),
}


@pytest.fixture(scope="module")
def validators():
    """For a whole response, and for an event."""
    specification = json.loads(shared_path("data/openresponses/openapi.json").read_text())
    forms = specification["paths"]["/responses"]["post"]["responses"]["200"]["content"]
    schemas = (forms[kind]["schema"] for kind in ("application/json", "text/event-stream"))
    return [jsonschema_rs.Draft202012Validator(each | {"components": specification["components"]}) for each in schemas]


def events(running, body):
    """The specification lacks the `reasoning_text` events, which OpenAI's clients need."""
    stream = map(
        json.loads, re.findall("^data: (.*)", running.send("/v1/responses", body | {"stream": True}).text, re.M)
    )
    return [each for each in stream if not each["type"].startswith("response.reasoning_text.")]


@pytest.mark.parametrize("case", ANSWERS)
def test_a_response_meets_the_specification(before, validators, case):
    running, (fields, answer), (response, event) = before(), ANSWERS[case], validators
    running.upstream.say(ENDLESS, f"{answer}<|im_end|>")
    body = {"model": "toy", "input": "Hi", "thinking_budget": 3} | fields
    response.validate(whole := json.loads(running.send("/v1/responses", body).text))
    assert (whole["completed_at"] is None) == (case == "cut_short")
    for each in (stream := events(running, body)):
        event.validate(each)
    assert stream[-1]["type"] == f"response.{whole['status']}"


def test_so_does_a_stream_that_fails(before, validators):
    running = before()
    running.upstream.say(ENDLESS, "<tool_call>{42<|im_end|>")
    for each in (stream := events(running, {"input": "Hi", "thinking_budget": 3, "tools": [CLOCK]})):
        validators[1].validate(each)
    assert stream[-1]["type"] == "response.failed"


def test_a_response_repeats_its_settings(before):
    settings = {"temperature": 0.5, "presence_penalty": 1, "prompt_cache_key": "k", "metadata": {"a": "b"}}
    body = settings | {"input": "Hi", "thinking_budget": 3, "reasoning": {"effort": "low"}}
    reply = json.loads(before().send("/v1/responses", body).text)
    assert {name: reply[name] for name in settings} == settings
    assert reply["reasoning"] == {"effort": "low", "summary": None}
