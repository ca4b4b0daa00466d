"""The search among the options that save tokens: it chooses on some questions, and confirms on the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from thinkcap.tuning.questions import Question
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import RESERVE, Setting
from thinkcap.tuning.sweep import Sweep
from thinkcap.tuning.verdict import Rubric, Verdict, judge

FEWEST_QUESTIONS = 16  # Half of them choose.


class Findings(NamedTuple):
    scores: list[Score]  # On all the questions.
    verdict: Verdict
    searched: Sequence[Score] = ()  # On the questions that choose.


def split(questions: Sequence[Question], most: int) -> tuple[list[Question], list[Question]]:
    """Those that choose, and those that are held out. A hash decides, since a file may be sorted by difficulty."""
    keys = sorted({question.key for question in questions})
    choosing = set(keys[: min(most, len(keys) // 2)]) if len(keys) >= FEWEST_QUESTIONS else set()
    return [each for each in questions if each.key in choosing], [
        each for each in questions if each.key not in choosing
    ]


def cost_of(candidates: Sequence[Setting], choosing: Sequence[Question]) -> str:
    thoughts = len({each.style for each in candidates} - {RESERVE})
    return (
        f"The search tries {len(candidates)} more settings on {len(choosing)} questions, with {thoughts} more thoughts "
        "for each. The best may then answer each other question once. --search 0 turns it off."
    )


def choose(searched: Sequence[Score], candidates: Sequence[Setting], rival: Setting, tolerance: float) -> Score | None:
    """The cheapest candidate that does as well as the whole thought, if it costs less than `rival`."""
    by_setting = {score.setting: score for score in searched}
    least_right, most_tokens = by_setting[RESERVE].accuracy - tolerance - 1e-9, by_setting[rival].mean_tokens
    tried = (score for score in searched if score.setting in candidates and score.accuracy)
    good = [score for score in tried if score.accuracy >= least_right and score.mean_tokens < most_tokens]
    return min(good, key=lambda score: score.mean_tokens, default=None)


async def search(
    sweep: Sweep, candidates: Sequence[Setting], questions: Sequence[Question], rubric: Rubric, most: int, parallel: int
) -> Findings:
    """`sweep` has been run. One candidate at most meets the held-out questions, so that they choose nothing."""
    scores, verdict = judge(sweep, questions, rubric)
    choosing, held_out = split(questions, most)
    if not (candidates and choosing):
        return Findings(scores, verdict)
    wide = replace(sweep, settings=[*sweep.settings, *candidates])
    await wide.run(choosing, parallel)
    searched, rival = judge(wide, choosing, rubric)[0], verdict.chosen.setting if verdict.chosen else RESERVE
    # With no thought long enough for a trial among these questions, a threshold is the answer reserve.
    rival = rival if any(score.setting == rival for score in searched) else RESERVE
    if not (best := choose(searched, candidates, rival, rubric.tolerance(questions))):
        note = f"On {len(choosing)} questions, the search found nothing as good that costs less than {rival.name}."
        return Findings(scores, verdict.with_note(note), searched)

    final = replace(sweep, settings=[*sweep.settings, best.setting])
    await final.run(held_out, parallel)
    [score] = (each for each in judge(final, questions, rubric)[0] if each.setting == best.setting)
    tested, test = judge(final, held_out, rubric)
    costs = {each.setting: each.mean_tokens for each in tested}
    wins = (
        test.chosen and test.chosen.setting == best.setting and costs[best.setting] < costs.get(rival, costs[RESERVE])
    )
    note = f"The search chose {best.name} on {len(choosing)} questions. On the other {len(held_out)}"
    if wins:
        verdict = test._replace(chosen=score).with_note(f"{note} it won too, and the advice rests on those alone.")
    else:
        verdict = verdict.with_note(f"{note} it did not win, so it is not recommended.")
    return Findings([*scores, score], verdict, searched)
