"""HTTP to one upstream, with each way of failing turned into an error that a client may see."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from copy import copy
from functools import cache, partial
from typing import Any, ClassVar, TypeVar, overload
from urllib.request import getproxies, proxy_bypass
from weakref import WeakSet

import aiohttp
import msgspec
from yarl import URL

from thinkcap.chat.request import Json
from thinkcap.core import Fault, ModelError, UpstreamError
from thinkcap.upstreams.faults import ShapeError, broke_off, fault_from

_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 4  # Just under uvicorn's and llama.cpp's, so that we seldom reuse a connection that is closing.
_LONGEST_LINE = 64 << 20
_LONGEST_MESSAGE = 2000
_READ_SIZE = 1 << 14
_WRITE_SIZE = 1 << 20
_OBJECT_LINE = re.compile(rb"^(?:data:[^{\n]*|(error:)[^{\n]*|)(\{.*)", re.MULTILINE)
_ERROR_OBJECT = re.compile(rb'\s*\{\s*"error":\s*["{]')
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1?")

T = TypeVar("T")
Headers = Mapping[str, str] | None


class _Pool(aiohttp.TCPConnector):
    """Tells the task that takes a connection whether it has carried a request before."""

    reused = ContextVar("reused", default=False)
    _used: ClassVar[WeakSet[Any]] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        self.reused.set(False)
        connection = await super().connect(*arguments, **options)
        self.reused.set(connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


def _was_stale(error: aiohttp.ClientConnectionError) -> bool:
    """Whether a pooled connection died before any reply. Some servers promise keep-alive and then hang up."""
    began_reply = isinstance(error, aiohttp.ServerDisconnectedError) and not isinstance(error.message, str)
    return _Pool.reused.get() and not began_reply and not isinstance(error, asyncio.TimeoutError)


class Http:
    def __init__(self, url: str, key: str | None, stall_seconds: float) -> None:
        base, key = base_url(url), key and key.strip()  # A key that was read from a file often ends in a newline.
        if key and not (key.isascii() and key.isprintable()):
            raise ModelError("the server's key holds a character that no header can carry", settings=("upstream_key",))
        self.url = str(base.with_user(None)).rstrip("/")
        # What stands for /v1 in a route. A host's base URL may be the root of its API, as https://host/beta is.
        self.api_roots = ["/v1"] if url.rstrip("/").endswith("/v1") else ["/v1", ""]
        self.api_root = "/v1"
        self._proxy = _proxy_for(base)
        self._secrets = [secret for secret in (key, base.password) if secret]
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        elif login := aiohttp.BasicAuth.from_url(base):
            self._headers["Authorization"] = login.encode()
        self.stall_seconds = stall_seconds
        session = partial(
            aiohttp.ClientSession,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=stall_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._pooled = session(connector=_Pool(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS))
        self._unpooled = session(connector=aiohttp.TCPConnector(limit=0, force_close=True))

    def under(self, prefix: str) -> "Http":
        """The same connections, for a server that lies below this path."""
        inner = copy(self)
        inner.url, inner.api_root = self.url + prefix, "/v1"
        return inner

    async def close(self) -> None:
        await self._pooled.close()
        await self._unpooled.close()

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        data: bytes | None,
        headers: Headers = None,
        with_key: bool = True,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which is how an upstream learns to stop."""
        route = self.api_root + path.removeprefix("/v1") if path.startswith("/v1/") else path
        url, sent = URL(self.url + route, encoded=True), {**self._headers, **(headers or {})}
        if not with_key:
            sent.pop("Authorization", None)
        if data and len(data) > _WRITE_SIZE:
            sent["Content-Length"] = str(len(data))
        send: Json = {"method": method, "url": url, "headers": sent, "allow_redirects": False, "proxy": self._proxy}
        try:
            try:
                response = await self._pooled.request(data=_payload(data), **send)
            except aiohttp.ClientConnectionError as error:
                if not _was_stale(error):
                    raise
                response = await self._unpooled.request(data=_payload(data), **send)
            async with response:
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            raise UpstreamError(self._why_unreachable(error), kind=Fault.UNREACHABLE) from None
        except asyncio.TimeoutError:
            why = f"the upstream sent nothing for {self.stall_seconds:g} seconds"
            raise UpstreamError(why, 504, kind=Fault.STALLED) from None
        except aiohttp.ClientError:
            raise broke_off() from None

    def _why_unreachable(self, error: aiohttp.ClientError) -> str:
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return "the upstream's certificate is not trusted; check its URL, or name its authority in SSL_CERT_FILE"
        if self._proxy:
            return "the upstream cannot be reached through the environment's proxy; check both, or list it in NO_PROXY"
        return "the upstream cannot be reached; check that it is running, and its URL"

    @overload
    async def json(self, path: str, body: Json | None = None) -> Any: ...

    @overload
    async def json(self, path: str, body: Json | None, shape: type[T], headers: Headers = None) -> T: ...

    async def json(self, path: str, body: Json | None = None, shape: Any = Any, headers: Headers = None) -> Any:
        """GET, or POST `body`."""
        return _decode(await self.fetch(path, body, headers), _decoder(shape), path)

    async def if_served(self, path: str, body: Json | None, shape: type[T]) -> T | None:
        """None if the server has no such route, or another one by that name. Being down or busy is still an error."""
        try:
            return await self.json(path, body, shape)
        except ShapeError:  # A web app answers every path with its page.
            return None
        except UpstreamError as error:
            if error.kind not in (Fault.MISSING, Fault.REFUSED, Fault.OVERFLOW):
                raise
            return None

    async def stream(
        self,
        path: str,
        body: Json,
        shape: Any,
        headers: Headers,
        receive: Callable[[list[Any]], Awaitable[bool]],
        done: Json | None = None,
    ) -> bool:
        """Hand on the objects of each read, from server-sent events or JSON lines. Returns False if told to stop.

        `done` is handed on last if the stream ends in OpenAI's `[DONE]`.
        """

        async def read(content: aiohttp.StreamReader) -> bool:
            lines, heard_at, last_two = JsonLines(), time.monotonic(), (b"", b"")
            while data := await content.read(_READ_SIZE):
                last_two = last_two[1], data
                if len(data) == _READ_SIZE:
                    await asyncio.sleep(0)  # More is waiting, and a burst must not hold up other requests.
                events, failure = _events(lines.feed(data), shape, path)
                if events and not await receive(events):
                    return False
                if failure:
                    raise self._failure(_status_in(failure), failure)
                if events:
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.stall_seconds:  # Comments keep the socket from timing out.
                    raise asyncio.TimeoutError
            with suppress(ShapeError):  # An error may come with no newline. Anything else there was cut short.
                if failure := _events(lines.feed(b"\n"), shape, path)[1]:
                    raise self._failure(_status_in(failure), failure)
            if done and b"".join(last_two).rstrip().endswith(b"[DONE]"):
                await receive([done])
            return True

        async with self.open("POST", path, msgspec.json.encode(body), headers) as response:
            await self._check(response)
            if response.content.is_eof():
                return await read(response.content)
            # In a task of its own, or each token would wake every coroutine between the route and this one.
            return await asyncio.create_task(read(response.content))

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    async def fetch(self, path: str, body: Json | None = None, headers: Headers = None) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        async with self.open("GET" if body is None else "POST", path, data, headers) as response:
            await self._check(response)
            reply = await asyncio.wait_for(response.read(), None if response.content.is_eof() else self.stall_seconds)
        if _ERROR_OBJECT.match(reply):  # LM Studio and some hosts send an error with a 200.
            failure = _decode(reply, _decoder(Json), path)
            raise self._failure(_status_in(failure), failure)
        return reply

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status == 200:
            return
        if 300 <= response.status < 400:  # To follow it would send the key and the prompts where nobody chose.
            raise self._failure(response.status, f"it redirects to {response.headers.get('Location')}")
        text = await response.text(errors="replace")
        try:
            reply = msgspec.json.decode(text)
        except msgspec.DecodeError:
            reply = text
        raise self._failure(response.status, reply, response.headers.get("Retry-After"))

    def _failure(self, status: int, reply: Any, retry_after: str | None = None) -> UpstreamError:
        while isinstance(reply, dict) and (inner := reply.get("error") or reply.get("message") or reply.get("detail")):
            reply = inner
        return fault_from(status, self.redact(str(reply))[:_LONGEST_MESSAGE], retry_after)


class JsonLines:
    """The same objects come out wherever the bytes are split."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> bytes:
        """A JSON array of the objects whose lines have ended."""
        head, newline, tail = data.rpartition(b"\n")
        if not newline:
            self._rest += data
            if len(self._rest) > _LONGEST_LINE:
                raise ShapeError("the upstream sent an endless line")
            return b"[]"
        lines, self._rest = _OBJECT_LINE.findall(self._rest + head if self._rest else head), bytearray(tail)
        return b"[%s]" % b",".join([b'{"error":%s}' % text if is_error else text for is_error, text in lines])


def _events(array: bytes, shape: Any, path: str) -> tuple[list[Any], Json | None]:
    """Those before the first that tells of a failure, and that one."""
    if b'"error"' not in array:
        return _decode(array, _decoder(shape, many=True), path), None
    objects = _decode(array, _decoder(Json, many=True), path)
    failure = next((each for each in objects if each.get("error") or each.get("object") == "error"), None)
    return shaped(objects if failure is None else objects[: objects.index(failure)], list[shape], path), failure


def _payload(data: bytes | None) -> bytes | AsyncIterator[bytes] | None:
    """aiohttp would copy a large body whole, to put the headers before it."""

    async def slices(whole: bytes) -> AsyncIterator[bytes]:
        for start in range(0, len(whole), _WRITE_SIZE):
            yield whole[start : start + _WRITE_SIZE]
            await asyncio.sleep(0)

    return slices(data) if data and len(data) > _WRITE_SIZE else data


def base_url(url: str) -> URL:
    """People give a server's address with or without its scheme, and with or without /v1."""
    try:
        parsed = URL(url if "://" in url else f"http://{url}")
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ModelError("the server's URL must look like http://127.0.0.1:8080")
    return parsed.with_path(parsed.path.rstrip("/").removesuffix("/v1"))


def _proxy_for(url: URL) -> str | None:
    """aiohttp's `trust_env` would look anew for each request, and send a server on this machine to the proxy too."""
    host, proxy = url.host or "", getproxies().get(url.scheme)
    if not proxy or _THIS_MACHINE.fullmatch(host) or proxy_bypass(f"{host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _decode(data: bytes, decoder: "msgspec.json.Decoder[T]", path: str) -> T:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise _malformed(path, error) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ShapeError("the upstream's reply is not JSON") from None


@cache
def _decoder(shape: Any, many: bool = False) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(list[shape] if many else shape)


def shaped(value: object, shape: Any, path: str) -> Any:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise _malformed(path, error) from None


def _malformed(path: str, error: msgspec.ValidationError) -> ShapeError:
    return ShapeError(f"the upstream's reply to {path} is malformed: {error}")


def _status_in(failure: Json) -> int:
    inner = failure.get("error")
    code = (inner if isinstance(inner, dict) else failure).get("code")
    return int(str(code)) if re.fullmatch("[1-5][0-9][0-9]", str(code)) else 500
