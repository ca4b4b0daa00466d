"""The logits processor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from transformers import LogitsProcessor

from thinkcap.core import LEAVE_ALONE, BudgetError, Machine, Response, State, fit_context, fit_declared_context
from thinkcap.engines._shared.lineage import Lineage
from thinkcap.engines._shared.options import Options, format_from, machine_for, policy_from
from thinkcap.engines._shared.torch_rows import steer
from thinkcap.formats.hub import declared_context, declared_eos

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ThinkingBudget(LogitsProcessor):  # type: ignore[misc]
    """Holds each response's reasoning to `budget` tokens, and keeps room for its answer within `max_tokens`.

    `budget` is one number, or one for each prompt of a batch. `max_tokens` should equal `generate`'s
    `max_new_tokens`. `model` supplies the EOS ids and the context length that are in force. An object can serve any
    number of `generate` calls, one at a time.
    """

    def __init__(
        self,
        tokenizer: Any,
        budget: int | Sequence[int | None] | None = None,
        *,
        max_tokens: int | None = None,
        model: Any = None,
        **options: "Unpack[Options]",
    ) -> None:
        budgets: Any = budget.tolist() if hasattr(budget, "tolist") else budget  # type: ignore[union-attr]
        policies = [
            policy_from(each, options) for each in (budgets if isinstance(budgets, list | tuple) else [budgets])
        ]
        if not policies:
            raise BudgetError("budget is an empty list; give one number, or one for each prompt")
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer) if not hasattr(tokenizer, "get_vocab") else tokenizer
        configs = [
            config.to_dict() for name in ("config", "generation_config") if (config := getattr(model, name, None))
        ]
        detected = format_from(tokenizer, options, declared_eos(configs))
        machines = [machine_for(detected.table, policy) for policy in policies]
        for machine in machines:
            machine.check(max_tokens)

        self.eos_token_ids = sorted(detected.eos_token_ids)
        """The whole EOS set. Pass it to `generate` as `eos_token_id` if the model's own list is short."""
        self._budget_count = len(machines)
        self._max_tokens = max_tokens
        self._pad_token_id = tokenizer.pad_token_id
        self._model_context, self._files_context = declared_context(configs), detected.files.context_tokens
        self._lineage = Lineage(machines, self._start)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not input_ids.shape[1]:
            raise BudgetError("the prompt shows whether a thought is open; pass input_ids beside inputs_embeds")
        rows = self._lineage.rows(self._checked(input_ids))
        directives = [row.machine.directive(row.state) for row in rows]
        if all(directive is LEAVE_ALONE for directive in directives):
            return scores
        steered = scores.clone()  # `generate` may keep the original as the raw logits.
        for row, hint in zip(rows, steer(steered, directives), strict=True):
            row.hint = hint
        return steered

    def results(self, output: Any, prompt_length: int | None = None) -> list[Response]:
        """The reasoning, answer, tokens and report of each sequence that the latest `generate` call returned.

        For the output of an earlier call, give the width of its `input_ids` as `prompt_length`.
        """
        sequences = torch.as_tensor(getattr(output, "sequences", output))
        sequences = sequences.reshape(-1, sequences.shape[-1])
        prompt_length = self._lineage.prompt_length if prompt_length is None else prompt_length
        if prompt_length is None:
            raise BudgetError("this budget has not been used; pass it to generate in logits_processor=[...]")
        if sequences.shape[1] < prompt_length:
            raise BudgetError(f"the sequences must begin with their prompt of {prompt_length} tokens")
        sequences = self._checked(sequences.cpu())
        return [
            replace(response, prompt_ids=self._unpadded(sequence[:prompt_length]).tolist())
            for response, sequence in zip(self._lineage.responses(sequences, prompt_length), sequences, strict=True)
        ]

    def _checked(self, ids: torch.Tensor) -> torch.Tensor:
        if len(ids) % self._budget_count:
            raise BudgetError(f"{self._budget_count} budgets do not fit {len(ids)} rows; give one for each prompt")
        return ids

    def _unpadded(self, prompt: torch.Tensor) -> torch.Tensor:
        if self._pad_token_id is not None and len(real := (prompt != self._pad_token_id).nonzero()):
            return prompt[real[0] : real[-1] + 1]
        return prompt

    def _start(self, machine: Machine, prompt: torch.Tensor) -> State:
        prompt = self._unpadded(prompt)
        if self._model_context:
            max_tokens = fit_context(self._max_tokens, len(prompt), self._model_context)
            machine.check(max_tokens)
        else:
            max_tokens = fit_declared_context(self._max_tokens, len(prompt), self._files_context)
        prompt_ids: Any = prompt.cpu().numpy()  # A view: only its end will be read.
        return machine.start(prompt_ids, max_tokens)
