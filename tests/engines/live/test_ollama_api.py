"""Ollama's client, through the gateway, before a real Ollama."""

import subprocess

import pytest

from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.gateway import eventually, gateway_before
from support.live_gateway import gateway_before_server
from support.live_ollama_api import OPTIONS, check_a_cut_chat, ollama_client
from support.served import tokenizer
from support.servers import MODEL_NAME, MODELFILE, engine_folder, ollama_server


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


def test_ollamas_command_line_takes_another_server_for_ollama(tmp_path):
    with gateway_before("vllm", config=Config(budget=4)) as running:
        running.upstream.say(ENDLESS)

        def run(*arguments):
            command = [engine_folder("ollama") / "conda" / "bin" / "ollama", *arguments]
            environment = {"HOME": str(tmp_path), "OLLAMA_HOST": running.url, "OLLAMA_NO_CLOUD": "1"}
            return subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL, text=True, timeout=60)

        assert run("list").splitlines()[1].startswith("toy ")
        said = run("run", "toy", "How many legs?")
    assert " ".join(ENDLESS.split()[:4]) in said and said.split()[-1] == "42"
