"""The gateway in front of a real vLLM that has a reasoning parser and no plug-in."""

import json
from pathlib import Path

import pytest

from support.live_gateway import (
    GREEDY,
    CuttingOnTheChatRoute,
    Delegating,
    Steering,
    chat_at_once,
    gateway_before_server,
    metric,
    readiness,
)
from support.same_replies import SameReplies
from support.served import STORY
from support.servers import vllm_server
from support.thinker import thinker_folder


@pytest.fixture(scope="module")
def url():
    with vllm_server("--reasoning-parser", "olmo3") as url:  # That parser needs no tokens for its markers.
        yield url


class TestSteering(Steering):
    def generating(self, url):
        return metric(url, "vllm:num_requests_running")

    def generated(self, url):
        return metric(url, "vllm:generation_tokens_total")


class TestTheCorpus(SameReplies):
    server = "vllm"


class TestTheChatRoute(CuttingOnTheChatRoute):
    pass


class TestTheServersOwnCap(Delegating):
    pass


class TestTheOperatorsLimits:
    """No route of vLLM states either of them."""

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        cap = json.dumps({"max_new_tokens": 20})
        with vllm_server("--max-num-seqs", 2, "--override-generation-config", cap) as url:
            yield url

    def test_the_first_answer_has_room_within_max_new_tokens(self, url):
        with gateway_before_server(url) as running:
            reply = running.chat(STORY, max_tokens=200, **GREEDY)
        assert (reply.thinkcap["closed_by"], bool(reply.choices[0].message.content.strip())) == ("answer_reserve", True)
        assert reply.usage.completion_tokens <= 20

    def test_the_slots_are_found_from_its_metrics(self, url):
        with gateway_before_server(url) as running:
            replies = chat_at_once(running, 5, thinking_budget=6, max_tokens=18, answer_tokens=2)
            _, [upstream] = readiness(running)
        assert upstream["slots"] == 2
        assert [reply.thinkcap["reasoning_tokens"] for reply in replies] == [6] * 5


def test_a_models_own_max_new_tokens_is_only_a_default(tmp_path):
    for file in Path(thinker_folder()).iterdir():
        (tmp_path / file.name).symlink_to(file)
    config = json.loads((path := tmp_path / "generation_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"max_new_tokens": 16}))
    with vllm_server(model=tmp_path) as url, gateway_before_server(url) as running:
        replies = [running.chat(STORY, thinking_budget=4, **GREEDY, **limit) for limit in ({}, {"max_tokens": 20})]
    assert [reply.usage.completion_tokens for reply in replies] == [16, 20]
