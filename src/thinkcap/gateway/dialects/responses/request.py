"""Reads a request to OpenAI's Responses API. The gateway stores nothing, so each request holds its whole history."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from thinkcap.chat import form
from thinkcap.chat.form import read_as
from thinkcap.chat.request import Json, Request
from thinkcap.core import refusal
from thinkcap.gateway.dialects import custom_tools
from thinkcap.gateway.dialects.base import choice_among, split_fields
from thinkcap.gateway.dialects.encoded_thought import decode_thought
from thinkcap.gateway.dialects.hints import without_hints
from thinkcap.gateway.dialects.responses.tools import SEARCH, Tool, Tools, ToolUpdate, flat_name
from thinkcap.gateway.dialects.thinking_fields import take_thinking

NEEDS_STATE = "needs stored responses, and the gateway keeps none; send the whole history in input, with store false"

_STATEFUL = {"previous_response_id", "conversation", "prompt", "background"}


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str | None = None
    encrypted_content: str | None = None  # Between agents. Before other providers than OpenAI, it is plain text.
    image_url: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


class _AgentMessage(Struct):
    content: str | list[_Part]
    author: str = "another agent"


class _Thought(Struct):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str | None = None
    arguments: Any = None
    input: Any = None  # Only a call to a custom tool has it.
    namespace: str | None = None


class _Output(Struct):
    call_id: str
    output: str | list[_Part]


class _SearchCall(Struct):
    call_id: str | None = None
    arguments: Any = None


class _MoreTools(Struct):
    tools: list[Tool]
    call_id: str | None = None


class _ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[_ToolChoice]" = []


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    schema: Json = {}


class _TextOptions(Struct):
    format: _Format | None = None


class _Update(Struct):
    reasoning: Json | None = None
    text: _TextOptions | None = None
    tools: ToolUpdate | None = None


class _Fields(Struct):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    model: str | None = None
    instructions: str = ""
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool = False
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    include: list[str] = []  # Only log-probabilities must be asked for. Hosted tools never run.
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    chat_template_kwargs: Json = {}


class Read(NamedTuple):
    request: Request
    tools: dict[str, Tool]  # By the name that the model sees.
    served: Json  # The body as it was understood, for the response to repeat.
    summarises: bool  # Whether a thought comes as its own summary too, for clients that show nothing else.


def read_request(body: Json) -> Read:
    thinking, plain_body = take_thinking(body)
    fields, rest = split_fields(plain_body, _Fields)
    for name in sorted(_STATEFUL.intersection(rest)):
        if rest.pop(name):
            raise refusal(name, NEEDS_STATE)

    messages = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    tools, text = Tools(fields.tools), fields.text
    for number, item in enumerate(items):
        if item.get("type") == "configuration_update":
            update = read_as(item, _Update, f"input.{number}")
            later, text = take_thinking({"reasoning": update.reasoning})[0], update.text or text
            if later.enabled is not None:
                thinking = replace(thinking, effort=later.effort, enabled=later.enabled)
            tools.update(update.tools or ToolUpdate())
        else:
            _add_item(messages, item, f"input.{number}", tools)
    if not messages:
        raise refusal("input", "holds no message")
    functions, choice = _narrowed(tools.functions(), fields.tool_choice)
    wants_logprobs = fields.top_logprobs or "message.output_text.logprobs" in fields.include
    request = Request(
        model=fields.model,
        thinking=thinking,
        messages=messages,
        max_tokens=fields.max_output_tokens,
        stream=fields.stream,
        tools=functions,
        tool_choice=choice,
        logprobs=fields.top_logprobs if wants_logprobs else None,
        parallel_tool_calls=fields.parallel_tool_calls,
        template_options=fields.chat_template_kwargs,
        constraint=_constraint(text.format if text else None),
        upstream_fields=without_hints(rest, "metadata", "store", "truncation", "reasoning"),
    )
    reasoning = body.get("reasoning")
    wants_summary = isinstance(reasoning, dict) and reasoning.get("summary") not in (None, "none")
    declared = zip(plain_body.get("tools", ()), fields.tools, strict=True)
    served = plain_body | {"reasoning": reasoning, "tools": [given for given, tool in declared if not tool.is_hosted]}
    return Read(request, tools.by_name, served, summarises=wants_summary or body.get("store") is False)


def _add_item(messages: list[Json], item: Json, where: str, tools: Tools) -> None:
    kind = item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference")
    if kind == "message":
        message = read_as(item, _Message, where)
        parts = _parts(message.content, f"{where}.content")
        if message.role == "assistant":
            form.add_text(messages, parts)
        else:
            messages.append({"role": message.role, "content": parts})
    elif kind == "agent_message":
        sent = read_as(item, _AgentMessage, where)
        sender = form.text_part(f"Message from {sent.author}:")
        messages.append({"role": "user", "content": [sender, *_parts(sent.content, f"{where}.content")]})
    elif kind == "reasoning":
        thought = read_as(item, _Thought, where)
        text = _text(thought.content) or decode_thought(thought.encrypted_content or "") or _text(thought.summary)
        form.add_thought(messages, text)
    elif kind in ("function_call", "custom_tool_call"):
        call = read_as(item, _Call, where)
        arguments = call.arguments if kind == "function_call" else custom_tools.arguments_for(call.input)
        form.add_call(messages, call.call_id, flat_name(call.namespace, call.name or ""), arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = read_as(item, _Output, where)
        messages.append(form.result(output.call_id, _parts(output.output, f"{where}.output")))
    elif kind == "tool_search_call":
        search = read_as(item, _SearchCall, where)
        form.add_call(messages, search.call_id or SEARCH, SEARCH, search.arguments)
    elif kind == "tool_search_output":
        found = read_as(item, _MoreTools, where)
        names = ", ".join(tools.load(found.tools))
        messages.append(form.result(found.call_id or SEARCH, f"Now available: {names}" if names else "No tool found."))
    elif kind == "additional_tools":
        tools.load(read_as(item, _MoreTools, where).tools)
    else:
        raise refusal(where, NEEDS_STATE if kind == "item_reference" else f"is of type {kind!r}, which is not served")


def _text(parts: list[_Part] | None) -> str:
    return "\n".join(part.text for part in parts or ())


def _parts(content: str | list[_Part], place: str) -> list[Json]:
    if isinstance(content, str):
        return [form.text_part(content)]
    return [_part(part, f"{place}.{number}") for number, part in enumerate(content)]


def _part(part: _Part, where: str) -> Json:
    if part.type in ("input_text", "output_text", "text", "refusal", "encrypted_content"):
        return form.text_part(part.text or part.refusal or part.encrypted_content or "")
    if part.type == "input_image" and part.image_url:
        return form.image_part(part.image_url)
    raise refusal(where, f"must be text, or an image with an image_url; got {part.type!r}")


def _narrowed(tools: list[Json], choice: str | _ToolChoice | None) -> tuple[list[Json], str | Json | None]:
    """The tools that may be called, and the choice among them."""
    if not isinstance(choice, _ToolChoice):
        return tools, choice_among(tools, choice)
    if choice.type == "allowed_tools":
        return form.allowed(tools, (flat_name(each.namespace, each.name) for each in choice.tools)), choice.mode
    return tools, form.named_choice(flat_name(choice.namespace, choice.name))


def _constraint(wanted: _Format | None) -> Json:
    if wanted is None or wanted.type == "text":
        return {}
    return form.schema_constraint(wanted.schema or {"type": "object"}, wanted.name)
