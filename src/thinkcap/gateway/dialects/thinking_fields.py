"""Every way in which clients spell a budget, an effort or "off". Each is honoured or refused, never ignored."""

import re
from typing import Any

from thinkcap.chat.request import EFFORTS, Json, Thinking
from thinkcap.core import OPTIONS, RequestError, near_miss, refusal

_GEMINI, _GOOGLE = "generationConfig.thinkingConfig", "google.thinking_config"
BUDGETS = (
    *("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "think_budget", "max_thinking_tokens"),
    *("reasoning_budget", "reasoning_budget_tokens", "thinking.budget_tokens", "reasoning.max_tokens"),
    *("custom_params.thinking_budget", "vllm_xargs.thinking_budget", "parameters.thinking_budget"),
    *("nvext.max_thinking_tokens", f"{_GOOGLE}.thinking_budget", f"{_GEMINI}.thinkingBudget"),
    *(f"chat_template_kwargs.{name}" for name in ("thinking_budget", "thinking_token_budget", "reasoning_budget")),
)
_OVERALL_EFFORT = "output_config.effort"  # Anthropic's. It covers the answer too, so it may stand beside "off".
_SPELLINGS = {
    **{name: (option.field,) for name, option in OPTIONS.items()},
    "budget": BUDGETS,
    "effort": (
        *("reasoning_effort", "reasoning.effort", "thinking.effort", "chat_template_kwargs.reasoning_effort"),
        *(_OVERALL_EFFORT, f"{_GOOGLE}.thinking_level", f"{_GEMINI}.thinkingLevel"),
    ),
    "enabled": (
        *("enable_thinking", "reasoning.enabled", "parameters.enable_thinking"),
        *("chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking"),
    ),
    "type": ("thinking.type",),
    "any": ("think", "thinking", "reasoning"),
    "shown": ("include_reasoning", f"{_GOOGLE}.include_thoughts", f"{_GEMINI}.includeThoughts"),
    "hidden": ("reasoning.exclude",),
    "display": ("thinking.display",),
    "message": ("thinking_message", "reasoning_budget_message"),
    # These choose among summaries and stored reasoning, and the gateway sends the whole of it.
    "moot": (
        *("reasoning.summary", "reasoning.generate_summary", "reasoning.context", "reasoning.mode"),
        "thinking.block_binding",
    ),
}
_KIND_OF = {path: kind for kind, paths in _SPELLINGS.items() for path in paths}
# Ollama's clients can add a field only among its `options`.
_KIND_OF |= {f"options.{path}": kind for path, kind in _KIND_OF.items() if "." not in path}
_SECTIONS = {path[: dot.start()] for path in _KIND_OF for dot in re.finditer(r"\.", path)}
# Short names such as "type" and "effort" are too common for a typo of one to tell anything.
_DISTINCT_NAMES = tuple(
    {name for path in _KIND_OF if re.search("think|reason", name := path.rpartition(".")[2])}
    | {option.field for option in OPTIONS.values()}
)
_WHOLLY_OURS = ("thinking.", "reasoning.", f"{_GOOGLE}.", f"{_GEMINI}.")
_UPSTREAMS_OWN = {"reasoning_format", "separate_reasoning", "stream_reasoning"}
_TYPES = {"enabled": True, "adaptive": None, "disabled": False, "between_tools": False}
_EFFORT_ALIASES = {"off": "none", "no_think": "none", "ultra": "max"}
MOST_FIELDS = 256

Said = dict[str, dict[str, Any]]  # kind -> path -> value


def take_thinking(body: Json) -> tuple[Thinking, Json]:
    """What the body says about reasoning, and the rest of it with a literal `extra_body` merged in."""
    said: Said = {kind: {} for kind in _SPELLINGS}
    rest = _take(_merged(body), "", said)
    for path, value in said["any"].items():
        said["enabled" if isinstance(value, bool) else "effort" if isinstance(value, str) else "budget"][path] = value

    options = {
        name: {path: option.checked(path, value) for path, value in said[name].items()}
        for name, option in OPTIONS.items()
        if said[name]
    }
    budgets = options.get("budget", {})
    efforts = {path: _effort(path, value) for path, value in said["effort"].items()}
    switches = {path: _flag(path, value) for path, value in said["enabled"].items()}
    for path, kind in said["type"].items():
        if not isinstance(kind, str) or kind not in _TYPES:
            raise refusal(path, f"must be one of {', '.join(_TYPES)}; got {kind!r}")
        if (enabled := _TYPES[kind]) is not None:
            switches[path] = enabled
        elif budgets.get("thinking.budget_tokens") == 0:
            del budgets["thinking.budget_tokens"]  # Some clients fill it in beside "adaptive".
    switches |= {path: True for path, budget in budgets.items() if budget and budget > 0}
    switches |= {path: level != "none" for path, level in efforts.items() if path != _OVERALL_EFFORT or level == "none"}
    shown = [_flag(*entry) for entry in said["shown"].items()] + [not _flag(*entry) for entry in said["hidden"].items()]

    effort = _agreed(efforts)
    thinking = Thinking(
        {name: value for name, values in options.items() if (value := _agreed(values)) is not None},
        effort=None if effort == "none" else effort,
        enabled=_agreed(switches),
        shown=all(shown) and "omitted" not in said["display"].values(),
    )
    return thinking, rest


def _merged(first: Json, second: Json | None = None, prefix: str = "") -> Json:
    """Both objects as one, with no stray spaces in the names that concern us."""
    if len(first) + len(second or {}) > MOST_FIELDS:
        raise RequestError(f"{prefix[:-1] or 'the body'} is over the limit of {MOST_FIELDS} fields")
    merged: Json = {}
    for spelled, value in (*first.items(), *(second or {}).items()):
        name = spelled.strip()
        if isinstance(value, dict) and (prefix + name in _SECTIONS or prefix + name == "extra_body"):
            earlier = merged.pop(name) if isinstance(merged.get(name), dict) else {}
            value = _merged(earlier, value, "" if name == "extra_body" else f"{prefix}{name}.")
        if value is not None and merged.setdefault(name, value) is not value and merged[name] != value:
            raise refusal(prefix + name, "is given twice, with different values; keep one")
    if prefix or "extra_body" not in merged:
        return merged
    if not isinstance(extra := merged.pop("extra_body"), dict):
        raise refusal("extra_body", "must be an object")
    return _merged(merged, extra)


def _take(section: Json, prefix: str, said: Said) -> Json:
    rest = {}
    for name, value in section.items():
        path = prefix + name
        if path in _SECTIONS and isinstance(value, dict):
            if inner := _take(value, f"{path}.", said):
                rest[name] = inner
        elif path in _KIND_OF:
            said[_KIND_OF[path]][path] = value
        elif meant := _meant_by(prefix, name):
            raise refusal(path, f"is not a field that thinkcap can enforce; did you mean {meant}?")
        else:
            rest[name] = value
    return rest


def _meant_by(prefix: str, name: str) -> str | None:
    """The spelling that an unknown name was surely meant to be. Templates have reasoning options of their own."""
    if name in _UPSTREAMS_OWN:
        return None
    suspect = r"budget|effort|max.?(?:think|reason)" if prefix else r"budget|effort|think|reason"
    if prefix not in _WHOLLY_OURS and not near_miss(name, _DISTINCT_NAMES, suspect):
        return None
    beside = tuple(path for path in _KIND_OF if path.startswith(prefix))
    return near_miss(prefix + name, beside or tuple(_KIND_OF))


def _agreed(values: dict[str, Any]) -> Any:
    paths = list(values)
    for other in paths[1:]:
        if values[other] != values[paths[0]]:
            raise RequestError(f"{paths[0]} and {other} contradict each other; keep one", param=other)
    return values[paths[0]] if paths else None


def _flag(path: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refusal(path, f"must be true or false; got {value!r}")
    return value


def _effort(path: str, value: object) -> str:
    if isinstance(value, float | int) and not isinstance(value, bool) and 0 <= value < 1:  # SGLang's scale.
        return EFFORTS[int(value * len(EFFORTS))] if value else "none"
    level = value.strip().lower() if isinstance(value, str) else ""
    level = _EFFORT_ALIASES.get(level, level)
    if level != "none" and level not in EFFORTS:
        raise refusal(path, f"must be none, {', '.join(EFFORTS)}; got {value!r}")
    return level
