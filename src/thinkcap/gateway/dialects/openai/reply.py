"""Writes the reply that OpenAI's Chat Completions and Completions share: chunks, choices, usage and errors."""

import time
from abc import abstractmethod
from collections import Counter, defaultdict
from typing import ClassVar, Literal

from thinkcap.chat.events import Begin, Choice, Content, Event, Finish, Reasoning, Sampled
from thinkcap.chat.request import Json, Request
from thinkcap.core import Token
from thinkcap.gateway.dialects.base import Dialect, own_fields, sse, thought_tokens
from thinkcap.gateway.dialects.openai.logprobs import LogprobsWriter
from thinkcap.gateway.dialects.openai.request import CommonFields
from thinkcap.gateway.errors import HttpError

ReasoningField = Literal["reasoning_content", "reasoning", "both"]

_MATCHED_STOP_NAMES = ("stop_reason", "matched_stop")  # vLLM's and SGLang's.
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class OpenAIDialect(Dialect):
    ends_stream = b"data: [DONE]\n\n"
    reasoning_field: ReasoningField = "both"
    _objects: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def _start(self, request: Request, fields: CommonFields) -> None:
        self.request = request
        self._sends_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self._choice_count = fields.n * max(len(self.request.prompts), 1)
        self._finishes: list[Finish] = []
        self._head: Json = {}
        self._tokens_by_id = fields.return_tokens_as_token_ids
        self._unsent: dict[int, list[Token]] = defaultdict(list)  # Each choice's tokens go with its next chunk.
        self._counts = Counter[int]()  # Each choice's tokens so far.

    def stream(self, event: Event) -> bytes:
        if isinstance(event, Begin):
            self._head = self._envelope(event, streamed=True)
            if self.request.running_usage:
                self._head["usage"] = _usage(event.prompt_tokens, 0)
            return b"".join(map(self._opening, range(self._choice_count)))
        if isinstance(event, Sampled):
            self._unsent[event.choice].append(event.token)
            return b""
        if isinstance(event, Reasoning):
            return self._chunk(event.choice, self._delta(self._reasoning(event.text)))
        if isinstance(event, Content):
            return self._chunk(event.choice, self._delta({"content": event.text}))
        assert isinstance(event, Finish), "only a chat has calls"
        self._finishes.append(event)
        choice = {"index": event.choice, **self._delta({}), **self._ending(event, self._unsent.pop(event.choice, []))}
        usage = {"usage": _usage(event.prompt_tokens, event.completion_tokens)} if self.request.running_usage else {}
        last = sse({**self._head, "choices": [choice], **self._own_fields(event), **usage})
        if self._sends_usage and len(self._finishes) == self._choice_count:
            return last + sse({**self._head, "choices": [], **self._totals(self._finishes)})
        return last

    def keep_alive(self) -> bytes:
        finished = {finish.choice for finish in self._finishes}
        return self._chunk(min(set(range(self._choice_count)) - finished, default=0), self._delta({}))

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

    @abstractmethod
    def _opening(self, choice: int) -> bytes: ...

    @abstractmethod
    def _with_prompt_ids(self, choices: list[Json]) -> Json:
        """The choices, with the prompt's ids where vLLM puts them if they are asked for."""

    @abstractmethod
    def _logprobs(self, choice: int, tokens: list[Token]) -> Json: ...

    @abstractmethod
    def _delta(self, delta: Json) -> Json: ...

    @abstractmethod
    def _body(self, choice: Choice) -> Json: ...

    def _reasoning(self, text: str | None) -> Json:
        """Clients disagree on the name, and some show the thought twice if it has both."""
        return {name: text for name in ("reasoning_content", "reasoning") if self.reasoning_field in (name, "both")}

    def _envelope(self, begin: Begin, streamed: bool) -> Json:
        self._begin = begin
        self._writer = LogprobsWriter(begin.vocabulary, self.request.logprobs or 0, self._tokens_by_id)
        return {"id": self.id, "object": self._objects[streamed], "created": int(time.time()), "model": begin.model}

    def _chunk(self, choice: int, fields: Json) -> bytes:
        head = self._head
        if self.request.running_usage:  # A chat route shows no tokens, so there a chunk counts as one until the end.
            prompts = self._begin.prompts
            self._counts[choice] += len(self._unsent[choice]) if prompts else 1
            prompt_tokens = prompts[choice // self.request.n].tokens if prompts else 0
            head = head | {"usage": _usage(prompt_tokens, self._counts[choice])}
        if self._unsent:
            fields |= self._token_fields(choice, self._unsent.pop(choice, []))
        return sse({**head, "choices": [{"index": choice, **fields, "finish_reason": None}]})

    def _token_fields(self, choice: int, tokens: list[Token]) -> Json:
        fields: Json = {"token_ids": [token.id for token in tokens]} if self.request.token_ids else {}
        return fields if self.request.logprobs is None else fields | {"logprobs": self._logprobs(choice, tokens)}

    def _own_fields(self, finish: Finish) -> Json:
        return own_fields(finish, positions=self.request.wants_tokens)

    def _ending(self, finish: Finish, tokens: list[Token]) -> Json:
        own_report = self._own_fields(finish) if self._choice_count > 1 else {}
        return {
            "logprobs": None,
            **self._token_fields(finish.choice, tokens),
            "finish_reason": finish.reason,
            **dict.fromkeys(_MATCHED_STOP_NAMES if finish.stop_sequence else (), finish.stop_sequence),
            **own_report,
        }

    def _totals(self, finishes: list[Finish]) -> Json:
        firsts = [finish for finish in finishes if finish.choice % self.request.n == 0 or not finish.shares_prompt]
        prompt = sum(finish.prompt_tokens for finish in firsts)
        completion = sum(finish.completion_tokens for finish in finishes)
        usage = _usage(prompt, completion)
        thought = {"reasoning_tokens": sum(map(thought_tokens, finishes))}
        usage |= {"completion_tokens_details": thought, **thought}  # SGLang has it beside the other counts.
        if cached := [finish.cached_tokens for finish in firsts if finish.cached_tokens is not None]:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(cached)}
        return {"usage": usage, **self._own_fields(min(finishes, key=lambda finish: finish.choice))}


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
