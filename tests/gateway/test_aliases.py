"""Aliases, an effort after a model's name, and what the lists of models say."""

import json
from datetime import datetime, timezone

import pytest
from aiohttp import web

from support.cases import ENDLESS
from support.gateway import QUESTION, config_of, eventually, gateway, gateway_before, stand_in
from support.tool_loop import anthropic_client

FILE = """\
budget = 20
[efforts]
low = 7
[aliases.quick]
model = "toy"
budget = 5
max_tokens = 60
system = "Be brief."
temperature = 0.25
repetition_penalty = 1.5
[aliases.quick.efforts]
low = 3
[aliases.terse]
model = "toy"
thinking = false
stop = "END"
schema = '{"const": null}'
chat_template_kwargs = { tone = "dry" }
extra_body = { typical_p = 0.5 }
"""
SYSTEM = [{"role": "system", "content": "Be brief."}]
BODIES = {
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 60, "thinking": {"type": "adaptive"}},
    "/v1/responses": {"input": "How many legs?"},
    "/api/chat": {"messages": QUESTION, "stream": False},
    "/api/generate": {"prompt": "How many legs?", "stream": False},
}


@pytest.fixture(scope="module")
def running():
    with gateway_before("vllm", config=config_of(FILE)) as running:
        running.upstream.say(ENDLESS)
        yield running


def post(running, route, body):
    return json.loads(running.send(route, body).text)


def last_call(running):
    body = running.upstream.calls[-1][1]
    return body, running.upstream.tokenizer.decode(body["prompt"])


@pytest.mark.parametrize("route", BODIES)
def test_an_alias_holds_in_every_dialect(running, route):
    report = post(running, route, BODIES[route] | {"model": "quick"})["thinkcap"]
    body, prompt = last_call(running)
    assert (report["reasoning_tokens"], body["model"], body["temperature"]) == (5, "toy", 0.25)
    assert ("Be brief." in prompt, body["max_tokens"] < 60) == (True, True)


def test_what_a_request_says_comes_first(running):
    messages = [{"role": "developer", "content": "Be long."}, *QUESTION]
    reply = running.chat(messages, model="quick", thinking_budget=8, temperature=0, max_tokens=900)
    body, prompt = last_call(running)
    assert (reply.thinkcap["reasoning_tokens"], body["temperature"], body["max_tokens"] > 800) == (8, 0, True)
    assert "Be brief." not in prompt


@pytest.mark.parametrize(
    ("model", "fields", "budget"),
    [
        ("toy:low", {}, 7),
        ("quick:low", {}, 3),
        ("toy:none", {}, 0),
        ("toy:low", {"reasoning_effort": "high"}, 7),
        ("toy:low", {"thinking_budget": 9}, 9),
        ("toy:low", {"think": False}, 0),
        ("toy:lowest", {}, 20),
        ("terse", {}, 0),
        ("terse", {"thinking_budget": 9}, 9),
        ("terse:low", {}, 7),
    ],
)
def test_the_budget_that_a_name_asks_for(running, model, fields, budget):
    assert running.chat(model=model, **fields).thinkcap["budget"] == budget


def test_a_name_that_a_server_lists_whole_has_no_effort():
    with stand_in("vllm") as first, stand_in("vllm", prepare=lambda each: each.card.update(id="toy:low")) as second:
        second.say(ENDLESS)
        with gateway(config_of(FILE), upstream=[first.url, second.url]) as running:
            reply = running.chat(model="toy:low")
    assert (reply.model, reply.thinkcap["budget"]) == ("toy:low", 20)


def test_an_alias_reaches_a_model_that_is_passed_through():
    with gateway_before("llamacpp", "plain", config=config_of(FILE)) as running:
        quick, terse = running.chat(model="quick:low", temperature=1).echo, running.chat(model="terse").echo
    common = {"model": "toy", "stream": False}
    sampling = {"temperature": 1, "repetition_penalty": 1.5}
    assert quick == common | sampling | {"messages": SYSTEM + QUESTION, "max_tokens": 60}
    assert terse.pop("response_format")["json_schema"]["schema"] == {"const": None}
    others = {"stop": ["END"], "typical_p": 0.5, "chat_template_kwargs": {"tone": "dry"}}
    assert terse == common | others | {"messages": QUESTION}


def test_an_alias_reaches_ollama_whether_it_is_steered_or_passed_through():
    picture = [QUESTION[0] | {"images": ["aGk="]}]
    with gateway_before("ollama", config=config_of(FILE)) as running:
        running.upstream.say(ENDLESS)
        post(running, "/api/chat", BODIES["/api/chat"] | {"model": "quick"})
        options = {"temperature": 0.25, "repeat_penalty": 1.5}
        assert running.upstream.calls[-1][1]["options"].items() >= options.items()
    with gateway_before("ollama", "plain", config=config_of(FILE)) as running:
        running.upstream.intercept = lambda path, body: body if "aGk=" in str(body) else None
        chat = post(running, "/api/chat", {"model": "quick", "messages": picture, "options": {"top_k": 3}})
        generated = post(running, "/api/generate", {"model": "quick", "prompt": "a", "images": ["aGk="]})
        assert running.send("/api/show", {"model": "quick:low"}).status == 200
    options |= {"num_predict": 60}
    assert chat == {"model": "toy", "messages": SYSTEM + picture, "options": options | {"top_k": 3}}
    assert (generated["model"], generated["system"], generated["options"]) == ("toy", "Be brief.", options)


def test_other_inference_gets_the_models_name_and_a_route_that_manages_models_does_not():
    def prepare(upstream):
        async def handle(request, own=upstream.handle):
            return await own(request) if request.path in upstream._routes() else web.Response(body=await request.read())

        upstream.handle = handle

    form = '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n{}\r\n--b--\r\n'
    with gateway_before("llamacpp", prepare=prepare, config=config_of(FILE)) as running:
        assert post(running, "/v1/embeddings", {"model": "quick", "input": "a"}) == {"model": "toy", "input": "a"}
        assert post(running, "/api/delete", {"model": "quick"}) == {"model": "quick"}
        sent, kind = form.format("quick").encode(), "multipart/form-data; boundary=b"
        assert running.send("/v1/audio/transcriptions", sent, Content_Type=kind).text == form.format("toy")


def test_an_alias_has_its_models_card(running):
    cards = {card.id: card.model_dump() for card in running.client.models.list()}
    expected = cards["toy"] | {"id": "quick", "parent": "toy"}
    assert cards["quick"] == expected == running.client.models.retrieve("quick").model_dump()


def test_anthropics_client_lists_the_models():
    with gateway_before("vllm", prepare=lambda upstream: upstream.card.update(created=86400)) as running:
        client = anthropic_client(running)
        [listed], retrieved = client.models.list(), client.models.retrieve("toy")
    assert (listed.display_name, listed.created_at) == ("toy", datetime(1970, 1, 2, tzinfo=timezone.utc))
    assert listed == retrieved


def test_a_name_that_leads_to_no_model_is_logged(caplog):
    text = '[aliases.quick]\nmodel = "tyo"\n[keys.a]\nkey = "key"\nmodels = ["quick", "toy", "quik"]'
    with gateway_before("vllm", config=config_of(text)):
        eventually(lambda: len(caplog.messages) == 2)
    places = [message.partition(" matches no model")[0] for message in caplog.messages]
    assert places == ['"tyo" in [aliases.quick]', '"quik" in [keys.a]']


def test_an_effort_may_be_in_capitals(running):
    assert running.chat(model="quick:LOW").thinkcap["budget"] == 3


@pytest.mark.parametrize("name", ["quick:hgih", "Quick:"])
def test_any_other_ending_on_an_alias_is_refused(running, name):
    reply = running.send("/v1/chat/completions", {"model": name, "messages": QUESTION})
    assert (reply.status, "must end in an effort" in reply.text) == (400, True)


def test_a_key_may_be_held_to_one_effort():
    config = config_of(FILE + '[keys.a]\nkey = "key"\nmodels = ["quick:low"]')
    assert not [*config.unmatched(["toy"])]
    with gateway_before("vllm", config=config) as running:
        running.upstream.say(ENDLESS)
        names = ("quick:low", None, "quick", "quick:high")
        replies = [
            running.send("/chat/completions", {"model": n, "messages": QUESTION}, X_Api_Key="key") for n in names
        ]
    assert [each.status for each in replies] == [200, 200, 403, 403]
    assert [json.loads(each.text)["thinkcap"]["budget"] for each in replies[:2]] == [3, 3]
