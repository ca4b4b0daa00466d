"""Real GRPO steps."""

from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from transformers import AutoProcessor, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from thinkcap import RequestError
from thinkcap.training import rollout_func

from support.shared import shared_path
from support.thinker import thinker_folder

BUDGET, GENERATIONS = 6, 4
QUESTIONS = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Tell me about cats.")]
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Watched(GRPOTrainer):
    """Keeps each step's log-probabilities, and with them the loss's gradient for each token."""

    def _get_per_token_logps_and_entropies(self, model, input_ids, *arguments, **options):
        logprobs, *others = super()._get_per_token_logps_and_entropies(model, input_ids, *arguments, **options)
        if logprobs.requires_grad:
            logprobs.retain_grad()
            self.steps.append((input_ids[:, -logprobs.shape[1] :], logprobs))
        return logprobs, *others


def trainer_of(folder, dataset, tmp_path, settings, **arguments):
    def reward(thinkcap, **_):
        trainer.responses.extend(thinkcap)
        return [float(2**rank) for rank in range(len(thinkcap))]  # No reward is the mean, so each has an advantage.

    config = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=len(dataset["prompt"]),
        num_generations=GENERATIONS,
        per_device_train_batch_size=GENERATIONS,
        max_completion_length=32,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        **{"gradient_checkpointing": False} | settings,
    )
    trainer = Watched(
        str(folder),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict(dataset),
        rollout_func=rollout_func(budget=BUDGET),
        **arguments,
    )
    trainer.steps, trainer.responses = [], []
    return trainer


def train_and_check(trainer):
    """Each rollout has an answer, was sampled from what the loss sees, and has no gradient on its forced tokens."""
    trainer.train()
    assert len(trainer.responses) == trainer.args.max_steps * GENERATIONS
    assert all(each.content.strip() and each.report.reasoning_tokens <= BUDGET for each in trainer.responses)
    rows = [row for ids, logprobs in trainer.steps for row in zip(ids.tolist(), logprobs, logprobs.grad, strict=True)]
    for response in trainer.responses:
        tokens = response.tokens
        _, logprobs, gradient = next(row for row in rows if row[0][: len(tokens)] == [token.id for token in tokens])
        forced = torch.tensor([token.forced for token in tokens])
        assert forced.any()
        assert torch.equal(gradient[: len(tokens)] == 0, forced)
        sampled = torch.tensor([token.logprob for token in tokens if not token.forced])
        torch.testing.assert_close(logprobs.detach()[: len(tokens)][~forced], sampled, atol=0.01, rtol=0)


def test_two_steps(tmp_path):
    train_and_check(trainer_of(thinker_folder(), {"prompt": QUESTIONS}, tmp_path, {}))


def test_the_trainers_settings_hold(tmp_path):
    settings = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False, "preserve_rng_state": False},
        "generation_kwargs": {"max_new_tokens": 20},
    }
    trainer = trainer_of(thinker_folder(), {"prompt": QUESTIONS[:1]}, tmp_path, settings)
    gather = trainer._dist.summon_full_params = Mock(wraps=trainer._dist.summon_full_params)
    train_and_check(trainer)
    gather.assert_called_once()
    assert max(len(response.tokens) for response in trainer.responses) <= 20
    assert trainer.model.model.layers[0]._gradient_checkpointing_func.keywords["preserve_rng_state"] is False


def test_the_model_sees_its_images(tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (64, 64), "red")
    template = shared_path("check", "smolvlm_thinking.jinja").read_text()
    processor = AutoProcessor.from_pretrained(SEEING, chat_template=template, do_image_splitting=False)
    dataset = {"prompt": [[{"role": "user", "content": "What colour is this?"}]], "image": [image]}
    train_and_check(trainer_of(SEEING, dataset, tmp_path, {}, processing_class=processor))


class Calculator:
    def reset(self, **_):
        pass

    def double(self, number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        return 2 * number


@pytest.mark.parametrize("arguments", [{"tools": [Calculator().double]}, {"environment_factory": Calculator}], ids=min)
def test_tools_are_refused_before_the_first_update(tmp_path, arguments):
    tokenizer = AutoTokenizer.from_pretrained(thinker_folder(), chat_template=qwen3_chat_template)
    trainer = trainer_of(thinker_folder(), {"prompt": QUESTIONS}, tmp_path, {}, processing_class=tokenizer, **arguments)
    with pytest.raises(RequestError, match="tools cannot be used with rollout_func"):
        trainer.train()
    assert not trainer.steps
