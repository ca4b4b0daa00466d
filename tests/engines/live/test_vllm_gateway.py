"""The gateway in front of a real vLLM that has a reasoning parser and no plug-in."""

import pytest

from support.live_gateway import Delegating, Steering, metric
from support.servers import vllm_server


@pytest.fixture(scope="module")
def url():
    with vllm_server("--reasoning-parser", "olmo3") as url:  # That parser needs no tokens for its markers.
        yield url


class TestSteering(Steering):
    def generating(self, url):
        return metric(url, "vllm:num_requests_running")

    def generated(self, url):
        return metric(url, "vllm:generation_tokens_total")


class TestTheServersOwnCap(Delegating):
    pass
