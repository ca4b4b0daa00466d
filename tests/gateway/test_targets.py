"""Several upstreams behind one gateway."""

import json
import socket
from contextlib import ExitStack

import openai
import pytest
from aiohttp import web

from thinkcap import BudgetError
from thinkcap.client import pool
from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.faults import at, stall
from support.gateway import QUESTION, add_up, eventually, gateway, gateway_before, in_thread, site
from support.script import run_on
from support.servers import fetch, free_port
from support.standin import StandIn
from support.toy import prompt_ids, toy_tokenizer


class Named(StandIn):
    """It lists one model under a name of its own, and says who answered any other route."""

    def __init__(self, kind, name, layout="pre_opened"):
        super().__init__(kind, toy_tokenizer(layout))
        self.name, self.port = name, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.say(ENDLESS)

    def running(self):
        async def other(request):
            return web.json_response({"by": self.name, "key": request.headers.get("Authorization")})

        app = self.application()
        app.router.add_route("*", "/v1/{route:embeddings|audio/.*|models/.*}", other)
        return in_thread(site(app, socket.create_server(("127.0.0.1", self.port))))

    async def _models(self, request, body):
        listing = await super()._models(request, body)
        return listing | {"data": [card | {"id": self.name} for card in listing["data"]]}


def ask(running, model, **fields):
    return running.client.chat.completions.create(model=model, messages=QUESTION, extra_body=fields)


@pytest.fixture(autouse=True)
def _lists_are_never_reused(monkeypatch):
    monkeypatch.setattr(pool, "_FRESH_SECONDS", 0)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    small, large = Named("llamacpp", "small"), Named("vllm", "org/Large")
    (path := tmp_path_factory.mktemp("config") / "thinkcap.toml").write_text(f"""
        budget = 3
        models."org/large".budget = 5
        upstreams = [{{url = "{large.url}", key_env = "LARGE_KEY", tokenizer = "{large.tokenizer.name_or_path}"}}]
    """)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LARGE_KEY", "large-key\r\n")
        config = Config(path)
    with small.running(), large.running(), gateway(config, upstream=small.url, upstream_key="small-key") as running:
        yield running, small, large


def test_each_model_goes_to_its_own_server_with_its_own_key_and_rules(pair):
    running, small, large = pair
    names = ["small", "SMALL", "org/Large", "ORG/large:latest"]
    assert [ask(running, name).thinkcap["reasoning_tokens"] for name in names] == [3, 3, 5, 5]
    assert {headers["Authorization"] for _, _, headers in small.calls} == {"Bearer small-key"}
    assert {headers["Authorization"] for _, _, headers in large.calls} == {"Bearer large-key"}
    assert [card.id for card in running.client.models.list()] == ["small", "org/Large"]
    with pytest.raises(openai.NotFoundError, match="no upstream serves the model 'other'"):
        ask(running, "other")


def test_other_routes_go_to_the_server_of_the_model_that_they_name(pair):
    running, _, _ = pair
    embedded = json.loads(fetch(f"{running.url}/v1/embeddings", {"model": "org/Large", "input": "so"})[1])
    assert embedded == {"by": "org/Large", "key": "Bearer large-key"}
    assert json.loads(fetch(f"{running.url}/v1/embeddings", {"input": "so"})[1])["by"] == "small"
    assert running.client.models.retrieve("org/Large").by == "org/Large"
    assert running.client.audio.transcriptions.create(model="org/Large", file=b"sound").by == "org/Large"


def test_a_dead_upstream_harms_no_other_at_start_up_or_later():
    late, early = Named("llamacpp", "late"), Named("llamacpp", "early")

    def readiness():
        report = json.loads(fetch(f"{running.url}/ready")[1])
        return report["status"], [each["ready"] for each in report["upstreams"]]

    with ExitStack() as stack:
        stack.enter_context(early.running())
        with gateway(Config(budget=2), upstream=[late.url, early.url]) as running:
            assert (ask(running, "early").model, readiness()) == ("early", ("degraded", [False, True]))
            with pytest.raises(openai.InternalServerError, match="'late' cannot be reached"):
                ask(running, "late")

            with late.running():
                eventually(lambda: readiness() == ("ok", [True, True]))
                stack.close()
                assert (ask(running, "late").model, readiness()) == ("late", ("degraded", [True, False]))
                with pytest.raises(openai.InternalServerError, match="upstream cannot be reached"):
                    ask(running, "early")
            assert [fetch(running.url + path)[0] for path in ("/health", "/ready")] == [200, 503]


def test_a_spare_takes_over_in_mid_thought_and_hands_back_when_the_first_returns():
    first, spare = Named("llamacpp", "toy"), Named("llamacpp", "toy")
    spare.prompts = [prompt_ids(spare.tokenizer)]

    def ready():
        states = [each["ready"] for each in json.loads(fetch(f"{running.url}/ready")[1])["upstreams"]]
        page = fetch(f"{running.url}/metrics")[1]
        assert states == [f'upstream_ready{{upstream="{each.url}"}} 1.0' in page for each in (first, spare)]
        return states

    with ExitStack() as first_running, spare.running():
        first_running.enter_context(first.running())
        with gateway(Config(budget=20), upstream=[first.url, spare.url]) as running:
            first.interfere = at(5, stall)
            chunks = [next(stream := running.chat(stream=True))]
            first_running.close()
            chunks += stream
            assert (add_up(chunks), chunks[-1].thinkcap["resumes"]) == ((run_on(20).strip(), "42", "stop"), 1)
            assert len(spare.calls[0][1]["prompt"]) > len(spare.prompts[0])

            assert ask(running, "toy").thinkcap["resumes"] == 0
            assert running.send("/v1/chat/completions", {"messages": QUESTION}).status == 200
            assert running.send("/v1/embeddings", {"model": "toy"}).status == 200
            assert running.send("/slots/0", {"model": "toy"}).status == 502  # What manages a server goes to no other.
            assert ready() == [False, True]
            page = fetch(f"{running.url}/metrics")[1]
            assert 'resumes_total{model="toy"} 1.0' in page
            assert f'upstream_faults_total{{kind="broken",upstream="{first.url}"}} 1.0' in page

            first.interfere, first.calls = None, []
            with first.running():
                eventually(lambda: ready() == [True, True])
                assert (ask(running, "toy").choices[0].message.content, len(first.calls)) == ("42", 2)


@pytest.mark.parametrize(("kind", "names"), [("llamacpp", ["default", "TOY"]), ("ollama", ["TOY", "toy:latest"])])
def test_no_spelling_of_a_name_escapes_its_rules(tmp_path, kind, names):
    (path := tmp_path / "thinkcap.toml").write_text("models.Toy.max_budget = 4")
    with gateway_before(kind, config=Config(path)) as running:
        running.upstream.say(ENDLESS)
        reports = [ask(running, name, thinking_budget=50).thinkcap for name in ("toy", *names)]
    assert [report["reasoning_tokens"] for report in reports] == [4, 4, 4]


@pytest.mark.parametrize(
    ("table", "cause"),
    [('url = "h:1", kye = "k"', "kye"), ('url = "h:1", key_env = "UNSET_KEY"', "UNSET_KEY"), ('key = "k"', "url")],
)
def test_a_bad_upstream_in_the_file_is_refused(tmp_path, table, cause):
    (path := tmp_path / "thinkcap.toml").write_text(f"upstreams = [{{{table}}}]")
    with pytest.raises(BudgetError, match=cause):
        Config(path)
