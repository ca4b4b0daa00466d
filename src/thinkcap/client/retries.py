"""The one policy for faults: which kinds are tried again, when, and where."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timezone
from email.utils import parsedate_to_datetime
from typing import TypeVar

from thinkcap.client.endpoint import Endpoint
from thinkcap.client.handle import RequestHandle
from thinkcap.core import Fault, UpstreamError

# Seconds of pauses in a row. A request that has nothing to lose is soon handed back, for its client to decide.
PATIENCE, PATIENCE_WITHOUT_OUTPUT = 30.0, 3.0
FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4.0
_PASSING = (Fault.BUSY, Fault.BROKEN, Fault.UNREACHABLE, Fault.STALLED, Fault.FAILED)

Result = TypeVar("Result")


class Retries:
    """Each other endpoint is tried at once. After that, one whose fault may pass is tried again after a pause."""

    def __init__(self, endpoints: Sequence[Endpoint], endpoint: Endpoint, handle: RequestHandle) -> None:
        self.endpoint = endpoint
        self._endpoints, self._handle, self._has_output = [*endpoints], handle, handle.has_output
        self._faults: dict[Endpoint, UpstreamError] = {}  # Since the last pause.
        self._due: dict[Endpoint, float] = {}  # When each one's Retry-After ends.
        self._pauses, self._paused_seconds = 0, 0.0

    def exclude(self) -> None:
        """The current endpoint cannot serve this request."""
        self._endpoints.remove(self.endpoint)

    async def after(self, error: UpstreamError) -> None:
        """Choose the endpoint to try next, and wait until it is time. Raises if there is none."""
        now = time.monotonic()
        if self.endpoint in self._endpoints:
            self.endpoint.note_fault(error)
            self._handle.faults.append((self.endpoint.name, error.kind))
            self._faults[self.endpoint], self._due[self.endpoint] = error, now + _seconds_in(error.retry_after)
        untried = [each for each in self._endpoints if each not in self._faults]
        if untried and error.kind in _PASSING:
            self.endpoint = min(untried, key=lambda each: each.fault is not None)
            return
        least = min(FIRST_PAUSE * 2.0**self._pauses, _LONGEST_PAUSE)
        pauses = {
            each: max(least, self._due[each] - now) for each, fault in self._faults.items() if self._may_wait_for(fault)
        }
        patience = min(PATIENCE if self._has_output else PATIENCE_WITHOUT_OUTPUT, self.endpoint.timeout)
        if not pauses or self._paused_seconds + min(pauses.values()) > patience:
            raise error
        self.endpoint = min(pauses, key=pauses.__getitem__)
        pause = pauses[self.endpoint] * random.uniform(1, 1.25)  # Or all would come back together.
        # One that is not worth waiting for is not tried again, and one that has asked for longer is not tried yet.
        self._endpoints = [each for each in self._endpoints if each in pauses or each in untried]
        self._faults = {each: self._faults[each] for each in pauses if pauses[each] > pause}
        self._pauses, self._paused_seconds = self._pauses + 1, self._paused_seconds + pause
        await asyncio.sleep(pause)

    def _may_wait_for(self, fault: UpstreamError) -> bool:
        if fault.kind is Fault.FAILED:  # The request itself may be the cause.
            return self._has_output and not self._pauses
        return fault.kind in (Fault.BUSY, Fault.BROKEN) or (fault.kind is Fault.UNREACHABLE and self._has_output)


async def on_any(
    endpoints: Sequence[Endpoint], handle: RequestHandle, serve: Callable[[Endpoint], Awaitable[Result]]
) -> Result:
    """Serve a request, and begin it again after a passing fault, for as long as it has no output."""
    handle.any_is_answering = lambda: any(each.fault is None for each in endpoints)
    retries = Retries(endpoints, min(endpoints, key=lambda each: each.fault is not None), handle)
    while True:
        try:
            return await serve(retries.endpoint)
        except UpstreamError as error:
            if handle.has_output:
                raise
            await retries.after(error)


def _seconds_in(retry_after: str | None) -> float:
    """The header holds seconds or a date."""
    if retry_after:
        with suppress(ValueError):
            return float(retry_after)
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(retry_after)
            return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp() - time.time()
    return 0
