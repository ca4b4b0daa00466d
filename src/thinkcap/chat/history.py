"""Puts a client's messages into the form that the model's template expects, so that it drops none of them."""

import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from thinkcap.chat.request import TEXT_PARTS, Json

_THOUGHT_NAMES = (
    *("reasoning_content", "reasoning", "thinking", "reasoning_text"),
    *("reasoning_details", "thinking_blocks"),  # OpenRouter's and LiteLLM's lists.
)
_DEEPEST_ARGUMENTS = 100  # Templates write them by recursion.
LONGEST_NAME = 256  # Of a tool, where it is repeated for each of its results.


@dataclass(frozen=True)
class TemplateLimits:
    """The defaults are those of a template that takes anything."""

    later_system: bool = True  # It renders a system message that is not the first message.
    repeated_user: bool = True
    needs_user: bool = False  # It refuses a history with no user's message, as compaction can leave one.
    user_first: bool = False  # It refuses a history that the assistant begins.
    lone_system: bool = True  # It takes a history of system messages alone.
    results: bool = True  # It renders a tool's result.
    lone_results: bool = True  # It takes a tool's result whose call has been cut from the history.
    needs_thought: bool = False  # It refuses an assistant's turn with no reasoning field.
    reads_thinking: bool = False  # It looks for a thought only under the name `thinking`.
    parallel_calls: bool = True
    text_beside_call: bool = True  # A call's turn may have both a thought and text.
    call_tags: tuple[str, str] | None = None  # It renders no calls, so they go into the text between these.


def fit_history(messages: list[Json], template_limits: TemplateLimits) -> list[Json]:
    runs: list[list[Json]] = []  # Each becomes one message.
    may_repeat = {"system": template_limits.later_system, "user": template_limits.repeated_user}
    tool_named: dict[str, str] = {}
    for message in map(_plain, messages):
        role, last_role = message["role"], runs[-1][0]["role"] if runs else None
        if role == "assistant":
            tool_named |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            message = _assistant_turn(message, template_limits)
        elif role == "tool" and not (template_limits.results if tool_named else template_limits.lone_results):
            role, message = "user", {"role": "user", "content": _joined("A tool returned:", message["content"])}
        elif role == "tool" and (name := tool_named.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name[:LONGEST_NAME])
        elif role == "system" and last_role not in (None, "system") and not template_limits.later_system:
            role = message["role"] = "user"
        if role == last_role and not may_repeat.get(role, True):
            runs[-1].append(message)
        else:
            runs.append([message])
    first = next((place for place, run in enumerate(runs) if run[0]["role"] != "system"), len(runs))
    users = [place for place, run in enumerate(runs) if run[0]["role"] == "user"]
    needs_user = template_limits.needs_user or (first == len(runs) and not template_limits.lone_system)
    if messages and (first not in users if template_limits.user_first else needs_user and not users):
        runs.insert(first, [{"role": "user", "content": "Continue."}])
    fitted = [run[0] | {"content": _joined(*(each["content"] for each in run))} for run in runs]
    return fitted if template_limits.parallel_calls else [*_one_call_a_turn(fitted)]


def with_parsed_arguments(call: Json) -> Json:
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    return call | {"function": function | {"arguments": msgspec.json.decode(function["arguments"])}}


def write_calls(tags: tuple[str, str], functions: Sequence[Json]) -> str:
    objects = ({"name": each.get("name"), "arguments": each.get("arguments")} for each in functions)
    return "\n".join(f"{tags[0]}{json.dumps(each, ensure_ascii=False)}{tags[1]}" for each in objects)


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
    given = call["function"] if isinstance(call.get("function"), dict) else {}
    function = {"name": str(given.get("name") or "unnamed"), "arguments": _sound_arguments(given.get("arguments"))}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _sound_arguments(given: Any) -> str:
    """A JSON object, which servers and templates insist on. Anything else is kept in one, for the model to see."""
    text = given if isinstance(given, str) else "" if given is None else msgspec.json.encode(given).decode()
    if not text.strip():
        return "{}"
    try:
        if _is_shallow(msgspec.json.decode(text, type=dict)):
            return text
    except (msgspec.DecodeError, RecursionError):
        pass
    return msgspec.json.encode({"invalid_arguments": text}).decode()


def _is_shallow(value: Any, levels: int = _DEEPEST_ARGUMENTS) -> bool:
    inner = (each for each in (value.values() if type(value) is dict else value) if type(each) in (dict, list))
    return levels > 0 and all(_is_shallow(each, levels - 1) for each in inner)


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
        message["content"] = _joined(message["content"], write_calls(template_limits.call_tags, functions), gap="\n")
    elif calls and not template_limits.text_beside_call:
        parts = message["content"] if isinstance(message["content"], list) else []
        thought = _joined(thought, _text_in(message["content"]))
        message["content"] = [part for part in parts if part.get("type") not in TEXT_PARTS] or ""
    if not thought and not template_limits.needs_thought:
        return message
    # Servers pass on only the name that they know.
    names = ("reasoning_content", "reasoning", *(["thinking"] if template_limits.reads_thinking else []))
    return message | dict.fromkeys(names, thought)


def _joined(*contents: Any, gap: str = "\n\n") -> Any:
    if all(isinstance(each, str) for each in contents):
        return gap.join(filter(None, contents))
    parts = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return [part for listed in parts for part in listed]


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Each call comes just before its own result. The first keeps the turn's thought and text."""
    turn: Json = {}
    waiting = OpenCalls([])
    for message in messages:
        if message["role"] == "tool" and waiting:
            yield turn | {"tool_calls": [waiting.take(str(message.get("tool_call_id")))]}
            turn = {"role": "assistant", "content": ""}
        elif waiting:
            yield turn | {"tool_calls": waiting.take_all()}
        if len(message.get("tool_calls", ())) > 1:
            turn, waiting = message, OpenCalls([(call["id"], call) for call in message["tool_calls"]])
        else:
            yield message
    if waiting:
        yield turn | {"tool_calls": waiting.take_all()}


class OpenCalls:
    """A turn's calls that have no result yet, each under the key by which a result names it."""

    def __init__(self, keyed: list[tuple[str, Json]]) -> None:
        self._calls = OrderedDict(enumerate(keyed))
        self._places: dict[str, deque[int]] = defaultdict(deque)
        for place, (key, _) in self._calls.items():
            self._places[key].append(place)

    def __bool__(self) -> bool:
        return bool(self._calls)

    def take(self, key: str) -> Json:
        """The first call with this key, or else the first of all."""
        if not self._places[key]:
            key, _ = next(iter(self._calls.values()))
        return self._calls.pop(self._places[key].popleft())[1]

    def take_all(self) -> list[Json]:
        return [self.take(key) for key, _ in [*self._calls.values()]]
