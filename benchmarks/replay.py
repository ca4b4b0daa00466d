"""Thought saved by trial answers, replayed over recorded thoughts with the product's own rule and calibration.

    python benchmarks/replay.py trials.jsonl.gz
    python benchmarks/replay.py smollm3.jsonl.gz --every 128

Each split calibrates on a third of the questions, without their gold answers, and scores the rest. No model runs: a
thought that is closed is graded by its trial's answer, and a prefix cache is assumed.

A line is one thought: `model`, `question`, `thought_tokens`, `closed`, `answer`, `right`, and `trials`, each with `at`,
`answer`, `right`, `tokens` and `logprobs`.
"""

import argparse
import gzip
import json
import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from thinkcap.core import DEFAULT_TRIAL_EVERY, TrialPoints, TrialRule, TrialToken
from thinkcap.tuning.calibration import DEFAULT_TOLERANCE, THRESHOLDS, Trial, choose_threshold, count_certified, replay

SUFFIX_TOKENS, END_MARKER = 8, "</think>"
# A question's thoughts are not independent, so using all of them makes the test a little less strict than it claims.
CALIBRATIONS = {
    "As tune chooses, on every thought": {"one_each": False, "loosest": False},
    "As tune chooses, on one thought of each question": {"one_each": True, "loosest": False},
    "The loosest certified, on every thought": {"one_each": False, "loosest": True},
}


class Run(NamedTuple):
    """One thought under one threshold."""

    question: str
    unlimited_tokens: int
    tokens: int  # Of thought and trials.
    unread_tokens: int  # What its trials would have added, had none been given up early.
    answers_lost: int
    differs: bool | None  # None if the thought never closed, and so has no answer of its own.


def read_thoughts(path: Path) -> dict[str, list[dict]]:
    by_model = defaultdict(list)
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
        for thought in map(json.loads, lines):
            by_model[thought["model"]].append(thought)
    return by_model


def run(thought: dict, threshold: float, every: int) -> Run:
    points = TrialPoints(every)
    recorded = {each["at"]: each for each in thought["trials"] if points.reached(each["at"])}
    trials = [Trial(at, [*map(TrialToken, each["tokens"], each["logprobs"])]) for at, each in recorded.items()]
    closed_at, made, spent = replay(TrialRule(threshold, END_MARKER), trials, SUFFIX_TOKENS)
    final = recorded[closed_at.at] if closed_at else thought
    return Run(
        thought["question"],
        thought["thought_tokens"],
        tokens=(closed_at.at if closed_at else thought["thought_tokens"]) + spent,
        unread_tokens=sum(SUFFIX_TOKENS + len(trial.tokens) for trial in made) - spent,
        answers_lost=thought["right"] - final["right"],
        differs=final["answer"] != thought["answer"] if thought["closed"] else None,
    )


def calibrate(runs: dict[float, list[Run]], sample: list[int], tolerance: float, loosest: bool) -> float | None:
    """The threshold that `tune` would choose on these thoughts, or else the loosest that they certify."""
    known = [number for number in sample if runs[THRESHOLDS[0]][number].differs is not None]
    differing = (sum(runs[threshold][number].differs for number in known) for threshold in THRESHOLDS)
    passed = count_certified(differing, len(known), tolerance)
    if not passed:
        return None
    savings = [figures([runs[threshold][number] for number in sample])[0] for threshold in THRESHOLDS[:passed]]
    return THRESHOLDS[passed - 1 if loosest else choose_threshold(savings)]


def figures(runs: list[Run]) -> tuple[float, float, float, float]:
    """In percent: thought saved, the same with every trial read to its end, accuracy lost, and answers changed."""
    unlimited = sum(each.unlimited_tokens for each in runs)
    saved = 1 - sum(each.tokens for each in runs) / unlimited
    unread = sum(each.unread_tokens for each in runs) / unlimited
    changed = fmean([each.differs for each in runs if each.differs is not None] or [0])
    return 100 * saved, 100 * (saved - unread), 100 * fmean(each.answers_lost for each in runs), 100 * changed


def split(runs: dict[float, list[Run]], seed: int, tolerance: float, one_each: bool, loosest: bool) -> tuple:
    """The threshold from a third of the questions, and the figures on the rest. With none, nothing is saved."""
    thoughts_of = defaultdict(list)
    for number, each in enumerate(runs[THRESHOLDS[0]]):
        thoughts_of[each.question].append(number)
    chance = random.Random(seed)
    questions = chance.sample([*thoughts_of.values()], len(thoughts_of))
    seen, rest = questions[: len(questions) // 3], questions[len(questions) // 3 :]
    sample = [number for numbers in seen for number in ([chance.choice(numbers)] if one_each else numbers)]
    if (threshold := calibrate(runs, sample, tolerance, loosest)) is None:
        return 1, 0, 0, 0, 0
    return threshold, *figures([runs[threshold][number] for numbers in rest for number in numbers])


def report(model: str, thoughts: list[dict], every: int, splits: int, tolerance: float) -> None:
    runs = {threshold: [run(thought, threshold, every) for thought in thoughts] for threshold in THRESHOLDS}
    right, length = (fmean(thought[name] for thought in thoughts) for name in ("right", "thought_tokens"))
    print(f"\n{model}: {len(thoughts)} thoughts, {right:.1%} right on {length:.0f} tokens")
    sets = sorted({thought["question"].partition("/")[0] for thought in thoughts})
    print(f"  On all of them, % saved and points lost: {', '.join(['all', *sets])}")
    for threshold, all_runs in runs.items():
        groups = (figures([each for each in all_runs if each.question.startswith(name)]) for name in ("", *sets))
        print(f"  {threshold:>8g}", *(f"{saved:8.1f} {lost:4.1f}" for saved, _, lost, _ in groups))
    for name, way in CALIBRATIONS.items():
        results = [split(runs, seed, tolerance, **way) for seed in range(splits)]
        certified = sum(threshold < 1 for threshold, *_ in results)
        print(f"  {name}: {certified} of {splits} splits certify a threshold")
        names = "threshold", "% saved", "% saved, whole trials", "points lost", "% changed"
        for label, values in zip(names, zip(*results, strict=True), strict=True):
            spread = f"median {median(values):.4g}, from {min(values):.4g} to {max(values):.4g}"
            print(f"    {label:<22} mean {fmean(values):.4g}, {spread}")
        met = sum(saved >= 30 and lost <= 1 for _, saved, _, lost, _ in results)
        over = sum(changed > 100 * tolerance for *_, changed in results)
        print(f"    {met} save 30% within one point; {over} change more answers than the tolerance")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--every", type=int, default=DEFAULT_TRIAL_EVERY)
    parser.add_argument("--splits", type=int, default=50)
    parser.add_argument("--tolerance", type=float, default=100 * DEFAULT_TOLERANCE, help="in percent")
    arguments = parser.parse_args()
    for model, thoughts in read_thoughts(arguments.file).items():
        report(model, thoughts, arguments.every, arguments.splits, arguments.tolerance / 100)
