"""OpenAI's Chat Completions."""

from typing import Annotated, Literal

from msgspec import Meta

from thinkcap.core import Token
from thinkcap.gateway.dialects.base import split_fields, sse
from thinkcap.gateway.dialects.openai import OpenAIDialect, call_json, reasoning_fields
from thinkcap.gateway.dialects.openai_request import CommonFields, read_common
from thinkcap.gateway.spellings import take_thinking
from thinkcap.session import chat_form
from thinkcap.session.events import Choice
from thinkcap.session.request import Json


class _ChatFields(CommonFields, kw_only=True):
    messages: Annotated[list[chat_form.Message], Meta(min_length=1)]
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | chat_form.Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None


class Chat(OpenAIDialect):
    id_prefix, _objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Json) -> None:
        thinking, self.plain_body = take_thinking(body)
        fields, rest = split_fields(self.plain_body, _ChatFields)
        request = read_common(
            fields,
            rest,
            thinking=thinking,
            messages=self.plain_body["messages"],
            tools=chat_form.read_tools(fields.tools or []),
            tool_choice=self.plain_body.get("tool_choice"),
            parallel_tool_calls=fields.parallel_tool_calls,
            template_options=fields.chat_template_kwargs or {},
        )
        self._start(request, fields)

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
        message = {"role": "assistant", "content": choice.content, **reasoning_fields(choice.reasoning or None)}
        if choice.tool_calls:
            message |= {"content": choice.content or None, "tool_calls": [*map(call_json, choice.tool_calls)]}
        return {"message": message}
