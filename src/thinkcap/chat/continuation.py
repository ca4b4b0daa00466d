"""The messages with which a chat route goes on from a turn that has begun."""

from dataclasses import dataclass, field

from thinkcap.chat.form import with_ending
from thinkcap.chat.request import Json
from thinkcap.core import Markers

_THINK_ON = "These are your own thoughts so far. Go on thinking from where they stop, and then reply."
_REPLY_NOW = (
    "These are your own thoughts, and your time to think is up. Use them to reply now, without mentioning them."
)
_WRITE_THE_REST = "Your reply was cut off. Write only the rest of it, from the very next character."


@dataclass(frozen=True)
class Prefill:
    """One way in which servers take the start of an assistant's turn, whose thought is closed."""

    markers: Markers
    fields: Json  # For the request.
    marks: Json = field(default_factory=dict)  # For the message.
    start: str | None = None  # With this before it, the thought goes in the content, as SGLang needs.

    def message(self, thought: str, answer: str) -> Json:
        if self.start is not None:
            return {"role": "assistant", "content": self.start + thought.strip() + self.markers.close + answer}
        # Some servers write the bare markers, after which models make up a turn. Templates trim what they do not need.
        lead, _, tail = self.markers.close.partition(self.markers.end)
        thought = lead + thought.strip() + lead
        # Many take a message with no content for a thought that is still open.
        content = answer or (tail if tail.isspace() else "\n")
        return {
            "role": "assistant",
            "reasoning_content": thought,
            "reasoning": thought,
            "content": content,
            **self.marks,
        }


def split_prefill(messages: list[Json]) -> tuple[list[Json], str, str]:
    """A fitted history, and the thought and the answer with which the client has begun the turn itself."""
    *earlier, last = messages
    if earlier and last["role"] == "assistant" and isinstance(last["content"], str) and not last.get("tool_calls"):
        return earlier, last.get("reasoning_content", ""), last["content"]
    return messages, "", ""


def with_notes(messages: list[Json], thought: str, answer: str, thinks: bool) -> list[Json]:
    """Everything is added at the end, so the server finds the rest in its cache."""
    if thought:
        notes = f"<notes>\n{thought}\n</notes>\n{_THINK_ON if thinks else _REPLY_NOW}"
        *earlier, last = messages
        # Some templates refuse two user's turns in a row.
        is_users = last["role"] == "user"
        messages = [*earlier, with_ending(last, notes)] if is_users else [*messages, {"role": "user", "content": notes}]
    rest = [{"role": "assistant", "content": answer}, {"role": "user", "content": _WRITE_THE_REST}]
    return messages + rest if answer else messages
