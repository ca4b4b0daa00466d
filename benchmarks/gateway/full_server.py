"""What a cut costs before a real llama-server that is full, through the gateway and under the server's own cap.

    python benchmarks/gateway/full_server.py PATH/TO/llama-server MODEL.gguf --peer ANOTHER/CHECKOUT/src

In a round, each client asks its questions one after another. The contenders take turns at each round, with the same
questions and limits and an empty prefix cache. For an idle server, give --clients 1 --slots 1.
"""

import argparse
import asyncio
import statistics
import time
from typing import NamedTuple

from harness import Harness, Server, Streamed, arguments, free_port, run

QUESTION = "Write a long story, in many chapters, about a lighthouse keeper and the {} ships that he saved."
BARE = "its own cap"


class Round(NamedTuple):
    replies: list[Streamed]
    seconds: float

    @property
    def to_answer(self) -> float:
        return statistics.median(reply.to_answer for reply in self.replies)

    @property
    def tokens(self) -> int:
        return sum(reply.last["usage"]["completion_tokens"] for reply in self.replies)

    @property
    def throughput(self) -> float:
        return self.tokens / self.seconds

    @property
    def longest_pause(self) -> float:
        return max(reply.pause for reply in self.replies)


async def play(harness: Harness, server: Server, questions: list[list[str]], tokens: int) -> Round:
    """Each list of questions is one client's."""
    body = {"max_tokens": tokens, "thinking_budget_tokens": tokens // 2, "temperature": 0}
    began = time.perf_counter()

    async def client(own: list[str]) -> list[Streamed]:
        return [await harness.stream(server, question, body) for question in own]

    replies = [reply for each in await asyncio.gather(*map(client, questions)) for reply in each]
    return Round(replies, time.perf_counter() - began)


async def forget(harness: Harness, bare: Server, slots: int) -> None:
    """Another prompt takes each slot, so that no contender finds the last one's cached."""
    for slot in range(slots):
        body = {"prompt": "So", "n_predict": 1, "id_slot": slot}
        async with harness.session.post(f"{bare.url}/completion", json=body, raise_for_status=True) as reply:
            await reply.read()


def show(rounds: dict[str, list[Round]]) -> None:
    print("Medians of the rounds, and the longest pause in any. Ratios to its own cap are taken round by round.\n")
    print(f"{'':<12}{'To the answer, s':>18}{'Ratio (range)':>22}{'Tokens/s':>10}{'Ratio (range)':>22}", end="")
    print(f"{'Longest pause at a cut, s':>27}{'Ratio':>7}{'Tokens':>8}")
    pauses = {name: max(each.longest_pause for each in own) for name, own in rounds.items()}
    for name, own in rounds.items():
        line = f"{name:<12}"
        for figure, width in (("to_answer", 18), ("throughput", 10)):
            values = [getattr(each, figure) for each in own]
            ratios = [value / getattr(bare, figure) for value, bare in zip(values, rounds[BARE], strict=True)]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f"{statistics.median(values):{width}.2f}{'' if name == BARE else spread:>22}"
        print(f"{line}{pauses[name]:27.2f}{pauses[name] / pauses[BARE]:7.2f}{sum(each.tokens for each in own):8}")


async def main(harness: Harness, options: argparse.Namespace) -> None:
    port, slots = free_port(), options.slots
    flags = f"--host 127.0.0.1 --port {port} --threads {options.threads} --parallel {slots} --ctx-size {1024 * slots}"
    command = (options.server, "--model", options.model, *flags.split(), "--cache-ram", 0, "--metrics", "--offline")
    servers = [bare := await harness.start(BARE, *command, port=port, ready="/health")]
    checkouts = {"thinkcap": {}} | ({"peer": {"PYTHONPATH": options.peer}} if options.peer else {})
    for name, variables in checkouts.items():
        servers.append(await harness.gateway(port, name=name, workers=options.workers, **variables))
        await play(harness, servers[-1], [[QUESTION.format(2)]] * options.workers, tokens=16)  # To warm up.

    rounds = {server.name: [] for server in servers}
    numbers = iter(range(100, 1_000_000))
    for turn in range(options.rounds):
        questions = [[QUESTION.format(next(numbers)) for _ in range(options.requests)] for _ in range(options.clients)]
        for server in servers[:: -1 if turn % 2 else 1]:
            await forget(harness, bare, slots)
            rounds[server.name].append(await play(harness, server, questions, options.tokens))
    print(f"{slots} slots, {options.clients} clients, {options.workers} workers;", end=" ")
    print(f"{options.rounds} rounds of {options.clients * options.requests} replies of {options.tokens} tokens")
    show(rounds)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("server", help="The llama-server program.")
    parser.add_argument("model", help="A reasoning model's GGUF file.")
    parser.add_argument("--peer", help="The src folder of another checkout of thinkcap, to run beside this one.")
    parser.add_argument("--slots", type=int, default=2, help="The server's. The gateway is not told.")
    parser.add_argument("--threads", type=int, default=1, help="The server's.")
    parser.add_argument("--workers", type=int, default=1, help="The gateway's.")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=2, help="Requests of each client in a round.")
    parser.add_argument("--tokens", type=int, default=48, help="Tokens in a reply; half are the budget.")
    parser.add_argument("--rounds", type=int, default=4)
    run(main, parser)
