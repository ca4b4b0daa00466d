"""How full a server is: what its metrics say, and whether it has room for more."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypedDict

from thinkcap.core import UpstreamError
from thinkcap.upstreams.base import PROBE_HEADERS
from thinkcap.upstreams.http import Http

# A page has thousands of lines and is read often, so it is searched and not parsed.
_GAUGE = r"^(?:{})(?:\{{[^\n]*\}})? (\d+)"
_RUNNING = re.compile(_GAUGE.format("vllm:num_requests_running|llamacpp:requests_processing").encode(), re.MULTILINE)
_WAITING = re.compile(_GAUGE.format("vllm:num_requests_waiting|llamacpp:requests_deferred").encode(), re.MULTILINE)
_PROBE = {"prompt": "1 2 3 4 5 6 7", "max_tokens": 8, "temperature": 0, "stream": True}
_PROBE_SECONDS = 1


class Load(NamedTuple):
    running: int
    waiting: int
    ranks: int = 1  # Data-parallel ones.


class _Rank(TypedDict):
    num_running_reqs: int
    num_waiting_reqs: int


class _Loads(TypedDict):
    loads: list[_Rank]


class _Slot(TypedDict):
    is_processing: bool


async def read_load(http: Http) -> Load | None:
    """None if the server does not show it."""
    with suppress(UpstreamError):
        page = await http.fetch("/metrics")
        if (running := _RUNNING.findall(page)) and (waiting := _WAITING.findall(page)):
            return Load(sum(map(int, running)), sum(map(int, waiting)), len(running))
    with suppress(UpstreamError):  # SGLang's metrics lag by many steps, and this does not.
        if ranks := (await http.json("/v1/loads?include=core", None, _Loads))["loads"]:
            counts = ((rank["num_running_reqs"], rank["num_waiting_reqs"]) for rank in ranks)
            running_in_all, waiting_in_all = map(sum, zip(*counts, strict=True))
            return Load(running_in_all, waiting_in_all, len(ranks))
    with suppress(UpstreamError):  # llama-server has no metrics by default. This shows no queue.
        return Load(sum(slot["is_processing"] for slot in await http.json("/slots", None, list[_Slot])), 0)
    return None


async def generate_a_token(http: Http, model: str) -> None:
    async def stop(_: object) -> bool:
        return False

    await http.stream("/v1/completions", _PROBE | {"model": model, "max_tokens": 1}, dict, PROBE_HEADERS, stop)


async def probe_room(http: Http, model: str, calls: int, others: Callable[[], int]) -> int:
    """How many calls the server is seen to run at once, or 0. It is sent a few tiny ones, which are soon cancelled.

    `others` counts the calls that were sent before these and are still open. A server takes calls in order, so they
    are running too. They are counted a token after a probe has begun, by when the end of any is known.
    """
    begun: set[int] = set()
    seen: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def probe(number: int) -> None:
        async def receive(_: object) -> bool:
            if number in begun and not seen.done():
                seen.set_result(len(begun) + others())
            begun.add(number)
            return not seen.done()

        with suppress(UpstreamError):
            await http.stream("/v1/completions", _PROBE | {"model": model}, dict, PROBE_HEADERS, receive)
        begun.discard(number)

    probes = [asyncio.create_task(probe(number)) for number in range(calls)]
    try:
        await asyncio.wait([seen], timeout=_PROBE_SECONDS)
        return seen.result() if seen.done() else 0
    finally:
        for each in probes:
            each.cancel()
        await asyncio.wait(probes)
