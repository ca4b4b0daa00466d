"""Brevity and the hesitation penalty on a live model, chosen on 24 questions and then run once on others.

    llama-server -m smollm3.gguf -c 131072 -np 64 --no-kv-unified --no-repack --port 8080
    python benchmarks/savings.py DATA http://127.0.0.1:8080 FOLDER

DATA holds gsm8k/test.jsonl and cruxeval/cruxeval.jsonl. Written answers are graded, and every token is counted. The
cheapest candidate that gets as many right as the answer reserve is chosen. The functions that the model writes are run,
with no sandbox. It resumes from FOLDER, and draws the chart there.
"""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path
from random import Random

import tasks

from thinkcap import AsyncClient
from thinkcap.core import DEFAULT_BREVITY
from thinkcap.tuning import chart, table
from thinkcap.tuning.questions import Question
from thinkcap.tuning.results import Results, Setup
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import PENALTY, RESERVE, UNLIMITED, Setting
from thinkcap.tuning.sweep import Sweep

MAX_TOKENS, TEMPERATURE, SEED = 1792, 0.6, 0
WHOLE, FIXED = [UNLIMITED, RESERVE], [Setting(512), Setting(256)]
CANDIDATES = [
    *(Setting(budget, brevity=DEFAULT_BREVITY) for budget in (-1, 512)),
    *(Setting(budget, penalty=PENALTY) for budget in (-1, 512)),
    *(Setting(budget, penalty=PENALTY, brevity=DEFAULT_BREVITY) for budget in (-1, 512, 256)),
]
RESAMPLES = 2000


async def scores_of(sweep: Sweep, settings: list[Setting], questions: list[Question], slots: int) -> list[Score]:
    await replace(sweep, settings=settings).run(questions, slots)
    return [Score.of(each.name, questions, sweep.outcomes(questions, each), tasks.grade) for each in settings]


def change_in_tokens(score: Score, other: Score) -> str:
    """With a 95% interval, by resampling the questions."""
    pairs = [(ours.tokens, theirs.tokens) for (_, ours), (_, theirs) in zip(score.answers, other.answers, strict=True)]
    chance = Random(0)
    samples = (map(sum, zip(*chance.choices(pairs, k=len(pairs)), strict=True)) for _ in range(RESAMPLES))
    changes = sorted(ours / theirs - 1 for ours, theirs in samples)
    low, high = changes[RESAMPLES // 40], changes[-RESAMPLES // 40]
    return f"{score.mean_tokens / other.mean_tokens - 1:+.1%} tokens ({low:+.0%} to {high:+.0%})"


def compare(score: Score, other: Score) -> None:
    low, high = score.lead_over(other)
    right = f"{sum(score.right)} right to {sum(other.right)} ({100 * low:+.0f} to {100 * high:+.0f} points)"
    print(f"  {score.name} against {other.name}: {change_in_tokens(score, other)}, {right}")


async def main(given: argparse.Namespace) -> None:
    async with AsyncClient(given.url, timeout=7200) as client:
        upstream = await client.connect()
        model = await upstream.model(None)
        setup = Setup(Path(model.name).name, MAX_TOKENS, tasks.SYSTEM, TEMPERATURE, SEED)
        sweep = Sweep(upstream, model, setup, [], Results(given.folder / "results.jsonl", setup))

        searched = await scores_of(sweep, [*WHOLE, *CANDIDATES], tasks.for_choosing(given.data), given.slots)
        print(f"For choosing:\n{table.as_text(searched)}")
        for score in searched[len(WHOLE) :]:
            compare(score, searched[0])
        good = [score for score in searched[len(WHOLE) :] if score.accuracy >= searched[1].accuracy]
        if not (chosen := min(good, key=lambda score: score.mean_tokens, default=None)):
            raise SystemExit("No candidate is as good as the whole thought.")

        parts = tasks.held_out(given.data)
        parts |= {"both": [*parts["gsm8k"], *parts["cruxeval"]], "functions": tasks.functions()}
        for name, questions in parts.items():
            others = WHOLE if name == "functions" else WHOLE + FIXED
            scores = await scores_of(sweep, [*others, chosen.setting], questions, given.slots)
            print(f"\nHeld out, {name}:\n{table.as_text(scores)}")
            for other in scores[:-1]:
                compare(scores[-1], other)
            if name == "both":
                title = f"{setup.model} on {len(questions)} held-out questions, max tokens {MAX_TOKENS}"
                chart.draw(scores, None, title, given.folder / "chart.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument, kind in (("data", Path), ("url", str), ("folder", Path)):
        parser.add_argument(argument, type=kind)
    parser.add_argument("--slots", type=int, default=64, help="questions asked at once")
    asyncio.run(main(parser.parse_args()))
