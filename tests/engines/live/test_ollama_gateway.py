"""The gateway in front of a real Ollama."""

import json

import pytest

from support.gateway import eventually
from support.live_gateway import COUNTING, GREEDY, Checking, Steering, gateway_before_server
from support.served import STORY
from support.servers import MODELFILE, fetch, ollama_server


@pytest.fixture(scope="module")
def url():
    with ollama_server(MODELFILE) as url:
        yield url


class TestSteering(Steering):
    names_the_eos = False
    test_the_context_bounds_max_tokens = None  # Each request may choose its own, so the gateway assumes none.
    test_the_options_that_save_tokens = None  # It takes no biases.

    def test_a_client_that_leaves_stops_the_server(self, url, running):
        """Ollama has no counters, but with no keep-alive it unloads the model as soon as the request is over."""

        def loaded():
            return json.loads(fetch(f"{url}/api/ps")[1])["models"]

        fields = {"thinking_budget": 9000, "max_tokens": 12000, "keep_alive": 0, **GREEDY}
        with self.complete(running, COUNTING, stream=True, **fields) as stream:
            assert next(stream).choices[0].reasoning and loaded()
        eventually(lambda: not loaded())


def test_its_chat_route_takes_off_and_is_cut_for_a_budget(url):
    with gateway_before_server(url, mode="delegate") as running:
        message = running.chat(STORY, thinking_budget=0, max_tokens=6, temperature=0).choices[0].message
        assert (message.reasoning, bool(message.content)) == (None, True)
        cut = running.chat(STORY, thinking_budget=4, max_tokens=24, temperature=0)
    assert (cut.thinkcap["mode"] in ("chat", "reask"), cut.thinkcap["closed_by"]) == (True, "budget")
    assert (cut.thinkcap["reasoning_tokens"], bool(cut.choices[0].message.content)) == (4, True)


class TestTheCheck(Checking):
    honours = ()
