"""One gateway worker beside a direct connection and its peers, on loopback, before the same stand-in.

    python benchmarks/gateway/load.py --litellm PATH/TO/bin/litellm --peer ANOTHER/CHECKOUT/src --models 20

Every request through thinkcap is cut at its budget. So it makes one upstream call to tokenise and two that generate,
where the others make one in all.
"""

import argparse
import asyncio
import json
import statistics
import time
from dataclasses import dataclass

from harness import KEY, MODEL, Harness, Server, arguments, chat, free_port, run

LITELLM_ENVIRONMENT = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LITELLM_LOG": "ERROR"}
PARTS = ("latency", "throughput", "streams", "growth")


@dataclass
class Contender:
    harness: Harness
    server: Server
    cuts: bool = True

    async def ask(self, tokens: int, stream: bool, **options: float) -> int:
        """Returns the number of chunks, and fails unless the reply is whole."""
        body = chat(tokens, stream, **options) | ({"thinking_budget": tokens // 2} if self.cuts else {})
        async with self.harness.session.post(f"{self.server.url}/v1/chat/completions", json=body) as response:
            reply = await response.read()
        if response.status != 200 or b'"length"' not in reply or (stream and not reply.endswith(b"[DONE]\n\n")):
            raise RuntimeError(f"{self.server.name} answered {response.status}: {reply[-300:]!r}")
        return reply.count(b"data: {")

    async def warm(self) -> "Contender":
        for number in range(50):
            await self.ask(32, stream=bool(number % 2))
        return self


async def latency(direct: Contender, proxies: list[Contender], requests: int) -> None:
    print("\nAdded latency in ms: one request at a time, 32 tokens, contenders taking turns")
    for stream in (False, True):
        kind, contenders = "streamed" if stream else "whole", [direct, *proxies]
        seconds = {each.server.name: [] for each in contenders}
        cpu_before = [each.server.cpu_seconds() for each in proxies]
        for number in range(requests):
            first = number % len(contenders)  # Nobody always follows the same one.
            for each in (contenders[first:] + contenders[:first])[:: 1 if number % 2 else -1]:
                await asyncio.sleep(0.004)  # Lets the previous one finish the work that it does after replying.
                began = time.perf_counter()
                await each.ask(32, stream)
                seconds[each.server.name].append(time.perf_counter() - began)
        for percentile in (50, 99):
            at = {name: statistics.quantiles(each, n=100)[percentile - 1] * 1000 for name, each in seconds.items()}
            bare = at.pop("direct")
            show(f"{kind} p{percentile} (direct {bare:.2f})", {name: value - bare for name, value in at.items()})
        used = (each.server.cpu_seconds() - before for each, before in zip(proxies, cpu_before, strict=True))
        show(f"{kind}, CPU a request", {name: cpu / requests * 1000 for name, cpu in zip(at, used, strict=True)})


async def throughput(proxies: list[Contender]) -> None:
    print("\nStreamed chunks per CPU-second: 16 streams of 500 tokens, each token in a write of its own")
    rates = {}
    for each in proxies:
        began = each.server.cpu_seconds()
        chunks = sum(await asyncio.gather(*(each.ask(500, stream=True, pause=0.01) for _ in range(16))))
        rates[each.server.name] = chunks / (each.server.cpu_seconds() - began)
    show("chunks", rates)


async def open_streams(proxies: list[Contender]) -> None:
    print("\n1,000 streams open at once: 20 tokens, half a second apart")
    peaks, errors = {}, {}
    for each in proxies:
        asks = asyncio.gather(*(each.ask(20, stream=True, pause=0.5) for _ in range(1000)), return_exceptions=True)
        peaks[each.server.name] = await each.server.peak_megabytes(asks)
        errors[each.server.name] = sum(isinstance(outcome, Exception) for outcome in asks.result())
    show("peak resident MB", peaks)
    print(f"  errors {errors}")


async def growth(harness: Harness, port: int, checkouts: dict[str, dict[str, str]]) -> None:
    print("\nAs the prompt grows: CPU time a request, and peak memory for each of 32 open requests")
    for size in (1 << 16, 1 << 18, 1 << 20):
        memory, cpu = {}, {}
        for name, variables in checkouts.items():
            # A used one would hide its growth in memory that it had freed.
            gateway = await Contender(harness, server := await harness.gateway(port, name=name, **variables)).warm()
            idle = server.megabytes()
            asks = asyncio.gather(*(gateway.ask(32, True, pause=0.1, prompt_bytes=size) for _ in range(32)))
            memory[name] = (await server.peak_megabytes(asks) - idle) / 32 * 1e6 / size
            count, began = (1 << 25) // size, server.cpu_seconds()
            for _ in range(count):
                await gateway.ask(32, stream=True, prompt_bytes=size)
            cpu[name] = (server.cpu_seconds() - began) / count * 1000
            server.stop()
        show(f"{size >> 10} KiB, CPU ms", cpu)
        show(f"{size >> 10} KiB, memory / prompt", memory)


def show(label: str, values: dict[str, float]) -> None:
    """Each other figure is followed by thinkcap's ratio to it."""
    (_, ours), *others = values.items()
    cells = "".join(f"   {name} {value:8.2f} ({ours / value:.2f})" for name, value in others)
    print(f"  {label:<28} thinkcap {ours:8.2f}{cells}", flush=True)


async def start_litellm(harness: Harness, command: str, upstream: str) -> Server:
    route = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{upstream}/v1", "api_key": "none"}
    config, port = harness.folder / "litellm.yaml", free_port()
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": route}]}))
    flags = ("--config", config, "--host", "127.0.0.1", "--port", port, "--telemetry", "False")
    return await harness.start("LiteLLM", command, *flags, port=port, LITELLM_MASTER_KEY=KEY, **LITELLM_ENVIRONMENT)


async def main(harness: Harness, options: argparse.Namespace) -> None:
    # The model that is asked for comes last among the many.
    ports = {f"other-{number}": free_port() for number in range(1, options.models)} | {MODEL: free_port()}
    direct = await Contender(harness, await harness.stand_in(ports), cuts=False).warm()
    direct.server.url = f"http://127.0.0.1:{ports[MODEL]}"
    checkouts = {"thinkcap": {}} | ({"peer": {"PYTHONPATH": options.peer}} if options.peer else {})
    proxies = [
        await Contender(harness, await harness.gateway(ports[MODEL], name=name, **variables)).warm()
        for name, variables in checkouts.items()
    ]
    if options.litellm:
        proxies.append(
            await Contender(harness, await start_litellm(harness, options.litellm, direct.server.url), False).warm()
        )
    if "latency" in options.only:
        many = [await harness.gateway(*ports.values(), name=f"{options.models} models")] if options.models > 1 else []
        await latency(direct, proxies + [await Contender(harness, each).warm() for each in many], options.requests)
    if "throughput" in options.only:
        await throughput(proxies)
    if "streams" in options.only:
        await open_streams(proxies)
    if "growth" in options.only:
        await growth(harness, ports[MODEL], checkouts)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--litellm", help="LiteLLM's command, installed in an environment of its own.")
    parser.add_argument("--peer", help="The src folder of another checkout of thinkcap, to run beside this one.")
    parser.add_argument("--models", type=int, default=1, help="Also time a gateway before this many upstreams.")
    parser.add_argument("--requests", type=int, default=500, help="Requests for each latency figure.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="The parts to run.")
    run(main, parser)
