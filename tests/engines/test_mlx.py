"""The mlx-lm processor, by contract."""

from itertools import islice
from types import SimpleNamespace

import pytest

from thinkcap import BudgetError
from thinkcap.engines.mlx import ThinkingBudget

from support.cases import ANSWER, ENDLESS
from support.fakes import mlx
from support.script import Script
from support.toy import encode, prompt_ids, toy_tokenizer

TOKENIZER = toy_tokenizer("pre_opened")
PROMPT = prompt_ids(TOKENIZER)


@pytest.fixture(autouse=True)
def library():
    with mlx.library():
        yield


def steps(cap, wants=ENDLESS, prompt=PROMPT):
    return mlx.generate_step(cap, prompt, Script(TOKENIZER, wants, ANSWER))


def speculative_steps(cap, prompt=PROMPT, drafts=ENDLESS):
    return mlx.speculative_generate_step(cap, prompt, Script(TOKENIZER, ENDLESS, ANSWER), Script(TOKENIZER, drafts))


def test_the_wrappers_eos_ids_are_in_the_set():
    class Wrapper:
        eos_token_ids = frozenset(encode(TOKENIZER, "<|pad|>"))

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return getattr(TOKENIZER, name)

    cap = ThinkingBudget(Wrapper(), 5)
    assert cap.result(steps(cap, " so<|pad|>" + ENDLESS)).report.closed_by == "eos"


@pytest.mark.parametrize("prompt", [PROMPT, TOKENIZER.decode(PROMPT)])
@pytest.mark.parametrize("drafts", [ENDLESS, "</think>" + ENDLESS, "<|im_end|>" + ENDLESS])
def test_rejected_drafts_leave_no_state(prompt, drafts):
    plain, cap = ThinkingBudget(TOKENIZER, 5), ThinkingBudget(TOKENIZER, 5, prompt=prompt)
    assert cap.result(speculative_steps(cap, drafts=drafts)) == plain.result(steps(plain))


def test_a_draft_model_needs_the_prompt():
    with pytest.raises(BudgetError, match="prompt="):
        next(speculative_steps(ThinkingBudget(TOKENIZER, 5)))


def test_a_budget_given_to_the_wrong_sequence_is_refused():
    with pytest.raises(BudgetError, match="one for each sequence"):
        next(steps(ThinkingBudget(TOKENIZER, 5, prompt=PROMPT), prompt=prompt_ids(TOKENIZER, "And heads?")))


def test_one_object_shared_by_a_batch_still_cuts_each_sequence():
    cap = ThinkingBudget(TOKENIZER, 5, max_tokens=40)
    batch = zip(steps(cap), steps(cap, prompt=prompt_ids(TOKENIZER, "And how many heads?")), strict=False)
    first, second = zip(*islice(batch, 10), strict=True)
    alone = ThinkingBudget(TOKENIZER, 5, max_tokens=40)
    assert first == second == tuple(islice(steps(alone), 10))


def test_an_object_serves_one_generation_after_another():
    cap = ThinkingBudget(TOKENIZER, 5, max_tokens=-1)
    list(islice(steps(cap), 5))
    response = cap.result(SimpleNamespace(token=token) for token in steps(cap))
    assert (response.report.reasoning_tokens, response.content) == (5, "42")
