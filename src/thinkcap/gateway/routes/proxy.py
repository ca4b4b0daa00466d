"""Passes a request to the upstream as it is, and the reply back as it comes."""

from aiohttp import web

from thinkcap.client.endpoint import Endpoint
from thinkcap.client.slots import Step
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.writer import write_to
from thinkcap.models.model import Model
from thinkcap.upstreams.http import Http

# These belong to one connection, or carry the client's key, which is for the gateway alone.
_KEPT_BACK = {
    *("host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "date", "server"),
    *("content-length", "content-encoding", "accept-encoding", "authorization", "proxy-authorization", "x-api-key"),
}


async def pass_through_in_a_slot(
    context: RequestContext, endpoint: Endpoint, model: Model | None, data: bytes, path: str, with_key: bool = True
) -> web.StreamResponse:
    """A request that generates takes its turn with the others."""
    assert endpoint.http
    lease = await endpoint.lease(context.handle, model)
    try:
        lease.report(Step.CALL_SENT)
        return await pass_through(context, endpoint.http, data, path, with_key)
    finally:
        lease.release()


async def pass_through(
    context: RequestContext, server: Http, data: bytes, path: str, with_key: bool = True
) -> web.StreamResponse:
    http = context.http
    sent = {name.title(): value for name, value in http.headers.items() if name.lower() not in _KEPT_BACK}
    sent |= context.handle.headers
    async with server.open(http.method, path, data or None, sent, with_key=with_key) as upstream:
        if upstream.status == 401 and not with_key:
            why = "which the gateway does not lend to this route; its operator can, with --pass-through"
            raise HttpError(f"the upstream wants its own key, {why}", 403)
        headers = [(name, value) for name, value in upstream.headers.items() if _is_passed_back(name.lower())]
        if upstream.status >= 400:
            text = server.redact(await upstream.text(errors="replace"))
            return web.Response(body=text.encode(), status=upstream.status, headers=headers)
        response = web.StreamResponse(status=upstream.status, headers=headers)
        context.handle.has_output = True
        await response.prepare(http)
        while piece := await upstream.content.readany():
            await write_to(http, response, piece, context.handle)
        return response


def _is_passed_back(header: str) -> bool:
    return header not in _KEPT_BACK and not header.startswith("access-control-")  # `Cors` speaks for every route.
