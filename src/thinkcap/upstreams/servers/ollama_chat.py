"""Translates OpenAI's chat form to Ollama's /api/chat and back. Its own OpenAI route would drop `num_ctx`."""

from collections.abc import Iterator
from typing import Any, TypedDict

import msgspec

from thinkcap.chat.form import schema_in
from thinkcap.chat.images import has_other_media, inline_images
from thinkcap.chat.request import Json
from thinkcap.core import refusal
from thinkcap.upstreams.local_prompt import template_form
from thinkcap.upstreams.servers.shapes import Count, Step

_FIELDS = {"keep_alive", "truncate", "shift", "runner"}  # Its own, beside the options.
_OPTIONS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "num_ctx"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
}


class _Function(TypedDict):
    name: str
    arguments: Any


class _ToolCall(TypedDict, total=False):
    id: str
    function: _Function


class _Message(TypedDict, total=False):
    content: str
    thinking: str
    tool_calls: list[_ToolCall] | None


class Event(TypedDict, total=False):
    """Of /api/chat, or of /api/generate."""

    message: _Message
    response: str
    logprobs: list[Step] | None
    done: bool
    done_reason: str
    eval_count: Count
    prompt_eval_count: Count
    prompt_eval_cached_count: Count


def chat_body(chat: Json) -> Json:
    """As on its OpenAI route, a field that it has no place for is left out."""
    if has_other_media(chat["messages"]):
        raise refusal("messages", "hold audio, video or an image's URL, and Ollama takes only images in base64")
    variables, limit = chat.get("chat_template_kwargs", {}), chat.get("max_tokens")
    is_off = variables.get("enable_thinking") is False
    return {
        "model": chat["model"],
        "messages": [*map(_message, chat["messages"])],
        "tools": None if chat.get("tool_choice") == "none" else chat.get("tools") or None,
        "think": False if is_off else variables.get("reasoning_effort", variables.get("enable_thinking")),
        "format": schema_in(chat),
        **{name: chat[name] for name in ("logprobs", "top_logprobs") if name in chat},
        **own_fields(chat),
        "options": options(chat) | ({"num_predict": limit} if limit else {}),
    }


def own_fields(passed: Json) -> Json:
    return {name: value for name, value in passed.items() if name in _FIELDS}


def options(given: Json) -> Json:
    passed = {name.replace("repetition_", "repeat_"): value for name, value in given.items()}
    native = passed.get("options", {})
    if not isinstance(native, dict) or "stop" in native:
        raise refusal("options", "must be an object, with any stop strings in the request's own stop field")
    return native | {name: value for name, value in passed.items() if name in _OPTIONS}


def as_chat_event(event: Event, call_numbers: Iterator[int]) -> Json:
    message = event.get("message", {})
    calls = [_call(each, next(call_numbers)) for each in message.get("tool_calls") or () if "function" in each]
    delta = {"reasoning": message.get("thinking"), "content": message.get("content"), "tool_calls": calls}
    choice: Json = {"delta": delta, "logprobs": {"content": event.get("logprobs")}}
    if not event.get("done"):
        return {"choices": [choice]}
    usage = {
        "prompt_tokens": event.get("prompt_eval_count"),
        "completion_tokens": event.get("eval_count"),
        "prompt_tokens_details": {"cached_tokens": event.get("prompt_eval_cached_count")},
    }
    return {"choices": [choice | {"finish_reason": event.get("done_reason") or "stop"}], "usage": usage}


def _call(call: _ToolCall, number: int) -> Json:
    arguments = msgspec.json.encode(call["function"]["arguments"]).decode()
    return {"index": number, "id": call.get("id"), "function": {**call["function"], "arguments": arguments}}


def _message(message: Json) -> Json:
    thought, images = message.get("reasoning_content") or message.get("reasoning") or "", inline_images([message])
    return template_form(message) | {"thinking": thought} | ({"images": images} if images else {})
