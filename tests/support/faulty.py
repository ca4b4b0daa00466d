"""A chat server with a cap of its own, and whichever of the usual faults a test asks for. A word is a token."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from .gateway import in_thread, listen, site
from .script import run_on
from .standin import StandIn, is_probe, refusal
from .toy import toy_tokenizer


@dataclass
class Faulty:
    honours: tuple[str, ...] = ()
    refuses: tuple[str, ...] = ()
    thought_words: int = 400
    opening: str = ""
    keeps_room: bool = False
    stops_in_thought: bool = True
    wrap_up: str = ""
    after_cut: str = "It is 12."
    layout: str = "parsed"  # Or "tags" or "pre_opened", for a server with no reasoning parser.
    owner: str = "llamacpp"
    models: tuple[str, ...] = ("toy",)
    key: str | None = None
    instead: object = None  # Makes the response to every chat.
    chats: list = field(default_factory=list)

    async def _models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": f"bad key {request.headers.get('Authorization')}"}, status=401)
        return web.json_response({"data": [{"id": name, "owned_by": self.owner} for name in self.models]})

    async def _page(self, request):
        return web.Response(text="<html></html>", content_type="text/html")

    async def _chat(self, request):
        if is_probe(request):
            return refusal("the gateway's probes are not scripted")
        self.chats.append(body := await request.json())
        if self.instead:
            return self.instead()
        if any(_value(body, path) is not None for path in self.refuses):
            return web.json_response({"error": {"message": "no such field"}}, status=400)
        thought, answer, finish_reason = self._write(body)
        if self.layout == "parsed" and not thought.strip() and answer is None:
            message = {"content": "<think>\n"}  # As llama.cpp does.
        elif self.layout == "parsed":
            message = {"reasoning_content": thought, "content": answer}
        else:
            closed = "" if answer is None else f"\n</think>\n\n{answer}"
            message = {"content": ("<think>\n" if self.layout == "tags" else "") + thought + closed}
        return web.json_response({"choices": [{"message": message, "finish_reason": finish_reason}]})

    def _write(self, body):
        budgets = [budget for path in self.honours if (budget := _value(body, path)) is not None]
        room = body["max_tokens"] * 3 // 4 if self.keeps_room else body["max_tokens"]
        words = min(self.thought_words, room, *budgets)
        thought = self.opening + run_on(words) if words else ""
        for stop in body.get("stop", []) if self.stops_in_thought else []:
            if stop in thought:
                return thought.partition(stop)[0], None, "stop"
        if words == body["max_tokens"]:
            return thought, None, "length"
        if words == self.thought_words:
            return thought, "It is 12.", "stop"
        return thought + self.wrap_up, self.after_cut, "stop"


@contextmanager
def faulty_server(prefix="", **faults):
    """Yields the server and its URL."""
    server, app, (listener, url) = Faulty(**faults), web.Application(), listen()
    app.router.add_get(f"{prefix}/v1/models", server._models)
    app.router.add_post(f"{prefix}/v1/chat/completions", server._chat)
    if server.owner == "llamacpp":  # The routes with which the gateway would make its cut.
        steered = StandIn("llamacpp", toy_tokenizer("pre_opened"))
        steered.say(run_on())
        for path in ("/props", "/apply-template", "/tokenize", "/detokenize", "/completion"):
            app.router.add_route("*", prefix + path, partial(steered.handle, path=path))
    app.router.add_get("/{path:.*}", server._page)
    with in_thread(site(app, listener)):
        yield server, url + prefix


def _value(body, path):
    section, _, name = path.rpartition(".")
    return (body.get(section, {}) if section else body).get(name)
