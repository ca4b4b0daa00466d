"""Reads a request to OpenAI's Chat Completions."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from thinkcap.chat import form
from thinkcap.chat.form import read_as
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.gateway.dialects import custom_tools
from thinkcap.gateway.dialects.base import choice_among, split_fields
from thinkcap.gateway.dialects.openai.request import CommonFields, read_common


class _InputFormat(Struct):
    grammar: custom_tools.Grammar | None = None


class _Custom(Struct):
    name: str
    description: str | None = None
    format: _InputFormat | None = None


class _CustomTool(Struct):
    custom: _Custom


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Json]


class _AllowedTools(Struct):
    allowed_tools: _Allowed


class _Message(Struct):
    role: str
    content: str | list[Json | str] | None = None
    tool_calls: list[Json] | None = None


class _Fields(CommonFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None


class Read(NamedTuple):
    request: Request
    fields: CommonFields
    custom_names: set[str]


def read_request(thinking: Thinking, body: Json) -> Read:
    fields, rest = split_fields(body, _Fields)
    given, choice = fields.tools or [], fields.tool_choice
    tools = [_tool(each, f"tools[{number}]") for number, each in enumerate(given)]
    custom_names = {each["custom"]["name"] for each in given if each.get("type") == "custom"}
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = read_as(choice, _AllowedTools, "tool_choice").allowed_tools
        tools, choice = form.allowed(tools, map(_chosen_name, allowed.tools)), allowed.mode
    request = read_common(
        fields,
        rest,
        thinking=thinking,
        messages=[*map(_plain_message, body["messages"])],
        tools=tools,
        tool_choice=form.named_choice(_chosen_name(choice))
        if isinstance(choice, dict)
        else choice_among(tools, choice),
        parallel_tool_calls=fields.parallel_tool_calls,
        template_options=fields.chat_template_kwargs or {},
    )
    return Read(request, fields, custom_names)


def _tool(given: Json, where: str) -> Json:
    if given.get("type") != "custom":
        return form.read_tool(given, where)
    custom = read_as(given, _CustomTool, where).custom
    return custom_tools.as_function(custom.name, custom.description, custom.format.grammar if custom.format else None)


def _chosen_name(choice: Json) -> str:
    return str(_tool(choice, "tool_choice")["function"]["name"])


def _plain_message(message: Json) -> Json:
    if isinstance(parts := message.get("content"), list):
        message = message | {"content": [*map(form.plain_part, parts)]}
    calls = message.get("tool_calls")
    return message | {"tool_calls": [*map(_as_function_call, calls)]} if calls else message


def _as_function_call(call: Json) -> Json:
    if not isinstance(custom := call.get("custom"), dict):
        return call
    arguments = custom_tools.arguments_for(custom.get("input"))
    return call | {"function": {"name": custom.get("name"), "arguments": arguments}}
