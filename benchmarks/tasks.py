"""The questions of the live benchmarks, and how each kind is graded."""

import ast
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

from thinkcap.tuning.answers import conclusions
from thinkcap.tuning.grading import by_number
from thinkcap.tuning.questions import Question

# SmolLM3 skips its thought unless it is asked for one. This asks, and says nothing of how long it should be.
SYSTEM = "Think in a <think> section before you answer."
FEWEST_STEPS = 5


def rows(path: Path, first: int) -> list[tuple[int, dict]]:
    return [*enumerate(map(json.loads, path.read_text().splitlines()), 1)][first - 1 :]


def gsm8k(data: Path, first: int, count: int) -> list[Question]:
    """Problems of five steps or more, from line `first` on. Each line of a solution is one step."""
    return [
        Question(
            f"{row['question']}\n\nPut the result in \\boxed{{}}.",
            row["answer"].rpartition("#### ")[2],
            f"gsm8k {line}",
        )
        for line, row in rows(data / "gsm8k/test.jsonl", first)
        if row["answer"].count("\n") >= FEWEST_STEPS
    ][:count]


def cruxeval(data: Path, first: int, count: int) -> list[Question]:
    form = "End with the line: The answer is `VALUE`, where VALUE is a Python literal."
    return [
        Question(
            f"```python\n{row['code']}\n```\n\nWhat does `f({row['input']})` return? {form}",
            f"literal {row['output']}",
            f"cruxeval {line}",
        )
        for line, row in rows(data / "cruxeval/cruxeval.jsonl", first)[:count]
    ]


def functions() -> list[Question]:
    tasks = tomllib.loads(Path(__file__).with_name("functions.toml").read_text())
    return [
        Question(f"Write a Python function `{name}({task['takes']})`. {task['does']}", f"tests {task['tests']}", name)
        for name, task in tasks.items()
    ]


def for_choosing(data: Path) -> list[Question]:
    """The two kinds take turns, so that any part of the list has both."""
    sums, programs = gsm8k(data, 1101, 16), cruxeval(data, 201, 8)
    return [each for trio in zip(sums[::2], sums[1::2], programs, strict=True) for each in trio]


def held_out(data: Path) -> dict[str, list[Question]]:
    return {"gsm8k": gsm8k(data, 451, 48), "cruxeval": cruxeval(data, 101, 24)}


def grade(given: str, expected: str) -> bool:
    kind, _, wanted = expected.partition(" ")
    return {"literal": by_literal, "tests": by_tests}[kind](given, wanted) if wanted else by_number(given, expected)


def by_literal(given: str, expected: str) -> bool:
    """The boxed or announced result, or the last code in backticks, as a Python literal."""
    part = conclusions(given)[0]
    literal = (re.findall(r"`+(?:python\n)?([^`]+)`", part) or [part.strip("*. ")])[-1]
    try:
        return ast.literal_eval(literal.strip()) == ast.literal_eval(expected)
    except (SyntaxError, TypeError, ValueError):
        return False


def by_tests(given: str, tests: str) -> bool:
    """Runs the answer's last block of code that defines a function. It is not sandboxed."""
    blocks = [block for block in re.findall(r"```\w*\n(.*?)```", given, re.DOTALL) if "def " in block]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-I", "-c", "\n".join([*blocks[-1:], tests])]
        try:
            return not subprocess.run(command, cwd=folder, input="", capture_output=True, timeout=20).returncode
        except subprocess.TimeoutExpired:
            return False
