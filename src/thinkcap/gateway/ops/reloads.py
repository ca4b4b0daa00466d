"""Reads the config file again at each SIGHUP."""

import os
import signal
from collections.abc import Iterator
from dataclasses import replace
from queue import SimpleQueue

from thinkcap.core import BudgetError, ThinkcapError
from thinkcap.gateway.ops.logs import log
from thinkcap.gateway.policy.settings import Settings


def reloads(first: Settings) -> Iterator[Settings]:
    """Each new snapshot, for a thread to wait on. The main thread must call this."""
    signals, in_terminal = SimpleQueue[bool](), os.isatty(1)

    def on_hangup(*_: object) -> None:
        if in_terminal and not os.isatty(1):  # A terminal that closes sends it too, and then it means the end.
            signal.raise_signal(signal.SIGTERM)
        else:
            signals.put(True)

    if hasattr(signal, "SIGHUP"):  # Windows has none.
        signal.signal(signal.SIGHUP, on_hangup)
    return _snapshots(first, signals)


def _snapshots(first: Settings, signals: SimpleQueue[bool]) -> Iterator[Settings]:
    settings = first
    while signals.get():
        try:
            settings = _reloaded(settings)
        except ThinkcapError as error:
            log.error("nothing was reloaded: %s", str(error))
            continue
        yield settings
        log.info("reloaded %s", settings.config.path)
        if settings.config.sources != first.config.sources:
            log.warning("[[upstreams]] has changed, which takes a restart; the upstreams from the start stay in use")
        warn_of_open_routes(settings)


def _reloaded(settings: Settings) -> Settings:
    if not settings.config.path:
        raise BudgetError("there is no --config file")
    fresh = replace(settings, config=settings.config.read_again())
    if _has_clients(settings) and not _has_clients(fresh):  # The file may have been caught half written.
        raise BudgetError(f"{settings.config.path} has no keys now; to let everyone in, restart the gateway")
    return fresh


def _has_clients(settings: Settings) -> bool:
    """Whether it has keys beside the one from --metrics-key."""
    return bool(settings.config.keys) or any(key.models is None for key in settings.flagged_keys)


def warn_of_open_routes(settings: Settings) -> None:
    if (routes := settings.other_routes.unbudgeted) and settings.config.has_ceiling:
        log.warning("--max-budget does not reach routes that --pass-through opens, such as %s", routes[0])
