"""The states of the parser that reads a response, and what it says about each token.

    BEFORE --text--> PREAMBLE
       |                |
       +-----start------+--> THINKING ------------------end------------------> AFTER --text--> ANSWER
                                |  ^------------------start-------------------'  ^
                                +--cut--> ENDING_CHARACTER > MESSAGE > CLOSING > CLOSE_TAIL

A tool call leads to ANSWER from anywhere. If it began in a thought and the thought goes on, it leads back to THINKING.
"""

from enum import Enum, IntEnum, auto
from typing import Literal, NamedTuple

from thinkcap.core.alphabet import QUOTING, Ending


class Phase(IntEnum):
    BEFORE = auto()  # Nothing visible yet, and the answer has not been announced.
    PREAMBLE = auto()  # Visible text, after which a block may still open.
    THINKING = auto()
    ENDING_CHARACTER = auto()  # A cut is due as soon as the open character is whole.
    MESSAGE = auto()  # The wrap-up message is being forced.
    CLOSING = auto()  # The close is being forced, up to its end marker.
    CLOSE_TAIL = auto()  # The rest of the close is being forced.
    AFTER = auto()  # Closed, and nothing visible yet.
    ANSWER = auto()


CUTTING = (Phase.ENDING_CHARACTER, Phase.MESSAGE, Phase.CLOSING)
IN_BLOCK = (Phase.THINKING, *CUTTING)


class Call(IntEnum):
    """Where a response stands in its tool calls."""

    NONE = auto()
    IN_THOUGHT = auto()
    ENDED_IN_THOUGHT = auto()  # The next word would make it a draft.
    IN_ANSWER = auto()  # This lasts: only a parser of the arguments could tell the call's end from a quoted tag.


class Header(IntEnum):
    """Where a response stands in a channel format's header."""

    NONE = auto()
    CHANNEL = auto()  # The channel's name comes next.
    IN_NAME = auto()  # Of a channel, a role or a marked content type.
    AFTER_ROLE = auto()  # The address so far is a role's, but may go on to be a tool's.
    FIELDS = auto()
    IN_WORD = auto()  # A loose word: a content type, or the text's first word if the header's end was left out.
    AFTER_WORD = auto()


class ParseState(NamedTuple):
    """All that the rule remembers, counters aside. A model has finitely many."""

    phase: Phase
    calls_allowed: bool  # A tool-call opener may begin a call. Otherwise it is text.
    tool_close: bool  # A forced close stops where a tool call can still follow it.
    close_forced: bool = False
    call_pending: bool = False  # A call came inside a thought, and may yet prove a draft.
    call: Call = Call.NONE
    header: Header = Header.NONE
    thought_channel: bool = False  # The header has named the thought's channel.
    partial: str = ""  # The start of a pattern that the next token may continue. It has not been shown yet.
    quoting: bool = False  # The answer's text so far ends in a space or a quote, so a marker here is only text.

    # These matter only inside a block.
    blank_is_free: bool = False  # The format's own whitespace follows the start marker.
    start_is_free: bool = False  # A model may write the start marker although its template already has.
    ending: Ending = Ending.OTHER
    lead: str = ""  # How much of the close's leading whitespace is already written.
    owed: int = 0  # Bytes that the last character lacks.
    splits_characters: bool = False

    @property
    def in_thought_call(self) -> bool:
        return self.call is Call.IN_THOUGHT or self.call is Call.ENDED_IN_THOUGHT

    @property
    def in_answer_call(self) -> bool:
        return self.call is Call.IN_ANSWER

    def enter(self, phase: Phase) -> "ParseState":
        """Keep only what outlasts a phase. More thought makes a pending call a draft."""
        call_pending = self.call_pending and phase is not Phase.THINKING
        return ParseState(phase, self.calls_allowed, self.tool_close, self.close_forced, call_pending)

    def cut(self, phase: Phase) -> "ParseState":
        """A step of the cut. It forgets what only decides when to cut, which keeps the table small."""
        return self._replace(phase=phase, start_is_free=False, ending=Ending.OTHER, splits_characters=False)

    def open_block(self) -> "ParseState":
        return self.enter(Phase.THINKING)._replace(blank_is_free=True, start_is_free=True)

    def quotes(self, text: str) -> bool:
        """Whether a marker is only text, if it comes after this much more of the answer."""
        return bare.endswith(QUOTING) if (bare := text.rstrip("*")) else self.quoting

    def begin_call(self) -> "ParseState":
        """A call outside a thought. It too makes a pending call a draft."""
        return self.enter(Phase.ANSWER)._replace(call=Call.IN_ANSWER, call_pending=False)


class Charge(NamedTuple):
    """What a token does to the budget.

    Some tokens are held, because a later one decides their cost. Whitespace and half a marker are charged, and
    refunded if the block ends there. A call inside a thought is not charged, until it proves a draft.
    """

    cost: int = 0
    holds: int = 0  # This token joins the held ones.
    keeps_held: int = 0  # Otherwise the earlier ones are settled.
    held_cost: int = 0  # For each of the earlier ones: 1 charges it, and -1 refunds it.


FREE = Charge()


class Kind(Enum):
    THOUGHT = auto()
    ANSWER = auto()
    CALL = auto()  # Answer text, from a tool call's start on.
    UNDECIDED = auto()
    HEADER = auto()  # It is shown only if its message turns out to be a call, whose reader needs it.
    HEADER_END = auto()
    BLOCK_END = auto()


class Span(NamedTuple):
    kind: Kind
    text: str = ""
    decides: bool = False  # The undecided text before it is of the same kind.


class Reading(NamedTuple):
    parse_state: ParseState
    spans: tuple[Span, ...] = ()
    rest: str = ""  # Text that is still to be read, from the new state.
    charge: Charge = FREE
    closed_by: Literal["model", "tool_call", "eos", "cut"] | None = None
