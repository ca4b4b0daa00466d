"""mlx-lm with real weights. MLX's CPU backend is slow, so prompts and responses are very short."""

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_sampler

from thinkcap import BudgetError
from thinkcap.core import Directive
from thinkcap.engines._shared.numpy_rows import steer
from thinkcap.engines.mlx import ThinkingBudget

from support.thinker import thinker_folder

MAX_TOKENS = 16


@pytest.fixture(scope="module")
def loaded():
    model, tokenizer = mlx_lm.load(thinker_folder())
    model.set_dtype(mx.float32)  # Far quicker than bfloat16 on a CPU.
    return model, tokenizer


@pytest.fixture(scope="module")
def prompt(loaded):
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    return loaded[1].apply_chat_template(messages, add_generation_prompt=True, enable_thinking=True)


def respond(loaded, prompt, cap, **settings):
    return cap.result(mlx_lm.stream_generate(*loaded, prompt, MAX_TOKENS, logits_processors=[cap], **settings))


@pytest.fixture(scope="module")
def greedy(loaded, prompt):
    return respond(loaded, prompt, ThinkingBudget(loaded[1], 3, max_tokens=MAX_TOKENS))


def test_the_thought_is_cut_and_the_answer_follows(greedy):
    assert (greedy.report.reasoning_tokens, greedy.report.closed_by) == (3, "budget")
    assert greedy.content.strip() and "think>" not in greedy.content


def test_a_penalty_moves_the_thought_and_a_prefix_begins_the_answer(loaded, prompt, greedy):
    word = greedy.reasoning.split()[0]
    options = {"hesitation_penalty": 100, "hesitation_words": word, "answer_prefix": "So"}
    response = respond(loaded, prompt, ThinkingBudget(loaded[1], 3, max_tokens=MAX_TOKENS, **options))
    assert word not in response.reasoning.split() and response.content.startswith("So")


def test_sampling_with_top_k_still_closes(loaded, prompt):
    mx.random.seed(0)
    cap = ThinkingBudget(loaded[1], 2, max_tokens=MAX_TOKENS)
    response = respond(loaded, prompt, cap, sampler=make_sampler(temp=1.0, top_k=20))
    assert response.report.reasoning_tokens <= 2 and response.report.closed_by and response.content.strip()


def test_a_draft_model_changes_nothing(loaded, prompt, greedy):
    draft, _ = mlx_lm.load(thinker_folder())
    draft.set_dtype(mx.float32)
    draft.model.layers = draft.model.layers[:-2]  # Worse than the target, so that some drafts are rejected.
    with pytest.raises(BudgetError, match="prompt="):
        respond(loaded, prompt, ThinkingBudget(loaded[1], 3), draft_model=draft)
    cap = ThinkingBudget(loaded[1], 3, max_tokens=MAX_TOKENS, prompt=prompt)
    assert respond(loaded, prompt, cap, draft_model=draft) == greedy


def test_each_sequence_of_a_batch_has_its_own_budget(loaded, prompt, greedy):
    caps = [ThinkingBudget(loaded[1], budget, max_tokens=MAX_TOKENS) for budget in (3, 0)]
    batch = BatchGenerator(loaded[0], max_tokens=MAX_TOKENS)
    outputs = {uid: [] for uid in batch.insert([prompt, prompt], logits_processors=[[cap] for cap in caps])}
    while steps := batch.next_generated():
        for step in steps:
            outputs[step.uid].append(step.token)
    first, second = (cap.result(output) for cap, output in zip(caps, outputs.values(), strict=True))
    assert first == greedy
    assert second.report.reasoning_tokens == 0 and second.content.strip()


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize(
    ("directive", "expected", "wanted_eos"),
    [
        (Directive(force=1), [-mx.inf, 0, -mx.inf, -mx.inf], False),
        (Directive(allow=(0, 2)), [1, -mx.inf, 3, -mx.inf], False),
        (Directive(ban=(3,), eos_redirect=0, eos=(3,)), [4, 2, 3, -mx.inf], True),
    ],
)
def test_directives_on_mlx_arrays(dtype, directive, expected, wanted_eos):
    scores = mx.array([1, 2, 3, 4], dtype)
    assert bool(steer(scores, directive, mx)) is wanted_eos
    assert (scores.tolist(), scores.dtype) == (expected, dtype)
