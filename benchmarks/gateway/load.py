"""One gateway worker beside a direct connection and the LiteLLM proxy, on loopback, before the same stand-in.

    python benchmarks/gateway/load.py --litellm PATH/TO/bin/litellm

Every request through thinkcap is cut at its budget, so it makes three upstream calls where the others make one.
"""

import argparse
import asyncio
import json
import os
import resource
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import uvloop

LITELLM_ENVIRONMENT = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LITELLM_LOG": "ERROR"}
START_SECONDS = 120
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM insists on one, so both proxies check it.


@dataclass
class Contender:
    name: str
    url: str
    process: psutil.Process
    session: aiohttp.ClientSession

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    async def ask(self, tokens: int, stream: bool, pause: float = 0, prompt_bytes: int = 400) -> int:
        """Returns the number of chunks, and fails unless the reply is whole."""
        messages = [{"role": "user", "content": "why " * (prompt_bytes // 4)}]
        body = {"model": "stand-in", "messages": messages, "max_tokens": tokens, "stream": stream}
        body["temperature"] = pause
        if self.name == "thinkcap":
            body["thinking_budget"] = tokens // 2
        async with self.session.post(f"{self.url}/v1/chat/completions", json=body) as response:
            reply = await response.read()
        if response.status != 200 or b'"length"' not in reply or (stream and not reply.endswith(b"[DONE]\n\n")):
            raise RuntimeError(f"{self.name} answered {response.status}: {reply[-300:]!r}")
        return reply.count(b"data: {")


async def latency(contenders: list[Contender], requests: int) -> None:
    print("\nAdded latency in ms: one request at a time, 32 tokens, contenders taking turns")
    for stream in (False, True):
        seconds = {each.name: [] for each in contenders}
        for _ in range(requests):
            for each in contenders:
                await asyncio.sleep(0.004)  # Lets the previous one finish the work that it does after replying.
                began = time.perf_counter()
                await each.ask(32, stream)
                seconds[each.name].append(time.perf_counter() - began)
        for percentile in (50, 99):
            at = {name: statistics.quantiles(each, n=100)[percentile - 1] * 1000 for name, each in seconds.items()}
            direct = at.pop("direct")
            added = {name: value - direct for name, value in at.items()}
            show(f"{'streamed' if stream else 'whole'} p{percentile} (direct {direct:.2f})", added)


async def throughput(proxies: list[Contender]) -> None:
    print("\nStreamed chunks per CPU-second: 16 streams of 1,000 tokens, each token in a write of its own")
    rates = {}
    for each in proxies:
        began = each.cpu_seconds()
        chunks = sum(await asyncio.gather(*(each.ask(1000, stream=True, pause=0.01) for _ in range(16))))
        rates[each.name] = chunks / (each.cpu_seconds() - began)
    show("chunks", rates)


async def open_streams(proxies: list[Contender]) -> None:
    print("\n1,000 streams open at once: 40 tokens, half a second apart")
    peaks, errors = {}, {}
    for each in proxies:
        asks = asyncio.gather(*(each.ask(40, stream=True, pause=0.5) for _ in range(1000)), return_exceptions=True)
        peaks[each.name] = await peak_megabytes(each, asks)
        errors[each.name] = sum(isinstance(outcome, Exception) for outcome in asks.result())
    show("peak resident MB", peaks)
    print(f"  errors {errors}")


async def growth(fresh_gateway: Callable[[], Awaitable[Contender]]) -> None:
    print("\nthinkcap as the prompt grows: CPU time a request, and memory for each of 16 open requests")
    for size in (1 << 16, 1 << 18, 1 << 20):
        gateway = await fresh_gateway()  # A used one would hide its growth in memory that it had freed.
        idle = gateway.megabytes()
        asks = asyncio.gather(*(gateway.ask(32, True, pause=0.05, prompt_bytes=size) for _ in range(16)))
        each = (await peak_megabytes(gateway, asks) - idle) / 16
        count, began = (1 << 25) // size, gateway.cpu_seconds()
        for _ in range(count):
            await gateway.ask(32, stream=True, prompt_bytes=size)
        milliseconds = (gateway.cpu_seconds() - began) / count * 1000
        print(f"  {size >> 10:>5} KiB {milliseconds:>8.2f} ms {each:>8.2f} MB")


async def peak_megabytes(contender: Contender, work: asyncio.Future) -> float:
    peak = 0.0
    while not work.done():
        peak = max(peak, contender.megabytes())
        await asyncio.wait([work], timeout=0.05)
    await work
    return peak


def show(label: str, values: dict[str, float]) -> None:
    ratio = f"   thinkcap / LiteLLM {values['thinkcap'] / values['LiteLLM']:.2f}" if "LiteLLM" in values else ""
    print(f"  {label:<30}" + "".join(f"{name:>10} {value:>9.2f}" for name, value in values.items()) + ratio)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


async def main(options: argparse.Namespace, stack: ExitStack, session: aiohttp.ClientSession) -> None:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    async def start(name: str, *command: object, port: int) -> Contender:
        log = stack.enter_context((folder / name).open("w"))
        environment = os.environ | LITELLM_ENVIRONMENT | {"LITELLM_MASTER_KEY": KEY, "THINKCAP_API_KEY": KEY}
        process = stack.enter_context(subprocess.Popen([*map(str, command)], env=environment, stdout=log, stderr=log))
        stack.callback(process.terminate)
        contender = Contender(name, f"http://127.0.0.1:{port}", psutil.Process(process.pid), session)
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(aiohttp.ClientError, RuntimeError):
                for warm_up in range(50):
                    await contender.ask(32, stream=bool(warm_up % 2))
                return contender
            await asyncio.sleep(0.5)
        sys.exit(f"{name} did not start:\n{(folder / name).read_text()[-2000:]}")

    port = free_port()
    direct = await start(
        "direct", sys.executable, Path(__file__).with_name("upstream.py"), port, options.model, port=port
    )

    async def gateway() -> Contender:
        serve = (sys.executable, "-m", "thinkcap", "serve", "--upstream", direct.url, "--port", port := free_port())
        return await start("thinkcap", *serve, port=port)

    proxies = [await gateway()]
    if options.litellm:
        route = {"model": "hosted_vllm/stand-in", "api_base": f"{direct.url}/v1", "api_key": "none"}
        config = {"model_list": [{"model_name": "stand-in", "litellm_params": route}]}
        (folder / "litellm.yaml").write_text(json.dumps(config))
        port = free_port()
        flags = ("--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", port, "--telemetry", "False")
        proxies.append(await start("LiteLLM", options.litellm, *flags, port=port))

    await latency([direct, *proxies], options.requests)
    await throughput(proxies)
    await open_streams(proxies)
    await growth(gateway)


async def run(options: argparse.Namespace) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        headers = {"Authorization": f"Bearer {KEY}"}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
            await main(options, stack, session)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--litellm", help="LiteLLM's command, installed in an environment of its own.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="The tokenizer to serve.")
    parser.add_argument("--requests", type=int, default=1000, help="Requests for each latency figure.")
    uvloop.run(run(parser.parse_args()))
