"""The processor on hand-made scores."""

import random
import subprocess
import sys
from math import inf, nan

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper

from thinkcap import BudgetError, FormatError
from thinkcap.engines.transformers import ThinkingBudget

from support.machines import toy_machine
from support.script import run_on
from support.toy import WORDS, encode, prompt_ids, toy_tokenizer


@pytest.fixture
def tokenizer():
    return toy_tokenizer("pre_opened")


def permitted(cap, rows, width=400):
    scores = cap(torch.tensor(rows), torch.zeros(len(rows), width))
    return [set(row.isfinite().nonzero()[:, 0].tolist()) for row in scores]


def forced(cap, rows):
    return [len(tokens) == 1 for tokens in permitted(cap, rows)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("incoming", [-inf, nan, inf, -100.0])
def test_forced_token_survives_masks_and_samplers(tokenizer, dtype, incoming):
    ids, [end] = torch.tensor([prompt_ids(tokenizer)]), encode(tokenizer, "</think>")
    scores = torch.ones(1, len(tokenizer), dtype=dtype)
    scores[0, end] = incoming
    scores = ThinkingBudget(tokenizer, 0)(ids, scores)
    probabilities = TopKLogitsWarper(20)(ids, TemperatureLogitsWarper(0.6)(ids, scores)).softmax(-1)
    assert scores.dtype == dtype
    assert probabilities[0, end] == probabilities.sum() == 1


def test_a_row_that_another_mask_left_only_an_eos_can_still_be_sampled(tokenizer):
    scores = torch.full((1, len(tokenizer)), -inf)
    scores[0, tokenizer.eos_token_id] = 0
    steered = ThinkingBudget(tokenizer, 5)(torch.tensor([prompt_ids(tokenizer, enable_thinking=False)]), scores)
    assert torch.equal(steered, scores)


def test_raw_scores_are_not_changed(tokenizer):
    scores = torch.ones(1, len(tokenizer))
    ThinkingBudget(tokenizer, 0)(torch.tensor([prompt_ids(tokenizer)]), scores)
    assert scores.eq(1).all()


def test_state_moves_with_its_row(tokenizer):
    cap, prompt = ThinkingBudget(tokenizer, 3), prompt_ids(tokenizer)
    thinking, closed = encode(tokenizer, " so we add"), encode(tokenizer, "</think> we add")
    for size in range(4):
        rows = [prompt + thinking[:size], prompt + closed[:size]]
        was_forced = forced(cap, rows[::-1] if size % 2 else rows)
    assert was_forced == [False, True]


def test_an_abandoned_call_leaves_nothing_behind(tokenizer):
    cap, prompt = ThinkingBudget(tokenizer, 2), prompt_ids(tokenizer)
    history = prompt + encode(tokenizer, " so we\n")
    for size in range(len(prompt), len(history) + 1):
        permitted(cap, [history[:size]])
    for question in ("How many legs? so", "How many legs? so we", "How many legs? so we add one", "Why?"):
        other = [prompt_ids(tokenizer, question)]
        assert permitted(cap, other) == permitted(ThinkingBudget(tokenizer, 2), other)


def test_repeated_call_changes_nothing(tokenizer):
    cap, history, forced_tokens = ThinkingBudget(tokenizer, 1), prompt_ids(tokenizer, prefill="so"), []
    for _ in range(3):
        first, again = (permitted(cap, [history + forced_tokens]) for _ in range(2))
        assert first == again
        forced_tokens += again[0]
    assert tokenizer.decode(forced_tokens) == "\n</think>\n\n"


def test_each_prompt_has_its_own_budget(tokenizer):
    assert forced(ThinkingBudget(tokenizer, [0, None]), [prompt_ids(tokenizer)] * 4) == [True, True, False, False]
    with pytest.raises(BudgetError, match="2 budgets do not fit 3 rows"):
        forced(ThinkingBudget(tokenizer, [0, None]), [prompt_ids(tokenizer)] * 3)


def test_a_step_reads_a_few_columns(tokenizer):
    class Watched(torch.Tensor):
        def tolist(self):
            read.append(self.numel())
            return super().tolist()

    read, cap, prompt = [], ThinkingBudget(tokenizer, None), prompt_ids(tokenizer)
    history = torch.tensor([prompt + encode(tokenizer, run_on(500))]).as_subclass(Watched)
    for size in range(len(prompt), history.shape[1]):
        read.clear()
        cap(history[:, :size], torch.zeros(1, 400))
    assert 0 < sum(read) < 100


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_fork_swap_and_roll_back_get_the_state_of_their_tokens(tokenizer, seed):
    """Rows differ rarely, and so long ago that their latest tokens cannot tell them apart."""
    chance, budget = random.Random(seed), 70
    cap, machine = ThinkingBudget(tokenizer, budget, max_tokens=200), toy_machine("pre_opened", budget)
    prompts = [prompt_ids(tokenizer, prefill=f"{first} {'so ' * 30}") for first in (WORDS[0], "</think>")]
    usual, *rare = encode(tokenizer, [" so", "</think>", "<think>", " we"])
    outputs = [(prompt, []) for prompt in prompts for _ in range(3)]
    for _ in range(70):
        rows = permitted(cap, [prompt + output for prompt, output in outputs])
        directives = [
            machine.directive(machine.replay(machine.start(prompt, 200), output)) for prompt, output in outputs
        ]
        assert rows == [set(filter(directive.permits, range(400))) for directive in directives]
        if chance.random() < 0.1:
            back = chance.randint(1, 3)
            outputs = [(prompt, output[:-back]) for prompt, output in outputs]
            continue
        parents = [chance.randrange(6) if chance.random() < 0.05 else row for row in chance.sample(range(6), 6)]
        wishes = [chance.choice(rare) if chance.random() < 0.01 else usual for _ in parents]
        outputs = [
            (outputs[row][0], [*outputs[row][1], wish if wish in rows[row] else min(rows[row])])
            for row, wish in zip(parents, wishes, strict=True)
        ]


def test_output_layer_narrower_than_the_markers_is_refused(tokenizer):
    with pytest.raises(FormatError, match="outside the model's 260 logits"):
        permitted(ThinkingBudget(tokenizer, 0), [prompt_ids(tokenizer)], width=260)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": [3, 1.5]}, "got 1.5"),
        ({"budget": []}, "empty list"),
        ({"max_tokens": 4}, "raise max_tokens"),
        ({"max_token": 40}, "did you mean 'max_tokens'"),
        ({"eos_token_ids": "</s>"}, "must be a token id"),
        ({"answer_tokens": 9}, "give max_tokens too"),
    ],
)
def test_bad_arguments_are_refused_at_once(tokenizer, arguments, message):
    with pytest.raises(BudgetError, match=message):
        ThinkingBudget(tokenizer, **arguments)


def test_importing_thinkcap_imports_no_engine():
    code = "import sys, thinkcap, thinkcap.engines, thinkcap.cli; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
