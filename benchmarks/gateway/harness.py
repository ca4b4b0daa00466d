"""Starts servers on loopback for the gateway's benchmarks, and stops them all at the end."""

import argparse
import asyncio
import json
import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM insists on one, so every proxy checks it.
MODEL, TOKENIZER = "stand-in", "HuggingFaceTB/SmolLM3-3B"
START_SECONDS = 300


@dataclass
class Server:
    name: str
    url: str
    process: psutil.Process
    log: Path

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    async def peak_megabytes(self, work: asyncio.Future) -> float:
        peak = 0.0
        while not work.done():
            peak = max(peak, self.megabytes())
            await asyncio.wait([work], timeout=0.02)
        await work
        return peak

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()
            self.process.wait()


class Streamed(NamedTuple):
    to_answer: float  # Seconds from sending the request to the answer's first token.
    pause: float  # Those of them that came after the thought's last token.
    last: dict  # The event with the usage, and the gateway's report.


class Harness:
    def __init__(self, stack: ExitStack, session: aiohttp.ClientSession) -> None:
        self.session, self._stack = session, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    async def start(
        self, name: str, *command: object, port: int, ready: str = "/v1/models", **variables: str
    ) -> Server:
        """Returns once the path `ready` answers."""
        log = self.folder / f"{name}-{port}.log"
        with log.open("w") as output:
            process = psutil.Popen(
                [*map(str, command)], env=os.environ | variables, stdout=output, stderr=subprocess.STDOUT
            )
        server = Server(name, f"http://127.0.0.1:{port}", process, log)
        self._stack.callback(server.stop)
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(aiohttp.ClientError):
                async with self.session.get(server.url + ready, raise_for_status=True):
                    return server
            await asyncio.sleep(0.2)
        sys.exit(f"{name} did not start:\n{log.read_text()[-2000:]}")

    async def stand_in(self, ports: dict[str, int], tokenizer: str = TOKENIZER, script: str = "upstream.py") -> Server:
        """One process, which serves each name on its own port."""
        command = (sys.executable, Path(__file__).with_name(script), tokenizer)
        served = [f"{name}={port}" for name, port in ports.items()]
        return await self.start("direct", *command, *served, port=next(iter(ports.values())))

    async def gateway(
        self, *ports: int, name: str = "thinkcap", workers: int = 1, flags: tuple = (), **variables: str
    ) -> Server:
        """Returns once every worker has reached the upstreams on these ports."""
        upstreams, port = [f"--upstream=http://127.0.0.1:{each}" for each in ports], free_port()
        command = (sys.executable, "-m", "thinkcap", "serve", *upstreams, "--port", port, "--workers", workers, *flags)
        server = await self.start(name, *command, port=port, THINKCAP_API_KEY=KEY, **variables)
        for _ in range(START_SECONDS * 5):
            if server.log.read_text().count('"serving ') >= len(ports) * workers:
                return server
            await asyncio.sleep(0.2)
        sys.exit(f"{name} did not reach every upstream:\n{server.log.read_text()[-2000:]}")

    async def stream(self, server: Server, question: str, fields: dict) -> Streamed:
        """Fails unless the reply has an answer and comes to its end."""
        body = {"messages": [{"role": "user", "content": question}], "stream_options": {"include_usage": True}}
        url, headers = f"{server.url}/v1/chat/completions", {"Connection": "close"}  # llama-server hangs up anyway.
        began = thought_at = time.perf_counter()
        answered_at, event = None, {}
        async with self.session.post(url, json=body | fields | {"stream": True}, headers=headers) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    for delta in (choice["delta"] for choice in event.get("choices", [])):
                        if delta.get("reasoning_content"):
                            thought_at = time.perf_counter()
                        if delta.get("content"):
                            answered_at = answered_at or time.perf_counter()
        if not answered_at or "usage" not in event:
            raise RuntimeError(f"{server.name} gave no whole answer, and ended with {event}")
        return Streamed(answered_at - began, answered_at - thought_at, event)


def chat(tokens: int, stream: bool, pause: float = 0, prompt_bytes: int = 400, model: str = MODEL) -> dict:
    messages = [{"role": "user", "content": "why " * (prompt_bytes // 4)}]
    return {"model": model, "messages": messages, "max_tokens": tokens, "stream": stream, "temperature": pause}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def arguments(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def run(main: Callable[[Harness, argparse.Namespace], Awaitable[None]], parser: argparse.ArgumentParser) -> None:
    async def with_harness() -> None:
        connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {KEY}"}
        with ExitStack() as stack:
            async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
                await main(Harness(stack, session), options)

    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped too.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(with_harness())
