"""Passes a request to the upstream as it is, and the reply back as it comes."""

from aiohttp import web

from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.writer import ClientGoneError
from thinkcap.upstreams.http import Http

# These belong to one connection, or carry the client's key, which is for the gateway alone.
_KEPT_BACK = {
    *("host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "date", "server"),
    *("content-length", "content-encoding", "accept-encoding", "authorization", "proxy-authorization", "x-api-key"),
}


async def pass_through(server: Http, http: web.Request, data: bytes, path: str, with_key: bool) -> web.StreamResponse:
    sent = {name.title(): value for name, value in http.headers.items() if name.lower() not in _KEPT_BACK}
    async with server.open(http.method, path, data or None, sent, with_key=with_key) as upstream:
        if upstream.status == 401 and not with_key:
            why = "which the gateway does not lend to this route; its operator can, with --pass-through"
            raise HttpError(f"the upstream wants its own key, {why}", 403)
        headers = [(name, value) for name, value in upstream.headers.items() if _is_passed_back(name.lower())]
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


def _is_passed_back(header: str) -> bool:
    return header not in _KEPT_BACK and not header.startswith("access-control-")  # `Cors` speaks for every route.
