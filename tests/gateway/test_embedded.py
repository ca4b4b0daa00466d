"""The real openai client, the gateway and real weights."""

import json

import ollama
import openai
import pytest

from thinkcap.gateway.policy.config import Config

from support.gateway import QUESTION, add_up, gateway
from support.thinker import thinker_folder

SHORT = {"max_tokens": 20, "temperature": 0}


@pytest.fixture(scope="module")
def running():
    with gateway(Config(budget=6), model=str(thinker_folder())) as running:
        yield running


def test_whole_and_streamed_agree(running):
    whole, chunks = running.chat(**SHORT), list(running.chat(stream=True, **SHORT))
    [choice] = whole.choices
    assert choice.message.content.strip()
    assert add_up(chunks) == (choice.message.reasoning_content, choice.message.content, choice.finish_reason)
    assert chunks[-1].thinkcap == whole.thinkcap
    assert (whole.thinkcap["reasoning_tokens"], whole.thinkcap["closed_by"]) == (6, "budget")

    word = choice.message.content[1:3]
    [stopped] = running.chat(stop=[word], **SHORT).choices
    assert (stopped.message.content, stopped.finish_reason) == (choice.message.content.partition(word)[0], "stop")


def test_a_seed_repeats_and_choices_differ(running):
    def sample():
        reply = running.chat(n=2, seed=3, temperature=1.5, top_p=0.95, max_tokens=14, thinking_budget=3)
        return [(choice.message.reasoning, choice.message.content) for choice in reply.choices]

    first = sample()
    assert first[0] != first[1]
    assert sample() == first


def test_a_schema_holds_in_the_answer(running):
    schema = {"type": "object", "properties": {"legs": {"enum": [2, 4]}}, "required": ["legs"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema | {"additionalProperties": False}}}
    [choice] = running.chat(response_format=wanted, max_tokens=40, temperature=0).choices
    assert json.loads(choice.message.content) in ({"legs": 2}, {"legs": 4})
    assert choice.finish_reason == "stop"
    assert "{" not in choice.message.reasoning


def test_biases_and_penalties_apply_and_cannot_stop_the_close(running):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(thinker_folder())
    [legs] = tokenizer.encode(" legs")
    biases = {legs: 100} | dict.fromkeys(tokenizer.encode("</think>"), -100)
    message = running.chat(logit_bias=biases, frequency_penalty=0.1, thinking_budget=2, **SHORT).choices[0].message
    assert message.reasoning == "legs legs"
    assert set(message.content.split()) == {"legs"}


def test_completions_and_models(running):
    [card] = running.client.models.list()
    reply = running.client.completions.create(model=card.id, prompt="Q: 2 + 2?\n<think>\n", **SHORT)
    assert reply.thinkcap["reasoning_tokens"] <= 6
    assert reply.choices[0].text.strip()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "images"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(running, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        running.chat(**fields)


def test_a_thought_that_is_handed_back_counts_against_the_budget(running):
    reply = running.chat([*QUESTION, {"role": "assistant", "reasoning_content": "Let me count"}], **SHORT)
    assert (reply.thinkcap["reasoning_tokens"], reply.usage.completion_tokens_details.reasoning_tokens) == (6, 3)


def test_ollamas_client_is_served_with_its_runners_options(running):
    options = {"num_ctx": 4096, "num_gpu": 0, "num_predict": 16, "repeat_penalty": 1.1, "repeat_last_n": 64, "seed": -1}
    client = ollama.Client(running.url, trust_env=False)
    reply = client.chat(client.list().models[0].model, QUESTION, options=options | {"temperature": 0}, keep_alive="5m")
    assert reply.message.thinking and reply.message.content
