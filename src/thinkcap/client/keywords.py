"""The keywords of `chat`, `stream` and a batch, and the request that they make."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from thinkcap.chat import form
from thinkcap.chat.request import EFFORTS, Json, Request, Thinking
from thinkcap.client.images import ImageSource, image_urls, with_images
from thinkcap.client.reply import Reply
from thinkcap.client.schema import PydanticClass, Schema
from thinkcap.core import OPTIONS, Keywords, RequestError, near_miss, pick_options, refusal

Messages = str | Sequence[Mapping[str, Any]]

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")
_AMOUNTS = {"thinking": False, "budget": 0, "effort": "none"}  # Each says how much to think, and has a value for none.
_OPTION_FIELDS = tuple(option.field for option in OPTIONS.values())


class BudgetKeywords(Keywords, total=False):
    budget: int | None


class _RequestKeywords(TypedDict, total=False):
    max_tokens: Annotated[int, Meta(ge=1)] | None
    system: str | None
    thinking: bool | None
    tools: Sequence[Json] | None
    tool_choice: str | Json | None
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
    effort: str | None
    schema: Json | PydanticClass | None
    images: ImageSource | Sequence[ImageSource] | None


class Question:
    """The keywords, checked once, to be asked with any number of prompts."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        refuse_broken_text(keywords)
        options = pick_options(keywords, ChatKeywords.__optional_keys__)
        given = form.read_as(dict(keywords), _RequestKeywords, "a keyword")
        self._keywords = {name: value for name, value in keywords.items() if value is not None}
        if "images" in self._keywords:
            self._keywords["images"] = image_urls(keywords["images"])
        self.schema = Schema(keywords["schema"]) if "schema" in self._keywords else None
        stop, top_logprobs = given.get("stop") or [], given.get("top_logprobs")
        self._request = Request(
            model=None,
            thinking=_thinking(options, given.get("thinking"), keywords.get("effort")),
            max_tokens=given.get("max_tokens"),
            stop=[stop] if isinstance(stop, str) else [*stop],
            tools=form.read_tools(given.get("tools") or []),
            tool_choice=_tool_choice(given.get("tool_choice")),
            logprobs=0 if given.get("logprobs") and top_logprobs is None else top_logprobs,
            template_options=given.get("chat_template_kwargs") or {},
            constraint=form.schema_constraint(self.schema.json) if self.schema else {},
            upstream_fields=_extra(given.get("extra_body") or {})
            | {name: value for name, value in given.items() if name in _SAMPLING and value is not None},
        )

    @property
    def settings(self) -> Json:
        """The keywords as plain data, with what a class or an image's file holds in place of its name."""
        return self._keywords | ({"schema": self.schema.json} if self.schema else {})

    def with_own(self, own: Mapping[str, Any]) -> "Question":
        """One call's or one row's own keywords come before these. None leaves a keyword unsaid."""
        if not own:
            return self
        base, said = dict(self._keywords), {name: value for name, value in own.items() if value is not None}
        if said.keys() & _AMOUNTS.keys() and (_is_off(base) or _is_off(said)):
            base = {name: value for name, value in base.items() if name not in _AMOUNTS}
        elif "effort" in said:
            base.pop("budget", None)
        return Question({**own, **base, **said})

    def request(self, prompt: Messages) -> Request:
        """A last message from the assistant is continued."""
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        refuse_broken_text({"prompt": messages})
        form.read_as(messages, form.Messages, "the prompt")
        system = [{"role": "system", "content": text}] if (text := self._keywords.get("system")) else []
        system = [] if system == [*messages[:1]] else system  # A chat that begins with it does not get it twice.
        prefilled = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        prompt_fields = form.CONTINUE if prefilled else {}
        messages = with_images([*system, *map(dict, messages)], self._keywords.get("images", ()))
        return replace(self._request, messages=messages, prompt_fields=prompt_fields)

    def finish(self, reply: Reply) -> Reply:
        return self.schema.parse(reply) if self.schema else reply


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


def _is_off(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) == off for name, off in _AMOUNTS.items())


def _thinking(options: Json, wanted: bool | None, effort: str | None) -> Thinking:
    if effort not in (None, "none", *EFFORTS):
        raise refusal("effort", f"must be none, {', '.join(EFFORTS)}; got {effort!r}")
    said = {"thinking": wanted, "budget": options.get("budget"), "effort": effort}
    off = [name for name, value in said.items() if value == _AMOUNTS[name]]
    on = [name for name, value in said.items() if value not in (None, -1, _AMOUNTS[name])]
    if on and off and off != ["budget"]:  # Beside "on", a budget of 0 closes the thought at once.
        raise RequestError(f"{on[0]} and {off[0]} contradict each other; keep one", param="thinking")
    if effort == "none":
        return Thinking(options, enabled=False)
    return Thinking(options, effort, enabled=wanted, required=bool(wanted))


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
