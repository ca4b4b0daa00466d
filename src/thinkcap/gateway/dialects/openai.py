"""OpenAI's Chat Completions and Completions."""

import secrets
import time
from collections import Counter, defaultdict
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from thinkcap.core import Token, refusal
from thinkcap.gateway.dialects.base import Dialect, report_json, split_fields, sse
from thinkcap.gateway.dialects.openai_logprobs import LogprobsWriter
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.spellings import take_thinking
from thinkcap.session import chat_form
from thinkcap.session.events import Begin, Choice, Content, Event, Finish, Reasoning, Sampled, ToolCall
from thinkcap.session.request import Json, Request

_PROMPT_FIELDS = {"add_generation_prompt", "continue_final_message", "add_special_tokens", "documents", "chat_template"}
_CONSTRAINTS = {
    *("response_format", "json_schema", "grammar", "regex", "ebnf", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}
_NO_CHANGE = {"response_format": {"type": "text"}, "best_of": 1, "modalities": ["text"]}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}

_Limit = Annotated[int, Meta(ge=-1)] | None  # llama.cpp's clients send -1 for none.
_Count = Annotated[int, Meta(ge=0)]
_Ids = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Common(Struct):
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


class _ChatFields(_Common, kw_only=True):
    messages: Annotated[list[chat_form.Message], Meta(min_length=1)]
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | chat_form.Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json = {}


class _CompletionFields(_Common, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]


class _OpenAI(Dialect):
    ends_stream = b"data: [DONE]\n\n"
    _id_prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def _start(self, fields: _Common, rest: Json, **own: Any) -> None:
        limits = {fields.max_tokens, fields.max_completion_tokens, fields.n_predict} - {None, -1}
        if len(limits) > 1 or 0 in limits:
            raise refusal("max_tokens", "must be at least 1, and agree with max_completion_tokens")
        rest = {name: value for name, value in rest.items() if value != _NO_CHANGE.get(name)}
        self.request = Request(
            model=fields.model,
            max_tokens=limits.pop() if limits else None,
            n=fields.n,
            stream=fields.stream,
            stop=[fields.stop] if isinstance(fields.stop, str) else fields.stop,
            prompt_fields={name: rest.pop(name) for name in _PROMPT_FIELDS.intersection(rest)},
            constraint={name: rest.pop(name) for name in _CONSTRAINTS.intersection(rest)},
            logprobs=fields.candidates,
            token_ids=fields.return_token_ids,
            passed=rest,
            **own,
        )
        self._sends_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self._choice_count = fields.n * max(len(self.request.prompts), 1)
        self._finishes: list[Finish] = []
        self._head: Json = {}
        self._tokens_by_id = fields.return_tokens_as_token_ids
        self._unsent: dict[int, list[Token]] = defaultdict(list)  # Each choice's tokens go with its next chunk.

    def stream(self, event: Event) -> bytes:
        if isinstance(event, Begin):
            self._head = self._envelope(event, streamed=True)
            return b"".join(map(self._opening, range(self._choice_count)))
        if isinstance(event, Sampled):
            self._unsent[event.choice].append(event.token)
            return b""
        if isinstance(event, Reasoning):
            return self._chunk(event.choice, self._delta(_reasoning(event.text)))
        if isinstance(event, Content):
            return self._chunk(event.choice, self._delta({"content": event.text}))
        if isinstance(event, ToolCall):
            return self._chunk(event.choice, self._delta({"tool_calls": [{"index": event.index, **_call(event)}]}))
        self._finishes.append(event)
        choice = {"index": event.choice, **self._delta({}), **self._ending(event, self._unsent.pop(event.choice, []))}
        last = sse({**self._head, "choices": [choice], "thinkcap": self._report(event)})
        if self._sends_usage and len(self._finishes) == self._choice_count:
            return last + sse({**self._head, "choices": [], **self._totals(self._finishes)})
        return last

    def whole(self, begin: Begin, choices: list[Choice]) -> Json:
        envelope, finishes = self._envelope(begin, streamed=False), [each.finish for each in choices]
        listed = [
            {"index": end.choice, **self._body(each), **self._ending(end, end.tokens)}
            for each, end in zip(choices, finishes, strict=True)
        ]
        return {**envelope, **self._with_prompt_ids(listed), **self._totals(finishes)}

    @staticmethod
    def error(error: HttpError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    def stream_error(self, error: HttpError) -> bytes:
        return sse(self.error(error))

    def _opening(self, choice: int) -> bytes:
        raise NotImplementedError

    def _with_prompt_ids(self, choices: list[Json]) -> Json:
        """The choices, with the prompt's ids where vLLM puts them if they are asked for."""
        raise NotImplementedError

    def _logprobs(self, choice: int, tokens: list[Token]) -> Json:
        raise NotImplementedError

    def _delta(self, delta: Json) -> Json:
        raise NotImplementedError

    def _body(self, choice: Choice) -> Json:
        raise NotImplementedError

    def _envelope(self, begin: Begin, streamed: bool) -> Json:
        self._begin = begin
        self._writer = LogprobsWriter(begin.vocabulary, self.request.logprobs or 0, self._tokens_by_id)
        name = f"{self._id_prefix}-{secrets.token_hex(12)}"
        return {"id": name, "object": self._objects[streamed], "created": int(time.time()), "model": begin.model}

    def _chunk(self, choice: int, fields: Json) -> bytes:
        if self._unsent:
            fields |= self._token_fields(choice, self._unsent.pop(choice, []))
        return sse({**self._head, "choices": [{"index": choice, **fields, "finish_reason": None}]})

    def _token_fields(self, choice: int, tokens: list[Token]) -> Json:
        fields: Json = {"token_ids": [token.id for token in tokens]} if self.request.token_ids else {}
        return fields if self.request.logprobs is None else fields | {"logprobs": self._logprobs(choice, tokens)}

    def _report(self, finish: Finish) -> Json:
        return report_json(finish, positions=self.request.wants_tokens)

    def _ending(self, finish: Finish, tokens: list[Token]) -> Json:
        own_report = {"thinkcap": self._report(finish)} if self._choice_count > 1 else {}
        return {
            "logprobs": None,
            **self._token_fields(finish.choice, tokens),
            "finish_reason": finish.reason,
            **own_report,
        }

    def _totals(self, finishes: list[Finish]) -> Json:
        prompt = sum(finish.prompt_tokens for finish in finishes if finish.choice % self.request.n == 0)
        completion = sum(finish.completion_tokens for finish in finishes)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "completion_tokens_details": {"reasoning_tokens": sum(each.report.reasoning_tokens for each in finishes)},
        }
        return {"usage": usage, "thinkcap": self._report(min(finishes, key=lambda finish: finish.choice))}


class Chat(_OpenAI):
    _id_prefix, _objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Json) -> None:
        thinking, self.plain_body = take_thinking(body)
        fields, rest = split_fields(self.plain_body, _ChatFields)
        self._start(
            fields,
            rest,
            thinking=thinking,
            messages=self.plain_body["messages"],
            tools=chat_form.read_tools(fields.tools),
            tool_choice=self.plain_body.get("tool_choice"),
            parallel_tool_calls=fields.parallel_tool_calls,
            template_options=fields.chat_template_kwargs,
        )

    def _opening(self, choice: int) -> bytes:
        opening = {"index": choice, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return sse(self._head | self._with_prompt_ids([opening]))

    def _with_prompt_ids(self, choices: list[Json]) -> Json:
        return {"choices": choices} | (
            {"prompt_token_ids": self._begin.prompt_ids(0)} if self.request.token_ids else {}
        )

    def _logprobs(self, choice: int, tokens: list[Token]) -> Json:
        return {"content": self._writer.chat(tokens)}

    def _delta(self, delta: Json) -> Json:
        return {"delta": delta}

    def _body(self, choice: Choice) -> Json:
        message = {"role": "assistant", "content": choice.content, **_reasoning(choice.reasoning or None)}
        if choice.tool_calls:
            message |= {"content": choice.content or None, "tool_calls": [*map(_call, choice.tool_calls)]}
        return {"message": message}


class Completions(_OpenAI):
    _id_prefix, _objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: Json) -> None:
        thinking, self.plain_body = take_thinking(body)
        fields, rest = split_fields(self.plain_body, _CompletionFields)
        one = isinstance(fields.prompt, str) or isinstance(fields.prompt[0], int)
        try:
            prompts = msgspec.convert([fields.prompt] if one else fields.prompt, list[str | _Ids])
        except msgspec.ValidationError:
            raise refusal("prompt", "must be text, a list of token ids, or a list of either") from None
        if not all(prompts):
            raise refusal("prompt", "is empty")
        self._start(fields, rest, thinking=thinking, prompts=prompts)
        if unused := self.request.prompt_fields:
            raise refusal(min(unused), "does not apply to a raw prompt here; send token ids for exact control")
        self._offsets: Counter[int] = Counter()

    def _opening(self, choice: int) -> bytes:
        opening = {"index": choice, "text": "", "finish_reason": None}
        return sse(self._head | self._with_prompt_ids([opening])) if self.request.token_ids else b""

    def _with_prompt_ids(self, choices: list[Json]) -> Json:
        for choice in choices if self.request.token_ids else ():
            choice["prompt_token_ids"] = self._begin.prompt_ids(choice["index"] // self.request.n)
        return {"choices": choices}

    def _logprobs(self, choice: int, tokens: list[Token]) -> Json:
        logprobs = self._writer.completions(tokens, self._offsets[choice])
        self._offsets[choice] += sum(map(len, logprobs["tokens"]))
        return logprobs

    def _delta(self, delta: Json) -> Json:
        return {"text": delta.pop("content", ""), **delta}

    def _body(self, choice: Choice) -> Json:
        return {"text": choice.content, **_reasoning(choice.reasoning or None)}


def _reasoning(text: str | None) -> Json:
    """Clients disagree on the name."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call: ToolCall) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
