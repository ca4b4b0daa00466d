"""Replays recorded trials under any threshold, and finds how loose a setting may be with no gold answers."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from math import exp, lgamma, log
from typing import NamedTuple

from msgspec import Struct

from thinkcap.core import TrialRule, TrialToken

THRESHOLDS = (0.9999, 0.999, 0.997, 0.995, 0.99, 0.98, 0.97, 0.95, 0.9, 0.8, 0.7, 0.6)
DEFAULT_TOLERANCE = 0.05
CONFIDENCE = 0.9

_MOST_PROMPTS = 100_000
_SAVING_KEPT = 0.9


class Trial(Struct):
    """A trial that was read to its end."""

    at: int  # This many tokens of thought came before it.
    tokens: list[TrialToken]


class Replay(NamedTuple):
    closed_at: Trial | None
    made: list[Trial]
    trial_tokens: int


def replay(rule: TrialRule, recorded: Iterable[Trial], suffix_tokens: int) -> Replay:
    """What the rule would have done along a thought, given the trial at each of its points."""
    made, tokens = [], 0
    for trial in recorded:
        if not rule.begin():
            continue
        made.append(trial)
        tokens += suffix_tokens
        for token in trial.tokens:
            tokens += 1
            if (is_sure := rule.read(token)) is not None:
                break
        else:
            is_sure = rule.end()
        if is_sure:
            return Replay(trial, made, tokens)
    return Replay(None, made, tokens)


def count_certified(differing: Iterable[int], prompts: int, tolerance: float) -> int:
    """How many settings, from the strictest on, are shown to change fewer answers than `tolerance`.

    `differing` counts each setting's changed answers. Testing in a fixed order, and stopping at the first failure,
    keeps the confidence of one test however many settings there are.
    """
    return sum(takewhile(bool, (_passes(count, prompts, tolerance) for count in differing)))


def choose_threshold(savings: Sequence[float]) -> int:
    """Which of the certified thresholds to use, given what each saves, strictest first.

    It is the strictest that saves nearly as much as any, since the last tenth of the saving changes the most answers.
    """
    enough = min(max(savings), _SAVING_KEPT * max(savings))
    return next(number for number, saving in enumerate(savings) if saving >= enough)


def prompts_needed(differing: Sequence[int], prompts: int, tolerance: float) -> int | None:
    """How many prompts in all would certify these settings if their rates held. None if no number would."""
    rate, needed = max(differing) / prompts, prompts
    while rate < tolerance and needed < _MOST_PROMPTS:
        if _passes(round(rate * needed), needed, tolerance):
            return needed
        needed += 1 + needed // 200
    return None


def _passes(count: int, prompts: int, tolerance: float) -> bool:
    """The one-sided binomial test: so few changes would be unlikely if their true rate were `tolerance`."""
    if not 0 < tolerance < 1:
        return tolerance >= 1

    def chance(changed: int) -> float:
        ways = lgamma(prompts + 1) - lgamma(changed + 1) - lgamma(prompts - changed + 1)
        return exp(ways + changed * log(tolerance) + (prompts - changed) * log(1 - tolerance))

    return sum(map(chance, range(count + 1))) <= 1 - CONFIDENCE
