"""The user's questions and their answers."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.rows import Row, column_key, read_rows

_QUESTION_NAMES = ("question", "questions", "problem", "prompt", "query", "input", "instruction", "q")
_ANSWER_NAMES = (
    *("answer", "answers", "finalanswer", "correctanswer", "expectedanswer", "answerkey", "expected", "expectedoutput"),
    *("target", "gold", "groundtruth", "reference", "label", "solution", "output", "response", "a"),
)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})|[-+]?0,\d+|[-+]?\d{1,3}(\.\d{3})+,\d+")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    line: int

    @property
    def key(self) -> str:
        """Results are filed under this, so questions can be added, reordered and given better answers."""
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]


def read_questions(path: Path, question_column: str | None = None, answer_column: str | None = None) -> list[Question]:
    asking = [column_key(question_column)] if question_column else _QUESTION_NAMES
    answering = [column_key(answer_column)] if answer_column else _ANSWER_NAMES

    def is_header(names: list[str]) -> bool:
        return bool(_first(asking, names) and _first(answering, names))

    questions = []
    for row in read_rows(path, is_header):
        try:
            questions.append(_question(row, asking, answering))
        except ValueError as error:
            raise TuneError(f"{path}, line {row.line}: {error}") from None
    if not questions:
        raise TuneError(f"{path} holds no questions")
    return questions


def _first(wanted: Sequence[str], names: Iterable[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def _question(row: Row, asking: Sequence[str], answering: Sequence[str]) -> Question:
    text, answer = _cell(row, "question", asking), _cell(row, "answer", answering)
    if final := re.search(r"(?:^|\s)####(?!.*####)\s*(.+)\Z", answer):
        answer = final[1]  # GSM8K's form: the working, and then the result.
    elif row.decimal_comma and _EITHER_WAY.fullmatch(answer):
        raise ValueError(f"{answer} could be thousands or a fraction; drop the mark, or add a fourth decimal")
    if _DECIMAL_COMMA.fullmatch(answer) and row.decimal_comma:
        answer = answer.replace(".", "").replace(",", ".")
    if isinstance(choices := row.cells.get("choices", row.cells.get("options")), list):
        text, answer = _with_choices(text, answer, [str(choice).strip() for choice in choices])
    text.encode()  # JSON can spell half a character, which no model can be sent.
    return Question(text, answer, row.line)


def _cell(row: Row, role: str, wanted: Sequence[str]) -> str:
    name = _first(wanted, row.cells)
    if name is None:
        found = ", ".join(row.cells) or "nothing"
        raise ValueError(f"there is no {role}, only {found}; add it, or name its column with --{role}-column")
    value: Any = row.cells[name]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict | list):
        raise ValueError(f"the {role} must be text or a number")
    text = "" if value is None else str(value).strip()
    if not text:
        raise ValueError(f"the {role} is empty")
    return text


def _with_choices(text: str, answer: str, choices: list[str]) -> tuple[str, str]:
    letters = ascii_uppercase[: len(choices)]
    by_index = letters[int(answer)] if answer.isdecimal() and int(answer) < len(letters) else None
    by_text = letters[choices.index(answer)] if answer in choices[: len(letters)] else None
    if by_index and by_text and by_index != by_text:
        raise ValueError(f"the answer {answer} could be choice {by_index} by position or {by_text}; give the letter")
    listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=False))
    return f"{text}\n\n{listed}", answer if answer in [*letters] else by_text or by_index or answer
