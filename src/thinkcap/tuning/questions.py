"""The user's questions and their answers."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from thinkcap.session.request import Json
from thinkcap.tuning.chat_rows import answer_in, messages_in, schema_in, tools_in
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.rows import Row, column_key, read_rows

_QUESTION_NAMES = ("question", "questions", "problem", "prompt", "query", "input", "instruction", "q", "messages")
_ANSWER_NAMES = (
    *("answer", "answers", "finalanswer", "correctanswer", "expectedanswer", "answerkey", "expected", "expectedoutput"),
    *("target", "gold", "groundtruth", "reference", "label", "solution", "output", "response", "a", "ideal"),
)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})|[-+]?0,\d+|[-+]?\d{1,3}(\.\d{3})+,\d+")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Question:
    prompt: str | list[Json]  # The user's words, or a conversation.
    answer: str  # A JSON object or array is written out. It is empty if the file has only prompts.
    line: int
    schema: Json | None = None
    tools: list[Json] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        """Whether the answer is free text."""
        return not self.schema and not self.tools

    @cached_property
    def key(self) -> str:
        """Results are filed under this, so questions can be added, reordered and given better answers."""
        if isinstance(self.prompt, str) and self.is_plain:
            asked = self.prompt
        else:
            asked = json.dumps([self.prompt, self.schema, self.tools], ensure_ascii=False)
        return hashlib.sha256(asked.encode()).hexdigest()[:16]

    def messages(self, system: str | None = None) -> list[Json]:
        """`system` serves a question that has no system message of its own."""
        own = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        if system and own[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *own]
        return own


def read_questions(path: Path, question_column: str | None = None, answer_column: str | None = None) -> list[Question]:
    asking = [column_key(question_column)] if question_column else _QUESTION_NAMES
    answering = [column_key(answer_column)] if answer_column else _ANSWER_NAMES

    def names_both(names: list[str]) -> bool:
        return bool(_first(asking, names) and _first(answering, names))

    def names_prompts(names: list[str]) -> bool:
        return bool(_first(asking, names)) and not answer_column

    questions = []
    for row in read_rows(path, (names_both, names_prompts)):
        try:
            questions.append(_question(row, asking, answering))
        except ValueError as error:
            raise TuneError(f"{path}, line {row.line}: {error}") from None
        if not questions[-1].answer and (answer_column or questions[0].answer):
            raise TuneError(f"{path}, line {row.line}: {_lacking(row, 'answer')}")
        if questions[-1].answer and not questions[0].answer:
            raise TuneError(f"{path}, line {questions[0].line}: there is no answer; give every row one, or none")
    if not questions:
        raise TuneError(f"{path} holds no questions")
    return questions


def _first(wanted: Sequence[str], names: Iterable[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def _question(row: Row, asking: Sequence[str], answering: Sequence[str]) -> Question:
    schema, tools, column = schema_in(row), tools_in(row), _first(asking, row.cells)
    if column is None:
        raise ValueError(_lacking(row, "question"))
    if schema and tools:
        raise ValueError("a schema for the answer would rule out every call; give a row a schema or tools")
    prompt: str | list[Json] = messages_in(row, column) or _text(row.cells[column], "question")
    # A conversation that was saved for training ends with its answer.
    reply = prompt.pop() if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else None
    answer, answer_column = "", _first(answering, row.cells)
    if answer_column or reply:
        expected = row.cells[answer_column] if answer_column else answer_in(reply or {})
        answer = _expected(expected, row.decimal_comma, is_structured=bool(schema or tools))
    if isinstance(prompt, str) and isinstance(choices := row.cells.get("choices", row.cells.get("options")), list):
        prompt, answer = _with_choices(prompt, answer, [str(choice).strip() for choice in choices])
    question = Question(prompt, answer, row.line, schema, tools)
    _ = question.key  # It raises if JSON has spelled half a character, which no model can be sent.
    return question


def _lacking(row: Row, role: str) -> str:
    return (
        f"there is no {role}, only {', '.join(row.cells) or 'nothing'}; add it, or name its column with --{role}-column"
    )


def _text(value: Any, role: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict | list):
        other = "a list of messages" if role == "question" else "a JSON object"
        raise ValueError(f"the {role} must be text, a number or {other}")
    text = "" if value is None else str(value).strip()
    if not text:
        raise ValueError(f"the {role} is empty")
    return text


def _expected(value: Any, decimal_comma: bool, is_structured: bool) -> str:
    # With no schema or tools, a list of texts could as well be answers of which any will do.
    is_array = isinstance(value, list) and (is_structured or any(isinstance(item, dict) for item in value))
    if is_array or isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    answer = _text(value, "answer")
    if final := re.search(r"(?:^|\s)####(?!.*####)\s*(.+)\Z", answer):
        answer = final[1]  # GSM8K's form: the working, and then the result.
    elif decimal_comma and _EITHER_WAY.fullmatch(answer):
        raise ValueError(f"{answer} could be thousands or a fraction; drop the mark, or add a fourth decimal")
    if decimal_comma and _DECIMAL_COMMA.fullmatch(answer):
        return answer.replace(".", "").replace(",", ".")
    return answer


def _with_choices(text: str, answer: str, choices: list[str]) -> tuple[str, str]:
    letters = ascii_uppercase[: len(choices)]
    by_index = letters[int(answer)] if answer.isdecimal() and int(answer) < len(letters) else None
    by_text = letters[choices.index(answer)] if answer in choices[: len(letters)] else None
    if by_index and by_text and by_index != by_text:
        raise ValueError(f"the answer {answer} could be choice {by_index} by position or {by_text}; give the letter")
    listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=False))
    return f"{text}\n\n{listed}", answer if answer in [*letters] else by_text or by_index or answer
