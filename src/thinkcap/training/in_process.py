"""Rollouts from the model that a TRL trainer is training."""

from typing import Any
from unittest.mock import patch

import torch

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
    """TRL's own generation runs, so images, sharded parameters and checkpointing are handled as without a budget."""
    if trainer.args.use_vllm:
        raise refusal("use_vllm", "needs a client; give rollout_func a Client of that server")
    model = trainer.accelerator.unwrap_model(trainer.model_wrapped)
    budget = ThinkingBudget(
        trainer.processing_class,
        max_tokens=trainer.generation_config.max_new_tokens,
        model=model,
        chat_template_kwargs=trainer.chat_template_kwargs,
        **options,
    )
    logprobs, plain_generate, outputs = _Logprobs(trainer.temperature), model.generate, []

    def budgeted_generate(**inputs: Any) -> Any:
        outputs.append(plain_generate(**inputs, logits_processor=[logprobs, budget]))
        return outputs[-1]

    prompt_ids, images, multimodal_fields = trainer._tokenize_prompts(prompts)
    # TRL has no way to pass a logits processor, and its continuous batching would not call `generate`.
    with (
        patch.object(model, "generate", budgeted_generate),
        patch.object(trainer, "use_transformers_continuous_batching", False),
    ):
        trainer._generate_single_turn(prompt_ids, images, multimodal_fields, trainer.num_generations)
    [sequences] = outputs
    responses = budget.results(sequences)
    for response, row in zip(responses, logprobs.rows(sequences), strict=True):
        for token, logprob in zip(response.tokens, row, strict=False):  # A row runs on into padding.
            token.logprob = None if token.forced else logprob
    return responses
