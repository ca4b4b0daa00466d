"""The generation loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from cachetools import LRUCache, cached

from thinkcap.core import LEAVE_ALONE, BudgetError, Delta, Response, Transcript, fit_context
from thinkcap.engines._shared.extras import require
from thinkcap.engines._shared.options import Options, format_from, machine_for, policy_from
from thinkcap.engines.onnxruntime_genai.steps import prepare_to_append, step_for
from thinkcap.formats.hub import eos_set, load_tokenizer

if TYPE_CHECKING:
    from typing_extensions import Unpack

_load_tokenizer = cached(LRUCache(maxsize=8))(load_tokenizer)  # Compiled formats are kept by tokenizer.


class ThinkingBudget:
    """Holds each response's reasoning to `budget` tokens, and keeps room for its answer within `max_tokens`.

    `tokenizer` is the model's folder, or its transformers tokenizer. `model` is the `og.Model`, which supplies the
    EOS and padding ids that are in force. `budget` is one number, or one for each prompt of a batch.
    """

    def __init__(
        self,
        tokenizer: Any,
        budget: int | Sequence[int | None] | None = None,
        *,
        model: Any,
        max_tokens: int | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        require("onnxruntime-genai", "onnxruntime_genai")
        from onnxruntime_genai import Tokenizer

        budgets: Any = budget if isinstance(budget, list | tuple) else [budget]
        policies = [policy_from(each, options) for each in budgets]
        if isinstance(tokenizer, str | PathLike):
            tokenizer = _load_tokenizer(str(Path(tokenizer).expanduser()))
        in_force = Tokenizer(model)
        detected = format_from(tokenizer, options, eos_set(in_force.eos_token_ids))
        self._machines = [machine_for(detected.table, policy) for policy in policies]
        for machine in self._machines:
            machine.check(max_tokens)
        self._max_tokens = max_tokens
        self._pad_token_id = in_force.pad_token_id

    def generate(
        self,
        generator: Any,
        params: Any,
        input_ids: Any,
        on_text: Callable[[int, str, str], object] | None = None,
    ) -> list[Response]:
        """Append `input_ids` to the `og.Generator` that was made from `params`, and generate each row's response.

        `input_ids` is one prompt or a batch. For the next turn of one prompt, call again with only the new tokens:
        they follow the EOS that the model chose. `on_text(row, reasoning, content)` gets the text as it comes.
        """
        search = params.get_search_options()
        rows = self._rows(input_ids)
        self._check(search, len(rows), continues=generator.token_count() > 0)
        history = _history(generator)
        rows[0] = _unrecorded_eos(generator, history, rows[0]) + rows[0]
        width = max(map(len, rows))
        max_new_tokens = fit_context(self._max_tokens, len(history) + width, int(search["max_length"])) or 0
        machines = self._machines * (len(rows) // len(self._machines))
        for machine in machines:
            machine.check(max_new_tokens)
        transcripts = [
            Transcript(machine, machine.start(history + row, max_new_tokens))
            for machine, row in zip(machines, rows, strict=True)
        ]

        if history:
            prepare_to_append(generator)
        generator.append_tokens(np.array([row + [self._pad_token_id] * (width - len(row)) for row in rows], np.int32))
        _decode(generator, transcripts, max_new_tokens, on_text or (lambda *_: None))
        return [replace(each.response(), prompt_ids=history + row) for each, row in zip(transcripts, rows, strict=True)]

    def _rows(self, input_ids: Any) -> list[list[int]]:
        """Returns the prompts without their padding."""
        input_ids = input_ids.as_numpy() if hasattr(input_ids, "as_numpy") else input_ids
        if isinstance(input_ids, str) or any(isinstance(row, str) for row in input_ids):
            raise BudgetError("input_ids must be token ids; encode the text first")
        is_batch = len(input_ids) > 0 and np.ndim(input_ids[0]) > 0
        rows = [[int(token) for token in row] for row in (input_ids if is_batch else [input_ids])]
        for row in rows:
            while is_batch and row and row[-1] == self._pad_token_id:
                row.pop()
            if not row:
                raise BudgetError("a prompt is empty; give at least the header of the model's turn")
        return rows

    def _check(self, search: Mapping[str, Any], row_count: int, continues: bool) -> None:
        if search["num_beams"] > 1:
            raise BudgetError("ONNX Runtime GenAI does not say which beam continues which; set num_beams=1")
        if search["no_repeat_ngram_size"]:
            raise BudgetError("no_repeat_ngram_size can rule out the close after it has been forced; set it to 0")
        if search["batch_size"] != row_count:
            raise BudgetError(f"there are {row_count} prompts; set batch_size={row_count} in the search options")
        if len(self._machines) not in (1, row_count):
            raise BudgetError(f"{len(self._machines)} budgets do not fit {row_count} prompts; give one for each")
        if continues and row_count > 1:
            raise BudgetError("ONNX Runtime GenAI cannot add to a batch; make a new generator for the next turn")


def _history(generator: Any) -> list[int]:
    return list(generator.get_sequence(0).tolist()) if generator.token_count() else []


def _unrecorded_eos(generator: Any, history: list[int], new_ids: list[int]) -> list[int]:
    """The engine leaves the EOS that ended the last turn out of its sequence and its cache."""
    if not history or not generator.is_done():
        return []
    eos = int(generator.get_next_tokens()[0])
    return [] if eos in (history[-1], new_ids[0]) else [eos]


def _decode(
    generator: Any, transcripts: list[Transcript], max_new_tokens: int, on_text: Callable[[int, str, str], object]
) -> None:
    def show(row: int, delta: Delta) -> None:
        if any(delta):
            on_text(row, *delta)

    step = step_for(generator)
    for _ in range(max_new_tokens):
        directives = [LEAVE_ALONE if each.finished else each.machine.directive(each.state) for each in transcripts]
        for row, sampled in enumerate(step(generator, directives)):
            if not transcripts[row].finished:
                show(row, transcripts[row].append(*sampled))
        if generator.is_done() or all(transcript.finished for transcript in transcripts):
            break
    for row, transcript in enumerate(transcripts):
        show(row, transcript.finish())
