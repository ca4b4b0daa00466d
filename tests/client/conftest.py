import pytest

from thinkcap import Client

from support.cases import ENDLESS
from support.gateway import stand_in


@pytest.fixture(scope="module")
def _served():
    with stand_in("llamacpp") as server, Client(server.url) as client:
        yield server, client


@pytest.fixture
def server(_served):
    server, _ = _served
    server.calls, server.interfere = [], None
    server.say(ENDLESS)
    return server


@pytest.fixture
def client(_served, server):
    return _served[1]
