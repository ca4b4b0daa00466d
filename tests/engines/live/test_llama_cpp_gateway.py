"""The gateway in front of a real llama-server."""

import asyncio

import pytest

from thinkcap.formats.gguf import from_gguf

from support.gateway import loop
from support.live_gateway import Checking, Delegating, Steering, metric
from support.servers import engine_folder, llama_server


@pytest.fixture(scope="module")
def url():
    with llama_server() as url:
        yield url


class TestSteering(Steering):
    def generating(self, url):
        return metric(url, "llamacpp:requests_processing")

    def generated(self, url):
        return metric(url, "llamacpp:n_decode_total")

    def test_the_vocabulary_and_eos_set_read_over_http_are_the_files(self, running):
        read = asyncio.run_coroutine_threadsafe(running.gateway.relay.upstream.model(None), loop()).result().format
        file = from_gguf(engine_folder("llama_cpp") / "thinker.gguf")
        assert list(read.files.vocabulary.pieces) == list(file.vocabulary.pieces)
        assert (read.files.vocabulary.special, read.eos_token_ids) == (file.vocabulary.special, file.eos_token_ids)


class TestTheServersOwnCap(Delegating):
    pass


class TestTheCheck(Checking):
    honours = ("thinking_budget_tokens", "reasoning_budget_tokens")
