"""Two gateways in front of SGLang's router, which sends each call to the next of two workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.live_gateway import GREEDY, Cutting, gateway_before_server, metric
from support.served import STORY
from support.servers import sglang_router, sglang_server
from support.thinker import thinker_folder


@pytest.fixture(scope="module")
def workers():
    thinker_folder()  # Once, before the threads ask for it.
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        yield [*threads.map(stack.enter_context, [sglang_server("--enable-metrics") for _ in range(2)])]


@pytest.fixture(scope="module")
def url(workers):
    with sglang_router(*workers) as url:
        yield url


class TestSteering(Cutting):
    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, url):
        with gateway_before_server(url, tokenizer=str(thinker_folder())) as running:
            yield running

    def test_two_replicas_each_cut_exactly(self, url, workers, running):
        def generated():
            return [metric(worker, "sglang:generation_tokens_total") for worker in workers]

        def ask(replica, budget):
            return replica.chat(STORY, thinking_budget=budget, max_tokens=20, **GREEDY)

        before, budgets = generated(), [3, 4, 5, 6]
        with gateway_before_server(url, tokenizer=str(thinker_folder())) as other, ThreadPoolExecutor() as threads:
            replies = [*threads.map(ask, [running, other] * 2, budgets)]
        assert [reply.thinkcap["reasoning_tokens"] for reply in replies] == budgets
        assert all(reply.choices[0].message.content.strip() for reply in replies)
        assert all(now > then for now, then in zip(generated(), before, strict=True))
