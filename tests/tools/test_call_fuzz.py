"""Calls with slips in them, and text that looks like calls, in every format."""

import random
from itertools import count, pairwise
from unittest.mock import patch

import pytest
import regex

from thinkcap.tools.format import FunctionCall
from thinkcap.tools.samples import tools_for
from thinkcap.tools.scanner import Scanner

from support.calls import STEERED, TOY_LAYOUTS, family, read

CALLS = [
    FunctionCall("weather", {"city": "Paris", "days": 2, "hours": [1, {"at": "noon"}]}),
    FunctionCall("clock", {}),
    FunctionCall("unoffered", {"city": "a\nb"}),
]
PROSE = [*"\n\n\n  \t\r\"'\\{}[](),:=<>`é😀", "```", "```json\n", "So it is.", "<b>", " <a@example.com>", "null", "\\u"]
ANSWERS = 60
STEPS_PER_CHARACTER = 100


def read_in_few_steps(form, parts, cut_short):
    """Counts the reader's looks at the text, so that a loop that takes nothing fails where it would hang."""
    steps, text = count(), "".join(parts)

    def counted(method):
        def step(*arguments):
            assert next(steps) < STEPS_PER_CHARACTER * (len(text) + 1), f"the reader is stuck in {text!r}"
            return method(*arguments)

        return step

    with patch.multiple(Scanner, peek=counted(Scanner.peek), at_end=counted(Scanner.at_end)):
        return read(form, parts, tools_for(CALLS[:2]), cut_short)


def slipped(calls, chance):
    """A call with parts dropped, repeated, replaced or added, or only its start or its end. Some follow prose."""
    parts = chance.choice(calls)
    for _ in range(chance.randint(0, 3)):
        start = chance.randint(0, len(parts))
        end = start + chance.randint(1, 6)
        before, span, after = parts[:start], parts[start:end], parts[end:]
        other = chance.choices(chance.choice([*calls, PROSE, PROSE, PROSE]), k=chance.randint(1, 2))
        middles = [[], span * 2, other, other + span]
        parts = chance.choice([*(before + middle + after for middle in middles), before + other, span + after])
    prose = "".join(chance.choices(PROSE, k=chance.randint(0, 2)))
    return chance.choice(["", prose, f"{prose}\n"]) + "".join(parts)


@pytest.mark.parametrize("name", TOY_LAYOUTS + STEERED)
def test_any_answer_is_read_to_its_end_and_alike_however_it_is_split(name):
    (form, write), chance = family(name), random.Random(name)
    texts = [write(CALLS[:2]), *(write([call]) for call in CALLS), *(each + write(CALLS[:1]) for each in form.openers)]
    calls = [regex.findall(r"<[^<>\s]+>|\w+|\W", text) for text in texts]
    for _ in range(ANSWERS):
        text, cut_short = "".join(slipped(calls, chance) for _ in range(chance.randint(1, 2))), chance.random() < 0.2
        edges = [0, *sorted(chance.choices(range(len(text) + 1), k=chance.choice([3, len(text)]))), None]
        whole = read_in_few_steps(form, [text], cut_short)
        assert read_in_few_steps(form, [text[start:end] for start, end in pairwise(edges)], cut_short) == whole, text
        if not (whole.calls or whole.broken or cut_short or form.text_header.search(text)):
            assert whole.text == text


def test_a_loop_ends_with_the_first_round_that_takes_nothing():
    scanner = Scanner("ab", ended=True)
    assert [scanner.skip(1) for _, _ in zip(range(9), scanner.rounds(), strict=False)] == ["a", "b", ""]
    with pytest.raises(StopIteration) as stop:
        next(scanner.take(regex.compile("c?")))
    assert stop.value.value is None
