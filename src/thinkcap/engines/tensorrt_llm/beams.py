"""Follows each beam through the histories that the engine shows, which may be reordered and may lag by a token.

Under the overlap scheduler a step begins before the last one's token is known, and nothing says so. But every call
samples one position, so a history that has not grown since the last call is hiding a token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from thinkcap.core import NO_HINT, Machine, State

_WATCHED = 32


class Step(NamedTuple):
    """What is known of a position's token before the engine shows it."""

    token: int | None = None
    hint: int = NO_HINT
    forced: bool = False  # The rule forced the token.
    pinned: bool = False  # The token was the model's own favourite, and was made certain.


@dataclass(slots=True)
class Beam:
    state: State  # This is the state after the tokens that were shown.
    length: int
    tail: tuple[int, ...]
    position: int  # The one being sampled: `length`, or a later one if tokens are hidden.
    has_lagged: bool = False
    is_new: bool = False
    calls: int = 1  # This many calls have shown the same history.
    steps: dict[int, Step] = field(default_factory=dict)

    def believed_state(self, machine: Machine) -> State:
        """The state before `position`, as far as the hidden tokens are known."""
        state = self.state
        for at in range(self.length, self.position):
            if (hidden := self.steps.get(at, Step())).token is not None:
                state = machine.advance(state, hidden.token, hidden.hint)
        return state


def follow(
    machine: Machine,
    earlier: Sequence[Beam],
    histories: Sequence[Sequence[int]],
    start: Callable[[Sequence[int]], State],
) -> list[Beam]:
    """Each history's beam. `start` reads a state from tokens alone, for a history whose past is not known."""
    beams = []
    for row, history in enumerate(histories):
        length = len(history)
        # Of equal histories, the one that was in this row comes first.
        candidates = (*earlier[row:], *earlier[:row])
        parents = [beam for beam in candidates if beam.length <= length and _tail(history, beam.length) == beam.tail]
        if not parents:
            beams.append(Beam(start(history), length, _tail(history, length), position=length, is_new=True))
            continue
        beam = _child(machine, max(parents, key=lambda parent: parent.length), history)
        if len({parent.state.cursor for parent in parents}) > 1:
            beam.state = start(history)  # They parted further back than we watch.
        beams.append(beam)
    return beams


def _child(machine: Machine, parent: Beam, history: Sequence[int]) -> Beam:
    length, state = len(history), parent.state
    if length > parent.length and parent.position > parent.length + 1:
        parent = _without_repeats(parent, history[parent.length])
    steps, position, has_lagged = parent.steps, parent.position + 1, parent.has_lagged
    if length == parent.position > parent.length and _came_early(parent, history[-1]):
        steps, position, has_lagged = {parent.length: steps[parent.position]}, length, False
    for at in range(parent.length, length):
        state = machine.advance(state, int(history[at]), steps.get(at, Step()).hint)
    position = min(max(position, length), length + _longest_lag(machine, steps, length))
    unseen = {at: step for at, step in steps.items() if at >= length}
    calls = parent.calls + 1 if length == parent.length else 1
    has_lagged = has_lagged or position > length
    return Beam(state, length, _tail(history, length), position, has_lagged, calls=calls, steps=unseen)


def _longest_lag(machine: Machine, steps: dict[int, Step], length: int) -> int:
    """The overlap scheduler hides one token, so any further call on the same history is a repeat.

    The plain cap follows TensorRT-LLM's own, and takes each token that it has forced as written, however late it shows.
    """
    forced = 0
    while machine.markers.ids_only and steps.get(length + forced, Step()).forced:
        forced += 1
    return max(forced, 1)


def _without_repeats(beam: Beam, token: int) -> Beam:
    """If the first hidden token is not the one that was forced, all but the last two calls were discarded."""
    if token == beam.steps[beam.length].token:
        return beam
    last_two = {beam.length: beam.steps[beam.position - 1], beam.length + 1: beam.steps[beam.position]}
    return replace(beam, position=beam.length + 1, steps=last_two)


def _came_early(beam: Beam, token: int) -> bool:
    """Whether the token that we made certain shows a step too soon. Then a call was repeated, as in chunked prefill."""
    if beam.calls > 2:
        return False  # Both of the last two calls may have been kept, and they chose alike.
    older, newer = (beam.steps.get(at, Step()) for at in (beam.length, beam.position))
    is_proof = newer.forced or (newer.pinned and (older.forced or older.pinned))
    return is_proof and token == newer.token != older.token


def _tail(history: Sequence[int], length: int) -> tuple[int, ...]:
    return tuple(map(int, history[max(length - _WATCHED, 0) : length]))
