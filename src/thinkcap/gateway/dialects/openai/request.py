"""Reads the fields that OpenAI's Chat Completions and Completions share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from thinkcap.chat.request import Json, Request
from thinkcap.gateway.dialects.hints import without_hints

_PROMPT_FIELDS = {"add_generation_prompt", "continue_final_message", "add_special_tokens", "documents", "chat_template"}
_CONSTRAINTS = {
    *("response_format", "json_schema", "grammar", "regex", "ebnf", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}

_Limit = Annotated[int, Meta(ge=-2)] | None  # llama.cpp's clients send -1 or -2 for none.
_Count = Annotated[int, Meta(ge=0)]


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonFields(Struct):
    model: str | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    n_predict: _Limit = None
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    stop: str | list[str] = []
    logprobs: bool | _Count = False  # A switch in a chat, and a number of candidates in a completion.
    top_logprobs: _Count = 0
    n_probs: _Count = 0  # llama.cpp's name for it.
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def candidates(self) -> int | None:
        most = max(self.top_logprobs, self.n_probs, 0 if self.logprobs is True else self.logprobs)
        return None if self.logprobs is False and not most else most


def read_common(fields: CommonFields, rest: Json, **own: Any) -> Request:
    """`rest` holds the fields that no struct declares, and `own` the route's own part of the request."""
    limits = (fields.n_predict, fields.max_completion_tokens, fields.max_tokens)  # As the servers rank them.
    rest = without_hints(rest)
    return Request(
        model=fields.model,
        max_tokens=next((limit for limit in limits if limit is not None and limit >= 0), None),
        n=fields.n,
        stream=fields.stream,
        stop=[fields.stop] if isinstance(fields.stop, str) else fields.stop,
        prompt_fields={name: rest.pop(name) for name in _PROMPT_FIELDS.intersection(rest)},
        constraint={name: rest.pop(name) for name in _CONSTRAINTS.intersection(rest)},
        logprobs=fields.candidates,
        token_ids=fields.return_token_ids,
        running_usage=bool(fields.stream_options and fields.stream_options.continuous_usage_stats),
        upstream_fields=rest,
        **own,
    )
