"""One ordinary stream beside each of the costliest requests that a client can send, under a cap of 1 GB.

    python benchmarks/gateway/neighbours.py

The stream gets a token every 5 ms from an upstream of its own, so a longer gap is the gateway's doing, or the
machine's. The gateway's CPU time within a gap tells the two apart.
"""

import argparse
import asyncio
import resource
import time
import zlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import msgspec
from harness import MODEL, Harness, Server, arguments, chat, free_port, run

from thinkcap.chat.form import image_part
from thinkcap.chat.request import LONGEST_STOP, MOST_CHOICES, MOST_STOPS, MOST_TOOLS
from thinkcap.gateway.limits.body import LARGEST_BODY
from thinkcap.gateway.limits.json_size import MOST_CONTAINERS, MOST_KEYS, MOST_VALUES

MEMORY_CAP = 1 << 30
NEARLY_LARGEST = LARGEST_BODY - 4096
ASK = chat(32, stream=False, model="heavy") | {"thinking_budget": 16}


class Heavy(NamedTuple):
    body: Callable[[], dict | bytes]
    route: str = "/v1/chat/completions"
    headers: dict[str, str] | None = None


def saying(text: str | list, **fields: object) -> dict:
    return ASK | {"messages": [{"role": "user", "content": text}]} | fields


def prefill(size: int) -> dict:
    messages = [*ASK["messages"], {"role": "assistant", "content": "so, " * (size // 4)}]
    return ASK | {"messages": messages, "continue_final_message": True, "n": MOST_CHOICES, "thinking_budget": -1}


def history(item: dict, count: int) -> dict:
    items = [item] * count + [{"role": "assistant", "content": "so"}, {"role": "user", "content": "why"}]
    return {"model": "heavy", "input": items, "max_output_tokens": 32}


def gzipped_gigabyte() -> bytes:
    """After a full flush, a block stands alone and can be repeated."""
    stream = zlib.compressobj(wbits=16 + zlib.MAX_WBITS)
    first, again = (stream.compress(b" " * (1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + again * 999


def near_misses() -> dict:
    """The stand-in repeats one sentence, which each stop string follows up to its last character."""
    from upstream import PROSE

    stops = [(PROSE * 4)[start : start + LONGEST_STOP - 1] + "!" for start in range(MOST_STOPS)]
    return ASK | {"stop": stops, "max_tokens": 4000}


REASONING = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "so we add"}]}
CALL = {"type": "function_call", "call_id": "a", "name": "add"}
GZIP = {"Content-Encoding": "gzip"}
HEAVY = {
    "an ordinary request": Heavy(lambda: ASK),
    "32 KB prefill, n 128": Heavy(lambda: prefill(32_000)),
    "1 MB prefill, n 128": Heavy(lambda: prefill(1_000_000)),
    "30 MB of [],": Heavy(lambda: ASK | {"metadata": [[]] * 10_000_000}),
    "the most arrays": Heavy(lambda: ASK | {"metadata": [[]] * (MOST_CONTAINERS - 10)}),
    "the most values": Heavy(lambda: ASK | {"metadata": ["so"] * (MOST_VALUES - 100)}),
    "the most keys": Heavy(lambda: ASK | {"metadata": dict.fromkeys(map(str, range(MOST_KEYS - 100)), 0)}),
    "40,000 reasoning items": Heavy(lambda: history(REASONING, 40_000), "/v1/responses"),
    "40,000 system messages": Heavy(
        lambda: history({"role": "system", "content": "so we add"}, 40_000), "/v1/responses"
    ),
    "30 MB of [], in arguments": Heavy(
        lambda: history(CALL | {"arguments": '{"a":[%s0]}' % ("[]," * 10**7)}, 1), "/v1/responses"
    ),
    "gzip of 1 GB": Heavy(gzipped_gigabyte, headers=GZIP),
    "gzip of 1 GB, wrong key": Heavy(gzipped_gigabyte, headers=GZIP | {"Authorization": "Bearer wrong"}),
    "64 stops that nearly match": Heavy(near_misses),
    "a prompt of 1M tokens": Heavy(lambda: saying("why " * 1_000_000)),
    "a prompt of 1M ids": Heavy(
        lambda: {"model": "heavy", "prompt": [1000] * 10**6, "max_tokens": 32}, "/v1/completions"
    ),
    "4 MB of Chinese": Heavy(lambda: saying("兔" * 1_333_000)),
    "32 MiB of text": Heavy(lambda: saying("why " * (NEARLY_LARGEST // 4))),
    "32 MiB of Chinese": Heavy(lambda: saying("兔" * (NEARLY_LARGEST // 3))),
    "32 MiB of escapes": Heavy(lambda: saying("\n" * (NEARLY_LARGEST // 2))),
    "the longest text, and an emoji": Heavy(lambda: saying("why " * (NEARLY_LARGEST // 4) + "😀")),
    "an image of 32 MiB": Heavy(lambda: saying([image_part("data:image/png;base64," + "A" * NEARLY_LARGEST)])),
    "32 MiB passed through": Heavy(lambda: saying("why " * (NEARLY_LARGEST // 4)), "/tokenize"),
    "a million floats": Heavy(lambda: ASK | {"metadata": [1e-300] * 10**6}),
    "the most biases": Heavy(lambda: ASK | {"logit_bias": dict.fromkeys(map(str, range(MOST_KEYS - 100)), -1)}),
    "the most tools": Heavy(lambda: ASK | {"tools": [{"function": {"name": f"f{n}"}} for n in range(MOST_TOOLS)]}),
    "the most messages": Heavy(lambda: ASK | {"messages": [{"role": "user"}] * (MOST_CONTAINERS - 10)}),
    "128 whole replies of 500": Heavy(lambda: ASK | {"n": MOST_CHOICES, "max_tokens": 500}),
}


async def beside_a_stream(harness: Harness, gateway: Server, heavy: Heavy) -> str:
    body = heavy.body()
    data, url = body if isinstance(body, bytes) else msgspec.json.encode(body), f"{gateway.url}/v1/chat/completions"

    async def slices() -> AsyncIterator[bytes]:
        """aiohttp would copy the body whole, and hold up this client's own reading of the stream."""
        for start in range(0, len(data), 1 << 18):
            yield data[start : start + (1 << 18)]
            await asyncio.sleep(0)

    async def send() -> int:
        headers = {"Content-Length": str(len(data)), **(heavy.headers or {})}
        async with harness.session.post(gateway.url + heavy.route, data=slices(), headers=headers) as reply:
            await reply.read()
        await asyncio.sleep(0.3)  # For what the gateway does after it has answered.
        return reply.status

    async with harness.session.post(url, json=chat(20_000, stream=True, pause=0.005)) as stream:
        await stream.content.readany()
        sending, gap, busy, megabytes = asyncio.create_task(send()), 0.0, 0.0, 0.0
        last = time.perf_counter(), gateway.cpu_seconds()
        while not sending.done():
            assert await stream.content.readany(), "the ordinary stream ended"
            now = time.perf_counter(), gateway.cpu_seconds()
            gap, busy, last = max(gap, now[0] - last[0]), max(busy, now[1] - last[1]), now
            megabytes = max(megabytes, gateway.megabytes())
    return f"{len(data) / 1e6:8.2f} {sending.result():7} {gap * 1000:13.0f} {busy * 1000:12.0f} {megabytes:8.0f}"


async def main(harness: Harness, options: argparse.Namespace) -> None:
    ports = {MODEL: free_port(), "heavy": free_port()}
    await asyncio.gather(*(harness.stand_in({name: port}) for name, port in ports.items()))
    gateway = await harness.gateway(*ports.values())
    gateway.process.rlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    await asyncio.sleep(1)  # It tidies up after loading.
    print(f"{'Beside':<32} Body MB  Status  Worst gap ms  Its CPU ms  Peak MB")
    for name, heavy in HEAVY.items():
        if options.only in name:
            print(f"{name:<31}", await beside_a_stream(harness, gateway, heavy), flush=True)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", default="", help="Run the requests whose name holds this text.")
    run(main, parser)
