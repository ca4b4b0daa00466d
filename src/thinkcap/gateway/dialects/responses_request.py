"""Reads a request to OpenAI's Responses API. The gateway stores nothing, so each request holds its whole history."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from thinkcap.core import refusal
from thinkcap.gateway.dialects.base import split_fields
from thinkcap.gateway.dialects.hints import without_hints
from thinkcap.gateway.spellings import take_thinking
from thinkcap.session import chat_form
from thinkcap.session.chat_form import read_as
from thinkcap.session.request import Json, Request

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


class _Call(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _Output(Struct):
    call_id: str
    output: str | list[_Part]


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: "list[_Tool]" = []


class _ToolChoice(Struct):
    type: Literal["function"]
    name: str
    namespace: str | None = None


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
    include: list[str] = []
    chat_template_kwargs: Json = {}


class Read(NamedTuple):
    request: Request
    names: dict[str, Json]  # For each tool in a namespace, from the model's name for it to the client's.


def read_request(body: Json) -> Read:
    thinking, body = take_thinking(body)
    fields, rest = split_fields(body, _Fields)
    for name in sorted((_STATEFUL | _HOSTED).intersection(rest)):
        if rest.pop(name):
            raise refusal(name, NEEDS_STATE if name in _STATEFUL else "needs OpenAI's own servers; leave it out")
    if "message.output_text.logprobs" in fields.include:
        raise refusal("include", "names logprobs, which the gateway cannot return; leave it out")

    messages = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    for number, item in enumerate(items):
        _add_item(messages, item, f"input.{number}")
    tools, choice = [*_functions(fields.tools, None)], fields.tool_choice
    request = Request(
        model=fields.model,
        thinking=thinking,
        messages=messages,
        max_tokens=fields.max_output_tokens,
        stream=fields.stream,
        tools=[chat_form.tool(_flat(space, f.name), f.description, f.parameters, f.strict) for space, f in tools],
        tool_choice=(
            chat_form.named_choice(_flat(choice.namespace, choice.name)) if isinstance(choice, _ToolChoice) else choice
        ),
        parallel_tool_calls=fields.parallel_tool_calls,
        template_options=fields.chat_template_kwargs,
        constraint=_constraint(fields.text.format if fields.text else None),
        passed=without_hints(rest, "metadata", "store", "truncation"),  # The reply says that neither was done.
    )
    return Read(request, {_flat(space, f.name): {"namespace": space, "name": f.name} for space, f in tools if space})


def _add_item(messages: list[Json], item: Json, where: str) -> None:
    kind = item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference")
    if kind == "message":
        message = read_as(item, _Message, where)
        parts = _parts(message.content, f"{where}.content")
        if message.role == "assistant":
            chat_form.add_text(messages, parts)
        else:
            messages.append({"role": message.role, "content": parts})
    elif kind == "reasoning":
        thought = read_as(item, _Thought, where)
        chat_form.add_thought(messages, "\n".join(part.text for part in thought.content or thought.summary or []))
    elif kind == "function_call":
        call = read_as(item, _Call, where)
        chat_form.add_call(messages, call.call_id, _flat(call.namespace, call.name), call.arguments)
    elif kind == "function_call_output":
        output = read_as(item, _Output, where)
        messages.append(chat_form.result(output.call_id, _parts(output.output, f"{where}.output")))
    else:
        raise refusal(where, NEEDS_STATE if kind == "item_reference" else f"is of type {kind!r}, which is not served")


def _parts(content: str | list[_Part], place: str) -> list[Json]:
    if isinstance(content, str):
        return [chat_form.text_part(content)]
    return [_part(part, f"{place}.{number}") for number, part in enumerate(content)]


def _part(part: _Part, where: str) -> Json:
    if part.type in ("input_text", "output_text", "text", "refusal"):
        return chat_form.text_part(part.text or part.refusal)
    if part.type == "input_image" and part.image_url:
        return chat_form.image_part(part.image_url)
    raise refusal(where, f"must be text, or an image with an image_url; got {part.type!r}")


def _functions(tools: list[_Tool], namespace: str | None) -> Iterator[tuple[str | None, _Tool]]:
    for tool in tools:
        if tool.type == "function":
            yield namespace, tool
        elif tool.type == "namespace" and namespace is None:
            yield from _functions(tool.tools, tool.name)
        else:
            raise refusal("tools", f"holds one of type {tool.type!r}, and only functions are served; turn that one off")


def _flat(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and name else name


def _constraint(wanted: _Format | None) -> Json:
    if wanted is None or wanted.type == "text":
        return {}
    return chat_form.schema_constraint(wanted.schema or {"type": "object"}, wanted.name)
