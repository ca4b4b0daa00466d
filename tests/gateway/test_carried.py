"""Requests that the bare servers take, or that the official SDKs can send."""

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from thinkcap.chat import form
from thinkcap.chat.history import TemplateLimits, fit_history
from thinkcap.core import RequestError
from thinkcap.gateway.dialects import ROUTES
from thinkcap.gateway.dialects.responses.settings import repeated_settings

from support.cases import ENDLESS
from support.gateway import QUESTION, gateway_before
from support.tool_loop import ANTHROPIC_TOOLS, RESPONSES_TOOLS, hermes
from support.toy import PRE_OPENED, toy_folder

PICTURE = "data:image/png;base64,iVBO"
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}


def read(route, **body):
    return ROUTES[route](body).request


def fitted(route, **body):
    return fit_history(read(route, **body).messages, TemplateLimits())


def user(*blocks):
    return [{"role": "user", "content": [*blocks]}]


def first_prompt(running):
    return running.upstream.tokenizer.decode(running.upstream.calls[0][1]["prompt"])


@pytest.fixture(scope="module")
def _with_variables():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(toy_folder("pre_opened"))
    tokenizer.chat_template = "{{ thinking_budget }}|{{ clear_thinking }}|{{ reasoning_efforts }}|" + PRE_OPENED
    with gateway_before("llamacpp", tokenizer=tokenizer) as running:
        running.upstream.say(ENDLESS)
        yield running


@pytest.fixture
def with_variables(_with_variables):
    _with_variables.upstream.calls = []
    return _with_variables


def test_the_template_gets_the_variables_that_it_reads(with_variables):
    options = {"thinking_budget": 3, "reasoning_efforts": "few"}
    reply = with_variables.chat(chat_template_kwargs=options, thinking={"type": "enabled", "clear_thinking": False})
    assert first_prompt(with_variables).startswith("3|False|few|")
    assert reply.thinkcap["reasoning_tokens"] == 3


def test_a_misspelt_variable_that_it_does_not_read_is_refused(with_variables):
    with pytest.raises(openai.BadRequestError, match=r"thinking_budgte is not read .* did you mean thinking_budget"):
        with_variables.chat(chat_template_kwargs={"thinking_budgte": 3})


def test_a_budget_that_it_does_not_read_is_kept_from_the_upstream(before):
    assert before("ollama").chat(chat_template_kwargs={"thinking_budget": 3}).thinkcap["reasoning_tokens"] == 3


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"max_tokens": 90, "max_completion_tokens": 50}, 50),
        ({"max_tokens": 50, "max_completion_tokens": 90}, 90),
        ({"max_tokens": 50.0, "n_predict": -1}, 50),
    ],
)
def test_limits_rank_as_on_the_servers(fields, limit):
    assert read("/chat/completions", messages=QUESTION, **fields).max_tokens == limit


def test_images_take_one_form_in_every_dialect():
    image, expected = form.image_part(PICTURE), [("user", form.image_part(PICTURE)), ("tool", form.image_part(PICTURE))]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}}
    part = {"type": "input_image", "image_url": PICTURE}
    bodies = {
        "/chat/completions": {"messages": [*user(part), {"role": "tool", "content": [image | {"image_url": PICTURE}]}]},
        "/messages": {"messages": user(block) + user({"type": "tool_result", "tool_use_id": "a", "content": [block]})},
        "/responses": {"input": [*user(part), {"type": "function_call_output", "call_id": "a", "output": [part]}]},
        "/api/chat": {"messages": [{"role": role, "images": ["iVBO"]} for role in ("user", "tool")]},
    }
    for route, body in bodies.items():
        assert [(each["role"], each["content"][0]) for each in fitted(route, **body)] == expected, route


def test_other_forms_of_text_are_not_taken_for_images():
    [message] = fitted("/chat/completions", messages=user("a", {"type": "input_text", "text": "b"}))
    assert message["content"] == "a\nb"


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": "no"}, "Error:\nno"),
        ({"type": "document", "context": "Old", "source": {"type": "text", "data": "legs"}}, "Old\nlegs"),
        ({"type": "document", "source": {"type": "content", "content": [form.text_part("legs")]}}, "legs"),
        ({"type": "document", "source": {"type": "base64"}}, "[An attached document could not be read.]"),
        ({"type": "search_result", "title": "T", "source": "S", "content": [form.text_part("legs")]}, "T\nS\nlegs"),
        ({"type": "compaction", "content": "So far"}, "So far"),
    ],
)
def test_anthropics_blocks_reach_the_model(block, text):
    assert [each["content"] for each in fitted("/messages", messages=user(block))] == [text]


def test_what_only_anthropic_runs_is_left_out():
    request = read(
        "/messages",
        system=[form.text_part("x-anthropic-billing-header: cch=1"), form.text_part("Be brief.")],
        messages=[*QUESTION, {"role": "system", "output_config": {"effort": "low"}}],
        tools=[{"type": "web_search_20250305", "name": "web_search"}, ANTHROPIC_TOOLS[1]],
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]},
        output_config={"task_budget": {"type": "tokens", "total": 50_000}},
        mcp_servers=[{"name": "x"}],
    )
    assert (request.tool_names, request.upstream_fields, request.thinking.effort) == (["clock"], {}, "low")
    assert [each["content"] for each in fit_history(request.messages, TemplateLimits())] == [
        "Be brief.",
        "How many legs?",
    ]


def test_a_tool_is_added_by_its_definition():
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOLS[0]}}
    assert read("/messages", messages=[*QUESTION, {"role": "system", "content": [addition]}]).tool_names == ["weather"]


def test_a_tool_search_loads_a_deferred_tool(before):
    running, weather = before(), RESPONSES_TOOLS[0] | {"defer_loading": True}
    ask = {"model": "toy", "tools": [SEARCH, weather, {"type": "web_search"}], "extra_body": {"thinking_budget": 2}}
    running.upstream.say(ENDLESS, f"{hermes('tool_search', query='rain')}<|im_end|>")
    events = [each.to_dict() for each in running.client.responses.create(input=QUESTION, stream=True, **ask)]
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    call = events[-1]["response"]["output"][-1]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "rain"})
    assert [word in first_prompt(running) for word in ("Finds tools.", "weather", "web_search")] == [True, False, False]

    running.upstream.calls = []
    running.upstream.say(ENDLESS, f"{hermes('weather', city='Oslo')}<|im_end|>")
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [weather]}
    assert running.client.responses.create(input=[*QUESTION, call, found], **ask).output[-1].name == "weather"
    assert hermes("tool_search", query="rain") in first_prompt(running)
    assert first_prompt(running).count(weather["description"]) == 1


def test_an_agents_message_is_shown_with_its_author():
    content = [{"type": "input_text", "text": "Nine"}, {"type": "encrypted_content", "encrypted_content": "pass"}]
    [message] = fitted("/responses", input=[{"type": "agent_message", "author": "/tester", "content": content}])
    assert message == {"role": "user", "content": "Message from /tester:\nNine\npass"}


def test_a_configuration_update_changes_what_it_names():
    def updated(*updates):
        items = [*QUESTION, *({"type": "configuration_update", **each} for each in updates)]
        return read("/responses", input=items, reasoning={"effort": "none"}, tools=[town])

    town, space = {"type": "namespace", "name": "town", "tools": RESPONSES_TOOLS}, {"type": "namespace", "name": "town"}
    request = updated({"reasoning": {"effort": "low"}}, {"text": {"format": {"type": "json_object"}}})
    assert (request.thinking.effort, request.thinking.is_off) == ("low", False)
    assert request.constraint == form.schema_constraint({"type": "object"})
    clock, removal = {"type": "function", "namespace": "town", "name": "clock"}, {"tools": {"remove": [space]}}
    assert updated(removal, {"tools": {"add": [{"reference": clock}]}}).tool_names == ["town__clock"]
    assert updated({"tools": {"replace": [{"definition": RESPONSES_TOOLS[0]}]}}).tool_names == ["weather"]


@pytest.mark.parametrize("gap", ["", "\n", " "])
def test_only_the_billing_header_is_taken_out_of_a_system_prompt(gap):
    system = f"x-anthropic-billing-header: cc_version=2.1.e5; cc_entrypoint=cli; cch=a5145;{gap}Answer in French."
    assert fitted("/messages", system=system, messages=QUESTION)[0]["content"] == "Answer in French."


def test_deferred_tools_are_offered_where_only_anthropic_could_search_them():
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [ANTHROPIC_TOOLS[0] | {"defer_loading": True}, search]
    assert read("/messages", messages=QUESTION, tools=tools).tool_names == ["weather"]


def test_a_null_or_an_empty_object_stands_for_nothing():
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "so", "signature": None}]}
    tools = [ANTHROPIC_TOOLS[0] | {"input_examples": None}]
    assert fitted("/messages", messages=[*QUESTION, thought, *QUESTION], tools=tools)[1]["reasoning"] == "so"
    part = {"type": "input_text", "text": "Hi", "refusal": None, "encrypted_content": None}
    assert fitted("/responses", input=user(part))[0]["content"] == "Hi"
    assert read("/chat/completions", messages=QUESTION, response_format={}).constraint == {}


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget_tokens": 8.0},
        {"max_think_len": 8},
        {"thinking_max_new_tokens": 8},
        {"reasoning_config": {"max_tokens": 8}},
    ],
)
def test_more_ways_to_name_a_budget(fields):
    assert read("/chat/completions", messages=QUESTION, **fields).thinking.budget == 8


def test_a_hint_points_only_to_what_may_be_meant():
    assert read("/chat/completions", messages=QUESTION, enable_chunking=True).upstream_fields == {
        "enable_chunking": True
    }
    typos = {"think_seconds": {"thinking_budget_seconds": 3}, "reasoning.enabled": {"reasoning": {"enable": False}}}
    for meant, fields in (typos | {"enable_thinking": {"enable_thinkng": False}}).items():
        with pytest.raises(RequestError, match=f"did you mean {meant}"):
            read("/chat/completions", messages=QUESTION, **fields)


def test_a_response_repeats_its_summary_beside_an_effort_that_the_specification_lacks():
    settings = repeated_settings({"tools": [], "reasoning": {"effort": "minimal", "summary": "auto"}})
    assert settings["reasoning"] == {"effort": None, "summary": "auto"}
