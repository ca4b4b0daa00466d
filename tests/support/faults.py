"""Ways for a stand-in upstream to go wrong."""

import asyncio

from aiohttp import web


def at(position, fault):
    async def interfere(request, sent):
        return await fault(request) if sent == position else None

    return interfere


async def die(request):
    request.transport.abort()
    await asyncio.Event().wait()


async def stall(request):
    await asyncio.Event().wait()


async def slowly(request, sent):
    """Each event comes in a read of its own."""
    await asyncio.sleep(0.002)


async def report_an_error(request):
    return {"error": {"message": "out of memory", "code": 500}}


async def report_a_full_queue(request):
    """As SGLang does, inside a 200."""
    return {"error": {"message": "The request queue is full.", "code": 503}}


async def busy(request):
    return web.json_response({"error": {"message": "loading"}}, status=503)


async def refuse(request):
    return web.json_response({"error": {"message": "slow down"}}, status=429, headers={"Retry-After": "7"})


class Pause:
    """Holds every call at one event, until `end` is called from any thread."""

    def __init__(self, position):
        self._position, self._over = position, False

    def end(self):
        self._over = True

    async def __call__(self, request, sent):
        while sent == self._position and not self._over:
            await asyncio.sleep(0.005)
