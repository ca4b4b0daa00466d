"""The keywords of `chat`, `stream` and `batch`, and the request that they make."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from thinkcap.chat import form
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.core import OPTIONS, Keywords, RequestError, near_miss, pick_options, refusal

Messages = str | Sequence[Mapping[str, Any]]

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")
_OPTION_FIELDS = tuple(option.field for option in OPTIONS.values())


class BudgetKeywords(Keywords, total=False):
    budget: int | None


class _RequestKeywords(TypedDict, total=False):
    max_tokens: Annotated[int, Meta(ge=1)] | None
    system: str | None
    thinking: bool | None
    tools: Sequence[Json] | None
    tool_choice: str | Json | None
    schema: Json | None
    stop: str | Sequence[str] | None
    logprobs: bool
    top_logprobs: Annotated[int, Meta(ge=0)] | None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None
    top_k: int | None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None
    seed: int | None
    chat_template_kwargs: Json | None
    extra_body: Json | None


class ChatKeywords(BudgetKeywords, _RequestKeywords, total=False):
    pass


class Question:
    """The keywords, checked once, to be asked with any number of prompts."""

    def __init__(self, keywords: ChatKeywords) -> None:
        refuse_broken_text(keywords)
        options = pick_options(keywords, _RequestKeywords.__optional_keys__)
        given = form.read_as(dict(keywords), _RequestKeywords, "a keyword")
        wants_thought, stop, schema = given.get("thinking"), given.get("stop") or [], given.get("schema")
        top_logprobs = given.get("top_logprobs")
        self._system = given.get("system")
        self._request = Request(
            model=None,
            thinking=_thinking(options, wants_thought),
            max_tokens=given.get("max_tokens"),
            stop=[stop] if isinstance(stop, str) else [*stop],
            tools=form.read_tools(given.get("tools") or []),
            tool_choice=_tool_choice(given.get("tool_choice")),
            logprobs=0 if given.get("logprobs") and top_logprobs is None else top_logprobs,
            template_options=given.get("chat_template_kwargs") or {},
            constraint={} if schema is None else form.schema_constraint(schema),
            upstream_fields=_extra(given.get("extra_body") or {})
            | {name: value for name, value in given.items() if name in _SAMPLING and value is not None},
        )

    def request(self, prompt: Messages) -> Request:
        """A last message from the assistant is continued."""
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        refuse_broken_text({"prompt": messages})
        form.read_as(messages, form.Messages, "the prompt")
        system = [{"role": "system", "content": self._system}] if self._system else []
        prefilled = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        prompt_fields = form.CONTINUE if prefilled else {}
        return replace(self._request, messages=[*system, *map(dict, messages)], prompt_fields=prompt_fields)


def refuse_broken_text(values: Mapping[str, object]) -> None:
    """A Python string can hold a lone surrogate, which has no UTF-8 and so no tokens."""
    for name, value in values.items():
        try:
            json.dumps(value, ensure_ascii=False, skipkeys=True, default=_as_json).encode()
        except UnicodeEncodeError as error:
            found = f"{error.object[error.start]!r}, which is half of an emoji or a byte that was not decoded"
            raise refusal(name, f"holds {found}; remove it") from None


def _as_json(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else None


def _thinking(options: Json, wanted: bool | None) -> Thinking:
    thinking = Thinking(options, enabled=wanted, required=bool(wanted))
    if (wanted is False and thinking.has_budget) or (wanted and options.get("budget") == 0):
        raise RequestError("thinking and budget contradict each other; keep one", param="thinking")
    return thinking


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    """Any other word is a tool's name."""
    if isinstance(choice, dict):
        choice = form.read_as(choice, form.Tool, "tool_choice").function.name
    return choice if choice is None or choice in ("auto", "none", "required") else form.named_choice(choice)


def _extra(fields: Json) -> Json:
    """The upstream would ignore a budget on the route that steering uses."""
    if names := [name for name in fields if near_miss(name, _OPTION_FIELDS, suspect="budget|effort|think")]:
        raise refusal(f"extra_body[{names[0]!r}]", f"would be ignored; use one of {', '.join(OPTIONS)}")
    return fields
