"""Whether a model's answer is the expected one."""

import importlib
import re
import runpy
import sys
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from math import isclose

from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.questions import Question

Grader = Callable[[str, str], bool]  # Given the model's answer and the expected one.

_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,2}\b|/[1-9]\d*)?"
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_ANNOUNCED = re.compile(r"(?:####|\banswer[\s*]*(?:is\b|:)|答案[是为:])[\s*:]*(.+)", re.IGNORECASE)
_LETTER = re.compile(r"(?<![\w'])(?!I [a-z]|I'|A (?!is\b)[a-z])[A-J](?![\w'])")


def by_number(given: str, expected: str) -> bool:
    """The boxed or announced number, or else the last one."""
    for part in _conclusions(given):
        if numbers := _numbers(part.rpartition("=")[2] if part is not given else part):
            return isclose(numbers[-1 if part is given else 0], _numbers(expected)[0], rel_tol=1e-9)
    return False


def by_choice(given: str, expected: str) -> bool:
    """The boxed or announced letter, or else the one that opens the answer, or else the last."""
    for part in _conclusions(given):
        bare = _plain(part).upper()
        if letters := [bare] if len(bare) == 1 else _LETTER.findall(part):
            opens = part is not given or re.match(r"\W*[A-J][.):]", part)
            return letters[0 if opens else -1] == _plain(expected).upper()
    return False


def by_text(given: str, expected: str) -> bool:
    """The whole answer, or its boxed or announced part, apart from case, spacing and the marks around it."""
    return _plain(expected) in map(_plain, _conclusions(given))


def _is_number(expected: str) -> bool:
    return bool(re.fullmatch(rf"{_NUMBER}\s*%?", _numerals(expected).strip().lstrip("+")))


def _is_choice(expected: str) -> bool:
    return bool(re.fullmatch("[a-j]", _plain(expected)))


_BUILT_IN: dict[str, tuple[Grader, Callable[[str], bool]]] = {
    "number": (by_number, _is_number),
    "choice": (by_choice, _is_choice),
    "text": (by_text, bool),
}


def choose_grader(name: str, questions: Sequence[Question]) -> Grader:
    """`auto` grades each question by the form of its answer."""
    if name == "auto":
        return lambda given, wanted: next(grade for grade, fits in _BUILT_IN.values() if fits(wanted))(given, wanted)
    if name not in _BUILT_IN:
        return _users_own(name)
    grader, fits = _BUILT_IN[name]
    if misfit := next((question for question in questions if not fits(question.answer)), None):
        raise TuneError(f"line {misfit.line}: the answer {misfit.answer[:60]!r} is not a {name}; use another --grade")
    return grader


def _users_own(name: str) -> Grader:
    source, _, function_name = name.rpartition(":")
    if not source:
        raise TuneError(f"--grade takes auto, number, choice, text or FILE.py:FUNCTION; got {name!r}")
    try:
        sys.path.append("")
        members = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:  # It is the user's program, and can raise anything.
        raise TuneError(f"cannot load the grader {source}: {error!r}") from None
    if not callable(function := members.get(function_name)):
        raise TuneError(f"{source} has no function {function_name}(answer, expected)")

    def grade(given: str, expected: str) -> bool:
        try:
            return bool(function(given, expected))
        except Exception as error:
            raise TuneError(f"the grader raised {error!r} where {expected[:60]!r} was expected") from None

    return grade


def _conclusions(given: str) -> list[str]:
    """Where to look for the result, in order."""
    return [*_BOXED.findall(given)[-1:], *_ANNOUNCED.findall(given)[-1:], given]


def _numerals(text: str) -> str:
    """With the ways of typesetting a number undone."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/").replace("{,}", ",")
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    return re.sub(r"\\[!,]|\\?[$€£¥]", "", text)


def _numbers(text: str) -> list[Fraction]:
    numbers = []
    for spelled in re.findall(_NUMBER, _numerals(text)):
        top, _, bottom = spelled.replace(",", "").partition("/")
        with suppress(ValueError, OverflowError):  # A run of digits too long to be anyone's answer.
            number = Fraction(top) / int(bottom or 1)
            float(number)
            numbers.append(number)
    return numbers


def _plain(text: str) -> str:
    text = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", unicodedata.normalize("NFKC", text))
    words = " ".join(text.casefold().split())
    return words.strip(" .。!*_`\"'“”()$") or words
