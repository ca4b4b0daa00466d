"""A `Client` and the commands, given the URL of a gateway that has keys, ceilings and aliases."""

import json

import pytest
from aiohttp import web

from thinkcap import Client, ThinkcapError
from thinkcap.client.handle import RequestHandle

from support.cases import ENDLESS
from support.faults import Pause
from support.gateway import config_of, gateway, gateway_before
from support.routers import router
from support.script import run_on

FILE = """\
budget = 12
[efforts]
low = 7
[aliases.quick]
model = "toy"
budget = 5
max_tokens = 60
[aliases.off]
model = "toy"
thinking = false
[keys.all]
key = "all"
max_budget = 20
[keys.held]
key = "held"
models = ["quick"]
"""
EVERY_KIND = pytest.mark.parametrize("running", ["llamacpp", "vllm", "sglang", "text", "ollama"], indirect=True)


@pytest.fixture(scope="module")
def running(request):
    with gateway_before(getattr(request, "param", "llamacpp"), config=config_of(FILE)) as running:
        running.upstream.say(run_on(), " 42<|im_end|>")
        yield running


@EVERY_KIND
@pytest.mark.parametrize(
    ("key", "model", "keywords", "budget"),
    [
        ("all", None, {}, 12),
        ("all", "quick", {}, 5),
        ("all", "quick:low", {}, 7),
        ("all", "toy:low", {}, 7),
        ("all", "toy", {"effort": "low"}, 7),
        ("all", "toy", {"effort": "low", "budget": 9}, 9),
        ("all", "toy", {"effort": "max"}, 20),
        ("all", "toy", {"budget": 99}, 20),
        ("all", "off", {"thinking": True}, 12),
        ("held", None, {}, 5),
        ("held", "quick:low", {}, 7),
    ],
)
def test_the_gateways_settings_hold(running, key, model, keywords, budget):
    with Client(running.url, api_key=key, model=model) as client:
        assert client.chat("Why?", **keywords).report.budget == budget


@pytest.mark.parametrize("owner", ["llama-swap", "llamacpp"])
def test_they_hold_before_a_router(owner):
    with (
        router(owner, "llamacpp", toy="pre_opened", other="pre_opened") as server,
        gateway(config_of(FILE), upstream=server.url) as running,
        Client(running.url, api_key="all", model="quick:low") as client,
    ):
        assert client.chat("Why?").report.budget == 7


def test_a_model_that_the_key_may_not_use_is_named(running):
    with Client(running.url, api_key="held", model="toy") as client, pytest.raises(ThinkcapError, match="for 'toy'"):
        client.chat("Why?")


def test_a_gateway_is_known_while_its_upstream_is_down(running, monkeypatch):
    async def down(http):
        return web.json_response({"status": "down", "upstreams": [{"ready": False}]}, status=503)

    monkeypatch.setattr(running.gateway, "_ready", down)
    with Client(running.url, api_key="all", model="quick") as client:
        assert client.chat("Why?").report.budget == 5


@pytest.mark.parametrize(("rule", "budget"), [("max_budget = 3", 3), ("[efforts]\nlow = 4", 4), ("", 7)])
def test_an_outer_gateways_own_rules_come_first(running, rule, budget):
    with gateway(config_of(rule), upstream=running.url, upstream_key="all") as outer:
        assert outer.chat(reasoning_effort="low").thinkcap["budget"] == budget


def test_answer_now_reaches_the_gateway(running, monkeypatch):
    monkeypatch.setattr(running.upstream, "interfere", pause := Pause(4))
    close = RequestHandle.answer_now

    def close_and_go_on(handle):
        close(handle)
        if handle.gateway_thinks is None:
            pause.end()

    monkeypatch.setattr(RequestHandle, "answer_now", close_and_go_on)
    with Client(running.url, api_key="all", timeout=10) as client, client.stream("Why?") as stream:
        next(stream)
        assert stream.thinking
        stream.answer_now()
        reply = stream.reply()
        assert not stream.thinking
    assert (reply.report.closed_by, reply.report.reasoning_tokens, reply.content) == ("request", 4, "42")


def test_logprobs_come_with_the_tokenizer(running):
    with Client(running.url, api_key="held") as client, pytest.raises(ThinkcapError, match="tokenizer"):
        client.chat("Why?", logprobs=True)
    with Client(running.url, api_key="held", tokenizer=running.upstream.tokenizer.name_or_path) as client:
        reply = client.chat("Why?", logprobs=True)
    thought = running.upstream.tokenizer.decode([each.id for each in reply.tokens if each.thinking])
    assert thought.strip() == reply.reasoning
    assert (reply.report.budget, reply.tokens[0].logprob < 0) == (5, True)


@pytest.mark.parametrize(("first", "second"), [("quick", "off"), ("toy:low", "toy:high")])
def test_a_checkpoint_tells_the_names_of_one_model_apart(running, tmp_path, first, second):
    keywords = {"checkpoint": tmp_path / "saved.jsonl", "progress": False}
    with Client(running.url, api_key="all", model=first) as client:
        client.batch(["Why?"], **keywords)
    with Client(running.url, api_key="all", model=second) as client, pytest.raises(ThinkcapError, match=first):
        client.batch(["Why?"], **keywords)


def test_run_keeps_an_aliass_max_tokens(thinkcap, running):
    out = thinkcap("run", "Why?", "--upstream", running.url, "--upstream-key", "held", "--json").out
    assert (json.loads(out)["report"]["budget"], running.upstream.calls[-1][1]["n_predict"] < 60) == (5, True)


def test_inspect_says_that_it_is_a_gateway(thinkcap, running):
    facts = json.loads(thinkcap("inspect", running.url, "--api-key", "held", "--model", "quick:low", "--json").out)
    assert (facts["server"], facts["mode"]) == ("thinkcap's gateway", "delegate")


@pytest.mark.parametrize("flags", [["--api-key", "all"], ["--api-key", "held"]])
def test_check_passes_it(thinkcap, flags):
    roomy = FILE.replace("= 12", "= 99").replace("= 20", "= 99").replace("= 5", "= 99")  # It must see a long thought.
    with gateway_before("llamacpp", config=config_of(roomy)) as running:
        running.upstream.say(ENDLESS)
        result = json.loads(thinkcap("check", running.url, *flags, "--json").out)
    assert (result["server"], result["verdict"]) == ("thinkcap", "pass"), result


def test_tune_asks_for_the_server_behind_it(thinkcap, running, tmp_path):
    (questions := tmp_path / "questions.txt").write_text("Why?\n")
    status, _, err = thinkcap("tune", questions, "--upstream", running.url, "--upstream-key", "all", "--out", tmp_path)
    assert (status, "gateway" in err) == (2, True)
