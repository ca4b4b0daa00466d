"""One process of the gateway, from finding its upstreams to draining."""

import asyncio
import ctypes
import gc
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from threading import Thread

from aiohttp import web

from thinkcap.client.pool import Pool
from thinkcap.formats.imports import do_without_torch
from thinkcap.gateway.app import Gateway
from thinkcap.gateway.limits.connections import KEEP_ALIVE_SECONDS
from thinkcap.gateway.ops.logs import log, log_as_json
from thinkcap.gateway.ops.shared_slots import SharedQueues, SlotServer
from thinkcap.gateway.policy.config import Config
from thinkcap.gateway.policy.settings import Settings
from thinkcap.models.names import names_on

_LAST_WORDS_SECONDS = 1  # After the drain, for errors to reach their clients.
_CATCH_UP_SECONDS = 30
_SWITCH_SECONDS = 0.001
# At the default of 700 objects, decoding a large body is mostly collecting. The middle generation is kept small, since
# a collection cannot be interrupted.
_COLLECTION_THRESHOLDS = 10_000, 2, 100


@dataclass(frozen=True)
class Ports:
    shared: socket.socket
    own: socket.socket | None = None  # On loopback, for the other workers.
    peers: Sequence[int] = ()
    slots: SlotServer | None = None


def work(settings: Settings, ports: Ports, reloads: Iterable[Settings], joins_late: bool = False) -> None:
    """Serve until SIGTERM or SIGINT."""
    log_as_json()
    if all("://" in source.location for source in settings.sources):
        do_without_torch()
    sys.setswitchinterval(_SWITCH_SECONDS)  # Beside a busy thread, the loop waits this long after each system call.
    try:
        from uvloop import run
    except ImportError:  # Windows has none.
        from asyncio import run  # type: ignore[assignment]
    run(_until_signalled(settings, ports, reloads, joins_late))


async def _until_signalled(settings: Settings, ports: Ports, reloads: Iterable[Settings], joins_late: bool) -> None:
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    async with serving(settings, ports, reloads, joins_late) as gateway:
        for number in (signal.SIGTERM, signal.SIGINT):
            with suppress(NotImplementedError):
                loop.add_signal_handler(number, signalled.set)
        shedding = asyncio.create_task(_shed_start_up(gateway))
        await signalled.wait()
        shedding.cancel()
        log.info("draining for up to %g seconds", settings.drain_seconds)


async def _shed_start_up(gateway: Gateway) -> None:
    """Loading a tokenizer leaves some 90 MB free but resident, and objects that each full collection would scan."""
    await gateway.pool.until_all_were_tried(_CATCH_UP_SECONDS)
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


@asynccontextmanager
async def serving(
    settings: Settings, ports: Ports, reloads: Iterable[Settings] = (), joins_late: bool = False
) -> AsyncIterator[Gateway]:
    """Listens at once, so that /health can say "starting", and yields when an upstream is ready.

    A worker that `joins_late` first catches up, since the others can serve the requests that it would refuse.
    """
    gateway = Gateway(settings, ports.own and ports.own.getsockname(), ports.peers)
    Thread(target=_follow, args=(reloads, gateway, asyncio.get_running_loop()), daemon=True).start()
    for number, endpoint in enumerate(gateway.pool.all):
        endpoint.queues = SharedQueues(ports.slots, number) if ports.slots else endpoint.queues
    runner = web.AppRunner(
        gateway.application(),
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=KEEP_ALIVE_SECONDS,
        shutdown_timeout=_LAST_WORDS_SECONDS,
    )
    async with gateway.pool.connecting():
        await runner.setup()
        assert runner.server
        tasks = [asyncio.create_task(gateway.connections.watch(runner.server))]
        try:
            if joins_late:
                await gateway.pool.until_all_were_tried(_CATCH_UP_SECONDS)
            for listener in filter(None, (ports.shared, ports.own)):
                await web.SockSite(runner, listener, backlog=max(settings.max_concurrency, 128)).start()
            await gateway.pool.until_one_is_connected()
            log.info("listening on http://%s:%d/v1", *ports.shared.getsockname()[:2])
            tasks.append(asyncio.create_task(_warn_of_unmatched(gateway.settings.config, gateway.pool)))
            yield gateway
        finally:
            for site in runner.sites:
                await site.stop()
            await gateway.drain()  # First, since aiohttp's cleanup leaves connections open but no longer reads them.
            await runner.cleanup()
            for task in tasks:
                task.cancel()


def _follow(reloads: Iterable[Settings], gateway: Gateway, loop: asyncio.AbstractEventLoop) -> None:
    """A request that is under way keeps the settings that it began with."""
    for settings in reloads:
        gateway.settings = settings
        if gateway.pool.connected:
            asyncio.run_coroutine_threadsafe(_warn_of_unmatched(settings.config, gateway.pool), loop)


async def _warn_of_unmatched(config: Config, pool: Pool) -> None:
    """It is no error, since a server may get that model later."""
    await pool.until_all_were_tried(_CATCH_UP_SECONDS)
    names = [name for endpoint in pool.connected for card in endpoint.cards for name in names_on(card)]
    for place, model in config.unmatched(names):
        nearest = "".join(f'; the nearest name is "{name}"' for name in get_close_matches(model, names, 1, cutoff=0))
        log.warning("%s matches no model that is served now%s", place, nearest)
