"""A GGUF model, run in this process."""

import random
from collections.abc import Sequence
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

from thinkcap.core import NO_HINT, ModelError
from thinkcap.engines._shared.extras import require
from thinkcap.engines._shared.numpy_rows import steer
from thinkcap.formats.hub import first_line
from thinkcap.upstreams.embedded.runner import Accept, NextDirective, Sampling

# llama.cpp allocates its whole context at once, and the length that a model was trained on can take tens of gigabytes.
_CONTEXT_STEP = 8192
_SEEDS = 2**32 - 1


class LlamaCppRunner:
    cached_tokens = 0

    def __init__(self, path: Path) -> None:
        require("llama-cpp", "llama_cpp")
        self._path = path
        self._llm = self._load(_CONTEXT_STEP)

    def encode(self, prompt: str) -> list[int]:
        return list(self._llm.tokenize(prompt.encode(), add_bos=False, special=True))

    def generate(
        self, prompt_ids: Sequence[int], max_tokens: int, sampling: Sampling, directive: NextDirective, accept: Accept
    ) -> None:
        from llama_cpp import llama_perf_context, llama_perf_context_reset

        self._make_room(len(prompt_ids) + max_tokens)
        llama_perf_context_reset(self._llm.ctx)
        hint = NO_HINT
        failures: list[BaseException] = []

        def process(_: object, scores: Any) -> Any:
            nonlocal hint
            try:
                if sampling.bias:
                    scores += sampling.bias(len(scores))
                if sampling.observe:
                    sampling.observe(scores.copy())
                hint = int(steer(scores, directive()))
            except BaseException as failure:  # The C caller would drop it, even a Ctrl-C.
                failures.append(failure)
            return scores

        settings = {
            "temp": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        self._llm.set_seed(random.randrange(_SEEDS) if sampling.seed is None else sampling.seed % _SEEDS)
        for token in islice(self._llm.generate(prompt_ids, logits_processor=[process], **given), max_tokens):
            if failures:
                raise failures[0]
            self.cached_tokens = len(prompt_ids) - llama_perf_context(self._llm.ctx).n_p_eval
            if not accept(token, hint):
                return

    def _make_room(self, tokens: int) -> None:
        if tokens <= (held := self._llm.n_ctx()):
            return
        self._llm.close()  # First, since two copies of the weights may not fit.
        try:
            self._llm = self._load(ceil(tokens / _CONTEXT_STEP) * _CONTEXT_STEP)
        except ModelError:
            self._llm = self._load(held)  # Later requests may be shorter.
            raise

    def _load(self, context_tokens: int) -> Any:
        from llama_cpp import Llama

        try:
            return Llama(str(self._path), n_ctx=context_tokens, n_gpu_layers=-1, verbose=False)
        except ValueError as error:
            raise ModelError(
                f"llama.cpp cannot load {self._path} with a context of {context_tokens} tokens: {first_line(error)}; "
                "check that the file is whole and fits in memory, or upgrade llama-cpp-python"
            ) from error
