"""Learns a token that the next call will not be shown.

Far from a cut, the best token is a good enough guess, and the next call but one corrects it. Near a cut a wrong guess
would overspend or close twice, so the sampler's choice is narrowed until the guess is certain.
"""

import torch

from thinkcap.core import IN_BLOCK, LEAVE_ALONE, MAX_CHAR_TOKENS, NO_HINT, Directive, Machine, Phase, State
from thinkcap.engines._shared.torch_rows import steer
from thinkcap.engines.tensorrt_llm.beams import Beam, Step


def foresee(machine: Machine, beam: Beam, state: State, scores: torch.Tensor, hint: int) -> Step:
    """`scores[1, vocabulary]` has been steered for `state`, and may be narrowed further."""
    directive = machine.directive(state)
    if directive.force is not None:
        return Step(directive.force, forced=True)
    if machine.markers.ids_only:
        return _foresee_marker(machine, state, scores) if beam.has_lagged else Step()
    parsed = machine.parse_state(state)
    is_over = directive is LEAVE_ALONE and parsed.phase is Phase.ANSWER and not parsed.call_pending
    if is_over or not (beam.has_lagged or beam.is_new):  # A lag shows on the second call at the earliest.
        return Step(hint=hint)
    best = int(scores.argmax())
    after = machine.advance(state, best, hint)
    must_know = machine.directive(after).force is not None or any(_nears_cut(machine, each) for each in (state, after))
    return _pin(best, scores, hint) if beam.has_lagged and must_know else Step(best, hint)


def _foresee_marker(machine: Machine, state: State, scores: torch.Tensor) -> Step:
    """With ids alone only markers matter. A hidden word goes uncounted, so a repeated call never hastens a cut."""
    if machine.tokens_left(state) > 1:
        return Step()
    table, in_block = machine.table, machine.parse_state(state).phase in IN_BLOCK
    marker = table.alphabet.encode(table.patterns.end if in_block else table.patterns.start)
    if (best := int(scores.argmax())) in marker:
        return _pin(best, scores)
    if in_block:
        steer(scores, [Directive(ban=tuple(marker))])
    return Step()


def _pin(token: int, scores: torch.Tensor, hint: int = NO_HINT) -> Step:
    steer(scores, [Directive(force=token)])
    return Step(token, hint, pinned=True)


def _nears_cut(machine: Machine, state: State) -> bool:
    return machine.parse_state(state).phase in IN_BLOCK and machine.tokens_left(state) <= max(
        state.cursor.window, MAX_CHAR_TOKENS
    )
