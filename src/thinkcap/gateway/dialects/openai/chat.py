"""OpenAI's Chat Completions."""

from collections import defaultdict

from thinkcap.chat.events import Choice, Event, Finish, ToolCallDelta
from thinkcap.chat.request import Json
from thinkcap.core import Token
from thinkcap.gateway.dialects.base import sse
from thinkcap.gateway.dialects.custom_tools import input_in
from thinkcap.gateway.dialects.openai.chat_request import read_request
from thinkcap.gateway.dialects.openai.reply import OpenAIDialect
from thinkcap.gateway.dialects.thinking_fields import take_thinking
from thinkcap.gateway.dialects.whole_calls import HeldCalls


class Chat(OpenAIDialect):
    id_prefix, _objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Json) -> None:
        thinking, self.plain_body = take_thinking(body)
        request, fields, self._custom_names = read_request(thinking, self.plain_body)
        self._start(request, fields)
        self._held: dict[int, HeldCalls] = defaultdict(HeldCalls)  # Each choice's calls to custom tools.

    def stream(self, event: Event) -> bytes:
        if isinstance(event, ToolCallDelta):
            if event.name in self._custom_names or event in self._held[event.choice]:
                self._held[event.choice].add(event)
                return b""
            return self._call_chunk(event)
        if isinstance(event, Finish):
            return b"".join(map(self._call_chunk, self._held[event.choice].whole())) + super().stream(event)
        return super().stream(event)

    def _call_chunk(self, call: ToolCallDelta) -> bytes:
        return self._chunk(call.choice, self._delta({"tool_calls": [{"index": call.index, **self._call(call)}]}))

    def _call(self, call: ToolCallDelta) -> Json:
        if call.name is None:
            return {"function": {"arguments": call.arguments}}
        if call.name in self._custom_names:
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": input_in(call.arguments)}}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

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
        message = {"role": "assistant", "content": choice.content, **self._reasoning(choice.reasoning or None)}
        if choice.tool_calls:
            message |= {"content": choice.content or None, "tool_calls": [*map(self._call, choice.tool_calls)]}
        return {"message": message}
