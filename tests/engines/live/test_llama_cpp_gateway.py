"""The gateway in front of two real builds of llama-server."""

import asyncio
from typing import ClassVar

import pytest

from thinkcap.formats.gguf import from_gguf

from support.gateway import loop
from support.live_gateway import GREEDY, Checking, Delegating, Steering, metric
from support.same_replies import SameReplies
from support.served import STORY
from support.servers import FLOAT32_THINKER, LLAMA_SERVERS, engine_folder, llama_server


@pytest.fixture(scope="module", params=LLAMA_SERVERS)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def url(build):
    with llama_server(build=build) as url:
        yield url


class EitherBuild:
    refused: ClassVar = {"repeat_last_n": -2}  # conda-forge's build passes over a value of the wrong type.


class TestSteering(EitherBuild, Steering):
    def generating(self, url):
        return metric(url, "llamacpp:requests_processing")

    def generated(self, url):
        return metric(url, "llamacpp:n_decode_total")

    def test_twenty_of_twenty_cut_requests_succeed(self, running):
        """conda-forge's build offers to keep each connection, and then closes it after a stream."""
        budgets = [2 + number % 5 for number in range(20)]
        replies = [running.chat(STORY, thinking_budget=budget, max_tokens=20, **GREEDY) for budget in budgets]
        assert [reply.thinkcap["reasoning_tokens"] for reply in replies] == budgets
        assert all(reply.thinkcap["closed_by"] == "budget" for reply in replies)
        assert all(reply.choices[0].message.content.strip() for reply in replies)

    def test_the_vocabulary_and_eos_set_read_over_http_are_the_files(self, running):
        read = asyncio.run_coroutine_threadsafe(running.endpoint.upstream.model(None), loop()).result().format
        file = from_gguf(engine_folder("llama_cpp") / FLOAT32_THINKER)
        assert list(read.files.vocabulary.pieces) == list(file.vocabulary.pieces)
        assert (read.files.vocabulary.special, read.eos_token_ids) == (file.vocabulary.special, file.eos_token_ids)


class TestTheCorpus(SameReplies):
    @pytest.fixture(autouse=True)
    def _name_the_build(self, build):
        self.server = f"llama {build}"


class TestTheServersOwnCap(EitherBuild, Delegating):
    pass


class TestTheCheck(Checking):
    @pytest.fixture(autouse=True)
    def _fields_of_this_build(self, build):
        self.honours = ("thinking_budget_tokens", *(["reasoning_budget_tokens"] if build == "compiled" else []))
