"""Finds out how to talk to a server. What it calls itself only says which routes to try first."""

from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from thinkcap.chat.request import Json
from thinkcap.core import Fault, ModelError, UpstreamError
from thinkcap.upstreams.base import Hints
from thinkcap.upstreams.faults import ShapeError
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.backend import Backend
from thinkcap.upstreams.servers.chat_only import ChatOnly
from thinkcap.upstreams.servers.completions import Completions
from thinkcap.upstreams.servers.gateway import Gateway, is_gateway
from thinkcap.upstreams.servers.koboldcpp import KoboldCpp
from thinkcap.upstreams.servers.listing import Listing
from thinkcap.upstreams.servers.llama_cpp import LlamaCpp
from thinkcap.upstreams.servers.lm_studio import LmStudio
from thinkcap.upstreams.servers.ollama import Ollama
from thinkcap.upstreams.servers.sglang import Sglang
from thinkcap.upstreams.servers.trtllm import TrtllmServe
from thinkcap.upstreams.servers.vllm import Vllm

_OWNERS: dict[str, type[Backend]] = {
    "llamacpp": LlamaCpp,
    "vllm": Vllm,
    "sglang": Sglang,
    "tensorrt_llm": TrtllmServe,
    "self_hosted": Sglang,  # Its router.
    "organization_owner": LmStudio,
    "koboldcpp": KoboldCpp,  # It imitates Ollama's routes, without the raw mode that we need there.
}
_SWAP = "llama-swap"
UNLISTED = "thinkcap_unlisted"  # In the card of a model that the server does not list: whether it has no tokenizer.
_NO_SUCH_ROUTE = (Fault.MISSING, Fault.REFUSED, Fault.UNAUTHORISED)


@dataclass(frozen=True)
class Kind:
    name: str
    loads_on_demand: bool = False  # To ask about a model is to make the server load it.
    is_ollama: bool = False


async def recognise(http: Http) -> tuple[Kind, Listing]:
    listing = await _find_listing(http)
    if await is_gateway(http):
        return Kind(Gateway.name), listing
    first = listing.cards[0] if listing.cards else {}
    if (owner := str(first.get("owned_by"))) == _SWAP:
        return Kind(_SWAP, loads_on_demand=True), listing
    if backend := _OWNERS.get(owner):
        # llama.cpp's router gives a status. KoboldCpp gives one even when it has only one model.
        return Kind(backend.name, len(listing.cards) > 1 if backend is KoboldCpp else "status" in first), listing
    try:
        if "version" in (await http.if_served("/api/version", None, dict) or {}):
            return Kind(Ollama.name, loads_on_demand=True, is_ollama=True), listing
    except UpstreamError as error:
        if error.kind is not Fault.UNAUTHORISED:  # Some hosts answer so for any route outside their API.
            raise
    return Kind(Completions.name), listing


async def _find_listing(http: Http) -> Listing:
    """Also settles the root of the API. If no root has a list, a path in the URL is taken for it."""
    faults = []
    for root in http.api_roots:
        http.api_root = root
        try:
            return Listing(await http.json("/v1/models"))
        except UpstreamError as error:
            if not isinstance(error, ShapeError) and error.kind not in _NO_SUCH_ROUTE:
                raise
            faults.append(error)
    if not urlsplit(http.url).path:
        http.api_root = "/v1"
    if unauthorised := next((each for each in faults if each.kind is Fault.UNAUTHORISED), None):
        raise unauthorised
    raise ModelError(f"{http.url} lists no models at /v1/models, as model servers do; check the URL ({faults[0]})")


async def load_backend(kind: Kind, http: Http, hints: Hints, card: Json) -> Backend:
    backend = (
        ChatOnly(http, hints, card, "it is not listed")
        if card.get(UNLISTED)
        else await _backend(kind, http, hints, card)
    )
    try:
        await backend.load()
    except (ModelError, UpstreamError) as error:
        if not _leaves_the_chat_route(backend, hints, error):
            raise
        backend = ChatOnly(backend.http, hints, backend.card, error.with_flags())
        await backend.load()
    backend.listed_as = card
    return backend


def _leaves_the_chat_route(backend: Backend, hints: Hints, error: ModelError | UpstreamError) -> bool:
    """Whether the fault shows only that the model cannot be steered. One that the operator can mend is left to them."""
    if isinstance(error, UpstreamError):
        return type(backend) is Completions and error.kind in (*_NO_SUCH_ROUTE, Fault.FAILED)
    if isinstance(backend, Ollama):  # It has a chat route of its own kind, and turns to that by itself.
        return False
    names_own_models = type(backend) in (Completions, LmStudio, KoboldCpp)  # No tokenizer is to be expected there.
    return "tokenizer" not in error.settings or (names_own_models and not hints.tokenizer)


async def _backend(kind: Kind, http: Http, hints: Hints, card: Json) -> Backend:
    if kind.name == _SWAP:  # It has a path to each model's own server, with all of that server's routes.
        inner = http.under(f"/upstream/{quote(card['id'])}")
        own = Listing(await inner.if_served("/v1/models", None, dict) or {"data": []}).cards
        if own:
            http, card = inner, own[0] | {"id": card["id"]}
    if kind.name == Gateway.name or (kind.name == _SWAP and await is_gateway(http)):
        return Gateway(http, hints, card, "it is a gateway, which steers by itself")
    candidate = Ollama if kind.is_ollama else _OWNERS.get(str(card.get("owned_by")), Completions)
    backend = candidate(http, hints, card)
    return backend if await backend.answers() else Completions(http, hints, card)
