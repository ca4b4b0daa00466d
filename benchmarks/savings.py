"""Brevity and the hesitation penalty on a live model, chosen on 24 questions and then run once on others.

    llama-server -m smollm3.gguf -c 65536 -np 32 --no-kv-unified --port 8080
    python benchmarks/savings.py choose|held-out|functions DATA http://127.0.0.1:8080 FOLDER

DATA holds gsm8k/test.jsonl and cruxeval/cruxeval.jsonl. Written answers are graded, and every token is counted. The
functions that the model writes are run, with no sandbox. Each part resumes from FOLDER, where the chart is drawn too.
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

MAX_TOKENS, TEMPERATURE, SEED, SLOTS = 1792, 0.6, 0, 32
WHOLE, FIXED = [UNLIMITED, RESERVE], [Setting(budget) for budget in (512, 256, 128, 0)]
CANDIDATES = [
    *(Setting(budget, brevity=DEFAULT_BREVITY) for budget in (-1, 512, 256, 128)),
    *(Setting(budget, penalty=PENALTY) for budget in (-1, 512)),
    *(Setting(budget, penalty=PENALTY, brevity=DEFAULT_BREVITY) for budget in (-1, 512, 256)),
]
# By the rule in `choose`: the cheapest candidate that got as many right as the answer reserve.
CHOSEN = Setting(512, brevity=DEFAULT_BREVITY)
RESAMPLES = 2000


async def scores_of(sweep: Sweep, settings: list[Setting], questions: list[Question]) -> list[Score]:
    await replace(sweep, settings=settings).run(questions, SLOTS)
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


def show_chosen(title: str, scores: list[Score]) -> None:
    print(f"\n{title}:\n{table.as_text(scores)}")
    for other in scores[:-1]:
        compare(scores[-1], other)


async def choose(sweep: Sweep, data: Path, folder: Path) -> None:
    scores = await scores_of(sweep, [*WHOLE, Setting(128), Setting(0), *CANDIDATES], tasks.for_choosing(data))
    unlimited, reserve, *_ = scores
    candidates = [score for score in scores if score.setting in CANDIDATES]
    print(table.as_text(scores))
    for score in candidates:
        compare(score, unlimited)
    good = [score for score in candidates if score.accuracy >= reserve.accuracy]
    print("Chosen:", min(good, key=lambda score: score.mean_tokens).name if good else "none")


async def held_out(sweep: Sweep, data: Path, folder: Path) -> None:
    settings, parts = [*WHOLE, *FIXED, CHOSEN], tasks.held_out(data)
    questions = [question for part in parts.values() for question in part]
    show_chosen("All", scores := await scores_of(sweep, settings, questions))
    for name, part in parts.items():
        show_chosen(name, await scores_of(sweep, settings, part))
    title = f"{sweep.setup.model} on {len(questions)} held-out questions, max tokens {MAX_TOKENS}"
    chart.draw(scores, None, title, folder / "chart.png")
    a_third = [question for part in parts.values() for question in part[: len(part) // 3]]
    show_chosen("The penalty alone", await scores_of(sweep, [*WHOLE, *FIXED, Setting(-1, penalty=PENALTY)], a_third))


async def functions(sweep: Sweep, data: Path, folder: Path) -> None:
    show_chosen("Functions", await scores_of(sweep, [*WHOLE, Setting(128), CHOSEN], tasks.functions()))


PARTS = {"choose": choose, "held-out": held_out, "functions": functions}


async def main(part: str, data: Path, url: str, folder: Path) -> None:
    async with AsyncClient(url, timeout=7200) as client:
        upstream = await client.connect()
        model = await upstream.model(None)
        setup = Setup(Path(model.name).name, MAX_TOKENS, tasks.SYSTEM, TEMPERATURE, SEED)
        await PARTS[part](Sweep(upstream, model, setup, [], Results(folder / f"{part}.jsonl", setup)), data, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    for argument, kind in (("data", Path), ("url", str), ("folder", Path)):
        parser.add_argument(argument, type=kind)
    asyncio.run(main(**vars(parser.parse_args())))
