"""Scores with no gold answers: an answer counts if it is the one that the model gives when it may finish."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from thinkcap.tuning.answers import as_number, boxed, conclusions, final_formula, final_json
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.grading import Grader
from thinkcap.tuning.questions import Question
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import RESERVE, UNLIMITED
from thinkcap.tuning.sweep import Sweep


def agreement_scores(sweep: Sweep, questions: Sequence[Question], grade: Grader, whole: bool) -> list[Score]:
    """`whole` gives the grader all of the model's own answer as the expected one, and not only its result."""

    def is_same(given: str, own: str) -> bool:
        return given == own or grade(given, own if whole else result_of(own))

    different = {question.key: question for question in questions}.values()  # A repeated prompt is no new evidence.
    answered = [replace(question, answer=own) for question in different if (own := _own_answer(sweep, question))]
    if not answered:
        raise TuneError("the model gave no answer to compare with; raise --max-tokens")
    scores = (Score.of(each.name, answered, sweep.outcomes(answered, each), is_same) for each in sweep.settings)
    return [replace(score, has_gold=False) for score in scores]


def _own_answer(sweep: Sweep, question: Question) -> str:
    """Where the model ran out of tokens or gave no answer, the nearest thing is its answer after the latest cut."""
    unlimited, reserve = (sweep.results.outcomes[question.key, each].content.strip() for each in (UNLIMITED, RESERVE))
    return unlimited if unlimited and sweep.results.thoughts[question.key].end == "stop" else reserve


def result_of(answer: str) -> str:
    """What a grader would be given as the expected answer, had the user written this one down."""
    value = final_json(answer)
    if value is not None and answer.startswith(("{", "[", "```")):
        return json.dumps(value, ensure_ascii=False)
    number = as_number(final_formula(answer) or "")
    if box := boxed(answer):
        return box if number is None else str(number)
    part = conclusions(answer)[0]
    if letter := re.match(r"\W*([A-Z])(?:[.):*]|\s*$)", part):
        return letter[1]
    return part if number is None else str(number)
