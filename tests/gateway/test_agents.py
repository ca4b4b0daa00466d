"""Real coding agents' requests, as `agents/record.py` kept them."""

import json
import re
from pathlib import Path

import pytest

from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.gateway import gateway_before
from support.servers import fetch
from support.tool_loop import hermes


@pytest.fixture(scope="module")
def running():
    def widen(upstream):
        upstream.context_tokens = 1 << 17

    with gateway_before("vllm", config=Config(max_budget=20), prepare=widen) as running:
        yield running


@pytest.mark.parametrize(
    ("agent", "tool", "last_event"),
    [("codex", "exec_command", "response.completed"), ("claude", "Bash", "message_stop")],
)
def test_each_request_is_steered_with_all_of_its_text(running, agent, tool, last_event):
    recording = json.loads(Path(__file__).with_name("agents").joinpath(f"{agent}.json").read_text())
    running.upstream.say(ENDLESS, f"{hermes(tool)}<|im_end|>")
    for request in recording["requests"]:
        running.upstream.calls = []
        status, stream = fetch(running.url + request["path"], request["body"])
        assert (status, re.findall("event: (.*)", stream)[-1]) == (200, last_event)
        assert re.search(f'"(tool_use|function_call)",[^{{}}]*"name":"{tool}"', stream)
        assert '"budget":20,"reasoning_tokens":20,' in stream
        prompt = running.upstream.tokenizer.decode(running.upstream.calls[0][1]["prompt"])
        assert set(re.findall(r"Text\d+", prompt)) == set(re.findall(r"Text\d+", json.dumps(request)))
    assert re.search(r"<think>\n[^<]+\n</think>\n\n<tool_call>.*expr 424200.*tool\nText", prompt, re.DOTALL)
