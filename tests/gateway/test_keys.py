"""Named keys: their defaults, ceilings and models."""

import json
import logging
from contextlib import ExitStack
from itertools import product

import pytest
from aiohttp import web

from thinkcap import BudgetError
from thinkcap.gateway.policy.keys import Key
from thinkcap.gateway.policy.settings import Settings

from support.cases import ENDLESS
from support.faults import Pause
from support.gateway import QUESTION, config_of, eventually, gateway, gateway_before, listen, stand_in

FILE = """\
budget = 20
[models.toy]
budget = 15
[aliases.quick]
model = "toy"
budget = 5
[aliases.deep]
model = "toy"
budget = 30
max_budget = 40
[keys.search]
key = "sesame-1"
budget = 7
max_budget = 9
[keys.research]
key = "sesame-2"
[keys.held]
key = "sesame-3"
models = ["quick"]
[keys.prometheus]
key = "sesame-4"
models = []
"""
SEARCH, RESEARCH, HELD, PROMETHEUS = ({"Authorization": f"Bearer sesame-{number}"} for number in range(1, 5))
CHAT = "/v1/chat/completions"


def with_every_route(upstream):
    async def echo(request):
        return web.json_response({"path": request.path_qs, "body": await request.text()})

    own = upstream.handle

    async def handle(request):
        return await (own if request.path in upstream._routes() else echo)(request)

    upstream.handle = handle
    upstream.say(ENDLESS)


@pytest.fixture(scope="module")
def running():
    with gateway_before("vllm", prepare=with_every_route, config=config_of(FILE), pass_through=["all"]) as running:
        yield running


def read(running, *arguments, **headers):
    return json.loads(running.send(*arguments, **headers).text)


@pytest.mark.parametrize(
    ("key", "fields", "tokens"),
    [
        (RESEARCH, {}, 15),
        (SEARCH, {}, 7),
        (SEARCH, {"model": "quick"}, 5),
        (SEARCH, {"model": "deep"}, 9),
        (SEARCH, {"model": "toy:max"}, 9),
        (SEARCH, {"thinking_budget": -1}, 9),
        (RESEARCH, {"model": "deep", "thinking_budget": 99}, 40),
        (HELD, {}, 5),
        (HELD, {"model": "QUICK:latest"}, 5),
    ],
)
def test_the_most_specific_default_and_the_lowest_ceiling_hold(running, key, fields, tokens):
    body = {"messages": QUESTION, "thinking_window": 0, "loop_rescue": False} | fields
    assert read(running, CHAT, body, **key)["thinkcap"]["reasoning_tokens"] == tokens


@pytest.mark.parametrize("model", ["toy", "deep", "toy:low", "unheard-of"])
@pytest.mark.parametrize(
    "route",
    [
        *(CHAT, "/v1/completions", "/v1/messages", "/v1/messages/count_tokens", "/api/chat", "/api/generate"),
        *("/v1/responses", "/v1/embeddings", "/tokenize", "/generate", "/api/show", "/api/delete"),
    ],
)
def test_a_keys_models_hold_on_every_route(running, route, model):
    asked = {"input": "Hi"} if "responses" in route else {"messages": QUESTION, "max_tokens": 99}
    asked = {"prompt": "Hi"} if route == "/v1/completions" else asked
    assert running.send(route, asked | {"model": model}, **HELD).status == 403


def test_a_held_key_passes_on_no_second_name(running):
    for body in (b'{"model": "x", "model": "quick", "input": 1.10}', b'{"input": 1.10}'):
        assert read(running, "/v1/embeddings", body, **HELD)["body"] == '{"input":1.10,"model":"toy"}'
    assert read(running, "/v1/embeddings?model=x", {"model": "quick"}, **HELD)["path"] == "/v1/embeddings?model=toy"
    assert running.send("/v1/embeddings", b'{"model": "x", "input": NaN}', **HELD).status == 400
    for route, field in product((CHAT, "/v1/embeddings"), ("Model", "lora_path")):
        assert running.send(route, {"model": "quick", field: "x", "messages": QUESTION}, **HELD).status == 403


@pytest.mark.parametrize(("key", "names"), [(SEARCH, ["toy", "quick", "deep"]), (HELD, ["quick"]), (PROMETHEUS, [])])
def test_the_lists_show_what_a_key_may_use(running, key, names):
    assert [card["id"] for card in read(running, "/v1/models", **key)["data"]] == names
    for route in ("/api/tags", "/api/ps"):
        assert [entry["model"] for entry in read(running, route, **key)["models"]] == names
    statuses = [running.send(f"/v1/models/{name}", **key).status for name in ("toy", "quick")]
    assert statuses == [200 if name in names else 403 for name in ("toy", "quick")]


def test_a_key_with_no_models_monitors_and_a_key_with_some_does_not(running):
    assert [running.send("/metrics", **key).status for key in (PROMETHEUS, SEARCH, HELD, {})] == [200, 200, 403, 401]
    assert ["toy" in running.send("/ready", **key).text for key in (PROMETHEUS, HELD)] == [True, False]
    for route in (CHAT, "/v1/embeddings", "/slots"):
        assert running.send(route, {"messages": QUESTION}, **PROMETHEUS).status == 403


def test_the_log_and_the_metrics_name_the_key_and_never_hold_it(running, caplog):
    caplog.set_level(logging.INFO, "thinkcap.requests")
    running.send(CHAT, {"model": "quick", "messages": QUESTION}, X_Request_Id="mine", **SEARCH)
    eventually(lambda: "mine" in caplog.text)
    assert '"key":"search","alias":"quick","model":"toy"' in caplog.text
    page = running.send("/metrics", **PROMETHEUS).text
    assert 'thinkcap_requests_total{key="search",model="toy",route="/chat/completions",status="200"}' in page
    assert "sesame" not in caplog.text + page + repr(running.gateway.settings)


@pytest.mark.parametrize("asked", [0, 1])
def test_a_key_closes_only_its_own_thoughts_on_any_worker(asked):
    own = [listen()[0], listen()[0]]
    with stand_in("sglang") as upstream, ExitStack() as stack:
        upstream.say(ENDLESS)
        peers = [[each.getsockname()[1]] for each in reversed(own)]
        started = [gateway(config_of(FILE), upstream=upstream.url, own=own[n], peers=peers[n]) for n in (0, 1)]
        workers, body = [*map(stack.enter_context, started)], {"messages": QUESTION, "stream": True}
        upstream.interfere = pause = Pause(4)
        with workers[0].open(CHAT, body, X_Request_Id="mine", **RESEARCH) as stream:
            response_id = json.loads(stream.readline().removeprefix(b"data: "))["id"]
            tries = [(SEARCH, "mine"), (SEARCH, response_id), (RESEARCH, "mine")]
            replies = [
                read(workers[asked], f"{CHAT}/control", {"id": name, "action": "reasoning_end"}, **key)
                for key, name in tries
            ]
            pause.end()
    assert [reply["success"] for reply in replies] == [False, False, True]


@pytest.mark.parametrize(
    ("flagged", "cause"), [(Key("a", "sesame-1"), "keys a and search are the same"), (Key("held", "b"), "rename")]
)
def test_no_two_keys_are_alike(flagged, cause):
    with pytest.raises(BudgetError, match=cause):
        Settings(config_of(FILE), [], [flagged])
