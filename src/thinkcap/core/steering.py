"""When to cut and what may come next: the half of the rule that overrules the model."""

from collections.abc import Sequence
from typing import NamedTuple

from thinkcap.core.alphabet import Ending, TokenClass, has_added_token
from thinkcap.core.patterns import Patterns, find
from thinkcap.core.reading import IN_BLOCK, ParseState, Phase, read

MAX_CHAR_TOKENS = 4  # With this many tokens left, any character fits.


class Countdown(NamedTuple):
    """What the rule needs to know of the counters."""

    left: int  # Tokens until the cut, from 0 to MAX_CHAR_TOKENS.
    in_window: bool
    message_pending: bool


class Constraint(NamedTuple):
    """A directive before it has ids: text to force, and token classes to allow or ban."""

    force: str = ""
    allow: tuple[int, ...] = ()
    ban: tuple[int, ...] = ()
    end_replaces_eos: bool = False


def settle(patterns: Patterns, place: ParseState, countdown: Countdown) -> ParseState:
    """Begin the cut if it is due, and pass over those of its steps that have nothing to do."""
    phase = place.phase
    if phase is Phase.THINKING and _cut_is_due(place, countdown):
        phase = Phase.FINISHING
    if phase is Phase.FINISHING and not place.owed:
        phase = Phase.CLOSING if _exit_under_way(patterns, place) else Phase.WRAPPING
    if phase is Phase.WRAPPING and not countdown.message_pending:
        phase = Phase.CLOSING
    return place._replace(phase=phase)


def _cut_is_due(place: ParseState, countdown: Countdown) -> bool:
    if countdown.left == 0 or place.close_forced:
        return True
    if countdown.in_window and place.ending is Ending.BREAK:
        return True
    # In text that spends several tokens on a character, the next character may not fit.
    return countdown.left < MAX_CHAR_TOKENS and place.splits_characters and not place.owed


def _exit_under_way(patterns: Patterns, place: ParseState) -> str | None:
    """The marker that the model has begun. Plain text is too weak a sign of a tool call to force one."""
    candidates = patterns.exits if has_added_token(place.partial) else [patterns.end]
    return next((marker for marker in candidates if place.partial and marker.startswith(place.partial)), None)


def constrain(patterns: Patterns, place: ParseState, left: int, classes: Sequence[TokenClass]) -> Constraint:
    """What may come next, at any place but WRAPPING, where the message belongs to the request."""
    tail = patterns.tail[place.tools]
    if place.phase is Phase.TRAILING:
        return Constraint(force=tail.removeprefix(place.partial))
    if place.phase is Phase.CLOSING:
        if marker := _exit_under_way(patterns, place):
            return Constraint(force=marker.removeprefix(place.partial) + (tail if marker == patterns.end else ""))
        return Constraint(force=patterns.lead.removeprefix(place.lead) + patterns.end + tail)
    if place.phase in IN_BLOCK:
        return _constrain_in_block(patterns, place, left, classes)
    if patterns.ids_only:
        return Constraint()
    return Constraint(
        ban=tuple(n for n, token in enumerate(classes) if _is_banned_outside(patterns, place, left, token))
    )


def _constrain_in_block(patterns: Patterns, place: ParseState, left: int, classes: Sequence[TokenClass]) -> Constraint:
    # A byte may take a whole token, so a character must not owe more bytes than there will be tokens left.
    most_owed = place.owed - 1 if place.phase is Phase.FINISHING else max(left, place.owed) - 1
    fitting = tuple(n for n, token in enumerate(classes) if _keeps_text_whole(token, place.owed, most_owed))
    tight = bool(fitting) and (place.phase is Phase.FINISHING or left < MAX_CHAR_TOKENS)
    if tight and place.owed:
        return Constraint(allow=fitting)
    ban = tuple(
        n
        for n, token in enumerate(classes)
        if (token.eos and token.text != patterns.end) or (tight and n not in fitting)
    )
    return Constraint(ban=ban, end_replaces_eos=not place.owed)


def _keeps_text_whole(token: TokenClass, owed: int, most_owed: int) -> bool:
    fits_on = token.pays <= owed if token.owes is None else token.pays == owed
    return fits_on and token.still_owed(owed) <= most_owed


def _is_banned_outside(patterns: Patterns, place: ParseState, left: int, token: TokenClass) -> bool:
    if token.eos:
        nothing_visible = not place.partial or has_added_token(place.partial)
        return place.phase in (Phase.BEFORE, Phase.AFTER) and nothing_visible
    if place.close_forced:
        forbidden = patterns.forbidden[place.tools]
        # One that is already whole came from a draft or a stronger processor, and must not ban every token after it.
        begun = "" if find(place.partial, forbidden)[1] else place.partial
        return bool(find(begun + token.text, forbidden)[1])
    if left > 0 or place.phase is Phase.ANSWER:
        return False
    # With nothing left, a late block would only eat into the answer, and ">Okay" would open one and overspend.
    reopens = token.text == patterns.start and place.phase is not Phase.BEFORE
    return reopens or read(patterns, place, token).charge.cost > 0
