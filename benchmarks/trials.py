"""Trial answers on a live model, beside unlimited thinking, fixed budgets of about their cost, and thinking off.

    llama-server -m smollm3.gguf -c 36864 -np 16 --kv-unified --no-cache-idle-slots --port 8080
    python benchmarks/trials.py gsm8k GSM8K/test.jsonl smollm3.jsonl.gz http://127.0.0.1:8080 FOLDER
    python benchmarks/trials.py cruxeval cruxeval.jsonl smollm3.jsonl.gz http://127.0.0.1:8080 FOLDER

Written answers are graded, and every token is counted. The threshold comes from recorded thoughts on other questions:
the loosest under which none of their answers changes. As in `thinkcap tune`, every setting branches from one thought.
Then a few questions are asked through the Client one at a time, for wall time. It resumes from FOLDER, and writes the
table and the chart there.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import replay
from tasks import FEWEST_STEPS, by_literal

from thinkcap import AsyncClient
from thinkcap.tuning import chart, table
from thinkcap.tuning.calibration import THRESHOLDS
from thinkcap.tuning.grading import Grader, by_number
from thinkcap.tuning.questions import Question
from thinkcap.tuning.results import Results, Setup
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import RESERVE, THINKING_OFF, UNLIMITED, Setting
from thinkcap.tuning.sweep import Sweep

# SmolLM3's default system prompt is long, and it skips its thought under one that does not ask for any.
THINK = "Think thoroughly in a <think> section before you answer."
TEMPERATURE, SEED = 0.6, 0


class Task(NamedTuple):
    questions: Callable[[list[dict], list[dict]], list[Question]]  # Given the data's rows, and the recorded thoughts.
    count: int
    system: str
    trial_text: str
    grade: Grader


def new_long_problems(rows: list[dict], recorded: list[dict]) -> list[Question]:
    """Those after the last that was recorded. Each line of a solution is one step."""
    first = 1 + max(int(thought["question"].removeprefix("gsm8k/")) for thought in recorded)
    return [
        Question(row["question"], row["answer"].rpartition("#### ")[2], number + 1)
        for number, row in enumerate(rows)
        if number >= first and row["answer"].count("\n") >= FEWEST_STEPS
    ]


def outputs_to_predict(rows: list[dict], _: list[dict]) -> list[Question]:
    return [
        Question(f"```python\n{row['code']}\n```\n\nWhat does `f({row['input']})` return?", row["output"], line)
        for line, row in enumerate(rows, 1)
    ]


TASKS = {
    "gsm8k": Task(
        new_long_problems,
        48,
        f"{THINK} Then give a brief solution, with the result in \\boxed{{}}.",
        "**Final Answer**\n\\boxed{",  # As in the recording.
        by_number,
    ),
    "cruxeval": Task(
        outputs_to_predict,
        24,
        f"{THINK} Then explain briefly, and end with the line: The answer is `VALUE`, where VALUE is a Python literal.",
        "**Final Answer**\nThe answer is `",
        by_literal,
    ),
}


def threshold_from(recorded: list[dict], every: int) -> float:
    """So few thoughts certify nothing, so this asks only that no answer among them changes."""

    def changes_none(threshold: float) -> bool:
        return not any(replay.run(thought, threshold, every).differs for thought in recorded)

    return min(takewhile(changes_none, THRESHOLDS))


def budgets_around(cost: float, lengths: list[int], step: int) -> list[Setting]:
    """The nearest two whose mean thought is under and over `cost`, where there are such."""
    budgets = range(step, max(lengths) + step, step)
    under = [budget for budget in budgets if fmean(min(budget, length) for length in lengths) <= cost]
    return [Setting(budget) for budget in (*budgets[len(under) :][:1], *under[-1:])]


async def scores_of(sweep: Sweep, settings: list[Setting], questions: list, grade: Grader, slots: int) -> list[Score]:
    await replace(sweep, settings=settings).run(questions, slots)
    return [Score.of(each.name, questions, sweep.outcomes(questions, each), grade) for each in settings]


async def wall_times(client: AsyncClient, setup: Setup, trials: Setting, questions: list, path: Path) -> list[dict]:
    """Greedy, so that both follow one thought. They take turns to go first, as the second finds the prompt cached."""
    rows = json.loads(path.read_text()) if path.exists() else {}
    for number, question in enumerate(questions):
        if (key := f"{question.key} {trials!r}") not in rows:
            row = {}
            for name, setting in [("unlimited", RESERVE), ("trials", trials)][:: -1 if number % 2 else 1]:
                began, messages = time.monotonic(), question.messages(setup.system)
                asked = {"thinking": True, "max_tokens": setup.max_tokens, "temperature": 0, **setting.options}
                reply = await client.chat(messages, **asked)
                row[name] = {"seconds": time.monotonic() - began, **reply.to_dict()["report"]}
            rows[key] = row
            path.write_text(json.dumps(rows, indent=1))
    return [rows[f"{question.key} {trials!r}"] for question in questions]


def thought_cost(score: Score) -> float:
    return score.mean_reasoning_tokens + score.mean_trial_tokens


def compare(scores: list[Score], times: list[dict]) -> None:
    """Trials run under the answer reserve, so the row against that is what they alone bring."""
    trials = next(score for score in scores if score.setting.threshold)
    print(f"\n{table.as_text(scores)}\n\nTrials, with their own tokens counted as thought, and a 95% interval:")
    for other in scores:
        if other is not trials:
            thought = f"{thought_cost(trials) / thought_cost(other) - 1:+.1%} thought, " if thought_cost(other) else ""
            tokens, (low, high) = trials.mean_tokens / other.mean_tokens - 1, trials.lead_over(other)
            print(f"  against {other.name}: {thought}{tokens:+.1%} tokens, {low:+.0%} to {high:+.0%} right")
    for name in ("unlimited", "trials") if times else ():
        seconds, thought, spent = (
            fmean(row[name][field] for row in times) for field in ("seconds", "reasoning_tokens", "trial_tokens")
        )
        print(
            f"{len(times)} asked alone, {name}: {seconds:.1f} s, {thought:.0f} tokens of thought, {spent:.0f} in trials"
        )


async def main(given: argparse.Namespace) -> None:
    task, folder = TASKS[given.task], given.folder
    [recorded] = replay.read_thoughts(given.recorded).values()
    rows = [*map(json.loads, given.file.read_text().splitlines())]
    questions = task.questions(rows, recorded)[: given.questions or task.count]
    trials = Setting(
        -1, threshold=threshold_from(recorded, given.every), trial_every=given.every, trial_text=task.trial_text
    )
    async with AsyncClient(given.url, timeout=1800) as client:
        upstream = await client.connect()
        model = await upstream.model(None)
        setup = Setup(Path(model.name).name, given.max_tokens, task.system, TEMPERATURE, SEED)
        sweep = Sweep(upstream, model, setup, [], Results(folder / "results.jsonl", setup))
        scores = await scores_of(sweep, [UNLIMITED, RESERVE, trials], questions, task.grade, given.slots)
        lengths = [outcome.reasoning_tokens for outcome in sweep.outcomes(questions, RESERVE)]
        fixed = [*budgets_around(thought_cost(scores[-1]), lengths, given.every), THINKING_OFF]
        scores += await scores_of(sweep, fixed, questions, task.grade, given.slots)
        (folder / "table.csv").write_bytes(table.as_csv(scores))
        title = f"{setup.model} on {len(questions)} questions of {given.task}, max tokens {given.max_tokens}"
        chart.draw(scores, None, title, folder / "chart.png")
        compare(scores, await wall_times(client, setup, trials, questions[: given.timed], folder / "times.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    for name, kind in (("file", Path), ("recorded", Path), ("url", str), ("folder", Path)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--questions", type=int, help="by default 48 of gsm8k, and 24 of cruxeval")
    parser.add_argument("--max-tokens", type=int, default=1792)
    parser.add_argument("--every", type=int, default=128, help="tokens between trials, and between fixed budgets")
    parser.add_argument("--slots", type=int, default=16, help="questions asked at once")
    parser.add_argument("--timed", type=int, default=4, help="questions asked one at a time")
    asyncio.run(main(parser.parse_args()))
