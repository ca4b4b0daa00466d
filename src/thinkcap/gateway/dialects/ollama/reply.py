"""Ollama's /api/chat and /api/generate. They stream one JSON object to a line."""

import re
import time
from abc import abstractmethod
from datetime import datetime, timezone

import msgspec

from thinkcap.chat.events import Begin, Choice, Content, Event, Finish, Reasoning, Sampled, ToolCallDelta
from thinkcap.chat.form import read_as
from thinkcap.chat.request import Json
from thinkcap.core import Token
from thinkcap.gateway.dialects.base import Dialect, own_fields
from thinkcap.gateway.dialects.ollama import request as ollama_request
from thinkcap.gateway.dialects.ollama.request import ChatFields, Fields, GenerateFields
from thinkcap.gateway.dialects.openai.logprobs import LogprobsWriter
from thinkcap.gateway.dialects.thinking_fields import take_thinking
from thinkcap.gateway.dialects.whole_calls import HeldCalls, parsed_arguments
from thinkcap.gateway.errors import HttpError

_NO_TIME = re.compile(r"0+(?:\.0*)?[a-zµ]*")  # As a number, or as a duration of Go's.


class OllamaDialect(Dialect):
    """`request` suits any server. `gateway.routes.ollama` fits it to Ollama itself."""

    id_prefix = "ollama-"
    content_type = "application/x-ndjson"
    only_loads: bool  # With nothing to answer, Ollama loads or unloads the model.
    eos_token_ids: frozenset[int] = frozenset()

    def __init__(self, body: Json) -> None:
        self._arrived = time.monotonic()
        body = _folded(body)
        thinking, rest = take_thinking(body)
        self.body = _folded(rest)
        if isinstance(body.get("think"), bool | str):
            self.body["think"] = body["think"]  # It is Ollama's own field.
        self._fields = read_as(self.body, Fields)
        self.request = ollama_request.read_common(thinking, self._fields, **self._read())
        self.passed_to_ollama = ollama_request.passed_to_ollama(self._fields, self.body)
        self._model = self._fields.model
        self._calls = HeldCalls()
        self._unsent: list[Token] = []  # They go with the next line.

    def stream(self, event: Event) -> bytes:
        if isinstance(event, Begin):
            self._start(event)
        elif isinstance(event, Sampled):
            self._unsent.append(event.token)
        elif isinstance(event, ToolCallDelta):
            self._calls.add(event)
        elif isinstance(event, Reasoning):
            return self._line(self._said(thought=event.text))
        elif isinstance(event, Content):
            return self._line(self._said(event.text))
        else:
            calls = _calls_json(self._calls.whole(), event)
            before = self._line(self._said(calls=calls)) if calls else b""
            return before + self._line(self._said() | self._ending(event))
        return b""

    def keep_alive(self) -> bytes:
        return self._line(self._said())

    def whole(self, begin: Begin, choices: list[Choice]) -> Json:
        [choice] = choices
        self._start(begin)
        self._unsent = choice.finish.tokens
        said = self._said(choice.content, choice.reasoning, _calls_json(choice.tool_calls, choice.finish))
        return self._object(said | self._ending(choice.finish))

    def loaded(self) -> Json:
        """The reply to `only_loads`, from a server that keeps its models loaded."""
        unloads = _NO_TIME.fullmatch(str(self._fields.keep_alive))
        return self._object(self._said() | {"done": True, "done_reason": "unload" if unloads else "load"})

    @staticmethod
    def error(error: HttpError) -> Json:
        return {"error": str(error)}

    def stream_error(self, error: HttpError) -> bytes:
        return msgspec.json.encode(self.error(error)) + b"\n"

    @abstractmethod
    def _read(self) -> Json:
        """The route's own part of the request."""

    @abstractmethod
    def _said(self, text: str = "", thought: str = "", calls: list[Json] | None = None) -> Json: ...

    def _start(self, begin: Begin) -> None:
        self._model = self._model or begin.model
        self._writer = LogprobsWriter(begin.vocabulary, self.request.logprobs or 0)

    def _without_eos(self, tokens: list[Token]) -> list[Token]:
        """Ollama lists the EOS token nowhere in a reply."""
        return [token for token in tokens if token.id not in self.eos_token_ids]

    def _object(self, fields: Json) -> Json:
        tokens, self._unsent = self._without_eos(self._unsent), []
        scores = {"logprobs": self._writer.scored(tokens)} if tokens and self.request.wants_tokens else {}
        return (
            {"model": self._model, "created_at": timestamp(time.time()), "id": self.id, "done": False} | fields | scores
        )

    def _line(self, fields: Json) -> bytes:
        return msgspec.json.encode(self._object(fields)) + b"\n"

    def _ending(self, finish: Finish) -> Json:
        now = time.monotonic()
        first_token = self.first_token_at or now
        cached = {} if finish.cached_tokens is None else {"prompt_eval_cached_count": finish.cached_tokens}
        return {
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",
            "total_duration": _nanoseconds(now - self._arrived),
            "load_duration": 0,
            "prompt_eval_count": finish.prompt_tokens,
            **cached,
            "prompt_eval_duration": _nanoseconds(first_token - self._arrived),
            "eval_count": finish.completion_tokens,
            "eval_duration": _nanoseconds(now - first_token),
            **own_fields(finish),
        }


class OllamaChat(OllamaDialect):
    def _read(self) -> Json:
        fields = read_as(self.body, ChatFields)
        self.only_loads = not fields.messages
        return ollama_request.chat_part(fields)

    def _said(self, text: str = "", thought: str = "", calls: list[Json] | None = None) -> Json:
        optional = {name: value for name, value in (("thinking", thought), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **optional}}


class OllamaGenerate(OllamaDialect):
    context: list[int] | None = None  # The prompt's ids, if the reply is to give them back with its own.

    def _read(self) -> Json:
        fields = read_as(self.body, GenerateFields)
        self.only_loads = not fields.prompt
        return ollama_request.generate_part(fields)

    def _said(self, text: str = "", thought: str = "", calls: list[Json] | None = None) -> Json:
        return {"response": text} | ({"thinking": thought} if thought else {})

    def _ending(self, finish: Finish) -> Json:
        ending = super()._ending(finish)
        if self.context is not None:
            ending["context"] = self.context + [token.id for token in self._without_eos(finish.tokens)]
        return ending


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def _folded(body: Json) -> Json:
    """Ollama reads a name in any case, so one that was not read here could slip past the budget."""
    return {name.casefold(): value for name, value in body.items()}


def _nanoseconds(seconds: float) -> int:
    """The result is never 0, since clients divide by it."""
    return max(int(seconds * 1e9), 1)


def _calls_json(calls: list[ToolCallDelta], finish: Finish) -> list[Json]:
    return [
        {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}
        for call in calls
        if (arguments := parsed_arguments(call.arguments, finish)) is not None
    ]
