"""Each setting's figures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import NormalDist, fmean

from thinkcap.core import OWN_ENDINGS
from thinkcap.tuning.grading import Grader, is_right
from thinkcap.tuning.questions import Question
from thinkcap.tuning.results import Outcome
from thinkcap.tuning.settings import Setting

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Score:
    name: str
    setting: Setting
    right: Sequence[bool]  # It has an entry for each question.
    empty_answers: int
    stray_markers: int
    mean_tokens: float
    mean_reasoning_tokens: float
    mean_trial_tokens: float = 0
    has_gold: bool = True  # If not, a right answer is one that the model also gives with no budget.
    answers: Sequence[tuple[Question, Outcome]] = ()
    in_form: int | None = None  # How many answers have the form that was asked for, if one was.

    @classmethod
    def of(cls, name: str, questions: Sequence[Question], outcomes: Sequence[Outcome], grade: Grader) -> "Score":
        answers = [outcome.content.strip() for outcome in outcomes]
        return cls(
            name,
            outcomes[0].setting,
            right=[
                bool(given) and is_right(given, each, grade) for given, each in zip(answers, questions, strict=True)
            ],
            empty_answers=answers.count("") - sum(outcome.broken_call for outcome in outcomes),
            stray_markers=sum(outcome.stray_marker for outcome in outcomes),
            mean_tokens=fmean(outcome.tokens for outcome in outcomes),
            mean_reasoning_tokens=fmean(outcome.reasoning_tokens for outcome in outcomes),
            mean_trial_tokens=fmean(outcome.trial_tokens for outcome in outcomes),
            answers=[*zip(questions, outcomes, strict=True)],
        )

    def held_to(self, form: re.Pattern[str]) -> "Score":
        """An answer of another form is then wrong, whatever its result."""
        fits = [bool(form.fullmatch(outcome.content.strip())) for _, outcome in self.answers]
        return replace(self, right=[*map(all, zip(self.right, fits, strict=True))], in_form=sum(fits))

    def mean_answer_tokens(self, after_cut: bool) -> float | None:
        """After thoughts that were cut, or after those that the model finished. The close counts as answer."""
        lengths = [
            outcome.tokens - outcome.trial_tokens - outcome.reasoning_tokens
            for _, outcome in self.answers
            if outcome.reasoning_tokens and outcome.closed_by and (outcome.closed_by not in OWN_ENDINGS) == after_cut
        ]
        return fmean(lengths) if lengths else None

    @property
    def accuracy(self) -> float:
        return fmean(self.right)

    @property
    def interval(self) -> tuple[float, float]:
        """This is Wilson's 95% interval of the accuracy."""
        count, right = len(self.right), sum(self.right)
        middle = (right + _Z**2 / 2) / (count + _Z**2)
        half = _Z * sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
        return max(middle - half, 0), min(middle + half, 1)

    def lead_over(self, other: "Score") -> tuple[float, float]:
        """The 95% interval of the difference in accuracy on the same questions, by Agresti and Min."""
        pairs = list(zip(self.right, other.right, strict=True))
        wins, losses, count = pairs.count((True, False)) + 0.5, pairs.count((False, True)) + 0.5, len(pairs) + 2
        half = _Z * sqrt(wins + losses - (wins - losses) ** 2 / count) / count
        return max((wins - losses) / count - half, -1), min((wins - losses) / count + half, 1)
