"""The budget as a logits processor for mlx-lm."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from thinkcap.core import BudgetError, Response
from thinkcap.engines._shared.extras import require
from thinkcap.engines._shared.lineage import Row
from thinkcap.engines._shared.numpy_rows import steer
from thinkcap.engines._shared.options import Options, format_from, machine_for, policy_from
from thinkcap.engines._shared.single import SingleSequence
from thinkcap.formats.hub import eos_set

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ThinkingBudget"]


class ThinkingBudget:
    """Holds a response's reasoning to `budget` tokens, and keeps room for its answer within `max_tokens`.

    `max_tokens` should equal mlx-lm's, with -1 for no limit. With a draft model, mlx-lm shows a processor only the
    last token of the prompt, so give the `prompt` here too, as text or ids. An object serves one sequence at a time.
    """

    def __init__(
        self,
        tokenizer: Any,
        budget: int | None = None,
        *,
        max_tokens: int | None = None,
        prompt: str | Sequence[int] | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        require("mlx", "mlx")
        import mlx.core

        policy = policy_from(budget, options)
        max_tokens = None if max_tokens == -1 else max_tokens
        detected = format_from(tokenizer, options, eos_set(getattr(tokenizer, "eos_token_ids", None)))
        machine = machine_for(detected.table, policy)
        machine.check(max_tokens)
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt, add_special_tokens=False)
        prompt_ids = None if prompt is None else np.asarray(prompt).tolist()

        self.eos_token_ids = sorted(detected.eos_token_ids)
        """The whole EOS set. mlx-lm stops at those in its tokenizer's `eos_token_ids`, which can be added to."""
        self._arrays = mlx.core
        self._has_prompt = prompt is not None
        self._sequence = SingleSequence(machine, max_tokens, detected.files.context_tokens, prompt_ids)
        self._unread: tuple[Row, Any] | None = None

    def __call__(self, tokens: Any, logits: Any) -> Any:
        if len(tokens) == 1 and not self._has_prompt:
            raise BudgetError("mlx-lm showed only the last token of the prompt; give ThinkingBudget the prompt= too")
        if self._unread:
            # Read a step late, when it has been computed anyway, so that the logits stay lazy.
            earlier_row, hint = self._unread
            earlier_row.hint = int(hint)
        row = self._sequence.row(np.asarray(tokens))
        scores = logits[0]
        self._unread = row, steer(scores, row.machine.directive(row.state), self._arrays)
        return scores[None]

    def result(self, tokens: Iterable[Any]) -> Response:
        """The reasoning, answer and report of the latest generation, from its ids or from `stream_generate` itself."""
        return self._sequence.result(getattr(token, "token", token) for token in tokens)
