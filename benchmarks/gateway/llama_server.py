"""What a user feels: a cut reply from a real llama-server, through the gateway and under the server's own cap.

    python benchmarks/gateway/llama_server.py PATH/TO/llama-server MODEL.gguf

Both write the same number of tokens for the same question, in turns, with nothing in the prefix cache.
"""

import argparse
import json
import statistics
import time
from typing import NamedTuple

from harness import Harness, Server, arguments, free_port, run

QUESTION = "Write a long story, in many chapters, about a lighthouse keeper and the {} ships that he saved."


class Timed(NamedTuple):
    seconds: float
    waiting: float  # Seconds in which the server was neither reading the prompt nor writing. It varies far less.
    tokens: int


async def timed_reply(harness: Harness, server: Server, body: dict) -> Timed:
    began = time.perf_counter()
    url, headers = f"{server.url}/v1/chat/completions", {"Connection": "close"}  # llama-server hangs up after a stream.
    async with harness.session.post(url, json=body, headers=headers, raise_for_status=True) as reply:
        events = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
    seconds, deltas = time.perf_counter() - began, [choice["delta"] for each in events for choice in each["choices"]]
    assert all(any(delta.get(part) for delta in deltas) for part in ("reasoning_content", "content")), "it was not cut"
    timings = events[-1]["timings"]
    computing = (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
    return Timed(seconds, seconds - computing, events[-1]["usage"]["completion_tokens"])


async def main(harness: Harness, options: argparse.Namespace) -> None:
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --threads {options.threads} --ctx-size 4096 --parallel 1 --offline"
    flags += " --cache-ram 0"
    bare = await harness.start(
        "bare", options.server, "--model", options.model, *flags.split(), port=port, ready="/health"
    )
    gateway = await harness.gateway(port)
    pairs = []
    for number in range(options.pairs + 1):
        body = {"max_tokens": options.tokens, "thinking_budget_tokens": options.tokens // 2, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        results = {}
        for server in (bare, gateway)[:: 1 if number % 2 else -1]:
            messages = [{"role": "user", "content": QUESTION.format(number + 11)}]
            await forget(harness, bare)
            results[server.name] = await timed_reply(harness, server, body | {"messages": messages})
        # The first pair warms both up, and a reply that ended early is not the same work.
        if number and {each.tokens for each in results.values()} == {options.tokens}:
            pairs.append((results["thinkcap"], results["bare"]))
    print(f"{len(pairs)} pairs of {options.tokens} tokens")
    for name, replies in zip(("thinkcap", "its own cap"), zip(*pairs, strict=True), strict=True):
        seconds, waiting, _ = map(statistics.median, zip(*replies, strict=True))
        print(f"{name}: median {seconds:.3f} s, with {waiting * 1000:.1f} ms outside the model")
    low, median, high = statistics.quantiles([ours.seconds / theirs.seconds for ours, theirs in pairs])
    print(f"ratio: median {median:.3f}, quartiles {low:.3f} and {high:.3f}")


async def forget(harness: Harness, bare: Server) -> None:
    """Another prompt takes the slot, so that the second of a pair does not find the first one's cached."""
    async with harness.session.post(f"{bare.url}/completion", json={"prompt": "So", "n_predict": 1}) as reply:
        await reply.read()


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("server", help="The llama-server program.")
    parser.add_argument("model", help="A reasoning model's GGUF file.")
    parser.add_argument("--tokens", type=int, default=128, help="Tokens in a reply; half are the budget.")
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("--threads", type=int, default=1)
    run(main, parser)
