"""ONNX Runtime GenAI with real weights."""

import json
from functools import cache

import numpy as np
import onnxruntime_genai as og
import pytest

from thinkcap import BudgetError
from thinkcap.engines.onnxruntime_genai import ThinkingBudget

from support.cached import built, thinkcap_run
from support.savings import check_penalty_and_prefix
from support.trials import check_trials_leave_no_trace

FOLDER = built("onnxruntime_genai", "thinker")
REPETITIVE = "Repeat this: red green blue red green blue red green blue red green blue"


@cache
def load(*eos_tokens):
    config = og.Config(str(FOLDER))
    overlay = {"decoder": {"session_options": {"intra_op_num_threads": 1}}}
    if eos_tokens:
        overlay["eos_token_id"] = [encode(text)[0] for text in eos_tokens]
    config.overlay(json.dumps({"model": overlay}))
    return og.Model(config)


@cache
def tokenizer():
    return og.Tokenizer(load())


def encode(text):
    return tokenizer().encode(text).tolist()


def turn(question, thought=""):
    return encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n{thought}")


def start(model=None, ngram_size=0, **search):
    params = og.GeneratorParams(model or load())
    params.set_search_options(**{"max_length": 256, **search})
    params.set_speculative_options(ngram_size=ngram_size)
    return og.Generator(model or load(), params), params


def budget(tokens, max_tokens=24, model=None):
    return ThinkingBudget(FOLDER, tokens, model=model or load(), max_tokens=max_tokens)


def test_the_thought_is_cut_and_the_answer_follows():
    pieces = []
    (response,) = budget(8).generate(*start(), turn("Why is the sky blue?"), lambda *piece: pieces.append(piece))
    assert (response.report.reasoning_tokens, response.report.closed_by) == (8, "budget")
    assert response.content.strip() and "think>" not in response.content
    assert ["".join(piece[n] for piece in pieces) for n in (1, 2)] == [response.reasoning, response.content]


def test_each_row_of_a_batch_gets_what_it_gets_alone():
    prompts, budgets = [turn("Why is the sky blue?"), turn("What is a prime number, and why does it matter?")], [3, 9]
    alone = [budget(tokens).generate(*start(), prompt)[0] for prompt, tokens in zip(prompts, budgets, strict=True)]
    assert budget(budgets).generate(*start(batch_size=2), prompts) == alone


@pytest.mark.parametrize("tokens", [9, 10, 11, 12])
def test_ngram_speculation_changes_nothing(tokens):
    prompt, (generator, params) = turn(REPETITIVE, "red green blue red"), start(ngram_size=2)
    assert budget(tokens, 28).generate(generator, params, prompt) == budget(tokens, 28).generate(*start(), prompt)
    assert generator.get_speculative_stats()["draft_tokens_accepted"] > 0


def test_an_eos_that_speculation_lets_through_is_taken_back():
    prompt, (generator, params) = turn("Say hi", "Hello! How can I help you today?"), start(ngram_size=2)
    generator_alone, _ = start()
    generator_alone.append_tokens(prompt)
    assert generator_alone.get_logits().argmax() == encode("<|im_end|>")[0]
    assert budget(14, 32).generate(generator, params, prompt) == budget(14, 32).generate(*start(), prompt)


@pytest.mark.parametrize("ngram_size", [0, 2])
def test_sampling_with_top_k_still_closes(ngram_size):
    session = start(ngram_size=ngram_size, do_sample=True, top_k=20, temperature=1.2, random_seed=1)
    (response,) = budget(6).generate(*session, turn(REPETITIVE))
    assert response.report.reasoning_tokens <= 6 and response.report.closed_by and response.content.strip()


@pytest.mark.parametrize("ngram_size", [0, 2])
@pytest.mark.parametrize("eos_tokens", [("<|endoftext|>", ".", "<|im_end|>"), ("<|im_end|>", ".", "<|endoftext|>"), ()])
def test_the_next_turn_continues_from_the_last_token_chosen(eos_tokens, ngram_size):
    """The turn ends at the full stop where that is an EOS, and otherwise wherever it runs out."""
    model = load(*eos_tokens)
    generator, params = start(model, ngram_size)
    cap = budget(3, 48 if eos_tokens else 16, model)
    (first,) = cap.generate(generator, params, turn("What is the capital of France?"))
    history = generator.get_sequence(0).tolist()
    if eos_tokens:
        assert first.report.eos_token_id == encode(".")[0]
        history += encode(".")
    follow_up = encode("\n") + turn("And of Italy?")
    cap = budget(3, 16, model)
    assert cap.generate(generator, params, follow_up) == cap.generate(*start(model), history + follow_up)
    assert generator.get_sequence(0).tolist()[: len(history + follow_up)] == history + follow_up


def test_max_length_bounds_the_budget():
    prompt = turn("Why is the sky blue?")
    (response,) = budget(None, None).generate(*start(max_length=len(prompt) + 24), np.array(prompt))
    assert response.report.closed_by == "answer_reserve" and response.content.strip()


def test_beams_are_refused():
    with pytest.raises(BudgetError, match="num_beams=1"):
        budget(8).generate(*start(num_beams=2), turn("Why?"))


def test_run_takes_a_folder():
    reply = thinkcap_run(FOLDER, "--budget", "8", "--max-tokens", "24", "--temperature", "0", "--seed", "1")
    assert reply["report"]["reasoning_tokens"] == 8 and reply["content"].strip()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 1}])
def test_the_embedded_engine_makes_trials_from_its_cache(caplog, sampling):
    check_trials_leave_no_trace(FOLDER, caplog, **sampling)


def test_the_options_that_save_tokens():
    check_penalty_and_prefix(str(FOLDER))
