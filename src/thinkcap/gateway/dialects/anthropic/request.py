"""Reads a request to Anthropic's Messages API."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from thinkcap.chat import form
from thinkcap.chat.form import read_as
from thinkcap.chat.request import Json, Request
from thinkcap.core import refusal
from thinkcap.gateway.dialects.base import choice_among, split_fields
from thinkcap.gateway.dialects.encoded_thought import decode_thought
from thinkcap.gateway.dialects.hints import without_hints
from thinkcap.gateway.dialects.thinking_fields import take_thinking

# Claude Code's. It differs in each request, and would spoil the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^\s;]*;?)*\s*")


class _Text(Struct):
    text: str


class _Thought(Struct):
    thinking: str
    signature: str | None = None


class _Source(Struct):
    type: str = "base64"
    media_type: str = "image/jpeg"
    data: str = ""
    url: str = ""
    content: str | list[Json] = []


class _Block(Struct):
    """An image, a document, a search result, a summary, or what a hosted tool returned."""

    type: str
    source: _Source | str = ""
    title: str | None = None
    context: str | None = None
    content: str | list[Json] | Json | None = None


class _ToolUse(Struct):
    id: str
    name: str
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None
    status: str | None = None


class _ToolReference(Struct):
    tool_name: str


class _Effort(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Json] | None = None
    output_config: _Effort | None = None
    clear_at: Literal["never", "next_user_message"] | None = None


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    input_examples: list[Json] | None = None
    defer_loading: bool | None = None


class _Named(Struct):
    name: str = ""
    definition: _Tool | None = None


class _ToolChange(Struct):
    tool: _Named


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    format: _Format | None = None


class _Fields(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    system: str | list[Json] = []
    stream: bool = False
    stop_sequences: list[str] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    chat_template_kwargs: Json = {}


def read_request(body: Json) -> Request:
    thinking, body = take_thinking(body)
    fields, rest = split_fields(body, _Fields)
    system = [*filter(None, map(_without_billing_header, _parts(fields.system, "system")))]
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    tools = {tool.name: tool for tool in fields.tools}
    if any((tool.type or "").startswith("tool_search_tool") for tool in fields.tools):
        for tool in fields.tools:  # Only Anthropic can run that search, so nothing would ever load them.
            tool.defer_loading = False
    last_user = max((n for n, message in enumerate(fields.messages) if message.role == "user"), default=0)
    for number, message in enumerate(fields.messages):
        if message.output_config and message.output_config.effort:
            thinking = replace(thinking, effort=message.output_config.effort)
        if message.role == "assistant":
            _add_assistant(messages, message, f"messages.{number}.content")
        elif message.clear_at != "next_user_message" or number > last_user:
            _add_user(messages, message, f"messages.{number}.content", tools)
    # Agents put reminders beside a result, and those become a user's message after it.
    last_blocks = _blocks(fields.messages[last_user].content, "")
    thinking = replace(thinking, after_tool=any(block.get("type") == "tool_result" for _, block in last_blocks))
    if not messages:
        raise refusal("messages", "hold no content")
    prefilled = fields.messages[-1].role == "assistant" and not messages[-1].get("tool_calls")
    choice, shape = fields.tool_choice, (fields.output_config and fields.output_config.format) or fields.output_format
    functions = [_function(each) for each in tools.values() if _is_offered(each)]
    return Request(
        model=fields.model,
        thinking=thinking,
        messages=messages,
        max_tokens=fields.max_tokens,
        stream=fields.stream,
        stop=fields.stop_sequences,
        tools=functions,
        tool_choice=choice_among(functions, _tool_choice(choice)) if choice else None,
        parallel_tool_calls=False if choice and choice.disable_parallel_tool_use else None,
        template_options=fields.chat_template_kwargs,
        prompt_fields=form.CONTINUE if prefilled else {},
        constraint=form.schema_constraint(shape.schema) if shape else {},
        upstream_fields=without_hints(rest, "metadata", "service_tier", "thinking"),
    )


def _without_billing_header(part: Json) -> Json | None:
    if "text" not in part:
        return part
    return form.text_part(text) if (text := _BILLING_HEADER.sub("", part["text"])) else None


def _add_assistant(messages: list[Json], message: _Message, place: str) -> None:
    form.add_text(messages, [])
    for where, block in _blocks(message.content, place):
        if block.get("type") == "thinking":
            thought = read_as(block, _Thought, where)
            form.add_thought(messages, thought.thinking or decode_thought(thought.signature or ""))
        elif block.get("type") == "tool_use":
            use = read_as(block, _ToolUse, where)
            form.add_call(messages, use.id, use.name, use.input)
        else:
            form.add_text(messages, _read_block(block, where))


def _add_user(messages: list[Json], message: _Message, place: str, tools: dict[str, _Tool]) -> None:
    """A deferred tool is offered from when a message names it."""

    def read(where: str, block: Json) -> list[Json]:
        if block.get("type") == "tool_reference":
            named = _Named(read_as(block, _ToolReference, where).tool_name)
        elif block.get("type") in ("tool_addition", "tool_removal"):
            named = read_as(block, _ToolChange, where).tool
        else:
            return _read_block(block, where)
        if not (tool := named.definition or tools.get(named.name)):
            return []
        tools[tool.name], tool.defer_loading = tool, block["type"] == "tool_removal"
        return [form.text_part(f"The tool {tool.name} is {'now' if _is_offered(tool) else 'no longer'} available.")]

    parts = []
    for where, block in _blocks(message.content, place):
        if block.get("type") == "tool_result":
            result = read_as(block, _ToolResult, where)
            flag = [form.text_part("Error:")] if result.is_error or result.status == "failed" else []
            said = [part for each in _blocks(result.content, f"{where}.content") for part in read(*each)]
            messages.append(form.result(result.tool_use_id, flag + said))
        else:
            parts += read(where, block)
    if parts:
        messages.append({"role": message.role, "content": parts})


def _blocks(content: str | list[Json] | Json | None, place: str) -> list[tuple[str, Json]]:
    blocks = (
        [form.text_part(content)] if isinstance(content, str) else [content] if isinstance(content, dict) else content
    )
    return [(f"{place}.{number}", block) for number, block in enumerate(blocks or ())]


def _parts(content: str | list[Json] | Json | None, place: str) -> list[Json]:
    return [part for where, block in _blocks(content or None, place) for part in _read_block(block, where)]


def _read_block(given: Json, where: str) -> list[Json]:
    """Its text and images. Some blocks have neither, such as a thought that only Anthropic's models can read."""
    if given.get("type") == "text":
        return [form.text_part(read_as(given, _Text, where).text)]
    block = read_as(given, _Block, where)
    source, parts = block.source, _parts(block.title, where) + _parts(block.context, where)
    if isinstance(source, str):
        return parts + _parts(source, where) + _parts(block.content, f"{where}.content")
    if block.type == "image" and source.type in ("base64", "url"):
        return [form.image_part(source.url or f"data:{source.media_type};base64,{source.data}")]
    if source.type in ("text", "content"):
        return parts + _parts(source.data or source.content, f"{where}.source.content")
    return [*parts, form.text_part(f"[An attached {block.type} could not be read.]")]  # So that the model can say so.


def _is_offered(tool: _Tool) -> bool:
    """Anthropic's own tools come with no schema, since only its models know them."""
    return not tool.defer_loading and (tool.type in (None, "custom") or tool.input_schema is not None)


def _function(given: _Tool) -> Json:
    examples = [f"Example input: {msgspec.json.encode(each).decode()}" for each in given.input_examples or ()]
    description = "\n".join(filter(None, (given.description, *examples)))
    return form.tool(given.name, description, given.input_schema, given.strict)


def _tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return form.named_choice(choice.name)
    return "required" if choice.type == "any" else choice.type
