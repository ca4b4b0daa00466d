"""Loop rescue and the confidence exit."""

import random
from itertools import permutations

import pytest

from thinkcap import BudgetError
from thinkcap.core.directive import CONFIDENT
from thinkcap.core.policy import Policy

from support.machines import after, toy_machine
from support.script import run_on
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
        *((cycle, 200) for cycle in (" so", " so we", "?!", "\n", "兔", words(1, 30))),
        (" so 35+94=129.", 1000),
        ("1370+12345=", 4000),
        ("0", 4000),
    ],
)
@pytest.mark.parametrize("lead", [0, 50, 95, 1000])
def test_a_short_cycle_is_closed_soon_and_one_with_numbers_later(cycle, least, lead):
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
