"""One request, from its arrival to its line in the log."""

import asyncio
import re
import secrets
from collections.abc import Sequence

from aiohttp import web

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Finish
from thinkcap.chat.request import EFFORTS, Json
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.handle import PRIORITY_HEADER, RequestHandle
from thinkcap.client.pool import Pool
from thinkcap.core import refusal
from thinkcap.gateway.dialects import ROUTES
from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.dialects.ollama.reply import OllamaChat
from thinkcap.gateway.dialects.openai.chat import Chat
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.policy.access import route_of
from thinkcap.gateway.policy.aliases import Alias, split_effort
from thinkcap.gateway.policy.keys import NO_KEY
from thinkcap.gateway.policy.settings import Settings
from thinkcap.gateway.writer import ResponseWriter

LONGEST_NAME = 1024
MODE_HEADER = "X-Thinkcap-Mode"
CLIENT_LEFT = 499  # nginx's number for it.
_LABEL = re.compile(r"[\w.:=/+@-]{1,128}", re.ASCII)
_LONGEST_TEXT = 500
_CARRIED_HEADERS = ("Traceparent", "Tracestate", PRIORITY_HEADER)


class RequestContext:
    def __init__(self, http: web.Request, settings: Settings) -> None:
        self.http = http
        self.settings = settings  # It sees these to its end.
        self.route = route_of(http.path)
        self.generates = http.method == "POST" and self.route in ROUTES
        for_errors = OllamaChat if self.route.startswith("/api/") else Chat
        self.dialect: type[Dialect] = ROUTES[self.route] if self.generates else for_errors
        self.id = _label(http, "X-Request-Id") or secrets.token_hex(8)
        self.handle = RequestHandle(_label(http, "X-Session-Id") or secrets.token_hex(8), _rank(http))
        self.handle.headers = _carried(http)
        self.headers = {"X-Request-Id": self.id}  # For the response, whichever it turns out to be.
        self.status = CLIENT_LEFT
        self.ended = 0.0  # By the monotonic clock.
        self.key = NO_KEY
        self.alias: str | None = None
        self.model: str | None = None
        self.response_id: str | None = None
        self.reply: ResponseWriter | None = None
        self.error: str | None = None
        self.interruption: HttpError | None = None
        self._task = asyncio.current_task()

    async def resolve(self, name: str | None, pool: Pool) -> tuple[Alias, str | None]:
        """What a model's name stands for, and the effort that it ends in. Raises if the key may not use it."""
        config, self.model = self.settings.config, name  # The log has it, should it be refused.
        granted = self.key.listed(name)
        whole = granted or name or ""
        base, effort = split_effort(whole)
        has_ending = (effort or config.alias_named(base)) and not (config.alias_named(whole) or await pool.lists(whole))
        name = base if has_ending else granted or name
        name = name if granted else self.key.allowed(name)
        if has_ending and not effort:  # A lone server would answer to any name, without the alias's settings.
            raise refusal("model", f"{whole[:200]!r} must end in an effort: none, {', '.join(EFFORTS)}")
        self.alias = config.alias_named(name or "")
        return config.aliases[self.alias] if self.alias else Alias(model=name), effort if has_ending else None

    def rules(self, *names: str) -> BudgetDefaults:
        """For the model with these names. An alias's defaults come first, then the key's, then the model's."""
        config = self.settings.config
        rules = self.key.rules.over(config.rules(*names))
        return config.aliases[self.alias].over(rules) if self.alias else rules

    async def endpoints_for(self, model: str | None, pool: Pool) -> Sequence[Endpoint]:
        if model and len(model) > LONGEST_NAME:
            raise refusal("model", f"may hold {LONGEST_NAME} characters")
        self.model = model
        return await pool.serving(model)

    def interrupt(self, error: HttpError) -> None:
        """End the request with this error, whatever it is waiting for."""
        if self._task and not self.interruption:
            self.interruption = error
            self._task.cancel()

    def facts(self) -> Json:
        line = {
            "request_id": self.id,
            "method": self.http.method,
            "path": _short(self.http.path),
            "status": self.status,
            "ms": round((self.ended - self.handle.arrived) * 1000, 1),
            "key": self.key.name or None,
            "alias": self.alias,
            "model": self.model and _short(self.model),
            "upstream": self.handle.endpoint,
            "mode": self.headers.get(MODE_HEADER),
            "response_id": self.response_id,
            "upstream_calls": self.handle.calls or None,
            "queued_ms": round(self.handle.queued * 1000) or None,
            "error": self.error and _short(self.error),
        }
        line = {name: value for name, value in line.items() if value is not None}
        if self.reply and self.reply.finishes:
            first, *others = (_choice(finish, self.reply.answered) for finish in self.reply.finishes)
            line |= first | ({"other_choices": others} if others else {})
        return line


def _choice(finish: Finish, answered: set[int]) -> Json:
    return {
        "finish_reason": finish.reason,
        "empty": finish.choice not in answered,
        "prompt_tokens": finish.prompt_tokens,
        "cached_tokens": finish.cached_tokens,
        "completion_tokens": finish.completion_tokens,
        **vars(finish.report),
    }


def _label(http: web.Request, header: str) -> str | None:
    """A client's own id is used only if it is safe in a header and a log."""
    value = http.headers.get(header)
    return value if value and _LABEL.fullmatch(value) else None


def _carried(http: web.Request) -> dict[str, str]:
    given = {name: ",".join(http.headers.getall(name, ())) for name in _CARRIED_HEADERS}
    return {name: value for name, value in given.items() if value and value.isascii() and value.isprintable()}


def _rank(http: web.Request) -> int | None:
    """A router that knows the server's ranks has chosen one."""
    value = _label(http, "X-Data-Parallel-Rank")
    return int(value) if value and value.isdecimal() else None


def _short(text: str) -> str:
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
