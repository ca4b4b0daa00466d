"""One process of the gateway, from finding its upstream to draining."""

import asyncio
import ctypes
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web

from thinkcap.client.async_client import AsyncClient, ClientKeywords
from thinkcap.client.driver import Driver
from thinkcap.core import UpstreamError
from thinkcap.gateway.app import Gateway, log
from thinkcap.gateway.config import Config

_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Settings:
    config: Config
    source: str  # The upstream's URL, or a model to run here.
    client: ClientKeywords = field(default_factory=ClientKeywords, repr=False)
    api_key: str | None = field(default=None, repr=False)
    max_concurrency: int = 4096
    drain_seconds: float = 30


def work(settings: Settings, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    if "://" in settings.source:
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
    gateway = Gateway(settings.config, settings.api_key, settings.max_concurrency)
    # aiohttp waits this long twice before it cancels.
    patience = settings.drain_seconds / 2
    runner = web.AppRunner(gateway.application(), handler_cancellation=True, access_log=None, shutdown_timeout=patience)
    async with AsyncClient(settings.source, **settings.client) as client:
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=settings.max_concurrency).start()
            gateway.driver = driver = await _connect_patiently(client)
            log.info("serving %s on http://%s:%d/v1", driver.upstream.name, *listener.getsockname()[:2])
            yield gateway
        finally:
            await runner.cleanup()


async def _connect_patiently(client: AsyncClient) -> Driver:
    said = None
    while True:
        try:
            driver = await client.connect()
            await driver.upstream.warm_up()
            return driver
        except UpstreamError as error:
            if error.status < 429 or error.settings:  # Waiting will not mend it.
                raise
            if said != (said := str(error)):
                log.info("waiting for the upstream: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)
