"""Stand-ins for hosted APIs, each with the routes and fields that its documentation gives. None was called."""

import asyncio
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from .gateway import gateway, in_thread, listen, site
from .standin import is_probe, refusal

_WORDS = [
    "the",
    "sum",
    "of",
    "both",
    "parts",
    "must",
    "be",
    "even",
    "so",
    "one",
    "factor",
    "can",
    "not",
    "be",
    "odd",
    "and",
    "we",
    "check",
    "each",
    "case",
    "in",
    "turn",
]
CALL = {"index": 0, "id": "call_1", "function": {"name": "clock", "arguments": ""}}


def words(count):
    """A thought with no sentence end and no cycle."""
    return " ".join(_WORDS[(n * n * 7 + n // 3 + n // 47 * n) % len(_WORDS)] for n in range(count))


def tokens(text):
    return re.findall(r" ?\w+|\W", text)


@dataclass
class Call:
    body: dict
    sent: int = 0  # Tokens that left before any disconnect.
    billed: int = 0
    prompt_tokens: int = 0


@dataclass
class Host:
    """One model, which writes `thought` unless it is told not to, and then `answer`: a text, or deltas."""

    thought: str = words(600)
    answer: str | list = "Four."
    tokens_per_event: int = 1
    token_seconds: float = 0.001
    goes_on: bool = False  # Asked for the rest of an answer, it writes that and not the whole.
    finish_reasons: bool = True
    breaks_after: list = field(default_factory=list)  # For each of the next calls, its number of events.
    calls: list = field(default_factory=list)
    probes: list = field(default_factory=list)

    root, model, thought_name, bills_on = "/v1", "reasoner", "reasoning_content", False

    def application(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get(f"{self.root}/models", self.models)
        app.router.add_post(f"{self.root}/chat/completions", self.chat)
        app.router.add_post(f"{self.root}/completions", self.completions)
        return app

    async def models(self, request):
        names = [self.model, *(f"other-{number}" for number in range(3))]
        return web.json_response({"object": "list", "data": [{"id": name, "owned_by": "a-host"} for name in names]})

    async def completions(self, request):
        raise web.HTTPNotFound

    def refuses(self, body):
        return None

    def thought_tokens(self, body):
        """How many it may write."""
        return

    def prompt(self, body):
        """What the model is shown. A turn's thought is not, unless that turn is continued."""
        return "".join(json.dumps(message["content"]) for message in body["messages"])

    def deltas(self, body):
        thought = [{self.thought_name: token} for token in tokens(self.thought)[: self.thought_tokens(body)]]
        return thought + self.answer_deltas(body)

    def answer_deltas(self, body):
        if "divisible by 3" in str(body["messages"][0]):  # The gateway's probe.
            return [{"content": "400"}]
        if isinstance(self.answer, list):
            return self.answer
        said = [each["content"] for each in body["messages"] if each["role"] == "assistant" and self.goes_on]
        return [{"content": each} for each in tokens(self.answer.removeprefix("".join(said)))]

    async def chat(self, request):
        body = await request.json()
        (self.probes if is_probe(request) else self.calls).append(call := Call(body))
        if why := "no such model" if not body["model"].startswith(self.model) else self.refuses(body):
            return refusal(why)
        wanted = self.deltas(body)
        deltas = wanted[: body.get("max_tokens") or body.get("max_completion_tokens")]
        call.prompt_tokens, call.billed = len(tokens(self.prompt(body))), len(deltas) * self.bills_on
        usage = {"prompt_tokens": call.prompt_tokens, "completion_tokens": len(deltas)}
        called = any("tool_calls" in delta for delta in deltas)
        reason = "length" if len(deltas) < len(wanted) else "tool_calls" if called else "stop"
        if not body.get("stream"):
            message = {"role": "assistant", "content": "".join(delta.get("content", "") for delta in deltas)}
            return web.json_response({"choices": [{"index": 0, "message": message, "finish_reason": reason}]})
        breaks = self.breaks_after.pop(0) if self.breaks_after and not is_probe(request) else None
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number, (delta, count) in enumerate(self._events(deltas)):
            if number == breaks:
                return response
            await response.write(f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n".encode())
            call.sent += count
            call.billed = max(call.billed, call.sent)
            await asyncio.sleep(0 if is_probe(request) else self.token_seconds)
        choice = {"index": 0, "delta": {}, "finish_reason": reason if self.finish_reasons else None}
        last = {"choices": [choice], "usage": self.usage(usage, deltas)}
        await response.write(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode())
        return response

    def usage(self, usage, deltas):
        thought = sum(self.thought_name in delta for delta in deltas)
        return usage | {"completion_tokens_details": {"reasoning_tokens": thought}}

    def _events(self, deltas):
        for start in range(0, len(deltas), self.tokens_per_event):
            group = deltas[start : start + self.tokens_per_event]
            names = dict.fromkeys(name for delta in group for name in delta)
            joined = len(group) > 1 and {name: "".join(delta.get(name, "") for delta in group) for name in names}
            yield joined or group[0], len(group)


class DeepSeek(Host):
    """Under /beta, a last message with `prefix` is continued, and its thought is closed if it has content."""

    root, model = "/beta", "deepseek-v4-flash"

    async def completions(self, request):
        return refusal("completions are for models that do not think")

    def refuses(self, body):
        if body["messages"][-1].get("prefix") and body.get("tools"):
            return "Function call should not be used with prefix"
        return None

    def thought_tokens(self, body):
        last = body["messages"][-1]
        return 0 if body.get("thinking") == {"type": "disabled"} or (last.get("prefix") and last["content"]) else None

    def prompt(self, body):
        last = body["messages"][-1]
        return super().prompt(body) + (last.get("reasoning_content", "") if last.get("prefix") else "")


class OpenRouter(Host):
    """`reasoning.max_tokens` holds only where the model's provider has a cap, and it takes any prefill as history."""

    root, model, thought_name, has_cap = "/api/v1", "vendor/thinker", "reasoning", False

    async def models(self, request):
        return web.json_response({"data": [{"id": f"vendor/{name}"} for name in ("thinker", *range(3000))]})

    async def completions(self, request):
        return web.json_response({"choices": [{"text": "Sure", "finish_reason": "length"}]})

    def thought_tokens(self, body):
        reasoning = body.get("reasoning", {})
        if reasoning.get("enabled") is False or body.get("reasoning_effort") == "none":
            return 0
        return reasoning.get("max_tokens") if self.has_cap else None


class Groq(Host):
    """It refuses fields that it does not know, leaves the thought in the content, and bills on after a disconnect."""

    root, model, bills_on = "/openai/v1", "qwen/qwen3-32b", True
    _FIELDS = ("model", "messages", "max_tokens", "stream", "stream_options", "temperature", "reasoning_effort")

    def refuses(self, body):
        unknown = body.keys() - {*self._FIELDS, "tools", "tool_choice", "response_format"}
        known = {"role", "content", "reasoning", "tool_calls", "tool_call_id", "name"}
        unknown |= {name for message in body["messages"] for name in message} - known
        if unknown:
            return f"property '{min(unknown)}' is unsupported"
        if body.get("reasoning_effort", "none") not in ("none", "default"):
            return "`reasoning_effort` must be one of `none` or `default`"
        return None

    def deltas(self, body):
        block = ["<think>", "\n", *tokens(self.thought), "\n", "</think>", "\n\n"]
        return [{"content": each} for each in block if body.get("reasoning_effort") != "none"] + self.answer_deltas(
            body
        )

    def usage(self, usage, deltas):
        return usage


@contextmanager
def hosted(host):
    listener, url = listen()
    with in_thread(site(host.application(), listener)):
        yield url + host.root


@contextmanager
def gateway_to(host, **settings):
    with hosted(host) as url, gateway(upstream=url, model_name=host.model, **settings) as running:
        yield running
