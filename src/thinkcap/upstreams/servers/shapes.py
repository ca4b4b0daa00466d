"""The parts of servers' replies that thinkcap reads. `Http` checks each reply against one, and drops the rest."""

from typing import Annotated, Any, TypedDict

from msgspec import Meta

from thinkcap.core import Report

Count = Annotated[int, Meta(ge=0)]  # A token's id, or a number of tokens.
PromptId = Annotated[int, Meta(ge=0, lt=1 << 32)]  # A prompt packs its ids.
Byte = Annotated[int, Meta(ge=0, le=255)]
Timings = dict[str, int | float | None]


class Tokenized(TypedDict):
    tokens: list[PromptId]


class _Scored(TypedDict):
    logprob: float


class _Candidate(_Scored, total=False):
    id: Count | None
    token: str
    bytes: list[Byte] | None


class Step(_Candidate, total=False):
    top_logprobs: list[_Candidate] | None


class _Details(TypedDict, total=False):
    cached_tokens: Count | None
    reasoning_tokens: Count | None


class Usage(TypedDict, total=False):
    prompt_tokens: Count
    completion_tokens: Count | None
    reasoning_tokens: Count | None
    prompt_tokens_details: _Details | None
    completion_tokens_details: _Details | None


# OpenAI's Completions route.


class CompletionLogprobs(TypedDict, total=False):
    token_logprobs: list[float | None] | None
    top_logprobs: list[dict[str, float] | None] | None


class _CompletionChoice(TypedDict, total=False):
    text: str | None
    token_ids: list[Count] | None
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: Any
    matched_stop: Any


class CompletionEvent(TypedDict, total=False):
    choices: list[_CompletionChoice] | None
    usage: Usage | None


# OpenAI's chat route.


class _Function(TypedDict, total=False):
    name: str | None
    arguments: str | None


class _ToolCall(TypedDict, total=False):
    index: Count
    id: str | None
    function: _Function | None


class _Text(TypedDict, total=False):
    text: str


class _Part(_Text, total=False):
    thinking: list[_Text]


class _Delta(TypedDict, total=False):
    content: str | list[_Part] | None
    reasoning: str | None
    reasoning_content: str | None
    thinking: str | None
    reasoning_text: str | None
    tool_calls: list[_ToolCall] | None


class _ChatLogprobs(TypedDict, total=False):
    content: list[Step] | None


class ChatChoice(TypedDict, total=False):
    delta: _Delta | None
    token_ids: list[Count] | None
    logprobs: _ChatLogprobs | None
    finish_reason: str | None


class ChatEvent(TypedDict, total=False):
    choices: list[ChatChoice] | None
    usage: Usage | None
    timings: Timings | None
    prompt_token_ids: list[PromptId] | None
    thinkcap: Report | None
