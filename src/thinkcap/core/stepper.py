"""The per-token step: table look-ups and arithmetic, with no branch.

The same code therefore steps one sequence held in ints, and a whole batch held in tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from thinkcap.core.steering import PLENTY, Pressure

Number = Any  # An int, or a tensor with one for each sequence.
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


@dataclass(frozen=True, slots=True)
class Stepper:
    class_of: Lookup  # id -> class
    edges: Lookup  # (place, class) -> next place, the four numbers of a Charge, message tokens said
    settled: Lookup  # (place, pressure) -> place, directive, whether the message is being said
    class_count: int
    unknown_id: int
    end_class: int  # The class of a one-token end marker; the next class is that marker replacing an EOS.
    at_most: Callable[[Number, Number], Number] = min
    at_least: Callable[[Number, Number], Number] = max

    def edge(self, place: Number, token: Number, wanted_eos: Number) -> Number:
        kind = self.class_of[self.at_most(token, self.unknown_id)]
        return place * self.class_count + kind + wanted_eos * (kind == self.end_class)

    def follow(self, cursor: Cursor, edge: Number) -> Cursor:
        _, _, budget_left, held, room, unsaid, window = cursor
        place, cost, holds, keeps_held, refunds_held, said = self.edges[edge]
        budget_left = budget_left - cost + held * refunds_held
        return self.settle(place, budget_left, held * keeps_held + holds, room - 1, unsaid - said, window)

    def settle(
        self, place: Number, budget_left: Number, held: Number, room: Number, unsaid: Number, window: Number
    ) -> Cursor:
        left = self.at_least(self.at_most(budget_left, room) - unsaid, 0)
        pressure = self.at_most(left, PLENTY) * 4 + (left < window) * 2 + (unsaid > 0)  # Its index in PRESSURES.
        place, directive, wrapping = self.settled[place * _PRESSURE_COUNT + pressure]
        return Cursor(place, directive + wrapping * unsaid, budget_left, held, room, unsaid, window)
