"""Reads a request to OpenAI's Responses API. The gateway stores nothing, so each request holds its whole history."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from thinkcap.chat import form
from thinkcap.chat.form import read_as
from thinkcap.chat.history import LONGEST_NAME
from thinkcap.chat.request import Json, Request
from thinkcap.core import refusal
from thinkcap.gateway.dialects import custom_tools
from thinkcap.gateway.dialects.base import split_fields
from thinkcap.gateway.dialects.encoded_thought import decode_thought
from thinkcap.gateway.dialects.hints import without_hints
from thinkcap.gateway.dialects.thinking_fields import take_thinking

NEEDS_STATE = "needs stored responses, and the gateway keeps none; send the whole history in input, with store false"

_STATEFUL = {"previous_response_id", "conversation", "prompt", "background"}
_HOSTED = {"context_management", "moderation"}


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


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


class _Tool(Struct):
    type: str
    name: Annotated[str, Meta(max_length=LONGEST_NAME)] = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: custom_tools.Grammar | None = None
    tools: "list[_Tool]" = []


class _MoreTools(Struct):
    tools: list[_Tool]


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


class _Fields(Struct):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    model: str | None = None
    instructions: str = ""
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    include: list[str] = []  # Only log-probabilities must be asked for. Hosted tools never run.
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    chat_template_kwargs: Json = {}


class Read(NamedTuple):
    request: Request
    names: dict[str, Json]  # For each tool in a namespace, from the model's name for it to the client's.
    custom_names: set[str]
    summarises: bool  # Whether a thought comes as its own summary too, for clients that show nothing else.


def read_request(body: Json) -> Read:
    thinking, plain_body = take_thinking(body)
    fields, rest = split_fields(plain_body, _Fields)
    for name in sorted((_STATEFUL | _HOSTED).intersection(rest)):
        if rest.pop(name):
            raise refusal(name, NEEDS_STATE if name in _STATEFUL else "needs OpenAI's own servers; leave it out")

    messages = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    given = [*fields.tools]
    for number, item in enumerate(items):
        if item.get("type") == "additional_tools":
            given += read_as(item, _MoreTools, f"input.{number}").tools
        else:
            _add_item(messages, item, f"input.{number}")
    if not messages:
        raise refusal("input", "holds no message")
    offered = [*_callable(given, None)]
    tools, choice = _narrowed([_function(*each) for each in offered], fields.tool_choice)
    wants_logprobs = fields.top_logprobs or "message.output_text.logprobs" in fields.include
    request = Request(
        model=fields.model,
        thinking=thinking,
        messages=messages,
        max_tokens=fields.max_output_tokens,
        stream=fields.stream,
        tools=tools,
        tool_choice=choice,
        logprobs=fields.top_logprobs if wants_logprobs else None,
        parallel_tool_calls=fields.parallel_tool_calls,
        template_options=fields.chat_template_kwargs,
        constraint=_constraint(fields.text.format if fields.text else None),
        upstream_fields=without_hints(rest, "metadata", "store", "truncation"),  # The reply says that neither was done.
    )
    reasoning = body.get("reasoning")
    wants_summary = isinstance(reasoning, dict) and reasoning.get("summary") not in (None, "none")
    return Read(
        request,
        names={_flat(space, tool.name): {"namespace": space, "name": tool.name} for space, tool in offered if space},
        custom_names={_flat(space, tool.name) for space, tool in offered if tool.type == "custom"},
        summarises=wants_summary or body.get("store") is False,
    )


def _add_item(messages: list[Json], item: Json, where: str) -> None:
    kind = item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference")
    if kind == "message":
        message = read_as(item, _Message, where)
        parts = _parts(message.content, f"{where}.content")
        if message.role == "assistant":
            form.add_text(messages, parts)
        else:
            messages.append({"role": message.role, "content": parts})
    elif kind == "reasoning":
        thought = read_as(item, _Thought, where)
        text = _text(thought.content) or decode_thought(thought.encrypted_content or "") or _text(thought.summary)
        form.add_thought(messages, text)
    elif kind in ("function_call", "custom_tool_call"):
        call = read_as(item, _Call, where)
        arguments = call.arguments if kind == "function_call" else custom_tools.arguments_for(call.input)
        form.add_call(messages, call.call_id, _flat(call.namespace, call.name or ""), arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = read_as(item, _Output, where)
        messages.append(form.result(output.call_id, _parts(output.output, f"{where}.output")))
    else:
        raise refusal(where, NEEDS_STATE if kind == "item_reference" else f"is of type {kind!r}, which is not served")


def _text(parts: list[_Part] | None) -> str:
    return "\n".join(part.text for part in parts or ())


def _parts(content: str | list[_Part], place: str) -> list[Json]:
    if isinstance(content, str):
        return [form.text_part(content)]
    return [_part(part, f"{place}.{number}") for number, part in enumerate(content)]


def _part(part: _Part, where: str) -> Json:
    if part.type in ("input_text", "output_text", "text", "refusal"):
        return form.text_part(part.text or part.refusal)
    if part.type == "input_image" and part.image_url:
        return form.image_part(part.image_url)
    raise refusal(where, f"must be text, or an image with an image_url; got {part.type!r}")


def _callable(tools: list[_Tool], namespace: str | None) -> Iterator[tuple[str | None, _Tool]]:
    for tool in tools:
        if tool.type in ("function", "custom"):
            yield namespace, tool
        elif tool.type == "namespace" and namespace is None:
            yield from _callable(tool.tools, tool.name)
        else:
            raise refusal("tools", f"holds one of type {tool.type!r}, which only OpenAI knows; turn that one off")


def _function(namespace: str | None, tool: _Tool) -> Json:
    if tool.type == "custom":
        return custom_tools.as_function(_flat(namespace, tool.name), tool.description, tool.format)
    return form.tool(_flat(namespace, tool.name), tool.description, tool.parameters, tool.strict)


def _narrowed(tools: list[Json], choice: str | _ToolChoice | None) -> tuple[list[Json], str | Json | None]:
    """The tools that may be called, and the choice among them."""
    if not isinstance(choice, _ToolChoice):
        return tools, choice
    if choice.type == "allowed_tools":
        return form.allowed(tools, (_flat(each.namespace, each.name) for each in choice.tools)), choice.mode
    return tools, form.named_choice(_flat(choice.namespace, choice.name))


def _flat(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and name else name


def _constraint(wanted: _Format | None) -> Json:
    if wanted is None or wanted.type == "text":
        return {}
    return form.schema_constraint(wanted.schema or {"type": "object"}, wanted.name)
