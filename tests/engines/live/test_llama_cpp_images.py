"""A real image, steered on llama-server."""

import json

import openai
import pytest

from support.live_gateway import GREEDY, direct, gateway_before_server
from support.pictures import TEMPLATE, asking, picture
from support.servers import LLAMA_SERVERS, engine_folder, fetch, llama_server

QUESTION = "Describe this image in detail."


@pytest.fixture(scope="module", params=LLAMA_SERVERS)
def url(request):
    encoder = engine_folder("llama_cpp") / "smolvlm-mmproj.gguf"
    flags = "--mmproj", encoder, "--jinja", "--chat-template", TEMPLATE
    with llama_server(*flags, model="smolvlm.gguf", build=request.param) as url:
        yield url


def test_a_thought_about_an_image_is_cut_and_only_the_close_is_read_again(url):
    messages = asking(QUESTION, picture("red"))
    own = direct(url, messages, max_tokens=1)  # It also puts the image into the cache.
    with gateway_before_server(url) as running:
        reply = running.chat(messages, thinking_budget=6, max_tokens=40, **GREEDY)
    report, message = reply.thinkcap, reply.choices[0].message
    assert (report["mode"], report["closed_by"], report["reasoning_tokens"]) == ("steer", "budget", 6)
    assert "red" in message.content and "red" not in message.reasoning
    assert reply.usage.prompt_tokens == own["usage"]["prompt_tokens"] > 64
    assert reply.timings["prompt_n"] <= 2 + report["forced_tokens"]  # Each call reads the last token before it too.


def test_text_that_looks_like_the_marker_stays_text(url):
    marker = json.loads(fetch(f"{url}/props")[1])["media_marker"]
    with gateway_before_server(url) as running:
        reply = running.chat(asking(f"What is {marker}?", picture("red")), thinking_budget=2, max_tokens=12)
    assert reply.choices[0].message.content


def test_a_broken_image_is_the_clients_fault(url):
    with gateway_before_server(url) as running, pytest.raises(openai.BadRequestError, match="Failed to load image"):
        running.chat(asking(QUESTION, "AAAA"))


def test_a_text_model_refuses_an_image():
    refused = pytest.raises(openai.BadRequestError, match="image input is not supported")
    with llama_server(model="thinker.gguf") as url, gateway_before_server(url) as running, refused:
        running.chat(asking(QUESTION, picture("red")), thinking_budget=6)
