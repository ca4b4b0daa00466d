"""Two workers under load, while workers are killed, and the upstream is killed and comes back.

    python benchmarks/gateway/faults.py

The upstream comes back once as it was, when the replies that it broke off must go on, and once with another vocabulary,
when they cannot. Each request must end in the right text or in an error that its client can see. It exits with 1 if
one does not, or if no reply went on.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import Counter

import aiohttp
import psutil
from harness import MODEL, START_SECONDS, TOKENIZER, Harness, Server, arguments, chat, free_port, run
from upstream import PROSE

OTHER_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 16
RIGHT, RESUMED = "the right text", "the right text, resumed after a fault"
SOUND = {RIGHT, RESUMED, "an error", "a broken connection", "the client left"}


async def ask(harness: Harness, gateway: Server, chance: random.Random) -> str:
    streams = chance.random() < 0.6
    body = chat(24, streams, pause=0.02) | {"thinking_budget": 8}
    try:
        async with harness.session.post(f"{gateway.url}/v1/chat/completions", json=body) as reply:
            if streams and chance.random() < 0.15:
                return "the client left"
            text = await asyncio.wait_for(reply.text(), 60)
    except asyncio.TimeoutError:
        return "A HANG"
    except aiohttp.ClientError:
        return "a broken connection"
    if reply.status != 200:
        return "A 500" if reply.status == 500 else "an error"
    verdict = judge_stream(text) if streams else judge([json.loads(text)["choices"][0]["message"]], whole=True)
    return RESUMED if verdict == RIGHT and re.search('"resumes":[1-9]', text) else verdict


def judge_stream(text: str) -> str:
    *events, last = (line.removeprefix("data: ") for line in text.splitlines() if line)
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
    if last != "[DONE]" and "error" not in json.loads(last):
        return "A SILENT END"
    return judge(deltas, whole=last == "[DONE]")


def judge(deltas: list[dict], whole: bool) -> str:
    """A thought and an answer each begin the same sentence. Ids read with the wrong vocabulary spell something else."""
    texts = ["".join(each.get(name) or "" for each in deltas).strip() for name in ("reasoning_content", "content")]
    if not all((PROSE * 2).lstrip().startswith(text) for text in texts) or (whole and not all(texts)):
        return "WRONG TEXT"
    return RIGHT if whole else "an error"


def workers_of(gateway: Server) -> list[psutil.Process]:
    return [child for child in gateway.process.children() if "spawn_main" in " ".join(child.cmdline())]


async def main(harness: Harness, options: argparse.Namespace) -> None:
    chance, outcomes, port, started = random.Random(0), Counter(), free_port(), 2
    upstream = await harness.stand_in({MODEL: port})
    gateway = await harness.gateway(port, workers=2, flags=("--start", "<think>", "--end", "</think>"))

    async def client() -> None:
        while not over.is_set():
            outcome = await ask(harness, gateway, chance)
            outcomes[outcome] += 1
            await asyncio.sleep(0.05 if outcome == RIGHT else 0.3)

    async def until_well_again() -> None:
        deadline = time.monotonic() + START_SECONDS
        while gateway.log.read_text().count('"listening on') < started and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        wanted = outcomes[RIGHT] + 100
        while outcomes[RIGHT] < wanted:
            assert time.monotonic() < deadline, f"it did not recover: {outcomes}"
            await asyncio.sleep(0.2)

    over = asyncio.Event()
    clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
    for number in range(options.rounds):
        await until_well_again()
        chance.choice(workers_of(gateway)).kill()
        started += 1
        for tokenizer in (TOKENIZER, OTHER_TOKENIZER)[:: -1 if number % 2 else 1]:
            await until_well_again()
            upstream.process.kill()
            upstream.stop()
            upstream = await harness.stand_in({MODEL: port}, tokenizer)
    await until_well_again()
    over.set()
    await clients
    await asyncio.sleep(1)

    async with harness.session.get(f"{gateway.url}/metrics") as page:
        still_open = float((await page.text()).partition("\nthinkcap_open_requests ")[2].split()[0])
    lines = [*map(json.loads, gateway.log.read_text().splitlines())]
    replaced, workers = sum("starting another" in line.get("message", "") for line in lines), len(workers_of(gateway))
    print(
        f"{outcomes.total()} requests, {options.rounds} workers killed, and as many restarts and swaps of the upstream"
    )
    for outcome, count in outcomes.most_common():
        print(f"  {count:6} {outcome}")
    print(f"{replaced} workers replaced, {workers} running, {still_open:g} requests open, {len(lines)} lines of JSON")
    if not (
        outcomes.keys() <= SOUND and outcomes[RESUMED] and (replaced, workers, still_open) == (options.rounds, 2, 0)
    ):
        sys.exit(1)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="Each kills one worker, and the upstream twice.")
    run(main, parser)
