"""Reads a request to Ollama's /api/chat or /api/generate."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from thinkcap.chat import form
from thinkcap.chat.form import read_as
from thinkcap.chat.history import OpenCalls
from thinkcap.chat.request import Json, Request, Thinking

# Of the other options, some set up Ollama's runner, and Ollama itself ignores the rest.
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
}
_DEFAULTS = {"typical_p": 1, "repeat_last_n": 64, "seed": -1}  # Clients fill these in, and few servers take them.
_RUNNER_FIELDS = ("keep_alive", "truncate", "shift", "runner")
_MEDIA_TYPES = {"/9j/": "jpeg", "UklG": "webp", "R0lG": "gif"}  # The key is how an image's base64 begins.


class _Options(Struct):
    num_predict: int = -1
    stop: str | list[str] = []


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Fields(Struct):
    model: str | None = None
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: Json = {}
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    keep_alive: str | float | None = None


class ChatFields(Struct):
    messages: list[_Message] = []
    tools: list[Json] = []


class GenerateFields(Struct):
    prompt: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False


def read_common(thinking: Thinking, fields: Fields, **own: Any) -> Request:
    """The request as any server can take it."""
    options = read_as(fields.options, _Options, "options", strict=False)
    sampling = {name: value for name, value in _sampling(fields).items() if value != _DEFAULTS.get(name)}
    schema = {"type": "object"} if fields.format == "json" else fields.format
    return Request(
        model=fields.model,
        thinking=thinking,
        max_tokens=options.num_predict if options.num_predict > 0 else None,
        stream=fields.stream,
        stop=[options.stop] if isinstance(options.stop, str) else options.stop,
        logprobs=fields.top_logprobs if fields.logprobs else None,
        constraint=form.schema_constraint(schema) if isinstance(schema, dict) else {},
        upstream_fields={
            name.replace("repeat_penalty", "repetition_penalty"): value for name, value in sampling.items()
        },
        **own,
    )


def passed_to_ollama(fields: Fields, body: Json) -> Json:
    """These replace `Request.upstream_fields` when the upstream is Ollama itself, which gets every option."""
    read_here = {*_SAMPLING, *_Options.__struct_fields__}
    options = {name: value for name, value in fields.options.items() if name not in read_here}
    return _sampling(fields) | {"options": options} | {name: body[name] for name in _RUNNER_FIELDS if name in body}


def chat_part(fields: ChatFields) -> Json:
    messages = _history(fields.messages)
    last = messages[-1] if messages else {}
    prefilled = last.get("role") == "assistant" and last["content"] and not last.get("tool_calls")
    return {
        "messages": messages,
        "tools": form.read_tools([each | {"type": "function"} for each in fields.tools]),
        "prompt_fields": form.CONTINUE if prefilled else {},
    }


def generate_part(fields: GenerateFields) -> Json:
    if fields.raw and not fields.images:
        return {"prompts": [fields.prompt]}
    system = [{"role": "system", "content": fields.system}] if fields.system else []
    return {"messages": [*system, {"role": "user", "content": _content(fields.prompt, fields.images)}]}


def _sampling(fields: Fields) -> Json:
    return {name: value for name, value in fields.options.items() if name in _SAMPLING}


def _history(given: list[_Message]) -> list[Json]:
    """Most clients give a call no id, and a result only its tool's name. Templates pair them by id."""
    messages: list[Json] = []
    waiting, calls_made = OpenCalls([]), 0
    for each in given:
        message = {"role": each.role.lower(), "content": _content(each.content or "", each.images or [])}
        if each.thinking:
            message["reasoning_content"] = each.thinking
        if each.tool_calls:
            # An id has nine characters, which Mistral's templates insist on.
            calls = [
                call | {"id": call.get("id") or f"call{n:05}"} for n, call in enumerate(each.tool_calls, calls_made)
            ]
            message["tool_calls"], calls_made = calls, calls_made + len(calls)
            waiting = OpenCalls([(_name_of(call), call) for call in calls])
        if message["role"] == "tool":
            call_id = each.tool_call_id or (waiting.take(each.tool_name or "")["id"] if waiting else "")
            message |= {"tool_call_id": call_id} | ({"name": each.tool_name} if each.tool_name else {})
        messages.append(message)
    if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()  # A place for the reply.
    return messages


def _name_of(call: Json) -> str:
    return str(call["function"].get("name")) if isinstance(call.get("function"), dict) else ""


def _content(text: str, images: list[str]) -> str | list[Json]:
    urls = [f"data:image/{_MEDIA_TYPES.get(image[:4], 'png')};base64,{image}" for image in images]
    return [*map(form.image_part, urls), form.text_part(text)] if urls else text
