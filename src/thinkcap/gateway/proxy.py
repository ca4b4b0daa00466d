"""Passes a request to the upstream as it is, and the reply back as it comes."""

from aiohttp import web

from thinkcap.core import UpstreamError
from thinkcap.gateway.reply import ClientGoneError
from thinkcap.upstreams.http import Http

# These belong to one connection, or carry the client's key, which is for the gateway alone.
_KEPT_BACK = {
    *("host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "date", "server"),
    *("content-length", "content-encoding", "accept-encoding", "authorization", "proxy-authorization", "x-api-key"),
}


async def pass_through(server: Http, http: web.Request, data: bytes, path: str) -> web.StreamResponse:
    sent = {name.title(): value for name, value in http.headers.items() if name.lower() not in _KEPT_BACK}
    response: web.StreamResponse | None = None
    try:
        async with server.open(http.method, path, data or None, sent) as upstream:
            headers = [(name, value) for name, value in upstream.headers.items() if name.lower() not in _KEPT_BACK]
            if upstream.status >= 400:
                text = server.redact(await upstream.text(errors="replace"))
                return web.Response(body=text.encode(), status=upstream.status, headers=headers)
            response = web.StreamResponse(status=upstream.status, headers=headers)
            await response.prepare(http)
            while piece := await upstream.content.readany():
                try:
                    await response.write(piece)
                except ConnectionError:
                    raise ClientGoneError from None
            return response
    except UpstreamError:
        if response is None:
            raise
        if http.transport:
            http.transport.abort()  # A clean end would make a cut reply look complete.
        return response
