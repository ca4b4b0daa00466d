"""Keys, aliases and a reload, in a gateway with two workers before a real llama-server."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import ollama
import openai
import pytest

from support.gateway import eventually, process
from support.served import STORY
from support.servers import MODEL_NAME, llama_server

FILE = f"""\
window = 0
[aliases.quick]
model = "{MODEL_NAME}"
budget = 3
max_tokens = 24
temperature = 0
[keys.search]
key = "key-of-search"
max_budget = 5
[keys.research]
key = "key-of-research"
max_budget = 9
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    (path := tmp_path_factory.mktemp("teams") / "thinkcap.toml").write_text(FILE)
    with llama_server() as upstream, process("--upstream", upstream, "--config", path, "--workers", "2") as started:
        serving, url = started
        log = []
        ThreadPoolExecutor(1).submit(lambda: [log.append(json.loads(line)) for line in serving.stderr])
        eventually(lambda: str(log).count("listening on") == 2, seconds=180)
        yield SimpleNamespace(url=url, path=path, process=serving, log=log)


def client_of(gateway, team):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=f"key-of-{team}", max_retries=0)


@pytest.mark.parametrize(("team", "ceiling"), [("search", 5), ("research", 9)])
def test_each_key_has_its_ceiling(gateway, team, ceiling):
    reply = client_of(gateway, team).chat.completions.create(
        model="quick", messages=STORY, max_tokens=60, extra_body={"thinking_budget": 30}
    )
    assert (reply.usage.completion_tokens_details.reasoning_tokens, reply.thinkcap["closed_by"]) == (ceiling, "budget")


def test_both_clients_find_the_alias_and_get_the_same_reply(gateway):
    first = client_of(gateway, "search")
    second = ollama.Client(gateway.url, headers={"Authorization": "Bearer key-of-search"}, trust_env=False)
    assert [each.id for each in first.models.list()] == [each.model for each in second.list().models]
    assert [each.id for each in first.models.list()] == [MODEL_NAME, "quick"]
    assert "thinking" in second.show("quick").capabilities
    reply, message = first.chat.completions.create(model="quick", messages=STORY), second.chat("quick", STORY).message
    assert (reply.thinkcap["reasoning_tokens"], reply.usage.completion_tokens <= 24) == (3, True)
    assert (message.thinking, message.content) == (reply.choices[0].message.reasoning, reply.choices[0].message.content)


def test_no_request_fails_over_reloads_under_load(gateway):
    done, lengths = Event(), []

    def keep_asking():
        client = client_of(gateway, "research")
        while not done.is_set():
            chunks = list(client.chat.completions.create(model="quick", messages=STORY, stream=True))
            lengths.append(chunks[-1].thinkcap["reasoning_tokens"])

    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(keep_asking) for _ in range(6)]
        try:
            for budget in (4, 6, 7, 3):
                gateway.path.write_text(FILE.replace("budget = 3", f"budget = {budget}"))
                gateway.process.send_signal(signal.SIGHUP)
                eventually(lambda budget=budget: lengths[-12:] == [budget] * 12, seconds=120)
        finally:
            done.set()
        [client.result() for client in clients]
    assert {line["status"] for line in gateway.log if "status" in line} == {200}
    assert "key-of" not in str(gateway.log)
