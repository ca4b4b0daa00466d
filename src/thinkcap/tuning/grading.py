"""Whether a model's answer is the expected one."""

import importlib
import json
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import cache
from math import isclose
from string import ascii_uppercase
from typing import Any

from thinkcap.tuning.answers import (
    as_number,
    bare,
    boxed,
    boxes,
    conclusions,
    final_formula,
    final_json,
    with_decimal_point,
)
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.questions import Question

Grader = Callable[[str, str], bool]  # It is given the model's answer and the expected one.

_LETTER = re.compile(r"(?<![\w'])(?!I [a-z]|I'|A (?!is\b)[a-z])[A-Z](?![\w'])")
# To math-verify, a date is a subtraction, a word is a product and a list has no order. So it judges only these.
_FORMULA = re.compile(
    r"""
      \\(?!text)[a-z{] | [\^√π] | \bsqrt\(                     # A LaTeX command, a set, a power or a root.
    | \b\d+[a-z]\b | \b[a-z][ ]?[-+*/=] | [-+*/][ ]?[a-z]\b  # A variable in a term or an equation.
    | [(\[]-?[\d.]+,[ ]?-?\d                                # A point or an interval.
    | \d[ ]?\\text                                          # A number with its unit.
    """,
    re.VERBOSE,
)
_PLAIN_ROOT = re.compile(r"(?:√|(?<!\\)sqrt)\(([^()]*)\)|√(\w+)")


def by_number(given: str, expected: str) -> bool:
    """Grades the boxed or announced number, or else the last one. A number inside an expression is no answer."""
    number, wanted = as_number(final_formula(given) or ""), as_number(expected)
    return number is not None and wanted is not None and isclose(number, wanted, rel_tol=1e-9)


@cache  # It is slow, and a search scores each answer several times.
def by_math(given: str, expected: str) -> bool:
    """Whether math-verify finds the two equal. It is shown whole formulas, since in prose it picks out digits."""
    from math_verify import LatexExtractionConfig, parse, verify

    def read(text: str) -> Any:
        return parse(text, [LatexExtractionConfig()])

    def read_formula(formula: str | None) -> Any:
        latex = _PLAIN_ROOT.sub(r"\\sqrt{\1\2}", formula or "").replace("π", r"\pi ").strip("$")
        return read(rf"\boxed{{{latex}}}") if latex else []

    wanted, box = read_formula(boxed(expected) or expected), boxed(given)
    if _is_number(expected) and "," in expected:  # To math-verify, 3,5 is a set.
        wanted += read_formula(with_decimal_point(expected))
    if box and expected.startswith(r"\{") and verify(wanted, read_formula(", ".join(boxes(given)))):
        return True  # Each member of a set may have a box of its own.
    if box or _is_number(expected):
        return bool(verify(wanted, read_formula(box or final_formula(given))))
    return bool(verify(wanted, read(given) or read_formula(final_formula(given) or given)))


def by_choice(given: str, expected: str, texts: Sequence[str] = ()) -> bool:
    """The boxed or announced letter or choice's text, or else the letter that opens the answer, or else the last."""
    wanted = _as_letter(expected)
    # A capital that is no choice is more likely a unit or a variable.
    offered = {*ascii_uppercase[: len(texts) or (10 if wanted <= "J" else 26)]}
    for part in conclusions(given):
        if (letter := _as_letter(part)) in offered:
            return letter == wanted
        letters = [each for each in _LETTER.findall(part) if each in offered]
        if letters and bare(part) not in map(bare, texts):  # "Vitamin A" need not be choice A.
            opens = part is not given or re.match(r"\W*[A-Z][.):]", part)
            return bool(letters[0 if opens else -1] == wanted)
        clause = bare(re.split(r"[,.;]\s|\n| \(| because ", part)[0])
        named = [at for at, text in enumerate(texts) if by_form(given, text)]
        named = named or [at for at, text in enumerate(texts) if bare(text) == clause]
        if named or len(bare(part)) == 1:
            return ascii_uppercase.index(wanted) in named
    return False


def by_json(given: str, expected: str) -> bool:
    """Compares the answer's last JSON value, apart from layout and the order of keys."""
    return _same_json(final_json(given), final_json(expected))


def by_text(given: str, expected: str) -> bool:
    """Compares the whole answer, or its boxed or announced part, apart from case, spacing and the marks around it."""
    return bare(expected) in map(bare, conclusions(given))


def by_form(given: str, expected: str) -> bool:
    """Uses the grader that suits the expected answer. math-verify judges what is a formula."""
    if _is_number(expected):
        formula = final_formula(given)
        if formula is None or as_number(formula) is not None:
            return by_number(given, expected)
        return by_text(formula, expected) or by_math(given, expected)
    if _as_letter(expected):
        return by_choice(given, expected)
    if by_text(given, expected):
        return True
    if _is_json(expected):
        return by_json(given, expected)
    return bool(_FORMULA.search(expected)) and by_math(given, expected)


def is_right(given: str, question: Question, grade: Grader) -> bool:
    if question.choices and grade in (by_form, by_choice):
        return by_choice(given, question.answer, question.choices)
    return any(grade(given, expected) for expected in (question.answer, *question.also_right))


def _same_json(left: Any, right: Any) -> bool:
    """Compares like ==, except that true does not equal 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same_json(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_same_json, left, right))
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def _is_number(expected: str) -> bool:
    """Only digits count, since an equation, or a number with a letter beside it, may be meant as it is."""
    return (
        not re.search(r"=|(?<![\\a-z])(?!e[-+]?\d)[a-z]", expected, re.IGNORECASE) and as_number(expected) is not None
    )


def _as_letter(text: str) -> str:
    found = re.fullmatch(r"(?:(?:option|choice)[ _(]+)?([a-z])", bare(text))
    return found[1].upper() if found else ""


def _is_json(expected: str) -> bool:
    try:
        return isinstance(json.loads(expected), dict | list)
    except (RecursionError, ValueError):
        return False


# Each grader, the expected answers that it can judge, and their name.
_BUILT_IN: dict[str, tuple[Grader, Callable[[str], object], str]] = {
    "number": (by_number, _is_number, "a number"),
    "math": (by_math, bool, "a formula"),
    "choice": (by_choice, _as_letter, "a choice"),
    "json": (by_json, _is_json, "a JSON object or array"),
    "text": (by_text, bool, "a text"),
}


def choose_grader(name: str, questions: Sequence[Question]) -> Grader:
    """`auto` grades each question by the form of its answer."""
    if name == "auto":
        return by_form
    if name not in _BUILT_IN:
        return _users_own(name)
    grader, fits, kind = _BUILT_IN[name]
    if misfit := next((question for question in questions if not fits(question.answer)), None):
        raise TuneError(f"line {misfit.line}: the answer {misfit.answer[:60]!r} is not {kind}; use another --grade")
    return grader


def _users_own(name: str) -> Grader:
    source, _, function_name = name.rpartition(":")
    if not source:
        raise TuneError(f"--grade takes auto, {', '.join(_BUILT_IN)} or FILE.py:FUNCTION; got {name!r}")
    try:
        sys.path.append("")
        members = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:  # It is the user's program, and can raise anything.
        raise TuneError(f"cannot load the grader {source}: {error!r}") from None
    if not callable(function := members.get(function_name)):
        raise TuneError(f"{source} has no function {function_name}(answer, expected)")

    @cache
    def grade(given: str, expected: str) -> bool:
        try:
            return bool(function(given, expected))
        except Exception as error:
            raise TuneError(f"the grader raised {error!r} where {expected[:60]!r} was expected") from None

    return grade
