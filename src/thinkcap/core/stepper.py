"""The per-token step: table look-ups and arithmetic, with no branch.

The same code therefore steps one sequence held in ints, and a whole batch held in tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from thinkcap.core.loops import Number, Trail, Where, extend
from thinkcap.core.steering import PLENTY, Pressure

Lookup = Any  # Indexed by a Number, it gives a Number or a tuple of them.

PRESSURES = tuple(map(Pressure._make, product(range(PLENTY + 1), (False, True), (False, True))))
_PRESSURE_COUNT = len(PRESSURES)


class Cursor(NamedTuple):
    """All that decides a sequence's next directive."""

    place: Number
    directive: Number
    budget_left: Number
    held: Number  # Charged tokens that may yet prove part of the close.
    room: Number  # Tokens of any kind until the close must begin.
    unsaid: Number  # Tokens of the wrap-up message still to come.
    window: Number
    trail: Trail

    def numbers(self) -> tuple[Number, ...]:
        return (*self[:-1], *self.trail.numbers())

    @classmethod
    def of(cls, numbers: Any) -> "Cursor":
        own = len(cls._fields) - 1
        return cls._make((*numbers[:own], Trail.of(numbers[own:])))


def _choose(condition: Number, chosen: Number, other: Number) -> Number:
    return chosen if condition else other


@dataclass(frozen=True, slots=True)
class Stepper:
    class_of: Lookup  # id -> class
    edges: Lookup  # (place, class) -> next place, a Charge, message tokens said, wordiness, whether still thinking
    settled: Lookup  # (place, pressure) -> place, directive, whether the message is being said
    pauses: Lookup  # place -> whether it is a line or sentence end in a thought
    class_count: int
    unknown_id: int
    end_class: int  # The class of a one-token end marker; the next class is that marker replacing an EOS.
    at_most: Callable[[Number, Number], Number] = min
    at_least: Callable[[Number, Number], Number] = max
    where: Where = _choose

    def edge(self, place: Number, token: Number, wanted_eos: Number) -> Number:
        kind = self.class_of[self.at_most(token, self.unknown_id)]
        return place * self.class_count + kind + wanted_eos * (kind == self.end_class)

    def follow(self, cursor: Cursor, edge: Number, token: Number) -> Cursor:
        _, _, budget_left, held, room, unsaid, window, trail = cursor
        place, cost, holds, keeps_held, refunds_held, said, wordiness, thinking = self.edges[edge]
        budget_left = budget_left - cost + held * refunds_held
        trail = extend(trail, token, wordiness, thinking, self.where)
        room = (room - 1) * (1 - trail.looping)
        return self.settle(place, budget_left, held * keeps_held + holds, room, unsaid - said, window, trail)

    def close(self, cursor: Cursor, now: Number, urge: bool) -> Cursor:
        """Where `now` holds, leave no room, so that the cut is due. Only a model in need of `urge` gets the message."""
        place, _, budget_left, held, room, unsaid, window, trail = cursor
        kept = 1 - now * 1
        return self.settle(place, budget_left, held, room * kept, unsaid if urge else unsaid * kept, window, trail)

    def exit(self, cursor: Cursor, confident: Number) -> Cursor:
        return self.close(cursor, confident & self.pauses[cursor.place], urge=False)

    def settle(
        self,
        place: Number,
        budget_left: Number,
        held: Number,
        room: Number,
        unsaid: Number,
        window: Number,
        trail: Trail,
    ) -> Cursor:
        left = self.at_least(self.at_most(budget_left, room) - unsaid, 0)
        pressure = self.at_most(left, PLENTY) * 4 + (left < window) * 2 + (unsaid > 0)  # Its index in PRESSURES.
        place, directive, wrapping = self.settled[place * _PRESSURE_COUNT + pressure]
        # Twice as quick as the constructor, which is a fifth of a step.
        return tuple.__new__(
            Cursor, (place, directive + wrapping * unsaid, budget_left, held, room, unsaid, window, trail)
        )
