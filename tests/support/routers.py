"""Stand-ins for the routers that put several servers behind one URL, and send each request on by its model's name."""

from contextlib import contextmanager

from aiohttp import web

from .cases import ENDLESS
from .gateway import in_thread, listen, site
from .standin import StandIn
from .toy import toy_tokenizer

# The routes that each router passes on. The others pass on all.
_ROUTES = {"llama-swap": ("/v1/", "/completion"), "self_hosted": ("/v1/completions", "/v1/chat/")}


class Router:
    """`owner` is what its cards say, and `layouts` names each model's toy tokenizer."""

    def __init__(self, owner, kind, **layouts):
        self.owner, self.cards = owner, {}
        self.servers = {name: StandIn(kind, toy_tokenizer(layout)) for name, layout in layouts.items()}
        for name, server in self.servers.items():
            opening, end = (
                ("<|channel>thought\n", "<channel|>") if layouts[name] == "named_channel" else ("", "</think>")
            )
            server.say(opening + ENDLESS, f"42{server.tokenizer.eos_token}", end)
            folder = {"root": server.tokenizer.name_or_path} if owner == "vllm" else {}
            self.cards[name] = {"id": name, "owned_by": owner, **folder}
            if owner == "llamacpp":
                self.cards[name]["status"] = {"value": "unloaded", "args": ["llama-server"]}

    async def _handle(self, request):
        path, body = request.path, await request.json() if request.can_read_body else {}
        if path == "/v1/models":
            return web.json_response({"data": [*self.cards.values()]})
        if self.owner == "llama-swap" and path == "/api/version":
            return web.json_response({"version": "156"})
        if self.owner == "llama-swap" and path.startswith("/upstream/"):
            name, _, rest = path.removeprefix("/upstream/").partition("/")
            return await self.servers[name].handle(request, f"/{rest}")
        if not path.startswith(_ROUTES.get(self.owner, "/")):
            raise web.HTTPNotFound
        if self.owner == "self_hosted" and not isinstance(body.get("prompt", ""), str):
            return web.json_response({"error": "prompt: data did not match any variant"}, status=400)
        if (name := body.get("model") or request.query.get("model")) not in self.servers:
            return web.json_response({"error": {"message": f"model {name} not found"}}, status=400)
        return await self.servers[name].handle(request)


@contextmanager
def router(owner, kind, **layouts):
    running, app = Router(owner, kind, **layouts), web.Application()
    app.router.add_route("*", "/{path:.*}", running._handle)
    listener, running.url = listen()
    with in_thread(site(app, listener)):
        yield running
