"""The gateway in front of a real mlx_lm.server, which takes and returns only text."""

import json
import shutil

import openai
import pytest

from support.live_gateway import GREEDY, Cutting, count, gateway_before_server
from support.served import STORY
from support.servers import fetch, mlx_server
from support.thinker import thinker_folder
from support.toy import OPENS_ITSELF, PRE_OPENED


@pytest.fixture(scope="module")
def url():
    with mlx_server(thinker_folder()) as url:
        yield url


class TestSteering(Cutting):
    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, url):
        with gateway_before_server(url, model_name=str(thinker_folder().resolve())) as running:
            yield running

    def test_a_schema_that_it_would_ignore_is_refused(self, running):
        with pytest.raises(openai.BadRequestError, match="response_format is ignored"):
            running.chat(STORY, response_format={"type": "json_object"})


def test_a_thought_that_it_would_swallow_is_opened_in_the_prompt(tmp_path):
    """With tokens for its markers, as Qwen3 has, it sends no text from the start marker to the end marker."""
    folder = shutil.copytree(thinker_folder(), tmp_path / "model", symlinks=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        (folder / name).unlink()
        (folder / name).write_text(text.replace(json.dumps(PRE_OPENED), json.dumps(OPENS_ITSELF)))
    start = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["<think>"]
    with mlx_server(folder) as url, gateway_before_server(url) as running:
        forced = {"prompt": "Hi", "max_tokens": 2, "logit_bias": {start: 100}}
        assert json.loads(fetch(f"{url}/v1/completions", forced)[1])["choices"][0]["text"] == ""
        reply = running.chat(STORY, thinking_budget=4, max_tokens=16, **GREEDY)
    assert 0 < count(reply.choices[0].message.reasoning) <= 4
    assert reply.thinkcap["closed_by"] in ("budget", "eos") and reply.choices[0].message.content.strip()
