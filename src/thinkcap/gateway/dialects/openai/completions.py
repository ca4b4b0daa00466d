"""OpenAI's Completions."""

from collections import Counter
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from thinkcap.chat.events import Choice
from thinkcap.chat.request import Json
from thinkcap.core import Token, refusal
from thinkcap.gateway.dialects.base import split_fields, sse
from thinkcap.gateway.dialects.openai.reply import OpenAIDialect
from thinkcap.gateway.dialects.openai.request import CommonFields, read_common
from thinkcap.gateway.dialects.thinking_fields import take_thinking

_Ids = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]


class _CompletionFields(CommonFields, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]


class Completions(OpenAIDialect):
    id_prefix, _objects = "cmpl-", ("text_completion", "text_completion")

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
        self._start(read_common(fields, rest, thinking=thinking, prompts=prompts), fields)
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
        return {"text": choice.content, **self._reasoning(choice.reasoning or None)}
