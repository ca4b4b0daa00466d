"""The budget for the turn after a tool's result."""

import json

import openai
import pytest

from thinkcap import BudgetError, Client
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.engines._shared.options import policy_from
from thinkcap.engines._shared.plugin import Settings
from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.gateway import QUESTION, gateway_before

CALL = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
RESULT = [*QUESTION, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "a", "content": "2"}]


@pytest.fixture(scope="module")
def running():
    with gateway_before(
        "vllm", config=Config(budget=20, after_tool_budget=3, max_budget=30, efforts={"low": 7})
    ) as each:
        each.upstream.say(ENDLESS)
        yield each


@pytest.mark.parametrize(
    ("messages", "fields", "budget"),
    [
        (QUESTION, {}, 20),
        (QUESTION, {"after_tool_budget": 5}, 20),
        (RESULT, {}, 3),
        ([*RESULT, {"role": "system", "content": "Be brief."}], {}, 3),
        ([*RESULT, {"role": "assistant", "content": "Two."}, *QUESTION], {}, 20),
        ([*RESULT, *QUESTION], {}, 20),
        (RESULT, {"thinking_budget": 9}, 9),
        (QUESTION, {"reasoning_effort": "low"}, 7),
        (RESULT, {"reasoning_effort": "low"}, 3),
        (RESULT, {"thinking_budget": 9, "reasoning_effort": "low", "after_tool_budget": 5}, 5),
        (RESULT, {"after_tool_budget": -1}, 30),
    ],
)
def test_precedence(running, messages, fields, budget):
    assert running.chat(messages, **fields).thinkcap["budget"] == budget


def test_each_dialect_knows_a_result(running):
    blocks = [{"type": "tool_result", "tool_use_id": "a", "content": "2"}, {"type": "text", "text": "A reminder."}]
    bodies = {
        "/v1/messages": {"messages": [*RESULT[:1], {"role": "user", "content": blocks}]},
        "/v1/responses": {"input": [*QUESTION, {"type": "function_call_output", "call_id": "a", "output": "2"}]},
        "/api/chat": {"messages": RESULT, "stream": False},
    }
    assert [json.loads(running.send(*each).text)["thinkcap"]["budget"] for each in bodies.items()] == [3, 3, 3]


def test_it_is_a_keyword_of_the_client(running):
    with Client(running.upstream.url, budget=6) as client:
        assert [client.chat(each, after_tool_budget=2).report.budget for each in (QUESTION, RESULT)] == [6, 2]


def test_a_servers_own_cap_keeps_it():
    with gateway_before("vllm", mode="delegate") as running:
        running.upstream.chat_chunks = [{"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}]
        running.chat(RESULT, thinking_budget=9, after_tool_budget=5)
        assert running.upstream.calls[-1][1]["thinking_token_budget"] == 5


def test_what_sees_no_messages_refuses_it(running):
    with pytest.raises(openai.BadRequestError, match="after_tool_budget needs a chat's messages"):
        running.client.completions.create(model="toy", prompt="so", extra_body={"after_tool_budget": 5})
    with pytest.raises(BudgetError, match="cannot keep after_tool_budget"):
        policy_from(9, {"after_tool_budget": 5})
    with pytest.raises(BudgetError, match="cannot keep after_tool_budget"):
        Settings().policy({"thinking_budget": 9, "after_tool_budget": 5})


@pytest.mark.parametrize(
    ("own", "expected"), [({"budget": 5}, 5), ({"budget": 500}, 100), ({"budget": 5, "after_tool_budget": 50}, 50)]
)
def test_a_more_specific_budget_bounds_it(own, expected):
    assert BudgetDefaults(own).over(BudgetDefaults({"after_tool_budget": 100})).options["after_tool_budget"] == expected
