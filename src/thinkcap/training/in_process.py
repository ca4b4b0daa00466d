"""Rollouts from the model that a TRL trainer is training."""

from typing import Any

import torch
from trl.models.utils import unwrap_model_for_generation

from thinkcap.core import Response, refusal
from thinkcap.engines.transformers import ThinkingBudget


class _Logprobs:
    """A logits processor that keeps the log-probability of each token, which it learns one step later."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._latest: torch.Tensor | None = None
        self._chosen: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._take_last(input_ids)
        self._latest = (scores / self._temperature).log_softmax(-1)
        return scores

    def rows(self, sequences: torch.Tensor) -> list[list[float]]:
        self._take_last(sequences)
        return torch.cat(self._chosen, dim=1).tolist()

    def _take_last(self, sequences: torch.Tensor) -> None:
        if self._latest is not None:
            self._chosen.append(self._latest.gather(1, sequences[:, -1:]))


def generate(prompts: list[Any], trainer: Any, options: dict[str, Any]) -> list[Response]:
    config, tokenizer = trainer.args, trainer.processing_class
    if config.use_vllm:
        raise refusal("use_vllm", "needs a client; give rollout_func a Client of that server")
    template_options, raw = config.chat_template_kwargs or {}, isinstance(prompts[0], str)
    if not raw:
        prompts = tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True, **template_options)
    inputs = tokenizer(text=prompts, add_special_tokens=raw, padding=True, padding_side="left", return_tensors="pt")
    logprobs = _Logprobs(config.temperature)
    with (
        unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gather_deepspeed3_params=config.ds3_gather_for_generation,
            generation_kwargs=trainer.generation_kwargs,
        ) as model,
        torch.no_grad(),
    ):
        max_tokens = config.max_completion_length
        budget = ThinkingBudget(
            tokenizer, max_tokens=max_tokens, model=model, chat_template_kwargs=template_options, **options
        )
        sequences = model.generate(
            **inputs.to(trainer.accelerator.device),
            generation_config=trainer.generation_config,
            logits_processor=[logprobs, budget],
        )
    responses = budget.results(sequences)
    for response, row in zip(responses, logprobs.rows(sequences), strict=True):
        for token, logprob in zip(response.tokens, row, strict=False):  # A row runs on into padding.
            token.logprob = None if token.forced else logprob
    return responses
