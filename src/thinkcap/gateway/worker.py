"""One process of the gateway, from finding its upstream to draining."""

import asyncio
import ctypes
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web

from thinkcap.core import ModelError
from thinkcap.gateway.app import Gateway, log
from thinkcap.gateway.config import Config
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.relay import Mode, Relay
from thinkcap.gateway.upstreams.base import Upstream
from thinkcap.gateway.upstreams.client import Client
from thinkcap.gateway.upstreams.probe import connect
from thinkcap.gateway.upstreams.server import Hints

_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Settings:
    """One of `model` and `upstream` is set."""

    config: Config
    model: str | None = None
    upstream: str | None = None
    upstream_key: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    hints: Hints = field(default_factory=Hints)
    mode: Mode = "steer"
    max_concurrency: int = 4096
    stall_seconds: float = 600
    drain_seconds: float = 30


def work(settings: Settings, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    if settings.upstream:
        # transformers imports torch wherever it finds it, which would more than double this process.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        from uvloop import run
    except ImportError:  # Windows has none.
        from asyncio import run  # type: ignore[assignment]
    run(_until_signalled(settings, listener))


async def _until_signalled(settings: Settings, listener: socket.socket) -> None:
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    async with serving(settings, listener):
        _shed_start_up()
        for number in (signal.SIGTERM, signal.SIGINT):
            with suppress(NotImplementedError):
                loop.add_signal_handler(number, signalled.set)
        await signalled.wait()
        log.info("draining for up to %g seconds", settings.drain_seconds)


def _shed_start_up() -> None:
    """Loading a tokenizer leaves some 90 MB free but resident, and objects that each full collection would scan."""
    gc.collect()
    gc.freeze()
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


@asynccontextmanager
async def serving(settings: Settings, listener: socket.socket) -> AsyncIterator[Gateway]:
    """Listens at once, so that /health can say "starting", and yields when the upstream is ready."""
    gateway = Gateway(settings.api_key, settings.max_concurrency)
    # aiohttp waits this long twice before it cancels.
    patience = settings.drain_seconds / 2
    runner = web.AppRunner(gateway.application(), handler_cancellation=True, access_log=None, shutdown_timeout=patience)
    async with AsyncExitStack() as upstream_resources:
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=settings.max_concurrency).start()
            upstream = await _find_upstream(settings, upstream_resources)
            gateway.relay = Relay(upstream, settings.config, settings.mode)
            log.info("serving %s on http://%s:%d/v1", upstream.name, *listener.getsockname()[:2])
            yield gateway
        finally:
            await runner.cleanup()


async def _find_upstream(settings: Settings, resources: AsyncExitStack) -> Upstream:
    if settings.upstream is None:
        from thinkcap.gateway.upstreams.embedded import Embedded

        return await asyncio.to_thread(Embedded.load, str(settings.model), settings.hints.markers)
    client = Client(settings.upstream, settings.upstream_key, settings.stall_seconds)
    resources.push_async_callback(client.close)
    said = None
    while True:
        try:
            return await connect(client, settings.hints)
        except HttpError as error:
            if error.status < 429 or error.param:  # Waiting will not mend it.
                raise ModelError(str(error)) from None
            if said != (said := str(error)):
                log.info("waiting for %s: %s", client.url, error)
            await asyncio.sleep(_RETRY_SECONDS)
