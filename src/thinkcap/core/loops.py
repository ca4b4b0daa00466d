"""Notices text that repeats itself exactly, in constant time and with a few integers of state.

It is Brent's cycle finder over a rolling hash of the latest 16 tokens. A finder remembers one hash, its anchor. Each
return to the anchor ends a lap, and laps with the same checksum are the same text. If no return comes within the
finder's reach, the anchor moves to the present. Like the stepper, this runs on ints and on tensors alike.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

Number = Any  # An int, or a tensor with one for each sequence.
Where = Callable[[Number, Number, Number], Number]

# A loop has at least three laps, and at least this many tokens. Sound work repeats other things far more than prose:
# a long division has the same line again and again, and a board or a matrix may hold a thousand empty cells.
MIN_LOOP_TOKENS = 200
_TIMES_LONGER_FOR_LISTINGS, _TIMES_LONGER_FOR_FILLER = 5, 20
_MIN_LAPS = 3

# The short finder moves its anchor often, and so finds a short cycle soon. The long one's reach grows with the
# response, by an eighth of its length: longer cycles are found, and the wait stays a small share of what was spent.
_SHORT_REACH, _LONG_REACH = 96, 512

_MULTIPLIER = 0x9E3779B97F
_HASH_MASK = (1 << 48) - 1  # Each token shifts the hash by three bits.
_CHECKSUM_MASK = (1 << 24) - 1

# What a token may hold, as bits.
_WORD, _DIGITS, _LINE_END, _CELL_END, _FULL_STOP = 1, 2, 4, 8, 16
# A token gets the first of these that it matches.
_PUNCTUATION = {
    _FULL_STOP: re.compile(r"\A[^\s.]*[.!?。！？।؟](?!\w)"),  # A dot after a space is an empty cell.
    _CELL_END: re.compile(r'[\t|&\\\]}>"]'),  # As in TSV, Markdown, LaTeX, JSON and HTML.
    _LINE_END: re.compile(r"\n"),
}
_LETTERS = re.compile(r"[^\W\d_]+")
_CELL_VALUES = frozenset({"none", "null", "nil", "nan", "inf", "true", "false", "empty", "blank"})


def text_kind(text: str) -> int:
    """The bits for what a token holds."""
    has_word, has_digits = any(map(is_word, _LETTERS.findall(text.lower()))), any(map(str.isdigit, text))
    punctuation = next((bit for bit, pattern in _PUNCTUATION.items() if pattern.search(text)), 0)
    return _WORD * has_word | _DIGITS * has_digits | punctuation


def is_word(letters: str) -> bool:
    """A lone `x` is not one, nor is padding such as `AAAA`, nor what stands in an unused cell."""
    return not letters.isascii() or (len(set(letters)) > 1 and letters not in _CELL_VALUES)


class CycleFinder(NamedTuple):
    anchor: Number = -1
    start: Number = 0  # The detector's length when this lap began,
    start_checksum: Number = 0  # and its checksum.
    last_lap: Number = 0  # The checksum of the lap before.
    equal_laps: Number = 0


class LoopDetector(NamedTuple):
    min_tokens: Number
    looping: Number = 0
    recent: Number = 0  # The rolling hash.
    length: Number = 0
    checksum: Number = 0
    short_kinds: Number = 0  # The `text_kind` bits of all tokens in that finder's lap so far.
    long_kinds: Number = 0
    short: CycleFinder = CycleFinder()
    long: CycleFinder = CycleFinder()

    def numbers(self) -> tuple[Number, ...]:
        return (*self[:-2], *self.short, *self.long)

    @classmethod
    def of(cls, numbers: Any) -> "LoopDetector":
        size = len(CycleFinder._fields)
        short, long = CycleFinder._make(numbers[-2 * size : -size]), CycleFinder._make(numbers[-size:])
        return cls._make((*numbers[: -2 * size], short, long))


def step_detector(detector: LoopDetector, token: Number, kind: Number, thinking: Number, where: Where) -> LoopDetector:
    """`kind` is the token's `text_kind`. Only a thought can be `looping`."""
    min_tokens, _, recent, length, checksum, short_kinds, long_kinds, short, long = detector
    recent = (recent * 8 + token * _MULTIPLIER) & _HASH_MASK
    # Without the fold the sum would be nearly linear, and blind to the tokens' order.
    length, checksum = length + 1, checksum + ((recent ^ recent >> 24) & _CHECKSUM_MASK)
    short_kinds, long_kinds = short_kinds | kind, long_kinds | kind
    short_returns, short_expires = recent == short.anchor, length - short.start >= _SHORT_REACH
    long_returns, long_expires = recent == long.anchor, length - long.start >= _LONG_REACH + (length >> 3)

    looping = 0
    # On most tokens the rest would change nothing. Plain ints can skip it; a tensor is never `False`.
    if (short_returns | short_expires | long_returns | long_expires) is not False:
        short, short_run = _step_finder(short, short_returns, short_expires, recent, length, checksum, where)
        long, long_run = _step_finder(long, long_returns, long_expires, recent, length, checksum, where)
        short_leads = short_run > long_run
        run, kinds = where(short_leads, short_run, long_run), where(short_leads, short_kinds, long_kinds)
        looping = (run >= min_tokens * _times_longer(kinds, where)) * thinking
        short_kinds, long_kinds = short_kinds * (short.start != length), long_kinds * (long.start != length)
    return tuple.__new__(
        LoopDetector, (min_tokens, looping, recent, length, checksum, short_kinds, long_kinds, short, long)
    )


def _times_longer(kinds: Number, where: Where) -> Number:
    """Lines and cells are those of a listing or a table only if no sentence ends among them."""
    is_filler = (kinds & _WORD == 0) | (kinds & (_FULL_STOP | _CELL_END) == _CELL_END)
    is_listing = (kinds & _DIGITS != 0) | (kinds & (_FULL_STOP | _LINE_END) == _LINE_END)
    return where(is_filler, _TIMES_LONGER_FOR_FILLER, where(is_listing, _TIMES_LONGER_FOR_LISTINGS, 1))


def _step_finder(
    finder: CycleFinder,
    returns: Number,
    expires: Number,
    recent: Number,
    length: Number,
    checksum: Number,
    where: Where,
) -> tuple[CycleFinder, Number]:
    """The next finder, and the tokens in a run of enough equal laps if one of them has just ended."""
    lap = checksum - finder.start_checksum
    # An anchor may come up twice in one cycle. Laps never shrink, so they grow until they hold all of it.
    lap_ends = returns & (lap >= finder.last_lap)
    laps = lap_ends * (1 + (lap == finder.last_lap) * finder.equal_laps)
    run = laps * (length - finder.start) * (laps >= _MIN_LAPS)
    moves, moved = lap_ends | expires, (recent, length, checksum, lap * lap_ends, laps)
    return CycleFinder._make([where(moves, new, old) for new, old in zip(moved, finder, strict=True)]), run
