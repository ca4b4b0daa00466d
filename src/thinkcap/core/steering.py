"""When to cut and what may come next: the half of the rule that overrules the model."""

from collections.abc import Sequence
from typing import NamedTuple

from thinkcap.core.alphabet import Ending, TokenClass, has_added_token
from thinkcap.core.channels import HAS_WORD
from thinkcap.core.parse_state import IN_BLOCK, Header, ParseState, Phase
from thinkcap.core.patterns import Patterns, find

MAX_CHAR_TOKENS = 4  # With this many tokens left, any character fits.
LAST_TOKENS = 6  # With fewer left, a number may not fit. More would lose sentence ends, and seldom save one.
_TOKENS_TO_TELL_A_CALL = 3  # Its opener, a line break, and the token that shows whether the opener was only named.


class Countdown(NamedTuple):
    """What the rule needs to know of the counters."""

    left: int  # Tokens until the cut, from 0 to LAST_TOKENS.
    in_window: bool  # The cut may fall at the next line or sentence end.
    message_pending: bool


class Constraint(NamedTuple):
    """A directive before it has ids: text to force, and token classes to allow or ban."""

    force: str = ""
    allow: tuple[int, ...] = ()
    ban: tuple[int, ...] = ()
    redirects_eos: bool = False  # The end marker takes over the score of the banned EOS tokens.


class Move(NamedTuple):
    """What one class of token would do in a parse state."""

    token: TokenClass
    after: ParseState
    cost: int


def settle(patterns: Patterns, state: ParseState, countdown: Countdown) -> ParseState:
    """Begin the cut if it is due, and pass over those of its steps that have nothing to do."""
    phase = state.phase
    if phase is Phase.THINKING and _cut_is_due(state, countdown):
        phase = Phase.ENDING_CHARACTER
    if phase is Phase.ENDING_CHARACTER and not state.owed:
        phase = Phase.CLOSING if _has_begun_end_marker(patterns, state) else Phase.MESSAGE
    if phase is Phase.MESSAGE and not countdown.message_pending:
        phase = Phase.CLOSING
    return state if phase is state.phase else state.cut(phase)


def _cut_is_due(state: ParseState, countdown: Countdown) -> bool:
    if countdown.left == 0 or state.close_forced:
        return True
    if countdown.in_window and state.ending is Ending.BREAK:
        return True
    if countdown.in_window and state.ending is Ending.GAP and countdown.left < LAST_TOKENS:
        return True
    # In text that spends several tokens on a character, the next character may not fit.
    return countdown.left < MAX_CHAR_TOKENS and state.splits_characters and not state.owed


def _has_begun_end_marker(patterns: Patterns, state: ParseState) -> bool:
    return bool(state.partial) and patterns.end.startswith(state.partial)


def constrain(patterns: Patterns, state: ParseState, left: int, moves: Sequence[Move]) -> Constraint:
    """What may come next, given each class's move. The MESSAGE phase is left to the request, whose text it is."""
    tail = patterns.tail[state.tool_close]
    if state.phase is Phase.CLOSE_TAIL:
        return Constraint(force=tail.removeprefix(state.partial))
    if state.phase is Phase.CLOSING and _has_begun_end_marker(patterns, state):
        return Constraint(force=patterns.end.removeprefix(state.partial) + tail)
    if state.phase is Phase.CLOSING:
        return Constraint(force=patterns.lead.removeprefix(state.lead) + patterns.end + tail)
    if state.phase in IN_BLOCK:
        return _constrain_in_block(patterns, state, left, [move.token for move in moves])
    if patterns.ids_only:
        return Constraint()
    return Constraint(ban=tuple(n for n, move in enumerate(moves) if _is_banned_outside(patterns, state, left, move)))


def _constrain_in_block(patterns: Patterns, state: ParseState, left: int, classes: Sequence[TokenClass]) -> Constraint:
    # A byte may take a whole token, so a character must not owe more bytes than there will be tokens left.
    most_owed = state.owed - 1 if state.phase is Phase.ENDING_CHARACTER else max(left, state.owed) - 1
    fitting = {n for n, token in enumerate(classes) if _keeps_text_whole(token, state.owed, most_owed)}
    is_tight = bool(fitting) and (state.phase is Phase.ENDING_CHARACTER or left < MAX_CHAR_TOKENS)
    if is_tight and state.owed:
        return Constraint(allow=tuple(sorted(fitting)))
    # The cut would fall between an opener and its call. The model can make the call after the close instead.
    openers = patterns.tool_openers if state.calls_allowed and left < _TOKENS_TO_TELL_A_CALL else ()
    ban = tuple(
        n
        for n, token in enumerate(classes)
        if (token.eos and token.text != patterns.end) or (is_tight and n not in fitting) or token.text in openers
    )
    return Constraint(ban=ban, redirects_eos=not state.owed)


def _keeps_text_whole(token: TokenClass, owed: int, most_owed: int) -> bool:
    fits_on = token.continues <= owed if token.owes is None else token.continues == owed
    return fits_on and token.still_owed(owed) <= most_owed


def _is_banned_outside(patterns: Patterns, state: ParseState, left: int, move: Move) -> bool:
    token = move.token
    if token.eos:
        return not _has_answered(state)
    if state.close_forced:
        return _undoes_close(patterns, state, token, move.after)
    if left > 0 or state.phase is Phase.ANSWER:
        return False
    # With nothing left, a late block would only eat into the answer, and ">Okay" would open one and overspend.
    reopens = token.text == patterns.start and state.phase is not Phase.BEFORE and move.after.phase in IN_BLOCK
    return reopens or move.cost > 0


def _has_answered(state: ParseState) -> bool:
    """Whether the response would hold some text or a tool call if it ended here."""
    if state.header is not Header.NONE:
        return state.header in HAS_WORD and not state.thought_channel
    if state.phase in (Phase.BEFORE, Phase.AFTER):
        return state.call_pending or (bool(state.partial) and not has_added_token(state.partial))
    return True


def _undoes_close(patterns: Patterns, state: ParseState, token: TokenClass, after: ParseState) -> bool:
    if after.phase in IN_BLOCK:
        return True
    # Later on `</` may be HTML, but no answer begins with it.
    if after.phase is Phase.AFTER and after.partial.startswith("</"):
        return True
    banned = patterns.banned(state)
    # One that is already whole came from a draft token or a stronger processor, and must not ban all that follows.
    begun = "" if find(state.partial, banned)[1] else state.partial
    at, found = find(text := begun + token.text, banned)
    return bool(found) and not (patterns.names_thought(found) and state.quotes(text[:at]))
