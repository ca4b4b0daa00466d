from contextlib import ExitStack

import pytest

from support.cases import ENDLESS
from support.gateway import gateway_before


@pytest.fixture(scope="session")
def _gateways():
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def before(_gateways):
    """A gateway with default settings before a stand-in that never stops thinking. Tests share it, reset."""
    stack, started = _gateways

    def before(kind="vllm", layout="pre_opened"):
        if (kind, layout) not in started:
            started[kind, layout] = stack.enter_context(gateway_before(kind, layout))
        running = started[kind, layout]
        running.upstream.calls, running.upstream.prompts = [], []
        running.upstream.interfere = running.upstream.chat_refusal = None
        running.upstream.say(ENDLESS)
        return running

    return before
