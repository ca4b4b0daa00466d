"""What a token does: the half of the rule that follows the model.

    BEFORE --text--> PREAMBLE
       |                |
       +-----start------+--> THINKING ------------------end------------------> AFTER --text--> ANSWER
                                |  ^------------------start-------------------'  ^
                                +--cut--> FINISHING > WRAPPING > CLOSING > TRAILING (close_forced)

A tool-call opener leads straight to ANSWER. `steering` makes the cut. Both are slow and plain, because
`table` runs them once for each model and keeps the results.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple

from thinkcap.core.alphabet import WHITESPACE, Ending, TokenClass, has_added_token, is_blank
from thinkcap.core.patterns import Patterns, find, unfinished


class Phase(Enum):
    BEFORE = auto()  # Nothing visible yet, and the answer has not been announced.
    PREAMBLE = auto()  # Visible text, after which a block may still open.
    THINKING = auto()
    FINISHING = auto()  # A cut is due as soon as the open character is whole.
    WRAPPING = auto()  # The wrap-up message is being forced.
    CLOSING = auto()  # The close is being forced, up to its end marker.
    TRAILING = auto()  # The rest of the close is being forced.
    AFTER = auto()  # Closed, and nothing visible yet.
    ANSWER = auto()


CUTTING = frozenset({Phase.FINISHING, Phase.WRAPPING, Phase.CLOSING})
IN_BLOCK = CUTTING | {Phase.THINKING}


class ParseState(NamedTuple):
    """All that the rule remembers, counters aside. A model has finitely many."""

    phase: Phase
    tools: bool
    close_forced: bool = False  # A close was forced.
    partial: str = ""  # The start of a pattern that the next token may continue.
    just_opened: bool = False
    ending: Ending = Ending.OTHER
    lead: str = ""  # How much of the close's leading whitespace is already written.
    owed: int = 0  # Bytes that the last character lacks.
    splits_characters: bool = False

    def enter(self, phase: Phase) -> "ParseState":
        return ParseState(phase, self.tools, self.close_forced)


class Charge(NamedTuple):
    """A token that may turn out to belong to the close is charged but held, and refunded if it does."""

    cost: int = 0
    holds: int = 0
    keeps_held: int = 0
    held_cost: int = 0


class Reading(NamedTuple):
    parse_state: ParseState
    charge: Charge = Charge()
    closed_by: Literal["model", "tool_call", "eos", "cut"] | None = None
    thought: str = ""
    answer: str = ""


def read(patterns: Patterns, place: ParseState, token: TokenClass) -> Reading:
    if token.eos and token.text != patterns.end:
        return flush(place)
    if place.phase in IN_BLOCK:
        return _read_thought(patterns, place, token)
    if place.phase is Phase.TRAILING:
        return _read_tail(patterns, place, token)
    if place.phase is Phase.PREAMBLE:
        return _read_preamble(patterns, place, token)
    if place.phase is Phase.ANSWER:
        partial = unfinished(place.partial + token.text, _forbidden(patterns, place))
        return Reading(place._replace(partial=partial), answer=token.text)
    return _read_gap(patterns, place, token)


def flush(place: ParseState) -> Reading:
    """The response ends here, so what looked like the start of a marker was only text."""
    ended = place.enter(Phase.ANSWER)
    if place.phase in IN_BLOCK:
        return Reading(ended, thought=place.partial)
    if place.phase in (Phase.ANSWER, Phase.TRAILING) or has_added_token(place.partial):
        return Reading(ended)
    return Reading(ended, answer=place.partial)


def _read_rest(patterns: Patterns, place: ParseState, token: TokenClass, rest: str) -> Reading:
    """Read what is left of a token in which a marker ended."""
    if not rest:
        return Reading(place)
    return read(patterns, place, token._replace(text=rest, visible=token.visible and not is_blank(rest), eos=False))


def _read_thought(patterns: Patterns, place: ParseState, token: TokenClass) -> Reading:
    text = place.partial + token.text
    at, marker = find(text, patterns.exits)
    if marker:
        return _leave_block(patterns, place, token, at, marker)

    partial = unfinished(text, patterns.exits)
    thought = text[: len(text) - len(partial)]
    free_blank = place.just_opened and is_blank(text)
    owed = token.still_owed(place.owed)
    ending = token.ending
    if ending is Ending.POINT:
        ending = Ending.OTHER if place.ending is Ending.DIGIT else Ending.BREAK
    after = place._replace(
        partial=partial,
        just_opened=False,
        ending=Ending.OTHER if free_blank else ending,
        lead=unfinished(place.lead + token.text, [patterns.lead]),
        owed=owed,
        splits_characters=place.splits_characters or owed > 0,
    )
    return Reading(after, Charge() if free_blank else _charge(place, token, partial), thought=thought)


def _charge(place: ParseState, token: TokenClass, partial: str) -> Charge:
    if place.partial and partial == place.partial + token.text:
        keeps_held = True  # It carries on a marker.
    elif len(partial) <= len(token.text) and is_blank(token.text.removesuffix(partial)):
        keeps_held = bool(partial) and not place.partial  # It begins one, perhaps after a held blank.
    else:
        return Charge(cost=1)
    cost = int(place.phase is not Phase.CLOSING)
    return Charge(cost, holds=cost, keeps_held=int(keeps_held))


def _leave_block(patterns: Patterns, place: ParseState, token: TokenClass, at: int, marker: str) -> Reading:
    text = place.partial + token.text
    thought, rest = text[:at], text[at + len(marker) :]
    charge = Charge(cost=int(not is_blank(thought[len(place.partial) :])), held_cost=-int(is_blank(thought)))
    forced = place.phase in CUTTING or token.replaces_eos
    outside = place._replace(close_forced=forced and not patterns.ids_only)
    if marker != patterns.end:
        return Reading(outside.enter(Phase.ANSWER), charge, "tool_call", thought, marker + rest)
    phase = Phase.TRAILING if forced and patterns.tail[place.tools] else _phase_after_end(patterns)
    return _read_rest(patterns, outside.enter(phase), token, rest)._replace(
        charge=charge, closed_by="eos" if token.replaces_eos else "cut" if forced else "model", thought=thought
    )


def _phase_after_end(patterns: Patterns) -> Phase:
    return Phase.BEFORE if patterns.answer_header else Phase.AFTER


def _read_tail(patterns: Patterns, place: ParseState, token: TokenClass) -> Reading:
    text, tail = place.partial + token.text, patterns.tail[place.tools]
    if text != tail and tail.startswith(text):
        return Reading(place._replace(partial=text))
    return _read_rest(patterns, place.enter(_phase_after_end(patterns)), token, text)


def _read_gap(patterns: Patterns, place: ParseState, token: TokenClass) -> Reading:
    """Between the markers and the answer, whitespace and the format's own headers show nothing."""
    text = (place.partial + token.text).lstrip(WHITESPACE)
    expected = {
        patterns.new_message: place.enter(place.phase),
        patterns.answer_header: place.enter(Phase.AFTER),
        patterns.end: place.enter(_phase_after_end(patterns)),
        patterns.start: _opened(place),
    }
    for pattern, after in expected.items():
        if pattern and text.startswith(pattern):
            return _read_rest(patterns, after, token, text[len(pattern) :])
    if not text.startswith(patterns.tool_openers):
        if any(p.startswith(text) for p in (*expected, *patterns.tool_openers, *_forbidden(patterns, place))):
            return Reading(place._replace(partial=text))
        if not token.visible and not flush(place).answer:
            restart = unfinished(text, expected)
            return Reading(place._replace(partial=restart))
    phase = Phase.PREAMBLE if place.phase is Phase.BEFORE else Phase.ANSWER
    return _read_rest(patterns, place.enter(phase), token, text)


def _read_preamble(patterns: Patterns, place: ParseState, token: TokenClass) -> Reading:
    text = place.partial + token.text
    openers = (patterns.start, *patterns.tool_openers)
    at, marker = find(text, openers)
    if marker == patterns.start:
        return _read_rest(patterns, _opened(place), token, text[at + len(marker) :])._replace(answer=text[:at])
    if marker:
        return Reading(place.enter(Phase.ANSWER), answer=text)
    partial = unfinished(text, (*openers, *_forbidden(patterns, place)))
    return Reading(place._replace(partial=partial), answer=text[: len(text) - len(partial)])


def _opened(place: ParseState) -> ParseState:
    return place.enter(Phase.THINKING)._replace(just_opened=True)


def _forbidden(patterns: Patterns, place: ParseState) -> tuple[str, ...]:
    return patterns.forbidden[place.tools] if place.close_forced else ()
