"""The questions that a setting got wrong, for a person to read."""

import json
from collections.abc import Iterator
from typing import Any

from thinkcap.tuning.scores import Score

COLUMNS = ("line", "question", "expected", "answer", "closed_by", "reasoning_tokens", "right_with_no_budget")
_SHOWN = 5


def wrong_rows(score: Score, unlimited: Score) -> list[dict[str, Any]]:
    rows = []
    for (question, outcome), right, otherwise in zip(score.answers, score.right, unlimited.right, strict=True):
        if not right:
            prompt = question.prompt
            asked = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
            given = outcome.content, outcome.closed_by or "", outcome.reasoning_tokens
            cells = question.line, asked, question.answer, *given, "yes" if otherwise else "no"
            rows.append(dict(zip(COLUMNS, cells, strict=True)))
    return rows


def first_few(rows: list[dict[str, Any]]) -> Iterator[str]:
    """An answer is shown by its end, where its result is."""
    for row in rows[:_SHOWN]:
        expected, answer = (text if len(text) < 60 else f"...{text[-56:]}" for text in (row["expected"], row["answer"]))
        yield f"    line {row['line']}: expected {expected!r}, got {answer!r}"
