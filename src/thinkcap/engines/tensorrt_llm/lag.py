"""Learns a token that the next call will not be shown.

Far from a cut, the best token is a good enough guess, and the next call but one corrects it. Near a cut a wrong guess
would overspend or close twice, so the sampler's choice is narrowed until the guess is certain.
"""

import torch

from thinkcap.core.directive import LEAVE_ALONE, NO_SIGN, Directive
from thinkcap.core.machine import Machine, State
from thinkcap.core.reading import IN_BLOCK, Phase
from thinkcap.core.steering import PLENTY
from thinkcap.engines._shared.torch_rows import steer
from thinkcap.engines.tensorrt_llm.beams import Beam, Step


def foresee(machine: Machine, beam: Beam, state: State, scores: torch.Tensor, sign: int) -> Step:
    """`scores[1, vocabulary]` has been steered for `state`, and may be narrowed further."""
    directive = machine.directive(state)
    if directive.force is not None:
        return Step(directive.force, forced=True)
    if machine.table.markers.ids_only:
        return _foresee_marker(machine, state, scores) if beam.has_lagged else Step()
    is_over = directive is LEAVE_ALONE and machine.place(state).phase is Phase.ANSWER
    if is_over or not (beam.has_lagged or beam.is_new):  # A lag shows on the second call at the earliest.
        return Step(sign=sign)
    best = int(scores.argmax())
    after = machine.advance(state, best, sign)
    must_know = machine.directive(after).force is not None or any(_nears_cut(machine, each) for each in (state, after))
    return _pin(best, scores, sign) if beam.has_lagged and must_know else Step(best, sign)


def _foresee_marker(machine: Machine, state: State, scores: torch.Tensor) -> Step:
    """With ids alone only markers matter. A hidden word goes uncounted, so a repeated call never hastens a cut."""
    if _tokens_left(state) > 1:
        return Step()
    table, in_block = machine.table, machine.place(state).phase in IN_BLOCK
    marker = table.alphabet.encode(table.patterns.end if in_block else table.patterns.start)
    if (best := int(scores.argmax())) in marker:
        return _pin(best, scores)
    if in_block:
        steer(scores, [Directive(ban=tuple(marker))])
    return Step()


def _pin(token: int, scores: torch.Tensor, sign: int = NO_SIGN) -> Step:
    steer(scores, [Directive(force=token)])
    return Step(token, sign, pinned=True)


def _nears_cut(machine: Machine, state: State) -> bool:
    return machine.place(state).phase in IN_BLOCK and _tokens_left(state) <= max(state.cursor.window, PLENTY)


def _tokens_left(state: State) -> int:
    return int(min(state.cursor.budget_left, state.cursor.room) - state.cursor.unsaid)
