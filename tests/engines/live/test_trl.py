"""Two real GRPO steps."""

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from thinkcap.training import rollout_func

from support.thinker import thinker_folder

BUDGET, GENERATIONS = 6, 4


class Watched(GRPOTrainer):
    """Keeps each step's log-probabilities, and with them the loss's gradient for each token."""

    def _get_per_token_logps_and_entropies(self, model, input_ids, *arguments, **options):
        logprobs, *others = super()._get_per_token_logps_and_entropies(model, input_ids, *arguments, **options)
        if logprobs.requires_grad:
            logprobs.retain_grad()
            self.steps.append((input_ids[:, -logprobs.shape[1] :], logprobs))
        return logprobs, *others


def test_every_rollout_has_an_answer_and_forced_tokens_get_no_gradient(tmp_path):
    responses = []

    def reward(thinkcap, **_):
        responses.extend(thinkcap)
        return [float(2**rank) for rank in range(len(thinkcap))]  # No reward is the mean, so each has an advantage.

    questions = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Tell me about cats.")]
    config = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=2,
        num_generations=GENERATIONS,
        per_device_train_batch_size=GENERATIONS,
        max_completion_length=32,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    trainer = Watched(
        str(thinker_folder()),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": questions}),
        processing_class=AutoTokenizer.from_pretrained(thinker_folder()),
        rollout_func=rollout_func(budget=BUDGET),
    )
    trainer.steps = []
    trainer.train()

    assert len(responses) == 2 * GENERATIONS
    assert all(each.content.strip() and each.report.reasoning_tokens <= BUDGET for each in responses)
    rows = [row for ids, logprobs in trainer.steps for row in zip(ids.tolist(), logprobs, logprobs.grad, strict=True)]
    for response in responses:
        tokens = response.tokens
        _, logprobs, gradient = next(row for row in rows if row[0][: len(tokens)] == [token.id for token in tokens])
        forced = torch.tensor([token.forced for token in tokens])
        assert forced.any()
        assert torch.equal(gradient[: len(tokens)] == 0, forced)
        sampled = torch.tensor([token.logprob for token in tokens if not token.forced])
        torch.testing.assert_close(logprobs.detach()[: len(tokens)][~forced], sampled, atol=0.01, rtol=0)
