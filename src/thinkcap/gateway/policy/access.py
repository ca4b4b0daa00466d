"""Which other routes reach an upstream, and which of those get the operator's key."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from thinkcap.core import refusal
from thinkcap.gateway.errors import HttpError

_MODEL_LISTS = ("/models", "/models/*", "/api/tags", "/api/ps", "/api/version")
# Servers' own routes that generate text. No budget reaches them.
_UNBUDGETED = (
    *("/completion", "/infill", "/generate", "/invocations", "/inference/v1/generate"),
    *("/api/v0/chat/completions", "/api/v0/completions", "/api/v1/generate", "/api/extra/generate/stream"),
    *("/audio/transcriptions", "/audio/translations"),
)
# Inference that generates no text.
_TEXTLESS = (
    *("/embedding", "/embeddings", "/api/embed", "/api/embeddings", "/encode", "/pooling"),
    *("/rerank", "/reranking", "/v2/rerank", "/score", "/classify"),
    *("/audio/speech", "/images/generations"),
    *("/tokenize", "/detokenize", "/apply-template", "/api/show"),
    "/chat/completions/input_tokens",
)


def route_of(path: str) -> str:
    """Upstreams answer with or without /v1, so neither spelling may slip past a rule."""
    return "/" + "/".join(filter(None, path.split("/"))).removeprefix("v1/")


def refuse_dot_segments(route: str) -> None:
    """A proxy further on, which may decode the path again, would resolve them to a route that was not judged here."""
    if {".", ".."}.intersection(re.split(r"[/\\;]", unquote(route))):
        raise HttpError("the path may not hold . or .. as a segment")


def generates_text(method: str, route: str) -> bool:
    return method == "POST" and route in _UNBUDGETED


def is_inference(method: str, route: str) -> bool:
    return method == "POST" and route in (*_TEXTLESS, *_UNBUDGETED)


def is_harmless_twice(method: str, route: str) -> bool:
    """Whether it may be sent again, or to another server. One that manages a server may not."""
    return method in ("GET", "HEAD") or is_inference(method, route)


class PassThrough:
    """`settings` are routes that also get the operator's key, "all" for every one, or "none" to close the others.

    Where clients are `restricted`, by a key or a ceiling, only inference that generates no text is open beside those.
    """

    def __init__(self, settings: Sequence[str], restricted: bool) -> None:
        if odd := [each for each in settings if each not in ("all", "none") and not each.startswith("/")]:
            raise refusal("--pass-through", f"takes all, none or a route such as '/slots/*'; got {odd[0]!r}")
        self._closed = restricted or "none" in settings
        self._inference = () if "none" in settings else _TEXTLESS if restricted else (*_TEXTLESS, *_UNBUDGETED)
        self._named = ["*" if each == "all" else route_of(each) for each in settings if each != "none"]

    def forwards_api_key(self, method: str, route: str) -> bool:
        """Raises if the route is closed."""
        if _matches(route, self._named) or (method in ("GET", "HEAD") and _matches(route, _MODEL_LISTS)):
            return True
        if method == "POST" and route in self._inference:
            return True
        if self._closed:
            raise HttpError(f"this gateway does not pass {route[:200]} on; its operator can, with --pass-through", 403)
        return False

    @property
    def unbudgeted(self) -> list[str]:
        """The open routes on which a client can generate without a budget."""
        return [route for route in _UNBUDGETED if route in self._inference or _matches(route, self._named)]


def _matches(route: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(route, pattern) for pattern in patterns)
