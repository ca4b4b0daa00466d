"""Ollama's client, through the gateway, before a real llama-server."""

from support.live_gateway import GREEDY, gateway_before_server
from support.live_ollama_api import check_a_cut_chat
from support.served import STORY
from support.servers import llama_server


def test_ollamas_client_gets_a_cut_and_a_chat_gets_the_servers_figures():
    with llama_server() as url, gateway_before_server(url) as running:
        check_a_cut_chat(running.url)
        reply = running.chat(STORY, thinking_budget=6, max_tokens=20, **GREEDY)
    assert 0 < reply.usage.prompt_tokens_details.cached_tokens <= reply.usage.prompt_tokens
    assert reply.timings["predicted_n"] > 0
