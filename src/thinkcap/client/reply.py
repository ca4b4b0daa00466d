"""What a Client returns."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from thinkcap.chat import events, form
from thinkcap.chat.request import Json
from thinkcap.core import Response, ToolCallError


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply(Response):
    """`prompt_ids` is empty where the upstream takes only text, and `tokens` too where the request was delegated."""

    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    parsed: Any = None  # The answer under a `schema`: an instance of its class, or else plain JSON values.

    @property
    def message(self) -> Json:
        """The assistant's turn, to append to the messages of the next request."""
        thought = {"reasoning_content": self.reasoning} if self.reasoning else {}
        messages: list[Json] = [{"role": "assistant", "content": self.content, **thought}]
        for call in self.tool_calls:
            form.add_call(messages, call.id, call.name, msgspec.json.encode(call.arguments).decode())
        return messages[0]


async def collect_reply(run: Callable[[events.Emit], Awaitable[None]]) -> Reply:
    collected: list[events.Event] = []

    async def collect(more: list[events.Event]) -> None:
        collected.extend(more)

    await run(collect)
    return reply_from(collected)


def reply_from(all_events: Sequence[events.Event]) -> Reply:
    *_, begin = (event for event in all_events if isinstance(event, events.Begin))
    [choice] = events.add_up(all_events)
    finish = choice.finish
    return Reply(
        choice.reasoning,
        choice.content,
        finish.reason,
        finish.report,
        prompt_ids=begin.prompt_ids(0),
        tokens=finish.tokens,
        tool_calls=[call for each in choice.tool_calls if (call := _tool_call(each, finish))],
        prompt_tokens=finish.prompt_tokens,
        completion_tokens=finish.completion_tokens,
    )


def _tool_call(call: events.ToolCallDelta, finish: events.Finish) -> ToolCall | None:
    """None for one that `max_tokens` cut short."""
    try:
        return ToolCall(call.id or "", call.name or "", msgspec.json.decode(call.arguments or "{}", type=dict))
    except msgspec.DecodeError:
        if finish.reason == "length":
            return None
        raise ToolCallError(f"the arguments of {call.name} are not a JSON object: {call.arguments!r:.500}") from None
