"""How one server spells a call to its chat route."""

from dataclasses import dataclass, field

from thinkcap.chat.continuation import Prefill, split_prefill, with_notes
from thinkcap.chat.generation import ChatRequest
from thinkcap.chat.request import Json
from thinkcap.upstreams.servers.chat_stream import THOUGHT_NAMES


@dataclass
class Spelling:
    """The defaults are what is assumed until a probe shows otherwise."""

    on: Json = field(default_factory=dict)  # The fields that turn thinking on, if any are needed.
    off: Json | None = None
    prefill: Prefill | None = None
    limit_name: str = "max_tokens"
    asks_for_usage: bool = True
    refused_names: frozenset[str] = frozenset()  # For an earlier turn's thought. Some hosts take only their own.

    def keep_only(self, thought_name: str | None) -> None:
        self.refused_names = frozenset(THOUGHT_NAMES) - {thought_name}

    def stream(self, max_tokens: int | None) -> Json:
        usage = {"stream_options": {"include_usage": True}} if self.asks_for_usage else {}
        return {"stream": True, **usage} | ({self.limit_name: max_tokens} if max_tokens else {})

    def turn(self, messages: list[Json], call: ChatRequest) -> Json:
        """The messages with the turn so far, and the fields that say how to go on from it."""
        messages, thought, answer = split_prefill(messages) if call.goes_on else (messages, "", "")
        thought, answer = thought + call.thought, answer + call.answer
        if self.refused_names:
            messages = [{name: each[name] for name in each if name not in self.refused_names} for each in messages]
        if call.prefills and self.prefill:
            return {"messages": [*messages, self.prefill.message(thought, answer)]} | self.on | self.prefill.fields
        return {"messages": with_notes(messages, thought, answer, call.thinks)} | (
            {} if call.thinks else self.off or {}
        )
