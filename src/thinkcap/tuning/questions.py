"""The user's questions and their answers."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from thinkcap.chat.request import Json
from thinkcap.tuning.answers import as_number, bare, boxes, with_decimal_point
from thinkcap.tuning.cells import Cells, as_text, structure_in
from thinkcap.tuning.chat_rows import CONVERSATION_NAMES, answer_in, messages_in, take_schema, take_tools, with_system
from thinkcap.tuning.choices import Choices, letters_meant, take_choices
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.rows import LARGEST_FILE, Row, column_key, is_blank, read_rows, read_text, unnested

_QUESTION_NAMES = (
    *("question", "questions", "problem", "prompt", "query", "input", "q", *CONVERSATION_NAMES),
    *("questionstem", "questiontext", "ctx", "goal", "sentence", "instruction"),
)
_ANSWER_NAMES = (
    *("answer", "answers", "finalanswer", "correctanswer", "expectedanswer", "answerkey", "expected", "expectedoutput"),
    *("target", "gold", "groundtruth", "reference", "label", "solution", "output", "response", "a", "ideal"),
    *("correct", "correctoption", "completion"),
)
_SYSTEM_NAMES = ("system", "systemprompt", "systemmessage")
_INSTRUCTION_NAMES = ("instruction", "instructions")
_CONTEXT_NAMES = ("context", "contexts", "passage", "paragraph", "article", "story", "document", "background", "body")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Question:
    prompt: str | list[Json]  # The user's words, or a conversation.
    answer: str  # A JSON object or array is written out. It is empty if the file has only prompts.
    line: int | str
    schema: Json | None = None
    tools: list[Json] = field(default_factory=list)
    also_right: Sequence[str] = ()
    choices: Sequence[str] = ()  # These are the choices' texts, if the answer is the letter of one.
    is_joined: bool = field(default=False, compare=False)  # Its prompt was made of several cells.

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
        return with_system(self.prompt, system)


def read_questions(
    path: Path,
    question_column: str | None = None,
    answer_column: str | None = None,
    encoding: str | None = None,
    tell: Callable[[str], object] = lambda _: None,
    schema: Json | None = None,
) -> list[Question]:
    """`tell` is given what the user should know of how the file was read. `schema` serves rows that have none."""
    asking = [column_key(question_column)] if question_column else _QUESTION_NAMES
    answering = [column_key(answer_column)] if answer_column else _ANSWER_NAMES
    tell = cache(tell)  # Many rows give the same note.
    questions: list[Question] = []
    readings, left_out, size = [], dict[str, None](), 0
    rows = read_rows(path, read_text(path, encoding, tell), asking, answering, tell)
    for row in (inner for outer in rows for inner in unnested(outer, asking, answering)):
        try:
            question, choices = _question(row, cells := Cells(row), asking, answering, tell, schema)
            if not question.answer and (answer_column or (questions and questions[0].answer)):
                raise ValueError(_lacking(row, "answer"))
        except ValueError as error:
            raise TuneError(f"{path}, line {row.line}: {error}") from None
        questions.append(question)
        if question.answer and not questions[0].answer:
            raise TuneError(f"{path}, line {questions[0].line}: there is no answer; give every row one, or none")
        readings.append(choices.readings(question.answer))
        left_out |= dict.fromkeys(cells.named([key]) for key in cells.unused())
        # Nested rows repeat the cells around them, so they can far outgrow their file.
        size += len(str(question)) + 8 * len(row.cells) if isinstance(row.line, str) else 0
        if size > 2 * LARGEST_FILE:
            raise TuneError(f"{path}: its nested rows come to over {LARGEST_FILE >> 19} MiB; keep a sample of it")
    if not questions:
        raise TuneError(f"{path} holds no questions")
    if left_out:
        tell(f"These columns of {path} are left out: {', '.join(left_out)}.")
    if any("," in each.answer and _respelled(each.answer) != each.answer for each in questions):
        # Where other answers have decimal commas, 1,250 may be a fraction too.
        questions = [
            replace(each, also_right=[each.answer.replace(",", ".")]) if _EITHER_WAY.fullmatch(each.answer) else each
            for each in questions
        ]
    return [_lettered(path, *each) for each in zip(questions, letters_meant(readings), strict=True)]


def _question(
    row: Row,
    cells: Cells,
    asking: Sequence[str],
    answering: Sequence[str],
    tell: Callable[[str], object],
    files_schema: Json | None,
) -> tuple[Question, Choices]:
    schema, tools = take_schema(cells) or files_schema, take_tools(cells)
    if schema and tools:
        raise ValueError("a schema for the answer would rule out every call; give a row a schema or tools")
    # Alpaca leaves the input empty where the instruction is the whole question.
    column = next((key for key in asking if key in cells and (key != "input" or cells.find([key]))), None)
    if column is None:
        raise ValueError("the question is empty" if any(key in cells for key in asking) else _lacking(row, "question"))
    asked = cells.pop(column)
    if isinstance(asked, dict) and asked.keys() == {"stem", "choices"}:  # The form of ARC and OpenBookQA.
        cells["choices"] = asked["choices"]
        asked = asked["stem"]
    messages = messages_in(asked, column)
    # Column A holds the answer only if it is no choice, and if it has not been named as the answer.
    answer_column = next((key for key in answering if key in cells and (key != "a" or len(answering) == 1)), None)
    expected = cells.pop(answer_column) if answer_column else None
    choices = Choices() if messages else take_choices(cells, tell)
    if not answer_column and "a" in answering and "a" in cells:
        answer_column, expected = "a", cells.pop("a")
    # A conversation that was saved for training ends with its answer.
    reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    answers = [""]
    if answer_column or reply:
        given = _alternatives(expected, answer_column) if answer_column else [answer_in(reply or {})]
        answers = [
            _expected(each, row.decimal_comma and not choices.listed, bool(schema or tools), tell) for each in given
        ]
    prompt = messages or _whole_question(_text(asked, "question"), column, cells, choices)
    is_joined = not messages and prompt != _text(asked, "question")
    if (system := cells.find(_SYSTEM_NAMES)) and with_system(prompt, "?") != prompt:
        prompt = with_system(prompt, as_text(cells.pop(system)))
    question = Question(prompt, answers[0], row.line, schema, tools, answers[1:], choices.texts, is_joined)
    _ = question.key  # It raises if JSON has spelled half a character, which no model can be sent.
    return question, choices


def _whole_question(text: str, column: str, cells: Cells, choices: Choices) -> str:
    """Joins the instruction, the context, the question, its input and its choices, each as a paragraph."""

    def take(keys: Sequence[str]) -> list[str]:
        return [as_text(cells.pop(key)) for key in keys if cells.find([key])]

    instructions, context = take(_INSTRUCTION_NAMES), take(_CONTEXT_NAMES)
    parts = [text, *instructions, *context] if column in _INSTRUCTION_NAMES else [*instructions, *context, text]
    return "\n\n".join(filter(None, dict.fromkeys([*parts, *take(["input"]), choices.listed])))


def _lettered(path: Path, question: Question, letters: list[str]) -> Question:
    if len(letters) > 1:
        raise TuneError(
            f"{path}, line {question.line}: the answer {question.answer} could be choice {letters[0]} by position "
            f"or {letters[1]}; give the letter"
        )
    return replace(question, answer=letters[0]) if letters else replace(question, choices=())


def _lacking(row: Row, role: str) -> str:
    names = Cells(row).named(row.cells) or "nothing"
    return f"there is no {role}, only {names}; add it, or name its column with --{role}-column"


def _text(value: Any, role: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict | list):
        other = "a list of messages" if role == "question" else "a JSON object"
        raise ValueError(f"the {role} must be text, a number or {other}")
    if is_blank(value):
        raise ValueError(f"the {role} is empty")
    return as_text(value)


def _alternatives(cell: Any, column: str) -> list[Any]:
    """A column of `answers` lists several of which any is right, plainly or in one of SQuAD's two forms."""
    listed = structure_in(cell) if column == "answers" else None
    if isinstance(listed, dict):
        listed = listed.get("text")
    if not isinstance(listed, list):
        return [cell]
    texts = [each.get("text") if isinstance(each, dict) else each for each in listed]
    return (texts or [""]) if all(isinstance(text, str) for text in texts) else [cell]


def _expected(value: Any, decimal_comma: bool, is_structured: bool, tell: Callable[[str], object]) -> str:
    # With no schema or tools, a list of texts could as well be answers of which any will do.
    is_array = isinstance(value, list) and (is_structured or any(isinstance(item, dict) for item in value))
    if is_array or isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    answer = _text(value, "answer")
    if is_structured:
        return answer
    if final := re.search(r"(?:^|\s)####(?!.*####)\s*(.+)\Z", answer):
        answer = final[1]  # GSM8K's form: the working, and then the result.
    elif decimal_comma and _EITHER_WAY.fullmatch(answer):
        raise ValueError(f"{answer} could be thousands or a fraction; drop the mark, or add a fourth decimal")
    # MATH's form. A solution may box one value twice.
    results = [*{as_number(box) or bare(box): box.strip() for box in boxes(answer) if box}.values()] or [answer]
    if len(results) > 1:
        tell("Where a solution boxes several different results, all of them are expected.")
        return rf"\{{{', '.join(results)}\}}"
    answer = results[0]
    return _respelled(answer) if decimal_comma else answer


def _respelled(answer: str) -> str:
    return answer if as_number(answer) is None else with_decimal_point(answer)
