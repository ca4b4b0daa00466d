"""A transformers model, run in this process."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from thinkcap.core import NO_HINT, Directive, ModelError
from thinkcap.engines._shared.extras import require
from thinkcap.engines._shared.runner import Sampling
from thinkcap.engines._shared.torch_rows import steer
from thinkcap.formats.hub import first_line, load_tokenizer


class TransformersRunner:
    def __init__(self, name: str) -> None:
        require("transformers", "accelerate")
        name = str(Path(name).expanduser()) if name.startswith("~") else name
        disable_progress_bar()
        enable_progress_bars()  # Of the two, only a download is slow enough to need one.
        self._tokenizer = load_tokenizer(name)
        # "auto" spreads a large model over GPUs, but on a CPU it would spill to disk.
        placement = "auto" if torch.cuda.is_available() or torch.backends.mps.is_available() else None
        try:
            self._model = AutoModelForCausalLM.from_pretrained(
                name, dtype="auto", device_map=placement, trust_remote_code=False
            )
        except Exception as error:  # Each weight format raises its own kinds.
            raise ModelError(f"cannot load the weights of {name}: {first_line(error)}") from error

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
        hints = [NO_HINT]

        def process(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if sampling.bias:
                scores = scores + torch.from_numpy(sampling.bias(scores.shape[-1])).to(scores.device)
            if sampling.observe:
                sampling.observe(scores[0])
            hints[:] = steer(scores, [directive()])
            return scores

        def is_done(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.tensor([not accept(int(ids[0, -1]), hints[0])], device=ids.device)

        settings = {name: value for name, value in vars(sampling).items() if isinstance(value, int | float)}
        if "seed" in settings:
            torch.manual_seed(settings.pop("seed") % 2**64)
        if sampling.temperature is not None:
            settings["do_sample"] = sampling.temperature > 0
        elif sampling.top_p is not None or sampling.top_k is not None or sampling.min_p is not None:
            settings["do_sample"] = True
        ids = torch.tensor([prompt_ids], device=self._model.device)
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            num_beams=1,
            logits_processor=[process],
            stopping_criteria=[is_done],
            **settings,
        )
