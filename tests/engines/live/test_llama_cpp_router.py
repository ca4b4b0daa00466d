"""The gateway in front of llama-server's router, and of a llama-server that is restarted with another model."""

import json
from contextlib import ExitStack

import pytest

from thinkcap.upstreams.servers import server

from support.live_gateway import GREEDY, Cutting, direct, gateway_before_server
from support.served import STORY
from support.servers import FLOAT32_THINKER, MODEL_NAME, REVERSED_THINKER, fetch, free_port, llama_router, llama_server

CUT = {"thinking_budget": 6, "max_tokens": 20, **GREEDY}


def own_thought(url, model=MODEL_NAME):
    message = direct(url, model=model, max_tokens=8, temperature=0)["choices"][0]["message"]
    return (message.get("reasoning_content") or message["content"]).strip()


def ids(url, model=MODEL_NAME):
    return json.loads(fetch(f"{url}/tokenize", {"model": model, "content": "Once upon a time"})[1])["tokens"]


@pytest.fixture(scope="module")
def url():
    with llama_router("--reasoning-budget", "40", **{MODEL_NAME: FLOAT32_THINKER, "reversed": REVERSED_THINKER}) as url:
        yield url


class TestTheRouter(Cutting):
    def test_each_model_is_read_with_its_own_vocabulary(self, url, running):
        assert ids(url) != ids(url, "reversed")
        for model in ("reversed", MODEL_NAME):
            reply = running.client.chat.completions.create(model=model, messages=STORY, extra_body=CUT)
            assert reply.thinkcap["reasoning_tokens"] == 6
            assert own_thought(url, model).startswith(reply.choices[0].message.reasoning.strip())

    def test_the_operators_reasoning_budget_holds(self, running):
        assert running.chat(STORY, max_tokens=200, stop=" ", **GREEDY).thinkcap["budget"] == 40

    def test_the_call_after_a_cut_finds_the_cache(self, running):
        running.chat(STORY, **CUT)
        reply = running.chat(STORY, **CUT)
        assert reply.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens - 1
        assert reply.timings["prompt_n"] <= 2 + reply.thinkcap["forced_tokens"]


@pytest.mark.parametrize("trusted_seconds", [0, 1e9], ids=["by asking", "by the stream"])
def test_a_swap_under_the_same_name_is_noticed(monkeypatch, trusted_seconds):
    monkeypatch.setattr(server, "TRUSTED_SECONDS", trusted_seconds)
    port = free_port()
    with ExitStack() as first, ExitStack() as stack:
        url = first.enter_context(llama_server(model="thinker.gguf", port=port))
        running, old_ids = stack.enter_context(gateway_before_server(url)), ids(url)
        assert running.chat(STORY, **CUT).thinkcap["reasoning_tokens"] == 6
        first.close()
        stack.enter_context(llama_server(model=REVERSED_THINKER, port=port))
        reply = running.chat(STORY, **CUT)
        assert ids(url) != old_ids and reply.thinkcap["reasoning_tokens"] == 6
        assert own_thought(url).startswith(reply.choices[0].message.reasoning.strip())
