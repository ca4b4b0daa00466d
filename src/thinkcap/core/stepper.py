"""The per-token step: table look-ups and arithmetic, with no branch.

The same code therefore steps one sequence held in ints, and a whole batch held in tensors. Flags are 0 or 1, so
multiplying by one stands for an `if`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from thinkcap.core.loops import LoopDetector, Number, Where, step_detector
from thinkcap.core.steering import LAST_TOKENS, Countdown

Lookup = Any  # Indexed by a Number, it gives a Number or a tuple of them.

# `Stepper.settled` is a flattened array of shape [parse state, left, in_window, message_pending].
COUNTDOWNS = tuple(map(Countdown._make, product(range(LAST_TOKENS + 1), (False, True), (False, True))))
STATE_STRIDE, LEFT_STRIDE, WINDOW_STRIDE = len(COUNTDOWNS), 4, 2


class Cursor(NamedTuple):
    """All that decides a sequence's next directive."""

    parse_state: Number  # An index into `Table.parse_states`.
    directive: Number  # An index into `Machine.directives`.
    budget_left: Number
    held: Number  # Tokens whose cost a later token may still change.
    steps_left: Number  # Tokens of any kind until the close must begin, to leave the answer its reserve.
    close_requested: Number  # Close as soon as possible, whatever the counters say.
    message_left: Number  # Tokens of the wrap-up message still to come.
    window: Number  # With fewer tokens left than this, cut at a line or sentence end.
    detector: LoopDetector

    def numbers(self) -> tuple[Number, ...]:
        return (*self[:-1], *self.detector.numbers())

    @classmethod
    def of(cls, numbers: Any) -> "Cursor":
        own = len(cls._fields) - 1
        return cls._make((*numbers[:own], LoopDetector.of(numbers[own:])))


class Edge(NamedTuple):
    """What a class of token does in a parse state."""

    parse_state: int
    # These four are a `reading.Charge`.
    cost: int
    holds: int
    keeps_held: int
    held_cost: int
    in_message: int  # The token is part of the wrap-up message.
    text_kind: int  # For the loop detector.
    thinking: int  # The thought goes on after it, so a loop may be cut.


class Decision(NamedTuple):
    """Where a countdown takes a parse state, and the directive there."""

    parse_state: int
    directive: int
    in_message: int  # The directive is then this one plus `message_left`, since each request has its own message.


# For two numbers, these are twice as quick as `min` and `max`.
def _smaller(first: Number, second: Number) -> Number:
    return first if first < second else second


def _larger(first: Number, second: Number) -> Number:
    return first if first > second else second


def choose(condition: Number, chosen: Number, other: Number) -> Number:
    return chosen if condition else other


@dataclass(frozen=True, slots=True)
class Stepper:
    class_of: Lookup  # token id -> class
    edges: Lookup  # [parse state, class], flattened -> Edge
    settled: Lookup  # [parse state, countdown], flattened -> Decision
    at_boundary: Lookup  # parse state -> whether it is a line or sentence end in a thought
    class_count: int
    unknown_id: int  # It stands for every id beyond the tokenizer.
    end_class: int  # The class of a one-token end marker; the next class is that marker replacing an EOS.
    at_most: Callable[[Number, Number], Number] = _smaller
    at_least: Callable[[Number, Number], Number] = _larger
    where: Where = choose

    def edge(self, parse_state: Number, token: Number, wanted_eos: Number) -> Number:
        """The index of a token's edge."""
        token_class = self.class_of[self.at_most(token, self.unknown_id)]
        return parse_state * self.class_count + token_class + wanted_eos * (token_class == self.end_class)

    def follow(self, cursor: Cursor, edge: Number, token: Number) -> Cursor:
        _, _, budget_left, held, steps_left, close_requested, message_left, window, detector = cursor
        parse_state, cost, holds, keeps_held, held_cost, in_message, text_kind, thinking = self.edges[edge]
        detector = step_detector(detector, token, text_kind, thinking, self.where)
        return self.settle(
            parse_state,
            budget_left - cost - held * held_cost,
            held * keeps_held + holds,
            steps_left - 1,
            close_requested | detector.looping,
            message_left - in_message,
            window,
            detector,
        )

    def close(self, cursor: Cursor, now: Number, with_message: bool) -> Cursor:
        """Request a close where `now` is set."""
        parse_state, _, budget_left, held, steps_left, close_requested, message_left, window, detector = cursor
        if not with_message:
            message_left = message_left - message_left * now
        close_requested = close_requested | now
        return self.settle(parse_state, budget_left, held, steps_left, close_requested, message_left, window, detector)

    def exit(self, cursor: Cursor, confident: Number) -> Cursor:
        """The confidence exit: a model that is ready to close needs no wrap-up message."""
        return self.close(cursor, confident & self.at_boundary[cursor.parse_state], with_message=False)

    def settle(
        self,
        parse_state: Number,
        budget_left: Number,
        held: Number,
        steps_left: Number,
        close_requested: Number,
        message_left: Number,
        window: Number,
        detector: LoopDetector,
    ) -> Cursor:
        """The cursor with these counters, once any cut that they make due has begun."""
        left = self.at_least(self.at_most(budget_left, steps_left) - message_left, 0) * (1 - close_requested)
        countdown = self.at_most(left, LAST_TOKENS) * LEFT_STRIDE + (left < window) * WINDOW_STRIDE
        parse_state, directive, in_message = self.settled[parse_state * STATE_STRIDE + countdown + (message_left > 0)]
        directive = directive + in_message * message_left
        # Twice as quick as the constructor, which is a fifth of a step.
        return tuple.__new__(
            Cursor,
            (parse_state, directive, budget_left, held, steps_left, close_requested, message_left, window, detector),
        )
