"""An ONNX Runtime GenAI model, run in this process."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from thinkcap.core import BudgetError, Directive, ModelError
from thinkcap.engines._shared.extras import require
from thinkcap.engines._shared.numpy_rows import steer
from thinkcap.engines.onnxruntime_genai.steps import step_for
from thinkcap.formats.hub import first_line, load_tokenizer
from thinkcap.upstreams.embedded.runner import Accept, NextDirective, Sampling, reusable

_SEEDS = 2**31


class _Kept(NamedTuple):
    """The last call's generator. Its options were fixed when it was made."""

    generator: Any
    options: dict[str, Any]
    max_length: int


class OnnxRunner:
    cached_tokens = 0
    _kept: _Kept | None = None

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
        self, prompt_ids: Sequence[int], max_tokens: int, sampling: Sampling, directive: NextDirective, accept: Accept
    ) -> None:
        options, max_length = _search_options(sampling), len(prompt_ids) + max_tokens
        self.cached_tokens = self._rewind(prompt_ids, options, max_length) if sampling.resume else 0
        kept, self._kept = self._kept if self.cached_tokens else None, None  # A failure may leave it half written.
        kept = kept or self._new_generator(options, max_length)
        generator = kept.generator
        generator.append_tokens(list(prompt_ids[self.cached_tokens :]))
        step = step_for(generator)
        for _ in range(max_tokens):
            if sampling.bias:
                logits = generator.get_logits()
                generator.set_logits(logits + sampling.bias(logits.shape[-1]))
            if sampling.observe:
                sampling.observe(generator.get_logits()[0, -1].copy())
            wanted = directive()
            if kept.options != options:  # A greedy call, on a generator that samples.
                scores = generator.get_logits()[0, -1]
                steer(scores, wanted)
                wanted = Directive(force=int(scores.argmax()))
            if not accept(*step(generator, [wanted])[0]) or generator.is_done():
                break
        self._kept = kept

    def _new_generator(self, options: dict[str, Any], max_length: int) -> _Kept:
        params = self._engine.GeneratorParams(self._model)
        params.set_search_options(max_length=max_length, **options)
        return _Kept(self._engine.Generator(self._model, params), options, max_length)

    def _rewind(self, prompt_ids: Sequence[int], options: dict[str, Any], max_length: int) -> int:
        """Cut the kept generator back to what this prompt shares with it. Returns that length, or 0 if it cannot."""
        kept = self._kept
        if not kept or max_length > kept.max_length or options not in (kept.options, _PLAIN_GREEDY):
            return 0
        shared = reusable(kept.generator.get_sequence(0)[:-1].tolist(), prompt_ids)  # The last was never fed.
        try:
            kept.generator.rewind_to(shared)
        except RuntimeError:  # Recurrent layers have no earlier state to go back to.
            return 0
        return shared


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


_PLAIN_GREEDY = _search_options(Sampling(temperature=0))
