"""A name for a model with settings of its own, and how those fill in what a request leaves unsaid."""

from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta

from thinkcap.chat.form import schema_constraint
from thinkcap.chat.request import EFFORTS, Json, Request, Thinking
from thinkcap.core import BudgetError
from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.dialects.ollama.reply import OllamaDialect
from thinkcap.gateway.dialects.thinking_fields import take_thinking
from thinkcap.gateway.policy.rules import Rules

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_Penalty = Annotated[float, Meta(ge=-100, le=100)]


class Alias(Rules, kw_only=True):
    """Its keys are spelled as the keywords of `Client.chat`."""

    model: str | None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: str | None = None
    thinking: bool | None = None
    stop: str | list[str] = []
    schema: str | Json | None = None  # TOML has no null, so it may be JSON text.
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _Penalty | None = None
    chat_template_kwargs: Json = {}
    extra_body: Json = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.schema, str):
            try:
                self.schema = msgspec.json.decode(self.schema, type=Json)
            except msgspec.DecodeError as error:
                raise BudgetError(f"schema must be a JSON object: {error}") from None
        if self.extra_body and take_thinking(self.extra_body)[0] != Thinking():
            raise BudgetError("extra_body holds a thinking field, which would be ignored; use budget or thinking")
        if take_thinking({"chat_template_kwargs": self.chat_template_kwargs})[0].options:
            raise BudgetError("chat_template_kwargs holds a budget option, which would be ignored; use the alias's own")
        if self.thinking is False and max(self.options.get(name, 0) for name in ("budget", "after_tool_budget")) > 0:
            raise BudgetError("thinking is false, so a budget would be ignored; keep one of them, or use max_budget")
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if self.thinking is None and self.options.get("budget", 0) > 0:
            self.thinking = True  # As a request's own budget does, for a model that thinks only when asked.
        Request(self.model, Thinking(self.options), stop=self.stop)  # It checks their lengths.

    def fill(self, dialect: Dialect, effort: str | None) -> None:
        """Changes the request, and the body that goes in its place to a model that is passed through."""
        asked = dialect.request
        has_system = any(message["role"] in ("system", "developer") for message in asked.messages)
        wants_system = self.system and asked.messages and not has_system
        system = [{"role": "system", "content": self.system}] if wants_system else []
        max_tokens, stop = self.max_tokens if asked.max_tokens is None else None, [] if asked.stop else [*self.stop]
        schema = self.schema if isinstance(self.schema, dict) and not asked.constraint else None
        constraint = {} if schema is None else schema_constraint(schema)
        own = self.extra_body | {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        fields = {name: value for name, value in own.items() if name not in asked.upstream_fields}
        dialect.request = replace(
            asked,
            model=self.model,
            thinking=self._thinking(asked.thinking, effort),
            messages=system + asked.messages,
            max_tokens=max_tokens or asked.max_tokens,
            stop=asked.stop or stop,
            template_options=self.chat_template_kwargs | asked.template_options,
            constraint=asked.constraint | constraint,
            upstream_fields=asked.upstream_fields | fields,
        )
        if body := dialect.plain_body:
            body |= fields | constraint | _given(model=self.model, max_tokens=max_tokens, stop=stop)
            body |= _given(chat_template_kwargs=dialect.request.template_options)
        elif isinstance(dialect, OllamaDialect):
            body = dialect.body
            dialect.passed_to_ollama |= fields
            options = {name.replace("repetition_penalty", "repeat_penalty"): value for name, value in fields.items()}
            options = body.get("options", {}) | options | _given(num_predict=max_tokens, stop=stop)
            body |= _given(model=self.model, options=options, format=schema)
        if body and system:
            body |= {"messages": system + body["messages"]} if "messages" in body else {"system": self.system}

    def _thinking(self, asked: Thinking, effort: str | None) -> Thinking:
        """An effort in the model's name outranks one in a field, which agents send with every request."""
        if effort and not asked.is_off:
            return replace(asked, effort=None if effort == "none" else effort, enabled=effort != "none")
        is_unsaid = asked.enabled is None and not asked.effort and "budget" not in asked.options
        return replace(asked, enabled=self.thinking) if is_unsaid else asked


def split_effort(name: str) -> tuple[str, str | None]:
    """What stands before a name's last colon, and what follows if that is an effort."""
    base, _, ending = name.rpartition(":")
    return base, ending.casefold() if base and ending.casefold() in (*EFFORTS, "none") else None


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
