"""The processor inside `generate` and `pipeline`, with real weights."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from thinkcap import BudgetError
from thinkcap.engines.transformers import ThinkingBudget

from support.cases import CLOSE
from support.thinker import thinker_folder

QUESTIONS = ["Repeat after me: one two three four, one two three four, one two three four.", "Why is the sky blue?"]
BUDGET, MAX_TOKENS = 8, 26


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(thinker_folder(), padding_side="left")


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(thinker_folder(), dtype=torch.float32)


@pytest.fixture(scope="module")
def generate(model, tokenizer):
    def generate(cap, questions=QUESTIONS[:1], model=model, **settings):
        chats = [[{"role": "user", "content": question}] for question in questions]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        torch.manual_seed(0)
        output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, logits_processor=[cap], **settings)
        return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :]), cap.results(output)

    return generate


@pytest.fixture(scope="module")
def cap(model, tokenizer):
    """Shared, since an object must serve any number of calls."""
    return ThinkingBudget(tokenizer, BUDGET, max_tokens=MAX_TOKENS, model=model)


def assert_promises(tokenizer, texts, responses):
    for text, response in zip(texts, responses, strict=True):
        thought, _, answer = text.partition("</think>")
        assert len(tokenizer.encode(thought.strip())) <= BUDGET, text
        assert "<|im_end|>" not in thought
        assert "think>" not in answer
        assert response.content.strip()
        assert (response.reasoning, response.content) == (thought.strip(), answer.split("<|im_end|>")[0].lstrip())


def test_speculation_gives_the_tokens_of_plain_greedy(generate, cap, model):
    texts, responses = expected = generate(cap)
    assert CLOSE in texts[0]
    assert responses[0].report.closed_by == "budget"
    assert generate(cap, prompt_lookup_num_tokens=4, max_matching_ngram_size=1) == expected

    assistant = copy.deepcopy(model)
    assistant.model.layers[-1].mlp.down_proj.weight.data.zero_()  # So that some of its drafts are rejected.
    assert generate(cap, assistant_model=assistant) == expected


@pytest.mark.parametrize("eos", [["<|im_end|>"], ["<|im_end|>", "<|endoftext|>"], []], ids=["one", "several", "none"])
def test_every_beam_keeps_the_promises(generate, cap, tokenizer, model, monkeypatch, eos):
    monkeypatch.setattr(model.generation_config, "eos_token_id", tokenizer.convert_tokens_to_ids(eos) or None)
    cap = ThinkingBudget(tokenizer, BUDGET, max_tokens=MAX_TOKENS, model=model)
    texts, responses = generate(cap, num_beams=3, num_return_sequences=3)
    assert len(set(texts)) == 3
    assert_promises(tokenizer, texts, responses)


@pytest.mark.parametrize("settings", [{"top_k": 5}, {"num_beams": 2}], ids=["top_k", "beam_sample"])
def test_sampling_in_a_padded_batch(generate, cap, tokenizer, settings):
    assert_promises(tokenizer, *generate(cap, QUESTIONS, do_sample=True, num_return_sequences=2, **settings))


def test_a_budget_for_each_row(generate, tokenizer):
    _, responses = generate(ThinkingBudget(tokenizer, [0, 5], max_tokens=MAX_TOKENS), QUESTIONS)
    assert [response.report.reasoning_tokens for response in responses] == [0, 5]


def test_a_model_that_wants_to_stop_answers(generate, cap, tokenizer):
    """The bias makes an EOS the best token at every step."""
    texts, responses = generate(cap, sequence_bias=[[[tokenizer.eos_token_id], 100.0]])
    assert_promises(tokenizer, texts, responses)
    assert responses[0].finish_reason == "stop"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_a_wide_output_layer(generate, cap, tokenizer, model, dtype):
    wide = copy.deepcopy(model).to(dtype)
    wide.resize_token_embeddings(len(tokenizer) + 64, mean_resizing=False)
    assert_promises(tokenizer, *generate(cap, ["Hi"], model=wide))


def test_pipeline(cap, model, tokenizer):
    chat = pipeline("text-generation", model=model, tokenizer=tokenizer)
    messages = [{"role": "user", "content": QUESTIONS[1]}]
    [output] = chat(messages, max_new_tokens=MAX_TOKENS, do_sample=False, logits_processor=[cap], return_tensors=True)
    [response] = cap.results(output["generated_token_ids"])
    assert response.report.reasoning_tokens == BUDGET
    assert response.content


def test_the_context_bounds_max_tokens(generate, tokenizer, model, monkeypatch):
    monkeypatch.setattr(model.config, "max_position_embeddings", 40)
    cap = ThinkingBudget(tokenizer, 500, max_tokens=1000, model=model)
    _, [response] = generate(cap, ["Why is the sky blue?"])
    assert response.report.closed_by == "answer_reserve"
    assert response.report.budget < 15
    with pytest.raises(BudgetError, match="context holds 40"):
        generate(cap, ["Why? " * 40])
