"""What a server says of a model's weights."""

from urllib.parse import quote

from thinkcap.chat.request import Json
from thinkcap.upstreams.servers.listing import Listing
from thinkcap.upstreams.servers.llama_cpp import LlamaCpp
from thinkcap.upstreams.servers.ollama import Ollama
from thinkcap.upstreams.servers.server import Server
from thinkcap.upstreams.servers.sglang import Sglang


async def describe_weights(server: Server, name: str) -> dict[str, str]:
    """Each kind of server tells some of these facts. `name` is the one that it lists."""
    listing = Listing({"data": await server.cards()})
    card = next((card for card in listing.cards if card["id"] == name), {})
    base = found[0].card if (found := listing.find(name)) else {}
    meta = card["meta"] if isinstance(card.get("meta"), dict) else {}
    routes = {
        LlamaCpp.name: f"/props?model={quote(name, safe='')}",
        Sglang.name: "/server_info",
        Ollama.name: "/api/tags",
    }
    info: Json = (server.name in routes and await server.http.if_served(routes[server.name], None, dict)) or {}
    tags = info["models"] if isinstance(info.get("models"), list) else []
    facts = {
        "path": info.get("model_path") or base.get("root"),
        "adapter": card.get("parent") and card.get("root"),
        "revision": info.get("revision"),
        "quantisation": info.get("quantization"),
        "parameter count": meta.get("n_params"),
        "size": meta.get("size"),
        "digest": next((tag.get("digest") for tag in tags if isinstance(tag, dict) and tag.get("name") == name), None),
    }
    return {fact: str(value) for fact, value in facts.items() if value}
