"""Notices text that repeats itself exactly, in constant time and with a few integers of state.

It is Brent's cycle finder over a hash of the latest 16 tokens. A finder saves the present hash as its anchor. Each
return to it ends a lap, and laps with one checksum are the same text. If none comes within reach, the anchor moves on.
Like the stepper, this runs on ints and on tensors alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Number = Any  # An int, or a tensor with one for each sequence.
Where = Callable[[Number, Number, Number], Number]

MIN_LOOP_TOKENS = 200  # A loop has at least this many tokens,
_FEWEST_LAPS = 3  # and at least this many laps.
_SHORT_REACH, _LONG_REACH = 96, 512  # The short finder moves on sooner, and so finds a short cycle sooner.

_SCATTER = 0x9E3779B97F
_HASH_MASK = (1 << 48) - 1  # Each token shifts the hash by three bits.
_CHECKSUM_MASK = (1 << 24) - 1


def loop_weight(text: str) -> int:
    """A lap is a loop only if these add up above zero. Runs of digits and rows of numbers repeat with good reason."""
    letters = [letter for letter in text if letter.isalpha() or letter == "\ufffd"]
    if letters:
        return 8 if len(letters) == 1 and letters[0].isascii() else 128
    return -8 if any(map(str.isdigit, text)) else 1


class CycleFinder(NamedTuple):
    anchor: Number = -1
    # The detector's totals when this lap began.
    length: Number = 0
    checksum: Number = 0
    loop_weight: Number = 0
    last_lap: Number = 0  # Its checksum.
    equal_laps: Number = 0


class LoopDetector(NamedTuple):
    min_tokens: Number
    looping: Number = False
    recent: Number = 0
    length: Number = 0
    checksum: Number = 0
    loop_weight: Number = 0
    short: CycleFinder = CycleFinder()
    long: CycleFinder = CycleFinder()

    def numbers(self) -> tuple[Number, ...]:
        return (*self[:-2], *self.short, *self.long)

    @classmethod
    def of(cls, numbers: Any) -> "LoopDetector":
        size = len(CycleFinder._fields)
        return cls._make(
            (*numbers[: -2 * size], CycleFinder(*numbers[-2 * size : -size]), CycleFinder(*numbers[-size:]))
        )


def step_detector(
    detector: LoopDetector, token: Number, weight: Number, thinking: Number, where: Where
) -> LoopDetector:
    """`weight` is the token's loop_weight. Only a thought can be `looping`."""
    min_tokens, _, recent, length, checksum, words, short, long = detector
    recent = (recent * 8 + token * _SCATTER) & _HASH_MASK
    # Without the fold the sum would be nearly linear, and blind to the tokens' order.
    length, checksum, words = length + 1, checksum + ((recent ^ recent >> 24) & _CHECKSUM_MASK), words + weight
    short, short_span = _step_finder(short, _SHORT_REACH, recent, length, checksum, words, where)
    long, long_span = _step_finder(long, _LONG_REACH, recent, length, checksum, words, where)
    looping = ((short_span >= min_tokens) | (long_span >= min_tokens)) * thinking
    return tuple.__new__(LoopDetector, (min_tokens, looping, recent, length, checksum, words, short, long))


def _step_finder(
    finder: CycleFinder, reach: int, recent: Number, length: Number, checksum: Number, words: Number, where: Where
) -> tuple[CycleFinder, Number]:
    """The next finder, and the tokens in a loop if one of its laps has just ended."""
    returns, age = recent == finder.anchor, length - finder.length
    expires = age >= reach
    if returns is False and expires is False:  # Only plain ints can take this short cut.
        return finder, 0
    lap = checksum - finder.checksum
    # An anchor may come up twice in one cycle. Laps never shrink, so they grow until they hold all of it.
    lap_ends = returns & (lap >= finder.last_lap)
    laps = lap_ends * (1 + (lap == finder.last_lap) * finder.equal_laps)
    moves, fresh = lap_ends | expires, (recent, length, checksum, words, lap * lap_ends, laps)
    span = laps * age * ((laps >= _FEWEST_LAPS) & (words > finder.loop_weight))
    return CycleFinder(*(where(moves, new, old) for new, old in zip(fresh, finder, strict=True))), span
