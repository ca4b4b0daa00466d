"""What `answer_within` buys beside fixed budgets and no limit, at half a scripted server's capacity and at twice.

    python benchmarks/gateway/deadline.py --chart docs/deadline.png

Requests arrive at random, whether or not earlier ones were answered, and each would think for a random length. Every
setting gets the same requests at the same times, on a server of its own. The gateway is not told the servers' slots.
Capacity is the rate at which a server finishes requests that think in full. The settings run at once, so the figures
need an idle machine.
"""

import argparse
import asyncio
import math
import random
import statistics
from typing import NamedTuple

from harness import Harness, Server, arguments, free_port, run
from matplotlib.figure import Figure
from slow_upstream import ANSWER_TOKENS, PROMPT_STEPS, QUESTION, SLOTS, TOKENS_PER_SECOND

LOADS = {"Half the server's capacity": 0.5, "Twice the server's capacity": 2}
BUDGETS = (32, 48, 64, 128)
MEDIAN_THOUGHT, SIGMA = 100, 0.6  # Of a log-normal length in tokens.
DEADLINE, NO_LIMIT = "answer_within", "no limit"


class Arrival(NamedTuple):
    at: float
    thought: int


class Outcome(NamedTuple):
    on_time: float  # In percent of the requests.
    kept: float  # In percent of the tokens that they would think with no limit.
    median_seconds: float
    most_seconds: float


def arrivals(load: float, seconds: float, seed: int) -> list[Arrival]:
    """As many as make exactly this load, at uniformly random times, which is a Poisson process with its count fixed."""
    chance, drawn = random.Random(seed), []
    work = load * seconds * SLOTS * TOKENS_PER_SECOND
    while work > 0:
        drawn.append(Arrival(chance.uniform(0, seconds), round(chance.lognormvariate(math.log(MEDIAN_THOUGHT), SIGMA))))
        work -= PROMPT_STEPS + drawn[-1].thought + ANSWER_TOKENS
    return drawn


async def serve(harness: Harness, gateway: Server, requests: list[Arrival], fields: dict, within: float) -> Outcome:
    async def ask(request: Arrival) -> tuple[float, int]:
        await asyncio.sleep(request.at)
        reply = await harness.stream(gateway, QUESTION.format(request.thought), fields)
        return reply.to_answer, reply.last["thinkcap"]["reasoning_tokens"]

    seconds, thoughts = zip(*await asyncio.gather(*map(ask, requests)), strict=True)
    on_time = sum(each <= within for each in seconds) / len(requests)
    kept = sum(thoughts) / sum(request.thought for request in requests)
    return Outcome(100 * on_time, 100 * kept, statistics.median(seconds), max(seconds))


def draw(results: dict[str, dict[str, Outcome]], within: float, path: str) -> None:
    figure = Figure(figsize=(10, 4.4), dpi=120, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (title, outcomes) in zip(panels, results.items(), strict=True):
        rows = range(len(outcomes))
        for offset, column, label, color in (
            (-0.2, "on_time", f"Answers that began within {within:g} s", "C0"),
            (0.2, "kept", "Thought kept, of what the model would write with no limit", "C1"),
        ):
            values = [getattr(outcome, column) for outcome in outcomes.values()]
            bars = axes.barh([row + offset for row in rows], values, height=0.38, color=color, label=label)
            axes.bar_label(bars, fmt="%.0f%%", padding=3, fontsize=9)
        axes.set(title=title, xlim=(0, 112), xticks=[], ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(rows, [f"{name}={within:g}" if name == DEADLINE else name for name in outcomes])
        axes.axhspan(-0.5, 0.5, color="0.92", zorder=0)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Software": None})


async def main(harness: Harness, options: argparse.Namespace) -> None:
    settings = {DEADLINE: {"thinking_budget": -1, "answer_within": options.within}}
    settings |= {f"budget {budget}": {"thinking_budget": budget} for budget in BUDGETS}
    settings[NO_LIMIT] = {"thinking_budget": -1}
    ports = {name: free_port() for name in settings}
    await harness.stand_in(ports, script="slow_upstream.py")
    gateway, results = await harness.gateway(*ports.values()), {}
    print(f"{SLOTS} slots at {TOKENS_PER_SECOND} tokens/s. An answer is on time within {options.within:g} s.")
    for title, load in LOADS.items():
        requests = arrivals(load, options.seconds, options.seed)
        asked = ({"model": name, "max_tokens": 4096} | fields for name, fields in settings.items())
        outcomes = await asyncio.gather(*(serve(harness, gateway, requests, each, options.within) for each in asked))
        results[title] = dict(zip(settings, outcomes, strict=True))
        mean = statistics.mean(request.thought for request in requests)
        print(f"\n{title}: {len(requests)} requests in {options.seconds:g} s, which would think {mean:.0f} tokens each")
        print(f"{'':<14}{'On time, %':>12}{'Thought kept, %':>17}{'To the answer, s: median':>26}{'longest':>9}")
        for name, (on_time, kept, median, most) in results[title].items():
            print(f"{name:<14}{on_time:12.1f}{kept:17.1f}{median:26.2f}{most:9.2f}", flush=True)
    if options.chart:
        draw(results, options.within, options.chart)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--within", type=float, default=8, help="Seconds within which an answer is on time.")
    parser.add_argument("--seconds", type=float, default=60, help="For how long requests arrive, at each load.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", help="The PNG file to draw.")
    run(main, parser)
