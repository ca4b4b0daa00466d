"""When to cut and what may come next: the half of the rule that overrules the model."""

from collections.abc import Sequence
from typing import NamedTuple

from thinkcap.core.alphabet import Ending, Token, has_added_token
from thinkcap.core.patterns import Patterns, find
from thinkcap.core.reading import IN_BLOCK, Phase, Place, read

PLENTY = 4  # With this many tokens left, any character fits.


class Pressure(NamedTuple):
    """What the rule needs to know of the counters."""

    left: int  # Tokens until the cut, from 0 to PLENTY.
    landing: bool
    message_unsaid: bool


class Order(NamedTuple):
    """A directive before it has ids: text to force, and token classes to allow or ban."""

    force: str = ""
    allow: tuple[int, ...] = ()
    ban: tuple[int, ...] = ()
    end_replaces_eos: bool = False


def settle(patterns: Patterns, place: Place, pressure: Pressure) -> Place:
    """Begin the cut if it is due, and pass over those of its steps that have nothing to do."""
    phase = place.phase
    if phase is Phase.THINKING and _cut_is_due(place, pressure):
        phase = Phase.FINISHING
    if phase is Phase.FINISHING and not place.owed:
        phase = Phase.CLOSING if _exit_under_way(patterns, place) else Phase.WRAPPING
    if phase is Phase.WRAPPING and not pressure.message_unsaid:
        phase = Phase.CLOSING
    return place._replace(phase=phase)


def _cut_is_due(place: Place, pressure: Pressure) -> bool:
    if pressure.left == 0 or place.sealed:
        return True
    if pressure.landing and place.ending is Ending.BREAK:
        return True
    # In text that spends several tokens on a character, the next character may not fit.
    return pressure.left < PLENTY and place.splits_characters and not place.owed


def _exit_under_way(patterns: Patterns, place: Place) -> str | None:
    """The marker that the model has begun. Plain text is too weak a sign of a tool call to force one."""
    candidates = patterns.exits if has_added_token(place.partial) else [patterns.end]
    return next((marker for marker in candidates if place.partial and marker.startswith(place.partial)), None)


def order(patterns: Patterns, place: Place, left: int, classes: Sequence[Token]) -> Order:
    """What may come next, at any place but WRAPPING, where the message belongs to the request."""
    tail = patterns.tail[place.tools]
    if place.phase is Phase.TRAILING:
        return Order(force=tail.removeprefix(place.partial))
    if place.phase is Phase.CLOSING:
        if marker := _exit_under_way(patterns, place):
            return Order(force=marker.removeprefix(place.partial) + (tail if marker == patterns.end else ""))
        return Order(force=patterns.lead.removeprefix(place.lead) + patterns.end + tail)
    if place.phase in IN_BLOCK:
        return _order_in_block(patterns, place, left, classes)
    if patterns.ids_only:
        return Order()
    return Order(ban=tuple(n for n, token in enumerate(classes) if _is_banned_outside(patterns, place, left, token)))


def _order_in_block(patterns: Patterns, place: Place, left: int, classes: Sequence[Token]) -> Order:
    # A byte may take a whole token, so a character must not owe more bytes than there will be tokens left.
    most_owed = place.owed - 1 if place.phase is Phase.FINISHING else max(left, place.owed) - 1
    fitting = tuple(n for n, token in enumerate(classes) if _keeps_text_whole(token, place.owed, most_owed))
    tight = bool(fitting) and (place.phase is Phase.FINISHING or left < PLENTY)
    if tight and place.owed:
        return Order(allow=fitting)
    ban = tuple(
        n
        for n, token in enumerate(classes)
        if (token.eos and token.text != patterns.end) or (tight and n not in fitting)
    )
    return Order(ban=ban, end_replaces_eos=not place.owed)


def _keeps_text_whole(token: Token, owed: int, most_owed: int) -> bool:
    fits_on = token.pays <= owed if token.owes is None else token.pays == owed
    return fits_on and token.still_owed(owed) <= most_owed


def _is_banned_outside(patterns: Patterns, place: Place, left: int, token: Token) -> bool:
    if token.eos:
        nothing_visible = not place.partial or has_added_token(place.partial)
        return place.phase in (Phase.BEFORE, Phase.AFTER) and nothing_visible
    if place.sealed:
        forbidden = patterns.forbidden[place.tools]
        # One that is already whole came from a draft or a stronger processor, and must not ban every token after it.
        begun = "" if find(place.partial, forbidden)[1] else place.partial
        return bool(find(begun + token.text, forbidden)[1])
    if left > 0 or place.phase is Phase.ANSWER:
        return False
    # With nothing left, a late block would only eat into the answer, and ">Okay" would open one and overspend.
    reopens = token.text == patterns.start and place.phase is not Phase.BEFORE
    return reopens or read(patterns, place, token).charge.cost > 0
