"""Prompts that are rendered and tokenised here, because the server has no route for it."""

import json
import shutil
from http.client import HTTPConnection

import pytest
from transformers import PreTrainedTokenizerFast

from thinkcap import Client, ContextError
from thinkcap.formats import prompt_limit, template

from support.cases import ENDLESS
from support.gateway import QUESTION, eventually, gateway_before, stand_in
from support.toy import prompt_ids, toy_folder

HUGE = "so " * 2_600_000
REPEATS_NOTE = "{% for _ in messages %}{{ note }}{% endfor %}"
SPINS = "{% for _ in range(turns or 0) %}{% for _ in range(turns) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(toy_folder("pre_opened"), tmp_path_factory.mktemp("long") / "model")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.chat_template = REPEATS_NOTE + SPINS + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that a tokenizer is given."""
    sizes, encode = [], PreTrainedTokenizerFast.encode

    def noting(self, text, **options):
        sizes.append(len(text))
        assert len(text) < len(HUGE)
        return encode(self, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "encode", noting)
    return sizes


@pytest.fixture(params=["text", "tensorrt_llm"])
def served(request, stack, folder):
    server = stack.enter_context(stand_in(request.param))
    server.say(ENDLESS)
    return server, stack.enter_context(Client(server.url, tokenizer=folder, budget=2))


@pytest.mark.parametrize("context", [4096, None])
def test_a_huge_prompt_is_refused_after_its_first_slices(served, tokenised, monkeypatch, context):
    server, client = served
    server.card = {"max_model_len": context}
    monkeypatch.setattr(prompt_limit, "MOST_TOKENS_IF_UNKNOWN", len(HUGE) // 30)
    prefilled = [*QUESTION, {"role": "assistant", "reasoning_content": HUGE}]
    for prompt, variables in [(HUGE, {}), ("Hi", {"note": HUGE}), (prefilled, {})]:
        tokenised.clear()
        with pytest.raises(ContextError, match="context holds 4094" if context else "no stated context"):
            client.chat(prompt, chat_template_kwargs=variables)
        assert sum(tokenised) < len(HUGE) / (20 if context else 4)
    assert server.calls == []


def test_a_model_in_this_process_refuses_it_too(folder, tokenised, monkeypatch):
    monkeypatch.setattr(prompt_limit, "MOST_TOKENS_IF_UNKNOWN", 4096)
    with Client(folder) as client, pytest.raises(ContextError, match="prompt is too long"):
        client.chat("so " * 40_000)
    assert max(tokenised) < 100_000


def test_a_long_prompt_that_just_fits_is_served(served):
    server, client = served
    prompt = "so we count " * 12_000
    size = len(prompt_ids(server.tokenizer, prompt))
    server.card = {"max_model_len": size + 30}
    reply = client.chat(prompt)
    assert (reply.content, reply.prompt_tokens) == ("42", size)


def test_a_variable_that_the_template_repeats_cannot_fill_the_memory(served):
    with pytest.raises(ContextError, match="renders to over 33,554,432 characters"):
        served[1].chat(QUESTION * 100, chat_template_kwargs={"note": "so " * 200_000})


def test_a_render_stops_when_its_client_leaves(folder, monkeypatch):
    running_renders, render = [], template.Template.render

    def noting(*arguments, **options):
        running_renders.append(None)
        try:
            return render(*arguments, **options)
        finally:
            running_renders.pop()

    with gateway_before("text", tokenizer=PreTrainedTokenizerFast.from_pretrained(folder)) as running:
        monkeypatch.setattr(template.Template, "render", noting)
        body = {"model": running.model, "messages": QUESTION, "chat_template_kwargs": {"turns": 100_000}}
        connection = HTTPConnection(running.url.removeprefix("http://"))
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        eventually(lambda: running_renders)
        connection.close()
        eventually(lambda: not running_renders)
