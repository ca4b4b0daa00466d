"""The search among the options that save tokens: it chooses on some questions, and confirms on the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from thinkcap.tuning.calibration import count_certified
from thinkcap.tuning.questions import Question
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import RESERVE, Setting
from thinkcap.tuning.sweep import Sweep
from thinkcap.tuning.verdict import Rubric, Verdict, by_accuracy, judge

_FEWEST_QUESTIONS = 16  # Half of them choose.


class Split(NamedTuple):
    choosing: list[Question]
    held_out: list[Question]
    why_no_search: str | None = None


class Findings(NamedTuple):
    scores: list[Score]  # On all the questions.
    verdict: Verdict
    searched: Sequence[Score] = ()  # On the questions that choose.


def split(questions: Sequence[Question], most: int, tolerance: float) -> Split:
    """A hash decides which questions choose, since a file may be sorted by difficulty."""
    keys = sorted({question.key for question in questions})
    choosing = set(keys[: min(most, len(keys) // 2)])
    if not most:
        return Split([], [], "--search is 0")
    if len(keys) < _FEWEST_QUESTIONS:
        return Split([], [], f"a search needs {_FEWEST_QUESTIONS} different questions")
    if not questions[0].answer and not count_certified([0], others := len(keys) - len(choosing), tolerance):
        return Split([], [], f"the {others} prompts that it would hold out are too few to certify anything")
    held_out = [each for each in questions if each.key not in choosing]
    return Split([each for each in questions if each.key in choosing], held_out)


def cost_of(candidates: Sequence[Setting], parts: Split) -> str:
    thoughts = len({each.style for each in candidates} - {RESERVE})
    trials = " with their trials" if any(each.threshold for each in candidates) else ""
    return (
        f"The search tries {len(candidates)} more settings on {len(parts.choosing)} questions. That takes "
        f"{thoughts * len(parts.choosing)} more thoughts{trials}, and an answer after each cut. The best may then "
        f"answer the other {len(parts.held_out)} once. --search 0 turns it off."
    )


async def search(
    sweep: Sweep,
    candidates: Sequence[Setting],
    questions: Sequence[Question],
    parts: Split,
    rubric: Rubric,
    parallel: int,
) -> Findings:
    """`sweep` has been run. One candidate at most meets the held-out questions, so that they choose nothing."""
    scores, verdict = judge(sweep, questions, rubric)
    if not candidates:
        return Findings(scores, verdict)
    wide = replace(sweep, settings=[*sweep.settings, *candidates])
    await wide.run(parts.choosing, parallel)
    searched, rival = judge(wide, parts.choosing, rubric)[0], verdict.chosen.setting if verdict.chosen else RESERVE
    # Of the other settings, one may do well on so few questions by luck, and all the questions have ruled it out.
    entrants = [score for score in searched if score.setting in (RESERVE, rival, *candidates)]
    best = by_accuracy(entrants, rubric.tolerance(questions)).chosen
    if not best or best.setting not in candidates:
        note = f"On {len(parts.choosing)} questions, the search found nothing better than {rival.name}."
        return Findings(scores, verdict.with_note(note), searched)

    final = replace(sweep, settings=[*sweep.settings, best.setting])
    await final.run(parts.held_out, parallel)
    (scores, overall), (_, test) = judge(final, questions, rubric), judge(final, parts.held_out, rubric)
    note = f"The search chose {best.name} on {len(parts.choosing)} questions"
    if all(each.chosen and each.chosen.setting == best.setting for each in (test, overall)):
        note += f". It won on the other {len(parts.held_out)} too, and the advice rests on those."
        return Findings(scores, test._replace(chosen=overall.chosen).with_note(note), searched)
    note += f", but it did not win on the other {len(parts.held_out)} and on all, so it is not recommended."
    chosen = next((score for score in scores if verdict.chosen and score.setting == rival), None)
    return Findings(scores, verdict._replace(chosen=chosen).with_note(note), searched)
