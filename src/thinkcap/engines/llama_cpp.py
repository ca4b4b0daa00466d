"""The budget as a logits processor for llama-cpp-python.

llama.cpp calls it from C, which drops exceptions, so all refusals come on construction.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
from numpy.typing import NDArray

from thinkcap.core import BudgetError, ModelError, Response
from thinkcap.engines._shared.numpy_rows import steer
from thinkcap.engines._shared.options import Options, machine_for, markers_from, policy_from
from thinkcap.engines._shared.single import Ids, SingleSequence
from thinkcap.formats.detect import Format, ModelFiles, detect
from thinkcap.formats.gguf import from_gguf
from thinkcap.formats.hub import eos_set

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ThinkingBudget"]

# Compiling takes a second or two, so each model's formats are kept for as long as the model is.
_formats: WeakKeyDictionary[Any, dict[tuple[object, ...], Format]] = WeakKeyDictionary()


class ThinkingBudget:
    """Holds a response's reasoning to `budget` tokens, and keeps room for its answer within `max_tokens`.

    `llm` is a `llama_cpp.Llama`, and `max_tokens` should equal the completion's. An object can serve any number of
    completions, one at a time.
    """

    def __init__(
        self, llm: Any, budget: int | None = None, *, max_tokens: int | None = None, **options: "Unpack[Options]"
    ) -> None:
        policy = policy_from(budget, options)
        if not hasattr(llm, "model_path"):
            raise ModelError(f"expected a llama_cpp.Llama; got {type(llm).__name__}")
        if llm.draft_model is not None:
            raise BudgetError(
                "with a draft_model, llama-cpp-python does not tell a processor which position it is sampling; "
                "load the model without one"
            )
        detected = _format_of(llm, options)
        machine = machine_for(detected.table, policy)
        machine.check(max_tokens)
        machine.check(min(max_tokens or llm.n_ctx(), llm.n_ctx()))

        self.eos_token_ids = sorted(detected.eos_token_ids)
        """The whole EOS set."""
        self._sequence = SingleSequence(machine, max_tokens, llm.n_ctx())

    def __call__(self, input_ids: Ids, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        row = self._sequence.row(input_ids)
        row.hint = int(steer(scores, row.machine.directive(row.state)))
        return scores

    def result(self, tokens: Iterable[int]) -> Response:
        """The reasoning, answer and report of the latest generation, from its ids or from `llm.generate` itself."""
        if isinstance(tokens, dict | str):
            raise BudgetError("a completion has lost its token ids; pass llm.generate(ids, logits_processor=[cap])")
        return self._sequence.result(tokens)


def _format_of(llm: Any, options: Options) -> Format:
    eos_token_ids, given = eos_set(options.get("eos_token_ids")), markers_from(options)
    template_options = options.get("chat_template_kwargs")
    key = eos_token_ids, given, json.dumps(template_options, sort_keys=True, default=repr)
    formats = _formats.setdefault(llm, {})
    if key not in formats:
        files = _files_of(proxy(llm))
        formats[key] = detect(
            replace(files, eos_token_ids=files.eos_token_ids | eos_token_ids), given, template_options
        )
    return formats[key]


def _files_of(llm: Any) -> ModelFiles:
    from llama_cpp import llama_model_get_vocab, llama_vocab_is_eog

    files = from_gguf(Path(llm.model_path), lambda text: llm.tokenize(text.encode(), add_bos=False))
    vocabulary = llama_model_get_vocab(llm.model)
    stops = (token for token in range(len(files.vocabulary.pieces)) if llama_vocab_is_eog(vocabulary, token))
    return replace(files, eos_token_ids=files.eos_token_ids.union(stops))
