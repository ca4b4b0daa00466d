"""The gateway in front of a real SGLang that has strict thinking and no plug-in."""

from typing import ClassVar

import pytest

from support.live_gateway import (
    GREEDY,
    Checking,
    CuttingOnTheChatRoute,
    Delegating,
    Steering,
    gateway_before_server,
    metric,
    readiness,
)
from support.same_replies import SameReplies
from support.served import STORY
from support.servers import sglang_server


@pytest.fixture(scope="module")
def url():
    flags = ("--reasoning-parser", "qwen3", "--enable-strict-thinking", "--enable-metrics")
    with sglang_server(*flags) as url:
        yield url


class Unseeded:
    seed: ClassVar = {}  # SGLang's seeded sampling needs a compiled kernel, and ends the server without it.


class TestSteering(Unseeded, Steering):
    prefill = "Once upon a time"  # It goes after the generation prompt, which opens the thought.

    def generating(self, url):
        return metric(url, "sglang:num_running_reqs")

    def generated(self, url):
        return metric(url, "sglang:generation_tokens_total")

    def test_the_slots_are_read_from_the_server(self, running):
        running.chat(STORY, thinking_budget=2, max_tokens=12, **GREEDY)
        _, [upstream] = readiness(running)
        assert upstream["slots"] == 4  # It has never been full.


class TestTheCorpus(SameReplies):
    server = "sglang"


def test_strict_thinking_rules_out_a_prefill(url):
    """It would ban the answer's EOS."""
    with gateway_before_server(url, mode="chat") as running:
        assert running.chat(STORY, thinking_budget=2, max_tokens=16, **GREEDY).thinkcap["mode"] == "reask"


class TestTheChatRoute(CuttingOnTheChatRoute):
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        with sglang_server("--reasoning-parser", "qwen3") as url:
            yield url


class TestTheServersOwnCap(Unseeded, Delegating):
    pass


class TestTheCheck(Checking):
    honours = ("custom_params.thinking_budget",)
