"""A transformers model, run in this process."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.utils.logging import disable_progress_bar

from thinkcap.core import NO_HINT, ModelError
from thinkcap.engines._shared.extras import require
from thinkcap.engines._shared.torch_rows import steer
from thinkcap.formats.hub import first_line, load_tokenizer
from thinkcap.upstreams.embedded.runner import Accept, NextDirective, Sampling, reusable

_SAMPLERS = {"temperature", "top_p", "top_k", "min_p"}


class TransformersRunner:
    cached_tokens = 0

    def __init__(self, name: str) -> None:
        require("transformers", "accelerate")
        name = str(Path(name).expanduser()) if name.startswith("~") else name
        disable_progress_bar()
        enable_progress_bars()  # Of the two, only a download is slow enough to need one.
        self._tokenizer = load_tokenizer(name)
        self._last: Any = None
        # "auto" spreads a large model over GPUs, but on a CPU it would spill to disk.
        placement = "auto" if torch.cuda.is_available() or torch.backends.mps.is_available() else None
        try:
            self._model = AutoModelForCausalLM.from_pretrained(
                name, dtype="auto", device_map=placement, trust_remote_code=False
            )
        except Exception as error:  # Each weight format raises its own kinds.
            raise ModelError(f"cannot load the weights of {name}: {first_line(error)}") from error
        # Later versions of transformers rename it.
        self._cache_name = "cache" if "cache" in signature(self._model.forward).parameters else "past_key_values"

    def encode(self, prompt: str) -> list[int]:
        return list(self._tokenizer.encode(prompt, add_special_tokens=False, verbose=False))

    def generate(
        self, prompt_ids: Sequence[int], max_tokens: int, sampling: Sampling, directive: NextDirective, accept: Accept
    ) -> None:
        hints = [NO_HINT]

        def process(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if sampling.bias:
                scores = scores + torch.from_numpy(sampling.bias(scores.shape[-1])).to(scores.device)
            if sampling.observe:
                sampling.observe(scores[0].to("cpu", torch.float32, copy=True).numpy())
            hints[:] = steer(scores, [directive()])
            return scores

        def is_done(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.tensor([not accept(int(ids[0, -1]), hints[0])], device=ids.device)

        settings = {name: value for name, value in vars(sampling).items() if type(value) in (int, float)}
        if "seed" in settings:
            torch.manual_seed(settings.pop("seed") % 2**64)
        if sampling.temperature == 0:
            settings = {name: value for name, value in settings.items() if name not in _SAMPLERS} | {"do_sample": False}
        elif settings.keys() & _SAMPLERS:
            settings["do_sample"] = True
        ids = torch.tensor([prompt_ids], device=self._model.device)
        cache = self._cache_for(prompt_ids) if sampling.resume else None
        self.cached_tokens = cache.get_seq_length() if cache else 0
        self._last = None  # A failure may leave its cache half written.
        self._last = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            num_beams=1,
            logits_processor=[process],
            stopping_criteria=[is_done],
            return_dict_in_generate=True,
            **({self._cache_name: cache} if cache else {}),
            **settings,
        )

    def _cache_for(self, prompt_ids: Sequence[int]) -> Any:
        """The last call's cache, cut back to what this prompt shares with it. Only full attention can be cut back."""
        cache = getattr(self._last, self._cache_name, None)
        if not isinstance(cache, DynamicCache) or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return None
        held = cache.get_seq_length()
        shared = reusable(self._last.sequences[0, :held].tolist(), prompt_ids)
        if shared < held:
            cache.crop(shared - held)
        return cache if shared else None
