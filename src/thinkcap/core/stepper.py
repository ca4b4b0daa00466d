"""The per-token step: table look-ups and arithmetic, with no branch.

The same code therefore steps one sequence held in ints, and a whole batch held in tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from thinkcap.core.loops import LoopDetector, Number, Where, step_detector
from thinkcap.core.steering import MAX_CHAR_TOKENS, Countdown

Lookup = Any  # Indexed by a Number, it gives a Number or a tuple of them.

COUNTDOWNS = tuple(map(Countdown._make, product(range(MAX_CHAR_TOKENS + 1), (False, True), (False, True))))
_COUNTDOWN_COUNT = len(COUNTDOWNS)


class Cursor(NamedTuple):
    """All that decides a sequence's next directive."""

    parse_state: Number
    directive: Number
    budget_left: Number
    held: Number  # Charged tokens that may yet prove part of the close.
    steps_left: Number  # Tokens of any kind until the close must begin.
    message_left: Number  # Tokens of the wrap-up message still to come.
    window: Number
    detector: LoopDetector

    def numbers(self) -> tuple[Number, ...]:
        return (*self[:-1], *self.detector.numbers())

    @classmethod
    def of(cls, numbers: Any) -> "Cursor":
        own = len(cls._fields) - 1
        return cls._make((*numbers[:own], LoopDetector.of(numbers[own:])))


def _choose(condition: Number, chosen: Number, other: Number) -> Number:
    return chosen if condition else other


@dataclass(frozen=True, slots=True)
class Stepper:
    class_of: Lookup  # id -> class
    edges: Lookup  # (place, class) -> next place, a Charge, message tokens said, loop_weight, whether still thinking
    settled: Lookup  # (place, countdown) -> place, directive, whether the message is being said
    at_boundary: Lookup  # place -> whether it is a line or sentence end in a thought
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
        _, _, budget_left, held, steps_left, message_left, window, detector = cursor
        place, cost, holds, keeps_held, refunds_held, said, loop_weight, thinking = self.edges[edge]
        budget_left = budget_left - cost + held * refunds_held
        detector = step_detector(detector, token, loop_weight, thinking, self.where)
        steps_left = (steps_left - 1) * (1 - detector.looping)
        return self.settle(
            place, budget_left, held * keeps_held + holds, steps_left, message_left - said, window, detector
        )

    def close(self, cursor: Cursor, now: Number, with_message: bool) -> Cursor:
        """Where `now` holds, leave no steps, so that the cut is due. The message is optional."""
        place, _, budget_left, held, steps_left, message_left, window, detector = cursor
        kept = 1 - now * 1
        return self.settle(
            place,
            budget_left,
            held,
            steps_left * kept,
            message_left if with_message else message_left * kept,
            window,
            detector,
        )

    def exit(self, cursor: Cursor, confident: Number) -> Cursor:
        return self.close(cursor, confident & self.at_boundary[cursor.parse_state], with_message=False)

    def settle(
        self,
        place: Number,
        budget_left: Number,
        held: Number,
        steps_left: Number,
        message_left: Number,
        window: Number,
        detector: LoopDetector,
    ) -> Cursor:
        left = self.at_least(self.at_most(budget_left, steps_left) - message_left, 0)
        countdown = (
            self.at_most(left, MAX_CHAR_TOKENS) * 4 + (left < window) * 2 + (message_left > 0)
        )  # Its index in COUNTDOWNS.
        place, directive, wrapping = self.settled[place * _COUNTDOWN_COUNT + countdown]
        # Twice as quick as the constructor, which is a fifth of a step.
        return tuple.__new__(
            Cursor,
            (place, directive + wrapping * message_left, budget_left, held, steps_left, message_left, window, detector),
        )
