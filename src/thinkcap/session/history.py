"""Puts a client's messages into the form that the model's template expects, so that it drops none of them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from thinkcap.formats.calls.samples import write_calls
from thinkcap.formats.template_limits import TemplateLimits
from thinkcap.session.request import TEXT_PARTS, Json

_THOUGHT_NAMES = (
    *("reasoning_content", "reasoning", "thinking", "reasoning_text"),
    *("reasoning_details", "thinking_blocks"),  # OpenRouter's and LiteLLM's lists.
)


def fit_history(messages: list[Json], template_limits: TemplateLimits) -> list[Json]:
    fitted: list[Json] = []
    tool_named: dict[str, str] = {}
    for message in map(_plain, messages):
        role = message["role"]
        if role == "assistant":
            tool_named |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            message = _assistant_turn(message, template_limits)
        elif role == "tool" and (name := tool_named.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
        elif role == "system" and fitted and fitted[-1]["role"] != "system" and not template_limits.later_system:
            role = message["role"] = "user"
        repeats = bool(fitted) and fitted[-1]["role"] == role
        if repeats and not {"system": template_limits.later_system, "user": template_limits.repeated_user}.get(
            role, True
        ):
            fitted[-1]["content"] = _joined(fitted[-1]["content"], message["content"])
        else:
            fitted.append(message)
    return fitted if template_limits.parallel_calls else [*_one_call_a_turn(fitted)]


def with_parsed_arguments(call: Json) -> Json:
    function = call["function"]
    with suppress(TypeError, msgspec.DecodeError):
        return call | {"function": function | {"arguments": msgspec.json.decode(function["arguments"])}}
    return call


def _plain(message: Json) -> Json:
    """A copy with its text as one string and its thought under one name."""
    plain = {name: value for name, value in message.items() if name not in _THOUGHT_NAMES and value not in (None, [])}
    thought = next(filter(None, (_text_in(message.get(name)) for name in _THOUGHT_NAMES)), "")
    content = plain.get("content", "")
    if isinstance(content, list):
        thought = thought or _text_in([part for part in content if part.get("type") == "thinking"])
        content = [part for part in content if part.get("type") != "thinking"]
        if all(part.get("type") in TEXT_PARTS for part in content):
            content = _text_in(content)
    if "tool_calls" in plain:
        plain["tool_calls"] = [*map(_plain_call, plain["tool_calls"])]
    role = "system" if plain["role"] == "developer" else plain["role"]
    return plain | {"role": role, "content": content} | ({"reasoning_content": thought} if thought else {})


def _plain_call(call: Json) -> Json:
    """Clients add fields of their own, which a template that prints the whole call would show the model."""
    function = {"name": call["function"]["name"], "arguments": call["function"].get("arguments") or "{}"}
    return {"id": call.get("id", ""), "type": "function", "function": function}


def _text_in(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text_in, value)))
    if isinstance(value, dict):
        return _text_in(next(filter(None, map(value.get, ("text", "thinking", "summary", "refusal"))), None))
    return value if isinstance(value, str) else ""


def _assistant_turn(message: Json, template_limits: TemplateLimits) -> Json:
    thought, calls = message.pop("reasoning_content", ""), message.get("tool_calls")
    if calls and template_limits.call_tags:
        functions = [with_parsed_arguments(call)["function"] for call in message.pop("tool_calls")]
        message["content"] = _joined(message["content"], write_calls(template_limits.call_tags, functions), "\n")
    elif calls and not template_limits.text_beside_call:
        thought, message["content"] = _joined(thought, _text_in(message["content"])), ""
    if not thought and not template_limits.needs_thought:
        return message
    # Servers pass on only the name that they know.
    names = ("reasoning_content", "reasoning", *(["thinking"] if template_limits.reads_thinking else []))
    return message | dict.fromkeys(names, thought)


def _joined(first: Any, second: Any, gap: str = "\n\n") -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return gap.join(filter(None, (first, second)))
    parts = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in (first, second))
    return [part for listed in parts for part in listed]


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Each call comes just before its own result. The first keeps the turn's thought and text."""
    turn: Json = {}
    waiting: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            call = next((each for each in waiting if each["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            yield turn | {"tool_calls": [call]}
            turn = {"role": "assistant", "content": ""}
        elif waiting:
            yield turn | {"tool_calls": waiting}
            waiting = []
        if len(message.get("tool_calls", ())) > 1:
            turn, waiting = message, [*message["tool_calls"]]
        else:
            yield message
    if waiting:
        yield turn | {"tool_calls": waiting}
