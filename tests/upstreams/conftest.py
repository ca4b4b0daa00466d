from contextlib import ExitStack

import pytest

from thinkcap import Client

from support.cases import ENDLESS
from support.gateway import stand_in


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def served(stack):
    """A stand-in that never stops thinking, with these attributes set, and a client that has not met it yet."""

    def served(kind="vllm", layout="pre_opened", tokenizer=None, mode="steer", **attributes):
        server = stack.enter_context(stand_in(kind, layout, tokenizer))
        server.say(ENDLESS)
        vars(server).update(attributes)
        folder = server.tokenizer.name_or_path if kind in ("text", "tensorrt_llm") else None
        return server, stack.enter_context(Client(server.url, tokenizer=folder, mode=mode))

    return served
