"""Recognises a server by what it says of its models."""

from thinkcap.core import ModelError, UpstreamError
from thinkcap.session.request import Json
from thinkcap.upstreams.base import Hints
from thinkcap.upstreams.completions import Sglang, TrtllmServe, Vllm
from thinkcap.upstreams.http import Http, NotJsonError
from thinkcap.upstreams.llama_cpp import LlamaCpp
from thinkcap.upstreams.ollama import Ollama
from thinkcap.upstreams.server import Server

_OWNERS: dict[str, type[Server]] = {"llamacpp": LlamaCpp, "vllm": Vllm, "sglang": Sglang, "tensorrt_llm": TrtllmServe}


async def recognise(http: Http) -> tuple[type[Server] | None, list[Json]]:
    """The kind of server, if it is one that we know, and its list of models."""
    cards = (await _ask(http, "/v1/models")).get("data")
    listing = [card for card in cards if isinstance(card, dict) and "id" in card] if isinstance(cards, list) else []
    if listing and (kind := _OWNERS.get(str(listing[0].get("owned_by")))):
        return kind, listing
    return Ollama if "version" in await _ask(http, "/api/version") else None, listing


async def connect(http: Http, hints: Hints) -> Server:
    kind, listing = await recognise(http)
    if kind is None:
        raise ModelError(f"{http.url} is not a llama.cpp, vLLM, SGLang, trtllm-serve or Ollama server; check the URL")
    server = kind(http, hints, listing)
    await server.load()
    return server


async def _ask(http: Http, path: str) -> Json:
    try:
        reply = await http.json(path)
    except NotJsonError:  # A web app answers every path with its page.
        return {}
    except UpstreamError as error:
        if error.status >= 429:  # It is down or busy, which says nothing of its kind.
            raise
        return {}
    return reply if isinstance(reply, dict) else {}
