"""Reads a request to Anthropic's Messages API."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from thinkcap.chat import form
from thinkcap.chat.form import read_as
from thinkcap.chat.request import Json, Request
from thinkcap.core import refusal
from thinkcap.gateway.dialects.base import split_fields
from thinkcap.gateway.dialects.encoded_thought import decode_thought
from thinkcap.gateway.dialects.hints import without_hints
from thinkcap.gateway.dialects.thinking_fields import take_thinking

_HOSTED = {"container", "mcp_servers", "compaction", "thread", "resumption", "fallbacks"}


class _Text(Struct):
    text: str


class _Thought(Struct):
    thinking: str
    signature: str = ""


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Attachment(Struct):
    source: _Source
    title: str | None = None


class _ToolUse(Struct):
    id: str
    name: str
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _ToolReference(Struct):
    tool_name: str


class _Named(Struct):
    type: Literal["tool_reference"]
    name: str


class _ToolChange(Struct):
    tool: _Named


class _Effort(Struct, forbid_unknown_fields=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]
    output_config: _Effort | None = None
    clear_at: Literal["never", "next_user_message"] | None = None


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    input_examples: list[Json] = []
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct, forbid_unknown_fields=True):
    format: _Format | None = None


class _ContextManagement(Struct):
    edits: list[Json] = []


class _Fields(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: str | list[Json] = []
    stream: bool = False
    stop_sequences: list[str] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    context_management: _ContextManagement | None = None
    chat_template_kwargs: Json = {}


def read_request(body: Json) -> Request:
    thinking, body = take_thinking(body)
    fields, rest = split_fields(body, _Fields)
    for name in _HOSTED.intersection(rest):
        if rest.pop(name):
            raise refusal(name, "needs Anthropic's own servers; leave it out")
    if fields.context_management and any(edit.get("keep") != "all" for edit in fields.context_management.edits):
        raise refusal("context_management", "cannot edit the history here; leave it out, and shorten it in the client")

    system = [_part(block, where) for where, block in _blocks(fields.system or [], "system")]
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    offered = {tool.name: not tool.defer_loading for tool in fields.tools}
    last_user = max((n for n, message in enumerate(fields.messages) if message.role == "user"), default=0)
    for number, message in enumerate(fields.messages):
        if message.output_config and message.output_config.effort:
            thinking = replace(thinking, effort=message.output_config.effort)
        if message.role == "assistant":
            _add_assistant(messages, message, f"messages.{number}.content")
        elif message.clear_at != "next_user_message" or number > last_user:
            _add_user(messages, message, f"messages.{number}.content", offered)
    if not messages:
        raise refusal("messages", "hold no content")
    prefilled = fields.messages[-1].role == "assistant" and not messages[-1].get("tool_calls")
    choice, shape = fields.tool_choice, (fields.output_config and fields.output_config.format) or fields.output_format
    return Request(
        model=fields.model,
        thinking=thinking,
        messages=messages,
        max_tokens=fields.max_tokens,
        stream=fields.stream,
        stop=fields.stop_sequences,
        tools=[_tool(each, f"tools.{number}") for number, each in enumerate(fields.tools) if offered[each.name]],
        tool_choice=_tool_choice(choice) if choice else None,
        parallel_tool_calls=False if choice and choice.disable_parallel_tool_use else None,
        template_options=fields.chat_template_kwargs,
        prompt_fields=form.CONTINUE if prefilled else {},
        constraint=form.schema_constraint(shape.schema) if shape else {},
        upstream_fields=without_hints(rest, "metadata", "service_tier"),
    )


def _add_assistant(messages: list[Json], message: _Message, place: str) -> None:
    form.add_text(messages, [])
    for where, block in _blocks(message.content, place):
        if block.get("type") == "thinking":
            thought = read_as(block, _Thought, where)
            form.add_thought(messages, thought.thinking or decode_thought(thought.signature))
        elif block.get("type") == "tool_use":
            use = read_as(block, _ToolUse, where)
            form.add_call(messages, use.id, use.name, use.input)
        elif block.get("type") != "redacted_thinking":  # Only the model that wrote that could read it.
            form.add_text(messages, [_part(block, where)])


def _add_user(messages: list[Json], message: _Message, place: str, offered: dict[str, bool]) -> None:
    """A deferred tool is offered from when a message names it."""

    def part(where: str, block: Json) -> Json:
        if block.get("type") == "tool_reference":
            name = read_as(block, _ToolReference, where).tool_name
        elif block.get("type") in ("tool_addition", "tool_removal"):
            name = read_as(block, _ToolChange, where).tool.name
        else:
            return _part(block, where)
        offered[name] = block["type"] != "tool_removal"
        return form.text_part(f"The tool {name} is {'now' if offered[name] else 'no longer'} available.")

    parts = []
    for where, block in _blocks(message.content, place):
        if block.get("type") == "tool_result":
            result = read_as(block, _ToolResult, where)
            flag = [form.text_part("Error:")] if result.is_error else []
            said = [part(*each) for each in _blocks(result.content or [], f"{where}.content")]
            messages.append(form.result(result.tool_use_id, flag + said))
        else:
            parts.append(part(where, block))
    if parts:
        messages.append({"role": message.role, "content": parts})


def _blocks(content: str | list[Json], place: str) -> list[tuple[str, Json]]:
    blocks = [form.text_part(content)] if isinstance(content, str) else content
    return [(f"{place}.{number}", block) for number, block in enumerate(blocks)]


def _part(block: Json, where: str) -> Json:
    kind = block.get("type")
    if kind == "text":
        return form.text_part(read_as(block, _Text, where).text)
    if kind not in ("image", "document"):
        raise refusal(where, f"is a block of type {kind!r}, which the gateway does not take there")
    attached = read_as(block, _Attachment, where)
    source = attached.source
    if kind == "image" and source.type in ("base64", "url"):
        return form.image_part(source.url or f"data:{source.media_type};base64,{source.data}")
    if kind == "document" and source.type == "text":
        return form.text_part("\n".join(filter(None, (attached.title, source.data))))
    raise refusal(f"{where}.source", "must be base64 or a URL for an image, and plain text for a document")


def _tool(given: _Tool, where: str) -> Json:
    if given.type not in (None, "custom"):
        raise refusal(where, f"is of type {given.type!r}, which only Anthropic's servers know; leave it out")
    examples = [f"Example input: {msgspec.json.encode(each).decode()}" for each in given.input_examples]
    description = "\n".join(filter(None, (given.description, *examples)))
    return form.tool(given.name, description, given.input_schema, given.strict)


def _tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return form.named_choice(choice.name)
    return "required" if choice.type == "any" else choice.type
