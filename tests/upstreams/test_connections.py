"""When a request is sent again, seen from a raw socket that hangs up as told."""

import asyncio
import socket
import struct

import pytest

from thinkcap.core import ThinkcapError
from thinkcap.upstreams.http import Http

OK = b"HTTP/1.1 200 OK\r\nConnection: Keep-Alive\r\nContent-Length: 2\r\n\r\n{}"


def exchange(*script, warm=0):
    """Each request meets the script's next step. Returns whether the last was served, and each one's connection."""
    steps, connections, seen = iter(script), [], []

    async def serve(reader, writer):
        connections.append(writer)
        while not writer.is_closing() and await reader.read(1 << 16):
            seen.append(connections.index(writer))
            step = next(steps)
            writer.write({"ok": OK, "half": OK[:30]}.get(step, b""))
            if step == "reset":
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if step not in ("ok", "stall"):
                writer.close()

    async def post(client):
        async with client.open("POST", "/", None) as response:
            return await response.read() == b"{}"

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            client = Http(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", None, 1 if "stall" in script else 60)
            try:
                await asyncio.gather(*(post(client) for _ in range(warm)))
                return await post(client)
            except ThinkcapError:
                return False
            finally:
                await client.close()

    return asyncio.run(main()), seen


@pytest.mark.parametrize("death", ["close", "reset"])
def test_a_pooled_connection_that_dies_is_replaced_by_a_fresh_one(death):
    served, seen = exchange("ok", "ok", death, "ok", warm=2)
    assert (served, seen[-1]) == (True, 2)  # Not the pool's other connection, which may be dead too.


@pytest.mark.parametrize("death", ["close", "reset"])
def test_a_request_is_never_sent_again_after_a_fresh_connection_fails(death):
    assert exchange(death) == (False, [0])
    assert exchange("ok", death, death, warm=1) == (False, [0, 0, 1])


@pytest.mark.parametrize("step", ["half", "stall"])
def test_a_request_that_the_server_has_taken_is_not_sent_again(step):
    assert exchange("ok", step, warm=1) == (False, [0, 0])
