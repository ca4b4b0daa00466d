"""What `tune` recommends, and what it has to say about that."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from thinkcap.tuning.agreement import agreement_scores
from thinkcap.tuning.calibration import CONFIDENCE, DEFAULT_TOLERANCE, choose_threshold, count_certified, prompts_needed
from thinkcap.tuning.grading import Grader
from thinkcap.tuning.questions import Question
from thinkcap.tuning.scores import Score
from thinkcap.tuning.sweep import Sweep

_ACCURACY_TOLERANCE = 0.02


class Verdict(NamedTuple):
    chosen: Score | None
    headline: str
    notes: Sequence[str] = ()
    settled: bool = False
    more_prompts: int | None = None  # This many more would certify a setting that is cheaper than any so far.
    certified: Sequence[Score] = ()

    def with_note(self, note: str) -> "Verdict":
        return self._replace(notes=[*self.notes, note])


class Rubric(NamedTuple):
    """How answers are graded, and how many may be lost for fewer tokens."""

    grader: Grader
    is_users_grader: bool = False
    percent: float | None = None
    form: re.Pattern[str] | None = None

    def tolerance(self, questions: Sequence[Question]) -> float:
        usual = _ACCURACY_TOLERANCE if questions[0].answer else DEFAULT_TOLERANCE
        return usual if self.percent is None else self.percent / 100


def judge(sweep: Sweep, questions: Sequence[Question], rubric: Rubric) -> tuple[list[Score], Verdict]:
    """Scores every setting, against the gold answers if there are any, and recommends one."""
    notes, grader = [], rubric.grader
    if questions[0].answer:
        scores = [Score.of(each.name, questions, sweep.outcomes(questions, each), grader) for each in sweep.settings]
    else:
        scores = agreement_scores(sweep, questions, grader, whole=rubric.is_users_grader)
        thoughts = [sweep.results.thoughts[key] for key in {question.key for question in questions}]
        if unfinished := sum(thought.end == "length" for thought in thoughts):
            notes.append(
                f"On {unfinished} prompts the model ran out of tokens, so its answer under the answer reserve stood "
                "for its own. Raise --max-tokens to compare with finished thoughts."
            )
    if any(score.setting.threshold for score in scores) and not any(score.mean_trial_tokens for score in scores):
        scores = [score for score in scores if not score.setting.threshold]
        notes.append("No thought was long enough for a trial. To try them sooner, lower --trial-every.")
    if broken := sum(each.broken_call for score in scores for each in sweep.outcomes(questions, score.setting)):
        notes.append(f"Over all settings, {broken} answers held a broken tool call, and count as wrong.")
    if rubric.form:
        scores = [score.held_to(rubric.form) for score in scores]
        if not any(score.in_form for score in scores):
            headline = "No answer has the form that --form asks for, so no setting is recommended. Read wrong.csv."
            return scores, Verdict(None, headline, notes)
    verdict = (by_accuracy if questions[0].answer else by_agreement)(scores, rubric.tolerance(questions))
    return scores, verdict._replace(notes=[*verdict.notes, *notes])


def by_accuracy(scores: Sequence[Score], tolerance: float) -> Verdict:
    """Chooses the cheapest setting that thinkcap can serve, within `tolerance` of the most accurate such setting."""
    served = sorted((score for score in scores if score.setting.budget is not None), key=lambda each: each.mean_tokens)
    if not (best := max(score.accuracy for score in served)):
        return Verdict(
            None,
            "No setting that thinkcap can serve got an answer right, so none is recommended. Grading may be at fault: "
            "read wrong.csv, and try another --grade.",
        )
    good = [score for score in served if score.accuracy >= best - tolerance - 1e-9]
    chosen, notes = good[0], [*_about_trials(scores, good)]
    worst_loss = max(score.lead_over(chosen)[1] for score in scores if score is not chosen)
    if worst_loss > tolerance:
        notes.append(
            f"The sample of {len(chosen.right)} is too small to tell: another setting may be up to "
            f"{worst_loss * 100:.0f} points more accurate. Add questions and run this again."
        )
    headline = f"The cheapest setting within {tolerance * 100:g} points of the best is {chosen.name}."
    return Verdict(chosen, headline, notes, settled=worst_loss <= tolerance)


def by_agreement(scores: Sequence[Score], tolerance: float) -> Verdict:
    """`scores` are in the ladder's order: no budget first, and each family from its strictest setting on."""
    prompts, certified, hopes = len(scores[0].right), [], []
    for family in _families(scores):
        differing = [score.right.count(False) for score in family]
        passed = count_certified(differing, prompts, tolerance)
        certified += family[:passed]
        for number in range(passed, len(family)):
            if needed := prompts_needed(differing[: number + 1], prompts, tolerance):
                hopes.append((needed - prompts, family[number]))
    least = min((score.mean_tokens for score in certified), default=inf)
    cheaper = (hope for hope in hopes if hope[1].mean_tokens < least)
    more, hoped = min(cheaper, key=lambda hope: (hope[0], _cost(hope[1])), default=(None, None))
    outlook = [f"If the rates so far hold, {more} more prompts would certify {hoped.name}."] if hoped else []
    promise = f"to change under {tolerance * 100:g}% of the model's own answers, with {CONFIDENCE:.0%} confidence"
    if not certified:
        outlook = outlook or ["At these rates more prompts would not help. Raise --tolerance, or check --grade."]
        return Verdict(None, f"On {prompts} prompts, no setting can be certified {promise}.", outlook, False, more)
    good, notes = _shortlist(certified, scores[0].mean_tokens)
    notes = [*_about_trials(scores, good), *notes, *outlook]
    return Verdict(good[0], f"This setting is certified {promise}: {good[0].name}.", notes, True, more, certified)


def _shortlist(certified: Sequence[Score], unlimited_tokens: float) -> tuple[list[Score], list[str]]:
    """Returns the fixed settings and one threshold, cheapest first, and a note on any looser threshold."""
    trials = [score for score in certified if score.setting.threshold]
    good, notes = [score for score in certified if not score.setting.threshold], []
    if trials:
        good.append(chosen := trials[choose_threshold([unlimited_tokens - score.mean_tokens for score in trials])])
        if chosen is not trials[-1] and chosen is min(good, key=_cost):
            notes.append(f"The loosest that is certified is {trials[-1].name}, but it saves little or no more.")
    return sorted(good, key=_cost), notes


def _families(scores: Sequence[Score]) -> list[list[Score]]:
    families = defaultdict(list)
    for score in scores:
        if (setting := score.setting).budget is not None:
            # Thinking off stands alone, since it is often better than a small budget.
            kind = bool(setting.threshold), bool(setting.margin), setting.budget == 0
            families[kind, setting.message, setting.style, setting.prefix].append(score)
    return [*families.values()]


def _cost(score: Score) -> tuple[float, bool]:
    """Of two that cost the same, a setting with no trials is the simpler."""
    return score.mean_tokens, bool(score.setting.threshold)


def _about_trials(scores: Sequence[Score], good: Sequence[Score]) -> Iterator[str]:
    """`good` are the settings within the tolerance, cheapest first."""
    if not any(score.setting.threshold for score in scores):
        return
    fixed = next((score for score in good if not score.setting.threshold), None)
    if fixed is good[0]:
        yield f"Trials are not needed here: {fixed.name} is as good, and costs no more."
    elif fixed:
        saved = 1 - good[0].mean_tokens / fixed.mean_tokens
        yield f"The cheapest setting that is as good without trials is {fixed.name}. Trials save {saved:.0%} on it."
