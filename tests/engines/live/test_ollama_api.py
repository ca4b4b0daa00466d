"""Ollama's client, through the gateway, before a real Ollama."""

import pytest

from support.gateway import eventually
from support.live_gateway import gateway_before_server
from support.live_ollama_api import OPTIONS, check_a_cut_chat, ollama_client
from support.served import tokenizer
from support.servers import MODEL_NAME, MODELFILE, ollama_server


@pytest.fixture(scope="module")
def urls():
    with ollama_server(MODELFILE) as url, gateway_before_server(url) as running:
        yield url, running.url


def test_a_chat_is_cut(urls):
    check_a_cut_chat(urls[1])


def test_nothing_of_the_bare_server_is_lost(urls):
    bare, through = map(ollama_client, urls)
    assert (through.list(), through.show(MODEL_NAME).modelinfo) == (bare.list(), bare.show(MODEL_NAME).modelinfo)
    plain = {"num_predict": 6, "temperature": 0}
    for fields in ({"raw": True}, {"template": "Q: {{ .Prompt }} A:"}):
        assert (
            len({each.generate(MODEL_NAME, "One, two,", options=plain, **fields).response for each in (bare, through)})
            == 1
        )

    first = through.generate(MODEL_NAME, "My name is Ada.", options=OPTIONS)
    again = {"model": MODEL_NAME, "prompt": "Who am I?", "context": first.context, "options": OPTIONS}
    second = through.generate(**again)
    assert second.thinking and tokenizer().decode(second.context).startswith(tokenizer().decode(first.context))
    assert second.prompt_eval_count == bare.generate(**again).prompt_eval_count

    assert through.generate(MODEL_NAME, keep_alive=0).done_reason == "unload"
    eventually(lambda: not through.ps().models)
    assert (through.chat(MODEL_NAME).done_reason, len(through.ps().models)) == ("load", 1)
