"""A server that lists no models, so that only the name in a request says what it runs."""

import json

import openai
import pytest

from thinkcap import Client
from thinkcap.cli import main

from support.cases import ENDLESS
from support.gateway import gateway, stand_in


@pytest.fixture
def server():
    with stand_in("text") as server:
        server.say(ENDLESS)
        server.intercept = lambda path, body: {"data": []} if path == "/v1/models" else None
        yield server


def test_a_gateways_client_cannot_name_files_to_load(server):
    with (
        gateway(upstream=server.url, model_name=server.tokenizer.name_or_path) as running,
        pytest.raises(openai.BadRequestError, match="Steering is ruled out, since it is not listed"),
    ):
        running.chat(thinking_budget=3)
    assert "/v1/completions" not in dict(server.requests)


def test_the_operators_tokenizer_serves_any_name(server):
    with gateway(upstream=server.url, model_name="./other", tokenizer=server.tokenizer.name_or_path) as running:
        assert running.chat(thinking_budget=3).choices[0].message.content == "42"


def test_a_user_can_name_files_on_their_own_machine(server, capsys):
    folder = server.tokenizer.name_or_path
    with Client(server.url, model=folder) as client:
        assert client.chat("Hi", budget=3).content == "42"
    assert main(["inspect", server.url, "--model", folder, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["end"] == "</think>"
