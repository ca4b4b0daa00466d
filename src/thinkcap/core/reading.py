"""What a token does: the half of the rule that follows the model. `steering` is the other half.

Both are slow and plain, because `table` runs them once for each model and keeps the results.
"""

from thinkcap.core.alphabet import WHITESPACE, Ending, TokenClass, has_added_token, is_blank
from thinkcap.core.channels import begin_header, flush_header, read_header
from thinkcap.core.parse_state import (
    CUTTING,
    FREE,
    IN_BLOCK,
    Call,
    Charge,
    Header,
    Kind,
    ParseState,
    Phase,
    Reading,
    Span,
)
from thinkcap.core.patterns import Patterns, find, unfinished

_GAPS = (Phase.BEFORE, Phase.AFTER)
_BLOCK_END, _WAS_A_DRAFT = Span(Kind.BLOCK_END), Span(Kind.THOUGHT, decides=True)


def read(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    if token.eos and token.text != patterns.end:
        return flush(state)
    reading = _read_text(patterns, state, token)
    if not state.call_pending:
        return reading
    after = reading.parse_state
    if after.call_pending:
        return reading._replace(charge=Charge(holds=int(after.in_thought_call), keeps_held=1))
    return reading._replace(charge=reading.charge._replace(keeps_held=0, held_cost=1))  # The draft is charged now.


def flush(state: ParseState) -> Reading:
    """The response ends here, so a pending call is real, and what looked like the start of a marker was only text."""
    ended = state.enter(Phase.ANSWER)._replace(call_pending=False)
    if state.header is not Header.NONE:
        return Reading(ended, (flush_header(state),))
    if state.phase in IN_BLOCK:
        return Reading(ended, (Span(Kind.THOUGHT, state.partial),))
    is_markup = state.phase is Phase.CLOSE_TAIL or (state.phase in _GAPS and has_added_token(state.partial))
    text = Span(Kind.UNDECIDED if state.in_thought_call else Kind.ANSWER, "" if is_markup else state.partial)
    if state.call_pending:
        return Reading(ended, (text, Span(Kind.CALL, decides=True)), closed_by="tool_call")
    return Reading(ended, (text,))


def _read_text(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    """A marker can end inside a token, and the rest of the token is then read from the state after the marker."""
    first = _read_in_phase(patterns, state, token)
    if state.call_pending and not first.parse_state.call_pending:
        first = first._replace(spans=(*first.spans, _WAS_A_DRAFT))
    if not first.rest:
        return first
    rest = token._replace(text=first.rest, visible=token.visible and not is_blank(first.rest), eos=False)
    then = _read_text(patterns, first.parse_state, rest)
    charge = first.charge
    if not (charge.cost or charge.holds):  # A token is counted once.
        charge = then.charge._replace(keeps_held=0, held_cost=charge.held_cost)
    return Reading(then.parse_state, first.spans + then.spans, "", charge, first.closed_by or then.closed_by)


def _read_in_phase(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    if state.phase in IN_BLOCK:
        return _read_thought(patterns, state, token)
    if state.phase is Phase.CLOSE_TAIL:
        return _read_close_tail(patterns, state, token)
    if patterns.channels and state.header is not Header.NONE:
        return read_header(patterns.channels, state, token)
    if state.phase in _GAPS:
        return _read_gap(patterns, state, token)
    if state.call is Call.IN_THOUGHT:
        return _read_call_in_thought(patterns, state, token)
    if state.call is Call.ENDED_IN_THOUGHT:
        return _read_after_call(patterns, state, token)
    if state.call is Call.IN_ANSWER:
        return Reading(state, (Span(Kind.CALL, token.text),))
    return _read_answer(patterns, state, token)


def _read_thought(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    text = state.partial + token.text
    expected = [patterns.end] if _may_end(patterns, state, token) else []
    if expected and patterns.end in text:
        return _read_end_marker(patterns, state, token)
    if state.phase is Phase.THINKING and state.calls_allowed:
        if (at := patterns.find_call(text)) >= 0:
            return _begin_call_in_thought(state, text, at)
        expected += patterns.call_starts
    if state.phase is Phase.THINKING and state.start_is_free and not patterns.ids_only:
        if (bare := text.lstrip(WHITESPACE)).startswith(patterns.start):
            reopened = state.open_block()._replace(start_is_free=False)
            return Reading(reopened, (), bare.removeprefix(patterns.start), Charge(held_cost=-1))
        expected.append(patterns.start)

    partial = unfinished(text, expected)
    thought = text[: len(text) - len(partial)]
    is_free = state.blank_is_free and is_blank(text)
    # A line end after a call's opener is no place to cut.
    ending = Ending.OTHER if is_free or partial else token.ending
    if ending is Ending.POINT:
        ending = Ending.OTHER if state.ending is Ending.BEFORE_DOT else Ending.BREAK
    owed = token.still_owed(state.owed)
    after = state._replace(
        partial=partial,
        blank_is_free=False,
        start_is_free=state.start_is_free and is_blank(thought) and patterns.start.startswith(partial),
        ending=ending,
        lead=unfinished(state.lead + token.text, [patterns.lead]),
        owed=owed,
        splits_characters=state.splits_characters or owed > 0,
    )
    if state.phase in CUTTING:
        after = after.cut(state.phase)
    return Reading(after, (Span(Kind.THOUGHT, thought),), charge=FREE if is_free else _charge(state, token, partial))


def _may_end(patterns: Patterns, state: ParseState, token: TokenClass) -> bool:
    """Whether this token can begin the end marker, or go on with it."""
    if not patterns.end_begins_line or state.phase in CUTTING or state.blank_is_free:
        return True
    goes_on = bool(state.partial) and patterns.end.startswith(state.partial)
    return goes_on or token.replaces_eos or patterns.lead + patterns.end[0] in state.lead + token.text


def _charge(state: ParseState, token: TokenClass, partial: str) -> Charge:
    """A token of thought costs one. It is held if it may be part of a marker, or the whitespace before one."""
    if state.partial and partial == state.partial + token.text:
        keeps_held = True  # It carries on a marker.
    elif len(partial) <= len(token.text) and is_blank(token.text.removesuffix(partial)):
        keeps_held = bool(partial) and not state.partial  # It begins one, perhaps after a held blank.
    else:
        return Charge(cost=1)
    cost = int(state.phase is not Phase.CLOSING)
    return Charge(cost, holds=cost, keeps_held=int(keeps_held))


def _read_end_marker(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    thought, _, rest = (state.partial + token.text).partition(patterns.end)
    charge = Charge(cost=int(not is_blank(thought[len(state.partial) :])), held_cost=-int(is_blank(thought)))
    forced = state.phase in CUTTING or token.replaces_eos
    phase = Phase.CLOSE_TAIL if forced and patterns.tail[state.tool_close] else _phase_after_end(patterns)
    after = state.enter(phase)._replace(close_forced=forced and not patterns.ids_only)
    spans = Span(Kind.THOUGHT, thought), _BLOCK_END
    return Reading(after, spans, rest, charge, "eos" if token.replaces_eos else "cut" if forced else "model")


def _phase_after_end(patterns: Patterns) -> Phase:
    """Some formats go on to say whether the next message is the answer."""
    return Phase.BEFORE if patterns.answer_header else Phase.AFTER


def _read_close_tail(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    text, tail = state.partial + token.text, patterns.tail[state.tool_close]
    if text != tail and tail.startswith(text):
        return Reading(state._replace(partial=text))
    return Reading(state.enter(_phase_after_end(patterns)), rest=text)


def _begin_call_in_thought(state: ParseState, text: str, at: int) -> Reading:
    after = state.enter(Phase.ANSWER)._replace(call=Call.IN_THOUGHT, call_pending=True)
    # The opener was charged and held. It stays held, but like the rest of the call it now costs nothing.
    refunds = int(is_blank(text[:at]))
    charge = Charge(holds=1, keeps_held=refunds, held_cost=-refunds)
    return Reading(after, (Span(Kind.THOUGHT, text[:at]),), text[at:], charge)


def _read_call_in_thought(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    """An argument may quote the end marker, so here it counts only with the whitespace that a close begins with."""
    text, endings = state.partial + token.text, (*patterns.tool_closers, patterns.lead + patterns.end)
    at, ending = find(text, endings)
    if not ending:
        partial = unfinished(text, endings)
        return Reading(state._replace(partial=partial), (Span(Kind.UNDECIDED, text.removesuffix(partial)),))
    call, rest = Span(Kind.UNDECIDED, text[:at]), text[at + len(ending) :]
    if ending in patterns.tool_closers:
        after = state._replace(call=Call.ENDED_IN_THOUGHT, partial="")
        return Reading(after, (call, Span(Kind.UNDECIDED, ending)), rest)
    after = state.enter(_phase_after_end(patterns))._replace(call_pending=False)  # It was never finished.
    return Reading(after, (call, _BLOCK_END), rest, closed_by="model")


def _read_after_call(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    text = state.partial + token.text
    began_tag = has_added_token(state.partial)
    bare, state = text.lstrip(WHITESPACE), state._replace(partial="")
    blank = Span(Kind.UNDECIDED, text.removesuffix(bare))
    if bare.startswith(patterns.end):
        after = state.enter(_phase_after_end(patterns))
        return Reading(after, (blank, _BLOCK_END), bare.removeprefix(patterns.end), closed_by="model")
    tags = (*patterns.tool_openers, *patterns.tool_closers)
    if bare.startswith(tags):  # One more call, or one closing tag too many.
        return Reading(state._replace(call=Call.IN_THOUGHT), rest=text)
    if any(marker.startswith(bare) for marker in (patterns.end, *tags)):
        return Reading(state._replace(partial=bare), (blank,))
    if began_tag:  # Another of the format's tags, such as the one that closes the message, is not thought.
        return Reading(state._replace(call=Call.IN_THOUGHT), rest=text)
    if not token.visible:
        return Reading(state, (Span(Kind.UNDECIDED, text),))
    return Reading(state.enter(Phase.THINKING), rest=text)


def _read_gap(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    """Between the markers and the answer, whitespace and the format's own headers show nothing."""
    text = (state.partial + token.text).lstrip(WHITESPACE)
    expected = {patterns.new_message: state.enter(state.phase), patterns.end: state.enter(_phase_after_end(patterns))}
    header_starts = patterns.header_starts(state.phase is Phase.BEFORE)
    if text.startswith(header_starts):
        return Reading(begin_header(state), rest=text)
    if not patterns.channels:
        expected |= {patterns.answer_header: state.enter(Phase.AFTER), patterns.start: state.open_block()}
    for pattern, after in expected.items():
        if pattern and text.startswith(pattern):
            return Reading(after, rest=text.removeprefix(pattern))
    if not text.startswith(patterns.tool_openers):
        watched = (*expected, *header_starts, *patterns.tool_openers, *patterns.banned(state))
        if any(pattern.startswith(text) for pattern in watched):
            return Reading(state._replace(partial=text))
        if not token.visible and (not state.partial or has_added_token(state.partial)):
            return Reading(state._replace(partial=unfinished(text, expected)))
    return Reading(state.enter(Phase.PREAMBLE if state.phase is Phase.BEFORE else Phase.ANSWER), rest=text)


def _read_answer(patterns: Patterns, state: ParseState, token: TokenClass) -> Reading:
    text = state.partial + token.text
    if state.calls_allowed and (at := patterns.find_call(text)) >= 0:
        return Reading(state.begin_call(), (Span(Kind.ANSWER, text[:at]),), text[at:])
    exits = patterns.channels.next_message if patterns.channels else ()
    if state.phase is Phase.PREAMBLE:
        exits += patterns.header_starts(may_be_call=False) or (patterns.start,)
    at, marker = find(text, exits)
    if marker and patterns.channels:
        spans = Span(Kind.ANSWER, text[:at]), Span(Kind.HEADER, marker.removesuffix(patterns.channels.channel))
        return Reading(begin_header(state), spans, text[at + len(spans[1].text) :])
    if marker and not state.quotes(text[:at]):
        return Reading(state.open_block(), (Span(Kind.ANSWER, text[:at]),), text[at + len(marker) :])
    partial = unfinished(text, (*exits, *patterns.banned(state), *(patterns.call_starts * state.calls_allowed)))
    shown = text.removesuffix(partial)
    # Elsewhere the rule does not act on a marker, so the flag stays off and the table small.
    quoting = (state.close_forced or state.phase is Phase.PREAMBLE) and state.quotes(shown)
    return Reading(state._replace(partial=partial, quoting=quoting), (Span(Kind.ANSWER, shown),))
