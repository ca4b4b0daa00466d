"""The server is restarted with another model, under the same name."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from thinkcap import Client, FormatError, ModelError, UpstreamError
from thinkcap.upstreams.servers import server as server_module

from support.cases import ENDLESS
from support.gateway import add_up, eventually, gateway_before
from support.script import run_on
from support.toy import toy_folder, toy_tokenizer


@pytest.fixture(autouse=True)
def _only_the_stream_can_show_it(monkeypatch):
    monkeypatch.setattr(server_module, "TRUSTED_SECONDS", 1e9)


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """The same pieces and markers, with the words' ids in reverse."""
    shutil.copytree(toy_folder("pre_opened"), folder := tmp_path_factory.mktemp("swap") / "model")
    saved = json.loads((folder / "tokenizer.json").read_text())
    words = {piece: token for piece, token in saved["model"]["vocab"].items() if token >= 256}
    saved["model"]["vocab"] |= zip(words, reversed(words.values()), strict=True)
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "sglang"])
def test_the_very_next_request_is_served_with_the_new_vocabulary(kind, shuffled):
    with gateway_before(kind) as running:
        running.upstream.say(ENDLESS)
        running.chat(thinking_budget=5)
        running.upstream.load(shuffled)
        chunks = list(running.chat(thinking_budget=5, stream=True))
    assert add_up(chunks) == (run_on(5).strip(), "42", "stop")
    assert sum(bool(each.delta.role) for chunk in chunks for each in chunk.choices) == 1


def test_a_swap_between_two_calls_is_an_error_and_never_gibberish(served, shuffled):
    server, client = served()

    def swap(path, body):
        if path == "/v1/completions" and len(server.calls) == 1:
            server.load(shuffled)
            server.say(" leg head<|im_end|>", None)

    server.intercept = swap
    with client.stream("Hi", budget=5) as stream, pytest.raises(UpstreamError, match="changed its model"):
        assert not any(delta.content for delta in stream)


def test_a_tokenizer_that_is_not_the_models_is_refused(served, shuffled):
    server, _ = served(tokenizer=shuffled)
    with Client(server.url, tokenizer=str(toy_folder("pre_opened"))) as client, pytest.raises(ModelError) as refused:
        client.chat("Hi", budget=5)
    assert refused.value.settings == ("tokenizer",)


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
def test_a_plain_model_replaced_by_one_that_reasons_is_noticed(served, kind, monkeypatch):
    server, client = served(kind, "plain")
    with pytest.raises(FormatError):
        client.chat("Hi", budget=5)
    server.load(toy_tokenizer("pre_opened"))
    monkeypatch.setattr(server_module, "TRUSTED_SECONDS", 0)
    assert client.chat("Hi", budget=5).content == "42"


@pytest.mark.parametrize(("kind", "count"), [("llamacpp", 4), ("vllm", 3), ("tensorrt_llm", 2)])
def test_watching_for_a_swap_adds_no_request(served, kind, count):
    server, client = served(kind)
    server.say(" 兔兔 so" + ENDLESS)
    client.chat("Hi", budget=12)
    server.requests.clear()
    client.chat("Hi", budget=12)
    assert len(server.requests) == count


def test_what_was_learned_expires_and_a_change_is_logged(served, caplog):
    server, client = served("sglang", server_info={"max_running_requests": 2})
    with caplog.at_level(logging.INFO, "thinkcap"):
        client.chat("Hi", budget=4)
        [loaded] = client._client._endpoint.upstream._loaded.values()
        for slots in (2, 5):
            server.server_info, old = {"max_running_requests": slots}, loaded.backend
            old.expires_at = 0
            assert client.chat("Hi", budget=4).content == "42"
            eventually(lambda old=old: loaded.backend is not old)
    assert [line.rpartition("; ")[2] for line in caplog.messages] == ["runs 2 at once", "runs 5 at once"]


def test_in_steady_traffic_a_swap_is_found_between_requests(served, monkeypatch):
    server, client = served("vllm", "plain")
    with pytest.raises(FormatError):
        client.chat("Hi", budget=5)
    monkeypatch.setattr(server_module, "TRUSTED_SECONDS", 1)
    [loaded] = client._client._endpoint.upstream._loaded.values()
    monkeypatch.setattr(server_module, "time", SimpleNamespace(monotonic=lambda now=loaded.checked_at: now + 0.75))
    server.load(toy_tokenizer("pre_opened"))
    with pytest.raises(FormatError):  # The last look is still trusted, and the next is only begun.
        client.chat("Hi", budget=5)
    eventually(lambda: not client._client._endpoint.upstream._loaded)
    assert client.chat("Hi", budget=5).content == "42"
