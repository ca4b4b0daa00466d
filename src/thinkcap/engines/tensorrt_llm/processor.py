"""The logits processor."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from cachetools import LRUCache

from thinkcap.core import BudgetError, Policy, State, Table, fit_declared_context, whole_number
from thinkcap.engines._shared.options import machine_for
from thinkcap.engines._shared.torch_rows import steer
from thinkcap.engines.tensorrt_llm.beams import Beam, follow
from thinkcap.engines.tensorrt_llm.lag import foresee
from thinkcap.engines.tensorrt_llm.tables import marker_ids, opaque_table, pack, unpack

# No request is ever reported finished, so the longest idle is forgotten. If it returns, it is read from its tokens.
_REMEMBERED_REQUESTS = 4096


class ThinkingBudgetLogitsProcessor:
    """Forces the end marker once a response has spent `thinking_token_budget` tokens inside its blocks.

    Ids say nothing of turns, characters or EOS, so this is a plain cap. `add_thinking_budget_logits_processor` has a
    tokenizer, and makes a processor that keeps the other promises too. One object can serve many requests at once.
    """

    def __init__(
        self,
        thinking_token_budget: int,
        reasoning_start_token_ids: Sequence[int],
        reasoning_end_token_ids: Sequence[int],
    ) -> None:
        if whole_number("thinking_token_budget", thinking_token_budget, least=0) is None:
            raise BudgetError("thinking_token_budget is not set; give a number of tokens, or leave the processor out")
        start_ids = marker_ids("reasoning_start_token_ids", reasoning_start_token_ids)
        end_ids = marker_ids("reasoning_end_token_ids", reasoning_end_token_ids)
        self._set_up(opaque_table(start_ids, end_ids), Policy(thinking_token_budget, window=0, loop_rescue=False))

    def _set_up(
        self, table: Table, policy: Policy, max_tokens: int | None = None, context_tokens: int | None = None
    ) -> None:
        self.thinking_token_budget = policy.budget
        self.reasoning_start_token_ids = table.alphabet.encode(table.patterns.start)
        self.reasoning_end_token_ids = table.alphabet.encode(table.patterns.end)
        self._machine = machine_for(table, policy)
        self._machine.check(max_tokens)
        self._max_tokens, self._context_tokens = max_tokens, context_tokens
        self._requests: LRUCache[Hashable, list[Beam]] = LRUCache(_REMEMBERED_REQUESTS)

    def __call__(
        self,
        req_id: int,
        logits: torch.Tensor,
        token_ids: Sequence[Sequence[int]],
        stream_ptr: int | None,
        client_id: int | None = None,
    ) -> None:
        rows = _rows(logits, len(token_ids))
        machine = self._machine
        beams = self._requests[req_id] = follow(machine, self._requests.get(req_id, ()), token_ids, self._start)
        states = [beam.believed_state(machine) for beam in beams]
        with _on_stream(stream_ptr):
            hints = steer(rows, [machine.directive(state) for state in states])
            for row, beam in enumerate(beams):
                beam.steps[beam.position] = foresee(machine, beam, states[row], rows[row : row + 1], hints[row])

    def __getstate__(self) -> tuple[Any, ...]:
        return pack(self._machine.table), self._machine.policy, self._max_tokens, self._context_tokens

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        packed, *settings = state
        self._set_up(unpack(packed), *settings)

    def _start(self, prompt_ids: Sequence[int]) -> State:
        # An error here would stop the executor, and with it every other request.
        max_tokens = fit_declared_context(self._max_tokens, len(prompt_ids), self._context_tokens)
        return self._machine.start(prompt_ids, max_tokens)


def processor_over(
    table: Table, policy: Policy, max_tokens: int | None, context_tokens: int | None
) -> ThinkingBudgetLogitsProcessor:
    processor = ThinkingBudgetLogitsProcessor.__new__(ThinkingBudgetLogitsProcessor)
    processor._set_up(table, policy, max_tokens, context_tokens)
    return processor


def _on_stream(stream_ptr: int | None) -> AbstractContextManager[object]:
    if stream_ptr is None:
        return nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(stream_ptr))  # type: ignore[no-untyped-call]


def _rows(logits: torch.Tensor, beam_count: int) -> torch.Tensor:
    """A view with a row for each beam. The backends put the beams on different axes."""
    if logits.shape[:-1].numel() != beam_count:
        raise BudgetError(
            f"logits of shape {tuple(logits.shape)} do not have one row for each of {beam_count} histories; "
            "turn speculative decoding off, and for beam search upgrade TensorRT-LLM"
        )
    return logits.view(beam_count, logits.shape[-1])
