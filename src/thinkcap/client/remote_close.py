"""Carries `answer_now` to a gateway, where the thought is steered."""

import secrets

from thinkcap.chat.events import Begin, Emit, Event, Reasoning, Sampled
from thinkcap.client.handle import RequestHandle
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.gateway import close_thought


def with_remote_close(http: Http, handle: RequestHandle, emit: Emit) -> Emit:
    """The gateway is asked only once some thought has come, since until then it may not know the request."""
    request_id = handle.headers["X-Request-Id"] = secrets.token_hex(8)
    handle.gateway_thinks = True

    async def watch(events: list[Event]) -> None:
        if not all(isinstance(event, Begin | Reasoning | Sampled) for event in events):
            handle.gateway_thinks = False
        await emit(events)
        if handle.close.requested and handle.gateway_thinks and any(isinstance(each, Reasoning) for each in events):
            handle.gateway_thinks = False
            await close_thought(http, request_id)

    return watch
