"""A session's states.

`Status` says what the session expects of its caller:

    READY --next_call--> RECEIVING --receive--> READY or DONE
    READY --next_call--> SIDE_CALL --receive or end_call--> READY
    RECEIVING --resume--> READY, or under a grammar INTERRUPTED --next_call--> RECEIVING

`Stage` says how the tokens of a call are judged, and `NEXT_STAGES` lists every change of it.
"""

from enum import Enum, auto


class Status(Enum):
    READY = auto()  # No call is wanted any more; ask for the next.
    RECEIVING = auto()
    SIDE_CALL = auto()
    INTERRUPTED = auto()  # The same call is to be made again.
    DONE = auto()


class Stage(Enum):
    STEER = auto()  # Keep what the rule permits.
    RETRY = auto()  # The model tried a forbidden token; a short call bans them all.
    AWAIT_TOOL_CALL = auto()  # The request demands a call, which is opened once the thought is over.
    OPEN_TOOL_CALL = auto()  # The model would answer instead, so the call is opened now.
    CONSTRAINED = auto()  # The answer is written under the request's schema, and every token is kept as its text.
    GUIDED_TOOL_CALL = auto()  # A tool call's arguments are written under its schema, and go straight to the answer.


NEXT_STAGES = {
    Stage.STEER: {Stage.RETRY, Stage.CONSTRAINED, Stage.GUIDED_TOOL_CALL},
    Stage.RETRY: {Stage.STEER, Stage.CONSTRAINED, Stage.GUIDED_TOOL_CALL},
    Stage.AWAIT_TOOL_CALL: {Stage.OPEN_TOOL_CALL, Stage.STEER},
    Stage.OPEN_TOOL_CALL: {Stage.STEER},
    Stage.CONSTRAINED: set(),
    Stage.GUIDED_TOOL_CALL: {Stage.STEER},
}
UNSTEERED = (Stage.CONSTRAINED, Stage.GUIDED_TOOL_CALL)  # A grammar has the say, and the rule has none.
