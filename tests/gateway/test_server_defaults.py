"""What llama-server's and Ollama's own chat routes would have applied holds when a request is steered."""

import json

import pytest

from support.cases import ENDLESS
from support.gateway import QUESTION, gateway_before
from support.script import run_on
from support.tool_loop import TOOLS, hermes
from support.toy import encode

BOS = "<|endoftext|>"


def llama_cpp(verbose=True, **applied):
    """Started with these settings, which only a reply shows."""

    def intercept(path, body):
        if "stop" not in body:
            return None
        settings = {"generation_settings": applied | {"stop": body["stop"] + applied.get("stop", [])}}
        return settings if path == "/completion" else {"__verbose": settings} if verbose else {}

    def prepare(server):
        server.intercept = intercept
        server.say(ENDLESS)

    return gateway_before("llamacpp", prepare=prepare)


def ollama(parameters="", metadata=None):
    def prepare(server):
        show = server._show

        async def with_parameters(request, body):
            shown = await show(request, body)
            return shown | {"parameters": parameters, "model_info": shown["model_info"] | (metadata or {})}

        server._show = with_parameters
        server.say(ENDLESS)

    return gateway_before("ollama", prepare=prepare)


def answer(running, **fields):
    return running.chat(**{"thinking_budget": 5} | fields).choices[0].message.content


@pytest.mark.parametrize("verbose", [True, False])
def test_the_operators_biases_hold_beside_our_bans(verbose):
    with llama_cpp(verbose, logit_bias=[{"token": 7, "bias": None}, {"token": 8, "bias": 1.5}]) as running:
        server = running.upstream
        server.say(ENDLESS, after_close="<|im_end|>42<|im_end|>")
        ban = [*encode(server.tokenizer, "<|im_end|>"), False]
        for own, kept in ({}, [[7, False], [8, 1.5]]), ({"logit_bias": {"9": 2}}, [[9, 2]]):
            server.calls = []
            assert answer(running, **own) == "42"
            first, _, retry, *_ = (body.get("logit_bias") for _, body, _ in server.calls)
            assert (first, retry[: len(kept)], ban in retry) == (kept if own else None, kept, True)


@pytest.mark.parametrize(
    "started",
    [lambda: llama_cpp(n_predict=40), lambda: llama_cpp(False, n_predict=40), lambda: ollama("num_predict    40")],
)
def test_the_operators_length_limit_is_the_default_and_no_cap(started):
    with started() as running:
        running.upstream.say(ENDLESS, after_close=run_on())
        limited, longer = running.chat(), running.chat(max_tokens=60)
        assert (limited.usage.completion_tokens, limited.thinkcap["closed_by"]) == (40, "answer_reserve")
        assert longer.usage.completion_tokens == 60


@pytest.mark.parametrize("started", [lambda: llama_cpp(n_predict=-1), lambda: ollama("num_predict    -2")])
def test_a_negative_limit_is_none(started):
    with started() as running:
        assert running.chat(thinking_budget=300).thinkcap["reasoning_tokens"] == 300


def test_an_eos_that_is_spelled_out_ends_the_turn():
    with llama_cpp(stop=["</assistant>"]) as running:
        running.upstream.say(ENDLESS, after_close="42</assistant> so we")
        assert answer(running) == answer(running, stop=["never"]) == "42"
        ask = {"model": "toy", "messages": QUESTION, "max_tokens": 99, "thinking_budget": 5}
        reply = json.loads(running.send("/v1/messages", ask).text)
        assert (reply["stop_reason"], reply["stop_sequence"]) == ("end_turn", None)

        running.upstream.say(ENDLESS, after_close=hermes("clock") + "</assistant>" + hermes("weather"))
        [choice] = running.chat(thinking_budget=5, tools=TOOLS).choices
        assert [call.function.name for call in choice.message.tool_calls] == ["clock"]
        assert (choice.message.content or "", choice.finish_reason) == ("", "tool_calls")


def test_a_modelfiles_stop_words_hold_in_the_answer_only():
    with ollama('stop    "<|im_start|>user"\ntop_k    20\nstop    "\\nUser:"') as running:
        running.upstream.say("so\nUser:" + ENDLESS, after_close="42\nUser: so<|im_end|>")
        reply = running.chat(thinking_budget=20)
        message = reply.choices[0].message
        assert (message.reasoning[:8], message.content, reply.thinkcap["closed_by"]) == ("so\nUser:", "42", "budget")
        assert [body["options"]["stop"] for _, body, _ in running.upstream.calls] == [["<|im_start|>user"]] * 2
        assert answer(running, stop=["never"]) == "42\nUser: so"  # As in Ollama, a request's own replace them.


@pytest.mark.parametrize("adds_bos", [True, False])
def test_ollamas_model_reads_one_bos(adds_bos):
    def prepare(server):
        show, render, ids_of = server._show, server._render, server._ids_of
        [bos] = encode(server.tokenizer, BOS)

        async def with_bos(request, body):
            shown = await show(request, body)
            return shown | {"model_info": shown["model_info"] | {"tokenizer.ggml.bos_token_id": bos}}

        server._show, server._render = with_bos, lambda *given, **options: BOS + render(*given, **options)
        server._ids_of = lambda request, text: ids_of(request, BOS * adds_bos + text)
        server.say(ENDLESS)

    with gateway_before("ollama", prepare=prepare) as running:
        assert answer(running) == "42"
        assert [body["prompt"].count(BOS) + adds_bos for _, body, _ in running.upstream.calls] == [1, 1]


@pytest.mark.parametrize(("recurrent", "limits"), [(True, [176, 25]), (False, [201])])
def test_a_recurrent_model_gets_a_checkpoint_just_before_the_cut(recurrent, limits):
    def prepare(server):
        stream = server._stream

        def from_checkpoint(request, body, events):
            return stream(request, body, (event | {"timings": {"cache_n": 20}} for event in events))

        server._stream = from_checkpoint if recurrent else stream
        server.say(ENDLESS)

    with gateway_before("llamacpp", prepare=prepare) as running:
        reply = running.chat(thinking_budget=200)
        assert (reply.thinkcap["reasoning_tokens"], reply.choices[0].message.content) == (200, "42")
        assert [body["n_predict"] for _, body, _ in running.upstream.calls[:-1]] == limits


def test_ollamas_metadata_shows_a_recurrent_model():
    with ollama(metadata={"qwen35.ssm.state_size": 128}) as running:
        assert answer(running, thinking_budget=200) == "42"
        assert [body["options"]["num_predict"] for _, body, _ in running.upstream.calls[:-1]] == [176, 25]
