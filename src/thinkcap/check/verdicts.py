"""What replies show about a server. No I/O, and no tokenizer: thoughts are measured in characters."""

import re
from dataclasses import dataclass
from typing import Literal

from thinkcap.check.replies import ChatReply

TINY_BUDGET = 4
_LONGEST_CUT = 8 * TINY_BUDGET  # It is in characters, and English has about four to a token.
_SHORTEST_UNCUT = 12 * TINY_BUDGET
_EXCERPT = 48
# Servers hide the special token that begins a turn, which leaves the role on a line of its own.
TURN_START = re.compile(
    r"^(?:user|assistant|system|model)$|<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>", re.MULTILINE
)

FieldVerdict = Literal["honoured", "refused", "ignored", "unknown"]


@dataclass(frozen=True)
class Finding:
    verdict: Literal["kept", "broken", "unknown"]
    detail: str


def why_untestable(uncapped: ChatReply) -> str | None:
    """A cap shows only on a model that would have thought for longer."""
    if not uncapped.thought:
        return "the model showed no reasoning"
    return "the model's reasoning was too short" if len(uncapped.thought) < _SHORTEST_UNCUT else None


def judge_field(uncapped: ChatReply, capped: ChatReply | None) -> FieldVerdict:
    """`capped` was asked for the tiny budget, and is None if the server refused."""
    if capped is None:
        return "refused"
    if why_untestable(uncapped):
        return "unknown"
    # A server's wrap-up message lengthens a cut thought, but from there on it is no longer the uncapped one.
    wrapped_up = capped.answer and not capped.thought.startswith(uncapped.thought[: _LONGEST_CUT + 1])
    return "honoured" if len(capped.thought) <= _LONGEST_CUT or wrapped_up else "ignored"


def judge_room(uncapped: ChatReply, cramped: ChatReply | None, cuts: list[ChatReply]) -> Finding:
    """`cramped` had fewer tokens than `uncapped`, and a budget larger than that."""
    if cramped and not cramped.answer:
        return Finding("broken", "the thought used up max_tokens" if cramped.ran_out else "it ended with no answer")
    if any(not cut.answer and not cut.ran_out for cut in cuts):
        return Finding("broken", "a cut thought was followed by no answer")
    if cramped is None:
        return Finding("unknown", "the server refused a budget above max_tokens")
    if len(cramped.thought) >= len(uncapped.thought):
        return Finding("unknown", "the model finished its thought in time by itself")
    return Finding("kept", "the thought was cut in time for an answer")


def stop_string(uncapped: ChatReply) -> str:
    """Picks a word that the model will write again, early in its thought."""
    return max(uncapped.thought[:_LONGEST_CUT].split(), key=len)


def judge_stop(stop: str, stopped: ChatReply | None) -> Finding:
    if stopped is None:
        return Finding("unknown", "the server refused a stop string")
    if not stopped.answer and not stopped.ran_out and stop not in stopped.thought[: -len(stop)]:
        return Finding("broken", f"stop={stop!r} ended the reply inside the thought")
    if stop not in stopped.thought:
        return Finding("unknown", "the model did not repeat its thought")
    return Finding("kept", f"the thought went on past stop={stop!r}")


def judge_answers(cuts: list[ChatReply], fault: re.Pattern[str]) -> Finding:
    """The promise is broken if `fault` is found in any answer that followed a cut."""
    answers = [cut.answer for cut in cuts if cut.answer]
    if not answers:
        return Finding("unknown", "no answer followed a cut" if cuts else "no field cuts the thought")
    found = [match for answer in answers if (match := fault.search(answer))]
    if not found:
        return Finding("kept", f"none in {len(answers)} answers after a cut")
    excerpt = found[0].string[max(found[0].start() - _EXCERPT // 4, 0) :][:_EXCERPT]
    return Finding("broken", f"in {len(found)} of {len(answers)} answers after a cut: {excerpt!r}")
