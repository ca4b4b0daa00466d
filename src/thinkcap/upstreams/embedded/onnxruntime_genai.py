"""An ONNX Runtime GenAI model, run in this process."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from thinkcap.core import BudgetError, Directive, ModelError
from thinkcap.engines._shared.extras import require
from thinkcap.engines.onnxruntime_genai.steps import step_for
from thinkcap.formats.hub import first_line, load_tokenizer
from thinkcap.upstreams.embedded.runner import Sampling

_SEEDS = 2**31


class OnnxRunner:
    def __init__(self, folder: Path) -> None:
        require("onnxruntime-genai", "onnxruntime_genai")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The engine reports usage unless told before its import.
        import onnxruntime_genai

        self._engine = onnxruntime_genai
        self._tokenizer = load_tokenizer(str(folder))
        try:
            self._model = onnxruntime_genai.Model(str(folder))
        except RuntimeError as error:
            raise ModelError(f"cannot load the weights of {folder}: {first_line(error)}") from error

    def encode(self, prompt: str) -> list[int]:
        return list(self._tokenizer.encode(prompt, add_special_tokens=False, verbose=False))

    def generate(
        self,
        prompt_ids: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        directive: Callable[[], Directive],
        accept: Callable[[int, int], bool],
    ) -> None:
        params = self._engine.GeneratorParams(self._model)
        params.set_search_options(max_length=len(prompt_ids) + max_tokens, **_search_options(sampling))
        generator = self._engine.Generator(self._model, params)
        generator.append_tokens(list(prompt_ids))
        step = step_for(generator)
        while not generator.is_done():
            if sampling.bias:
                logits = generator.get_logits()
                generator.set_logits(logits + sampling.bias(logits.shape[-1]))
            if sampling.observe:
                sampling.observe(generator.get_logits()[0, -1].copy())
            if not accept(*step(generator, [directive()])[0]):
                return


def _search_options(sampling: Sampling) -> dict[str, Any]:
    if sampling.min_p:
        raise BudgetError("ONNX Runtime GenAI has no min_p; leave it out, or use top_p")
    options = {
        "do_sample": None if sampling.temperature is None else sampling.temperature > 0,
        "temperature": sampling.temperature or None,
        "top_p": sampling.top_p,
        "top_k": None if sampling.top_k is None else max(sampling.top_k, 0),
        "repetition_penalty": sampling.repetition_penalty,
        "random_seed": None if sampling.seed is None else sampling.seed % _SEEDS,
        "batch_size": 1,
        "num_beams": 1,
        "no_repeat_ngram_size": 0,
    }
    return {name: value for name, value in options.items() if value is not None}
