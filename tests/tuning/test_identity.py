import asyncio
from types import SimpleNamespace

import pytest

from thinkcap.formats.detect import detect
from thinkcap.formats.hub import from_tokenizer
from thinkcap.models.model import Model
from thinkcap.tuning.identity import identify
from thinkcap.upstreams.servers.weights import describe_weights

from support.toy import toy_tokenizer


@pytest.mark.parametrize(
    ("kind", "cards", "facts"),
    [
        ("Ollama", [{"id": "m"}], {"digest": "d2"}),
        ("vLLM", [{"id": "m", "root": "/base", "created": 7}], {"path": "/base"}),
        (
            "vLLM",
            [{"id": "b", "root": "/base"}, {"id": "m", "root": "/lora", "parent": "b"}],
            {"path": "/base", "adapter": "/lora"},
        ),
    ],
)
def test_a_server_describes_the_weights_of_the_model_asked_for(kind, cards, facts):
    tags = {"/api/tags": {"models": [{"name": "other", "digest": "d1"}, {"name": "m", "digest": "d2"}]}}
    http = SimpleNamespace(if_served=lambda path, *_: asyncio.sleep(0, tags[path]))
    server = SimpleNamespace(name=kind, http=http, cards=lambda: asyncio.sleep(0, cards))
    assert asyncio.run(describe_weights(server, "m")) == facts


def test_weights_that_are_trained_again_in_place_are_another_model(tmp_path):
    model = Model(str(tmp_path), detect(from_tokenizer(toy_tokenizer("pre_opened"))), None, reasons=True)

    def facts(weights):
        (tmp_path / "model.safetensors").write_bytes(b"head" * 2000 + weights)
        return asyncio.run(identify(None, model))

    assert facts(b"a") == facts(b"a") != facts(b"b")
