"""One URL with several models."""

import openai
import pytest

from thinkcap import Client, RequestError
from thinkcap.upstreams.servers import server as server_module
from thinkcap.upstreams.servers.listing import Listing

from support.gateway import QUESTION, gateway
from support.routers import router
from support.script import run_on

TWO = {"first": "pre_opened", "second": "named_channel"}


def ask(running, model, **fields):
    reply = running.client.chat.completions.create(model=model, messages=QUESTION, extra_body=fields)
    return reply.choices[0].message.reasoning.split(), reply.choices[0].message.content


@pytest.mark.parametrize(("owner", "kind"), [("llamacpp", "llamacpp"), ("llama-swap", "llamacpp"), ("vllm", "vllm")])
def test_each_model_has_its_own_vocabulary_loaded_at_its_first_use(owner, kind):
    with router(owner, kind, **TWO) as behind, gateway(upstream=behind.url) as running:
        assert ask(running, "first", thinking_budget=5) == (run_on(5).split(), "42")
        assert not behind.servers["second"].requests
        assert ask(running, "SECOND", thinking_budget=7) == (run_on(7).split(), "42")
        assert isinstance(behind.servers["second"].calls[0][1]["prompt"], list)
        with pytest.raises(openai.NotFoundError, match="no model 'third'"):
            ask(running, "third")


def test_the_model_used_longest_ago_is_dropped_and_loaded_again(monkeypatch):
    monkeypatch.setattr(server_module, "MOST_LOADED", 1)
    with router("llamacpp", "llamacpp", **TWO) as behind, gateway(upstream=behind.url) as running:
        assert [ask(running, name, thinking_budget=2)[1] for name in ("first", "first", "second", "first")] == [
            "42"
        ] * 4
    assert sum("n_probs" in body for _, body in behind.servers["first"].requests) == 2


def test_a_name_is_needed_among_several():
    with (
        router("vllm", "vllm", **TWO) as behind,
        Client(behind.url) as client,
        pytest.raises(RequestError, match="lists 2"),
    ):
        client.chat("Hi")


def test_the_operators_reasoning_budget_is_the_default():
    with router("llamacpp", "llamacpp", first="pre_opened") as behind:
        behind.cards["first"]["status"]["args"] += ["--reasoning-budget", "9"]
        with Client(behind.url) as client:
            assert [client.chat("Hi", budget=budget).report.reasoning_tokens for budget in (None, 12)] == [9, 12]


def test_sglangs_router_is_sent_text_and_counted_by_its_ids():
    with router("self_hosted", "sglang", toy="pre_opened") as behind:
        [worker] = behind.servers.values()
        worker.say(["s", "o", " we", " add", " one"])  # Spelled again, the first two would be one token.
        with Client(behind.url, tokenizer=worker.tokenizer.name_or_path) as client:
            reply = client.chat("Hi", budget=3)
    assert (reply.reasoning, reply.content) == ("so we", "42")


def test_names_and_adapters_lead_to_one_model():
    cards = [{"id": "a", "root": "r"}, {"id": "b", "root": "r"}, {"id": "lora", "root": "l", "parent": "b"}, 7]
    listing = Listing({"data": cards})
    (alias, spelled), (adapter, _) = listing.find("B"), listing.find("lora")
    assert (len(listing.bases), alias.id, alias.aliases, spelled) == (1, "a", ("b",), "b")
    assert (adapter.id, adapter.aliases, adapter.card["id"]) == ("lora", ("a", "b"), "a")
