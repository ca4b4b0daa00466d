"""Every way in which clients spell a budget, an effort or "off".

Each is honoured, or refused if its name is misspelt or its value is bad. All other fields are left in the request.
"""

import re
from collections import defaultdict
from typing import Any

import msgspec

from thinkcap.chat.defaults import lowest_ceiling
from thinkcap.chat.request import EFFORTS, Json, Thinking
from thinkcap.core import OPTIONS, RequestError, near_miss, refusal
from thinkcap.models.efforts import effort_of

# The objects that are searched. Those of the first kind hold nothing but settings for the thought.
_THOUGHT_SECTIONS = {"thinking", "reasoning", "thinking_config", "reasoning_config"}
_SECTIONS = {"google", "generation_config", "output_config", "custom_params", "vllm_xargs", "parameters", "nvext"}
_SECTIONS |= {*_THOUGHT_SECTIONS, "options", "chat_template_kwargs"}
_TEMPLATE = "chat_template_kwargs."

# A name alone counts in any of those objects, in snake case or camel case.
_SPELLINGS = {
    **{name: (option.field,) for name, option in OPTIONS.items()},
    "message": ("thinking_message", "reasoning_budget_message"),
    "effort": ("reasoning_effort", "thinking_effort", "thinking_level", "reasoning.effort", "thinking.effort"),
    "overall_effort": ("output_config.effort",),  # Anthropic's. It covers the answer too, so it does not say "on".
    "enabled": ("enable_thinking", "reasoning.enabled", "thinking.enabled"),
    "type": ("thinking.type",),
    "any": ("think", "thinking", "reasoning"),
    "shown": ("include_reasoning", "include_thoughts"),
    "hidden": ("reasoning.exclude",),
    "display": ("thinking.display",),
    # These choose among summaries and stored reasoning, and the gateway sends the whole of it.
    "moot": (
        *("reasoning.summary", "reasoning.generate_summary", "reasoning.context", "reasoning.mode"),
        "thinking.block_binding",
    ),
}
_KIND_OF = {path: kind for kind, paths in _SPELLINGS.items() for path in paths}
_IN_CONTENT = {"reasoning_format": "none", "separate_reasoning": False}  # llama.cpp's, and SGLang's.
_SERVERS_FIELDS = (
    *("thinking", "reasoning", "reasoning_effort", "enable_thinking"),
    *("chat_template_kwargs", "include_reasoning", *_IN_CONTENT),
)

# Any name that is made of these words can only be a budget.
_THOUGHT_WORDS = {"think", "thinking", "reason", "reasoning", "thought", "thoughts", "cot"}
_SIZE_WORDS = {"budget", "max", "maximum", "limit", "cap", "tokens"}
_BUDGET_WORDS = _THOUGHT_WORDS | _SIZE_WORDS | {"token", "num", "new", "output", "length", "len"}

_WORTH_A_HINT = (
    *(option.field for option in OPTIONS.values()),
    *("thinking_token_budget", "thinking_budget_tokens", "max_thinking_tokens", "thinking_max_tokens", "budget_tokens"),
    *("reasoning_budget", "reasoning_budget_tokens", "max_reasoning_tokens", "reasoning_max_tokens"),
    *("reasoning_effort", "enable_thinking"),
)
_ON = {"enabled": True, "on": True, "disabled": False, "between_tools": False, "adaptive": None, "auto": None}
_LEVELS = {level: level for level in ("none", *EFFORTS)} | {"off": "none", "no_think": "none", "ultra": "max"}
_LEVELS |= dict.fromkeys(("", "auto", "default"), "")  # They leave the choice to the server.
MOST_FIELDS, MOST_OBJECTS = 256, 16
_LONGEST_NAME = 64

Said = dict[str, list[tuple[str, Any]]]  # For each kind of field, the paths and values that were found.


def take_thinking(body: Json) -> tuple[Thinking, Json]:
    """What the body says about reasoning, and the rest of it with a literal `extra_body` merged in."""
    said: Said = defaultdict(list)
    rest = _take(body, "", said)
    for path, value in said["any"]:
        is_word = isinstance(value, str)
        kind = (
            "enabled" if isinstance(value, bool) else "budget" if not is_word else "type" if value in _ON else "effort"
        )
        said[kind].append((path, value))
    if any(value == "adaptive" for _, value in said["type"]):  # Some clients fill in a 0 beside it.
        said["budget"] = [each for each in said["budget"] if each != ("thinking.budget_tokens", 0)]

    options = {name: _option(name, said[name]) for name in OPTIONS if said[name]}
    levels = {_level(*each) for each in said["effort"]} - {""}
    switches = {_flag(*each) for each in said["enabled"]} | {_switch(*each) for each in said["type"]}
    is_on = True in switches or bool(levels) or options.get("budget", 0) > 0
    levels |= {_level(*each) for each in said["overall_effort"]}
    if is_off := False in switches or "none" in levels:  # It outranks an effort or a budget that is always sent.
        options = {name: value for name, value in options.items() if name not in ("budget", "after_tool_budget")}
    hidden = [not _flag(*each) for each in said["shown"]] + [_flag(*each) for each in said["hidden"]]

    # A template may read a budget, or what stands beside one, such as GLM's `thinking.clear_thinking`.
    variables = {name: value for section in ("reasoning", "thinking") for name, value in rest.get(section, {}).items()}
    variables |= {path.removeprefix(_TEMPLATE): value for path, value in said["budget"] if path.startswith(_TEMPLATE)}
    if numbers := [value for _, value in said["effort"] if effort_of(value)]:
        variables["reasoning_effort"] = numbers[-1]
    thinking = Thinking(
        options,
        effort=None if is_off else next((level for level in EFFORTS if level in levels), None),
        enabled=False if is_off else is_on or None,
        shown=not any(hidden) and all(value not in ("omitted", "hidden") for _, value in said["display"]),
        in_content=bool(said["in_content"]),
        variables=variables,
        as_sent={name: body[name] for name in _SERVERS_FIELDS if body.get(name) is not None},
    )
    return thinking, rest


def _take(section: Json, prefix: str, said: Said) -> Json:
    if len(section) > MOST_FIELDS:
        raise RequestError(f"{prefix[:-1] or 'the body'} is over the limit of {MOST_FIELDS} fields")
    said["object"].append((prefix, section))
    if len(said["object"]) > MOST_OBJECTS:  # Each unknown name in one is compared with the known names.
        raise RequestError(f"the body is over the limit of {MOST_OBJECTS} option objects")
    rest, extra = {}, {}
    for spelled, value in section.items():
        name = spelled.strip()
        if value is None:
            continue
        if name == "extra_body" and not prefix:
            if not isinstance(value, dict):
                raise refusal(name, "must be an object")
            extra = _take(value, "", said)
        elif isinstance(value, dict) and prefix != _TEMPLATE and _snake(name) in _SECTIONS:
            if inner := _take(value, f"{prefix}{name}.", said):
                rest[name] = inner
        elif kind := _kind(prefix, _snake(name), value):
            said[kind].append((prefix + name, value))
        else:
            rest[name] = value
    for name, value in extra.items():  # A server reads the top level alone, so that comes first.
        if isinstance(own := rest.setdefault(name, value), dict) and isinstance(value, dict):
            rest[name] = value | own
    return rest


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name[:_LONGEST_NAME]).lower()


def _kind(prefix: str, name: str, value: object) -> str | None:
    """None for a field that is somebody else's."""
    section = _snake(prefix[:-1].rpartition(".")[2])
    kind, words = _KIND_OF.get(f"{section}.{name}") or _KIND_OF.get(name), set(name.split("_"))
    about_thought = section in _THOUGHT_SECTIONS or bool(words & _THOUGHT_WORDS)
    if about_thought and words <= _BUDGET_WORDS and words & _SIZE_WORDS and not isinstance(value, bool | dict | list):
        return "budget"
    if name in ("budget", "budget_tokens") and type(value) is int and not prefix:
        return "budget"
    if (
        prefix == _TEMPLATE
    ):  # Its names and values are the template's own. The plan finds a typo, as it has the template.
        is_switch = name in ("enable_thinking", "thinking") and isinstance(value, bool)
        is_level = name == "reasoning_effort" and isinstance(value, str) and value in _LEVELS
        return kind if is_switch or is_level or kind in OPTIONS else None
    if (name, value) == ("reasoning_format", "hidden"):  # Groq's.
        return "display"
    if name in _IN_CONTENT:
        return "in_content" if value == _IN_CONTENT[name] else None
    if kind is None:
        known = (
            (*_WORTH_A_HINT, "budget", "max_tokens", "effort", "enabled")
            if section in _THOUGHT_SECTIONS
            else _WORTH_A_HINT
        )
        known = tuple(each for each in known if _may_be_meant(each, name))
        is_amount = about_thought and "budget" in words and type(value) in (int, float)
        if (meant := near_miss(name, known, "budget" if is_amount else None)) and meant != name:
            raise refusal(prefix + name, f"is not a field that thinkcap can enforce; did you mean {prefix}{meant}?")
    return kind


def _may_be_meant(known: str, name: str) -> bool:
    """A shared prefix does not make `enable_chunking` a typo, and a time is never a count of tokens."""
    if known == "enable_thinking" and name.startswith("enable_"):
        return name.startswith(("enable_th", "enable_ti"))
    return "second" in known or "second" not in name


def _option(name: str, given: list[tuple[str, Any]]) -> Any:
    option = OPTIONS[name]
    values = [_flag(*each) if option.kind is bool else option.checked(each[0], _whole(each[1])) for each in given]
    if option.least < 0:  # A budget is a ceiling, so the lowest keeps them all.
        return -1 if (lowest := lowest_ceiling(values)) is None else lowest
    for (path, _), value in zip(given, values, strict=True):
        if value != values[0]:
            raise RequestError(f"{given[0][0]} and {path} contradict each other; keep one", param=path)
    return values[0]


def _whole(value: object) -> object:
    """Some clients write every number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _flag(path: str, value: object) -> bool:
    """Servers take "true" and 1 as well."""
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        raise refusal(path, f"must be true or false; got {value!r}") from None


def _switch(path: str, value: object) -> bool | None:
    if not isinstance(value, str) or value not in _ON:
        raise refusal(path, f"must be one of {', '.join(_ON)}; got {value!r}")
    return _ON[value]


def _level(path: str, value: object) -> str:
    if value == 0 and value is not False:
        return "none"
    if level := effort_of(value):
        return level
    if not isinstance(value, str) or (level := _LEVELS.get(value.strip().lower())) is None:
        raise refusal(path, f"must be none, {', '.join(EFFORTS)}; got {value!r}")
    return level
