"""Recognises a server by what it says of its models."""

from thinkcap.core import ModelError
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.request import Json
from thinkcap.gateway.upstreams.client import Client, NotJsonError
from thinkcap.gateway.upstreams.completions import Sglang, TrtllmServe, Vllm
from thinkcap.gateway.upstreams.llama_cpp import LlamaCpp
from thinkcap.gateway.upstreams.ollama import Ollama
from thinkcap.gateway.upstreams.server import Hints, Server

_OWNERS: dict[str, type[Server]] = {"llamacpp": LlamaCpp, "vllm": Vllm, "sglang": Sglang, "tensorrt_llm": TrtllmServe}


async def recognise(client: Client) -> tuple[type[Server] | None, list[Json]]:
    """The kind of server, if it is one that we know, and its list of models."""
    cards = (await _ask(client, "/v1/models")).get("data")
    listing = [card for card in cards if isinstance(card, dict) and "id" in card] if isinstance(cards, list) else []
    if listing and (kind := _OWNERS.get(str(listing[0].get("owned_by")))):
        return kind, listing
    return Ollama if "version" in await _ask(client, "/api/version") else None, listing


async def connect(client: Client, hints: Hints) -> Server:
    kind, listing = await recognise(client)
    if kind is None:
        raise ModelError(f"{client.url} is not a llama.cpp, vLLM, SGLang, trtllm-serve or Ollama server; check the URL")
    server = kind(client, hints, listing)
    await server.load()
    return server


async def _ask(client: Client, path: str) -> Json:
    try:
        reply = await client.json(path)
    except NotJsonError:  # A web app answers every path with its page.
        return {}
    except HttpError as error:
        if error.status >= 429:  # It is down or busy, which says nothing of its kind.
            raise
        return {}
    return reply if isinstance(reply, dict) else {}
