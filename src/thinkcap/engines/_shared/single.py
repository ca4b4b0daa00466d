"""For engines that show a processor one sequence's history, and never the last token that they sample."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkcap.core import BudgetError, Machine, Response, State, fit_declared_context
from thinkcap.engines._shared.lineage import Lineage, Row

Ids = NDArray[np.integer[Any]]


class SingleSequence:
    """Follows one generation after another. `whole_prompt` stands in for the part of it that the engine shows."""

    def __init__(
        self,
        machine: Machine,
        max_tokens: int | None,
        context_tokens: int | None,
        whole_prompt: Sequence[int] | None = None,
    ) -> None:
        self._eos_token_ids = machine.eos_token_ids
        self._max_tokens = max_tokens
        self._context_tokens = context_tokens
        self._whole_prompt = whole_prompt
        self._shown_prompt: list[int] = []
        self._max_new_tokens: int | None = None
        self._lineage = Lineage([machine], self._start)

    def row(self, history: Ids) -> Row:
        return self._lineage.rows(history[None])[0]

    def result(self, tokens: Iterable[int]) -> Response:
        """Reads no further than the response goes, so `tokens` may be a generator that is still running."""
        output: list[int] = []
        for token in tokens:
            output.append(int(token))
            if output[-1] in self._eos_token_ids or len(output) == self._max_new_tokens:
                break
        if not self._shown_prompt:
            raise BudgetError("this budget has not been used; pass it to the engine as a logits processor")
        (response,) = self._lineage.responses(np.array([self._shown_prompt + output]), len(self._shown_prompt))
        return replace(response, prompt_ids=list(self._whole_prompt or self._shown_prompt))

    def _start(self, machine: Machine, shown: Ids) -> State:
        self._shown_prompt = prompt = shown.tolist()
        if self._whole_prompt is not None:
            overlap = min(len(prompt), len(self._whole_prompt))
            if prompt[-overlap:] != list(self._whole_prompt[-overlap:]):
                raise BudgetError("this budget was made for another prompt; make one for each sequence")
            prompt = self._whole_prompt
        self._max_new_tokens = fit_declared_context(self._max_tokens, len(prompt), self._context_tokens)
        return machine.start(prompt, self._max_new_tokens)
