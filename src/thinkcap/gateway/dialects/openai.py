"""OpenAI's Chat Completions and Completions."""

import secrets
import time
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from thinkcap.gateway.dialects import chat_form
from thinkcap.gateway.dialects.base import Dialect, split_fields, sse
from thinkcap.gateway.errors import HttpError, refusal
from thinkcap.gateway.events import Begin, Choice, Content, Event, Finish, Reasoning, ToolCall
from thinkcap.gateway.request import Json, Request
from thinkcap.gateway.spellings import take_thinking

_PROMPT_FIELDS = {"add_generation_prompt", "continue_final_message", "add_special_tokens", "documents", "chat_template"}
_CONSTRAINTS = {
    *("response_format", "json_schema", "grammar", "regex", "ebnf", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}
_NO_CHANGE = {"response_format": {"type": "text"}, "best_of": 1, "modalities": ["text"]}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}

_Limit = Annotated[int, Meta(ge=-1)] | None  # llama.cpp's clients send -1 for none.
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


class _Named(Struct):
    name: str


class _Call(Struct):
    function: _Named
    id: str = ""


class _Function(_Named):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Message(Struct):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[_Call] | None = None


class _ChatFields(_Common, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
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
            passed=rest,
            **own,
        )
        self._sends_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self._choice_count = fields.n * max(len(self.request.prompts), 1)
        self._finishes: list[Finish] = []
        self._head: Json = {}

    def stream(self, event: Event) -> bytes:
        if isinstance(event, Begin):
            self._head = self._envelope(event, streamed=True)
            return b"".join(self._chunk(choice, opening) for choice, opening in self._openings())
        if isinstance(event, Reasoning):
            return self._chunk(event.choice, self._delta(_reasoning(event.text)))
        if isinstance(event, Content):
            return self._chunk(event.choice, self._delta({"content": event.text}))
        if isinstance(event, ToolCall):
            return self._chunk(event.choice, self._delta({"tool_calls": [{"index": event.index, **_call(event)}]}))
        self._finishes.append(event)
        choice = {"index": event.choice, **self._delta({}), **self._ending(event)}
        last = sse({**self._head, "choices": [choice], "thinkcap": event.report})
        if self._sends_usage and len(self._finishes) == self._choice_count:
            return last + sse({**self._head, "choices": [], **self._totals(self._finishes)})
        return last

    def whole(self, begin: Begin, choices: list[Choice]) -> Json:
        listed = [{"index": each.finish.choice, **self._body(each), **self._ending(each.finish)} for each in choices]
        totals = self._totals([each.finish for each in choices])
        return {**self._envelope(begin, streamed=False), "choices": listed, **totals}

    @staticmethod
    def error(error: HttpError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    def stream_error(self, error: HttpError) -> bytes:
        return sse(self.error(error))

    def _openings(self) -> list[tuple[int, Json]]:
        return []

    def _delta(self, delta: Json) -> Json:
        raise NotImplementedError

    def _body(self, choice: Choice) -> Json:
        raise NotImplementedError

    def _envelope(self, begin: Begin, streamed: bool) -> Json:
        name = f"{self._id_prefix}-{secrets.token_hex(12)}"
        return {"id": name, "object": self._objects[streamed], "created": int(time.time()), "model": begin.model}

    def _chunk(self, choice: int, fields: Json) -> bytes:
        return sse({**self._head, "choices": [{"index": choice, **fields, "finish_reason": None}]})

    def _ending(self, finish: Finish) -> Json:
        own_report = {"thinkcap": finish.report} if self._choice_count > 1 else {}
        return {"logprobs": None, "finish_reason": finish.reason, **own_report}

    def _totals(self, finishes: list[Finish]) -> Json:
        prompt = sum(finish.prompt_tokens for finish in finishes if finish.choice % self.request.n == 0)
        completion = sum(finish.completion_tokens for finish in finishes)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.report["reasoning_tokens"] for each in finishes)
            },
        }
        return {"usage": usage, "thinkcap": min(finishes, key=lambda finish: finish.choice).report}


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
            tools=[chat_form.tool(*msgspec.structs.astuple(tool.function)) for tool in fields.tools],
            tool_choice=self.plain_body.get("tool_choice"),
            parallel_tool_calls=fields.parallel_tool_calls,
            template_options=fields.chat_template_kwargs,
        )

    def _openings(self) -> list[tuple[int, Json]]:
        return [(choice, self._delta({"role": "assistant", "content": ""})) for choice in range(self._choice_count)]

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
        for name in self.request.prompt_fields:
            raise refusal(name, "does not apply to a raw prompt here; send token ids for exact control")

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
