"""Loop rescue and the confidence exit."""

import random
from itertools import accumulate, permutations

import pytest

from thinkcap import BudgetError
from thinkcap.core import Machine
from thinkcap.core.directive import CONFIDENT
from thinkcap.core.policy import Policy
from thinkcap.formats.load import format_of

from support.machines import after, toy_machine
from support.script import run_on
from support.shared import real_tokenizer
from support.toy import WORDS, encode, prompt_ids, toy_tokenizer


def closed_after(text, **policy):
    """How many tokens of this thought come before a cut, or None if all do."""
    tokenizer, machine = toy_tokenizer("pre_opened"), toy_machine("pre_opened", None, **policy)
    state = machine.start(prompt_ids(tokenizer))
    for count, token in enumerate(encode(tokenizer, text), 1):
        state = machine.advance(state, token)
        if machine.is_cutting(state):
            assert machine.report(machine.replay(state, machine.forced_run(state))).closed_by in ("loop", None)
            return count
    return None


def words(seed, count):
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=count))


@pytest.mark.parametrize(
    ("cycle", "least"),
    [
        *((cycle, 200) for cycle in (" so", " so we", " so,", " so.\n", " so [we] add.\n", words(1, 30))),
        *((cycle, 1000) for cycle in (" so 35+94=129.", " so we\n")),
        *((cycle, 4000) for cycle in ("1370+12345=", "0", "?!", "\n", ". . .\n", "| so |\n")),
    ],
)
@pytest.mark.parametrize("lead", [0, 50, 95, 1000])
def test_a_short_cycle_is_closed_soon_and_one_of_numbers_or_filler_later(cycle, least, lead):
    assert least <= closed_after(run_on(lead) + cycle * 2 * (least + 150)) - lead <= least + 150


@pytest.mark.parametrize(("lead", "period"), [(0, 97), (333, 150), (0, 300), (333, 512), (5000, 1000), (14000, 2000)])
def test_a_paragraph_is_closed_after_three_laps_at_the_least(lead, period):
    closed_at = closed_after(words(2, lead) + words(1, period) * 12)
    assert 0 <= closed_at - lead - 3 * period <= 530 + closed_at // 8


@pytest.mark.parametrize("lead", range(0, 120, 7))
def test_a_cycle_with_a_refrain_is_a_loop_wherever_the_anchor_falls(lead):
    refrain = words(1, 40)
    assert closed_after(run_on(lead) + f"{refrain}{words(2, 9)}{refrain}{words(3, 20)}" * 20)


NOT_LOOPS = {
    "one digit": "0" * 3000,
    "a recurring decimal": "0." + "142857" * 500,
    "a matrix of zeros": "    [0, 0, 0, 0, 0, 0, 0, 0],\n" * 100,
    "zero bytes": "0x00, " * 600,
    "a table of equal numbers": "|     0 |     0 |\n" * 200,
    "a table whose rows differ in one cell": "".join(f"| {n:04} |{words(1, 30)} | none |\n" for n in range(100)),
    "a numbered list of one sentence": "".join(f"{n}.{words(1, 30)}\n" for n in range(100)),
    "the same words in every order": "".join(f"{words(1, 40)} {' '.join(each)}\n" for each in permutations(WORDS[:5])),
    "code that is quoted twice": (words(1, 300) + "\n") * 2 + words(2, 600),
    "a division with one line for each zero": " then add 0 + 1 = 1, and again\n" * 40 + words(2, 300),
    "a rule": "-" * 120,
}


@pytest.mark.parametrize("text", NOT_LOOPS.values(), ids=NOT_LOOPS)
def test_not_a_loop(text):
    assert closed_after(text) is None


def grid(cell, between, row="{}\n"):
    return row.format(between.join([cell] * 19)) * 19


FILLER = {
    "a Go board": grid(".", " "),
    "a board of lines": grid("┼", "─"),
    "a board of emoji": grid("⬜", ""),
    "a board of letters": grid("O", ""),
    "a board in Chinese": grid("空", " "),
    "a board of words": grid("water", ", "),
    "a board with borders": grid(" ", " | ", "| {} |\n" + "+---" * 19 + "+\n"),
    "a Markdown table": grid("not set", " | ", "| {} |\n"),
    "a LaTeX matrix": grid("\\cdot", " & ", "{} \\\\ \\hline\n"),
    "an HTML table": grid("<td></td>", "", "<tr>{}</tr>\n"),
    "JSON on one line": grid('"free"', ", ", "[{}], "),
    "a flat list": "None, " * 400,
    "a ruler": "|....:...." * 200,
    "base64 of zeros": "A" * 4000,
    "padding": "&nbsp;" * 400,
}


@pytest.mark.parametrize("text", FILLER.values(), ids=FILLER)
def test_filler_is_closed_only_if_it_does_not_end(text):
    machine = Machine(format_of(real_tokenizer("qwen3"), frozenset(), None, None).table, Policy())
    opened = machine.start(machine.vocabulary.encode((machine.markers.headers[0] + machine.markers.start).encode()))
    once, endless = (machine.vocabulary.encode(f"It is\n{text * times}".encode()) for times in (1, 60))
    assert all(state.cause != "loop" for state in accumulate(once, machine.advance, initial=opened))
    assert any(state.cause == "loop" for state in accumulate(endless[:5000], machine.advance, initial=opened))


def test_an_answer_may_repeat_itself():
    transcript = after(" so\n</think>\n\n" + " so we" * 400, budget=None)
    assert transcript.response().report.closed_by == "model"
    assert transcript.response().content.count("so we") == 400


def test_a_loop_gets_the_message_and_a_confident_model_does_not():
    looping = after(" so" * closed_after(" so" * 999), budget=None, message="and then")
    assert toy_tokenizer("pre_opened").decode(looping.machine.forced_run(looping.state)) == "\nand then\n</think>\n\n"
    sure = after(" so we.", budget=None, message="and then", confidence_margin=1)
    run = sure.machine.forced_run(sure.machine.apply_hint(sure.state, CONFIDENT))
    assert toy_tokenizer("pre_opened").decode(run) == "\n</think>\n\n"


@pytest.mark.parametrize("margin", [-1, True, "1", float("nan"), float("inf")])
def test_a_bad_margin_is_refused(margin):
    with pytest.raises(BudgetError, match="confidence_margin"):
        Policy(confidence_margin=margin)
