"""The llama-cpp-python processor, by contract."""

import gc
import weakref
from itertools import islice

import numpy as np
import pytest

from thinkcap import BudgetError, ModelError
from thinkcap.engines.llama_cpp import ThinkingBudget

from support.cases import ANSWER, ENDLESS
from support.fakes import llama_cpp
from support.script import Script
from support.toy import encode, prompt_ids, toy_tokenizer

TOKENIZER = toy_tokenizer("pre_opened")
PROMPT = prompt_ids(TOKENIZER)


@pytest.fixture(autouse=True)
def library():
    with llama_cpp.library():
        yield


def llama(wants=ENDLESS, **settings):
    llm = llama_cpp.Llama(TOKENIZER, **settings)
    llm.script = Script(TOKENIZER, wants, ANSWER)
    return llm


def respond(llm, cap, prompt=PROMPT, before=()):
    return cap.result(llm.generate(prompt, logits_processor=[*before, cap]))


def test_a_token_at_which_only_the_library_stops_closes_the_thought():
    llm = llama(" so<|pad|>" + ENDLESS, stops=encode(TOKENIZER, "<|pad|>"))
    response = respond(llm, ThinkingBudget(llm, 5))
    assert (response.reasoning, response.content, response.report.closed_by) == ("so", "42", "eos")


def test_the_context_bounds_the_budget():
    llm = llama(n_ctx=len(PROMPT) + 40)
    assert respond(llm, ThinkingBudget(llm)).report.budget == 25


def test_a_nearly_full_context_raises_nothing_in_the_callback():
    llm = llama(n_ctx=len(PROMPT) + 4)
    response = respond(llm, ThinkingBudget(llm, 5))
    assert (response.report.budget, response.content) == (0, "42")


def test_the_close_outranks_an_earlier_ban():
    def bans_the_close(_, scores):
        scores[encode(TOKENIZER, ["\n", "</think>"])] = -np.inf
        return scores

    llm = llama()
    assert respond(llm, ThinkingBudget(llm, 5), before=[bans_the_close]).content == "42"


def test_a_completion_dropped_in_mid_close_leaves_nothing_behind():
    llm, other = llama(), prompt_ids(TOKENIZER, "And heads?")
    cap = ThinkingBudget(llm, 5)
    list(islice(llm.generate(PROMPT, logits_processor=[cap]), 6))
    assert respond(llm, cap, other) == respond(llm, ThinkingBudget(llm, 5), other)


def test_a_draft_model_is_refused():
    with pytest.raises(BudgetError, match="load the model without one"):
        ThinkingBudget(llama(draft_model=object()), 5)


def test_mistakes_are_named():
    cap = ThinkingBudget(llama(), 5)
    with pytest.raises(BudgetError, match="has not been used"):
        cap.result([1, 2])
    with pytest.raises(BudgetError, match=r"llm\.generate"):
        cap.result({"choices": []})
    with pytest.raises(ModelError, match=r"expected a llama_cpp\.Llama"):
        ThinkingBudget(TOKENIZER, 5)


def test_the_compiled_format_does_not_keep_the_model_in_memory():
    llm = llama()
    ThinkingBudget(llm, 5)
    reference = weakref.ref(llm)
    del llm
    gc.collect()
    assert reference() is None
