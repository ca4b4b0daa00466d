"""llama-server's own flags, stop strings and checkpoints, behind the gateway."""

import pytest

from support.live_gateway import GREEDY, direct, gateway_before_server
from support.served import STORY, tokenizer
from support.servers import LLAMA_SERVERS, engine_folder, llama_server

BUILDS = pytest.mark.parametrize("build", LLAMA_SERVERS)


def ids_of(text):
    return tokenizer().encode(text, add_special_tokens=False)


@BUILDS
def test_the_operators_bans_and_length_limit_hold(build):
    """The model wants to end at once, so the answer takes a call with a ban of ours."""
    [cat, dog], eos = ids_of(" cat dog"), tokenizer().eos_token_id
    biases = [flag for bias in (f"{eos}+90", f"{cat}+60") for flag in ("--logit-bias", bias)]
    server = llama_server("-n", "20", *biases, model="thinker.gguf", build=build)
    with server as url, gateway_before_server(url) as running:
        heeded = direct(url, temperature=0)["usage"]["completion_tokens"] == 1  # Older builds ignore the flag.
        assert heeded == (build == "compiled")
        assert (running.chat(STORY, **GREEDY).choices[0].message.content.split() == ["cat"]) == heeded
        limited = running.chat(STORY, logit_bias={dog: 60}, **GREEDY)
        assert (limited.usage.completion_tokens, limited.thinkcap["closed_by"]) == (20, "answer_reserve")
        assert running.chat(STORY, logit_bias={dog: 60}, max_tokens=30).usage.completion_tokens == 30


def test_an_eos_that_is_spelled_out_ends_the_turn():
    [template] = engine_folder("llama_cpp").glob("*/vendor/llama.cpp/models/templates/poolside-Laguna-XS.2.jinja")
    server = llama_server("--chat-template-file", template, model="hybrid.gguf")
    with server as url, gateway_before_server(url) as running:
        reply = running.chat(STORY, thinking_budget=4, grammar='root ::= "42</assistant> and on"')
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("42", "stop")


@BUILDS
def test_a_recurrent_model_does_not_read_its_thought_again(build):
    """With these words it ends a line soon after the window opens, and the server runs on past that cut."""
    words = dict.fromkeys(ids_of(" cat dog fox owl hen pig cow\n"), 60)
    with llama_server(model="hybrid.gguf", build=build) as url, gateway_before_server(url) as running:
        question = [{"role": "user", "content": "Tell me a story. " * 20}]
        reply = running.chat(question, thinking_budget=600, max_tokens=640, answer_tokens=8, logit_bias=words, seed=1)
    read_again = reply.timings["prompt_n"] + reply.timings["cache_n"] - reply.usage.prompt_tokens
    assert 540 <= reply.thinkcap["reasoning_tokens"] < 590
    assert read_again < 64
