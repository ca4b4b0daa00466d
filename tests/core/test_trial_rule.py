from math import log

import pytest

from thinkcap.core import TRIAL_TOKENS, TrialPoints, TrialRule, TrialToken


def trial(rule, *tokens):
    """Each token is a text, or a text and its probability. Returns the verdict, and how many tokens it took."""
    assert rule.begin()
    for count, token in enumerate(tokens, 1):
        text, chance = (token, 1) if isinstance(token, str) else token
        if (verdict := rule.read(TrialToken(text, log(chance)))) is not None:
            return verdict, count
    return rule.end(), len(tokens)


@pytest.mark.parametrize(
    ("tokens", "result"),
    [
        (["{", "42", "}\n", "</think>", ("So", 0.1)], (True, 4)),
        (["{42}", "</", "think", ">\n", ("So", 0.1)], (True, 4)),
        (["{42}\n", *["so"] * 40], (True, TRIAL_TOKENS)),
        (["{", ("42", 0.98), "}\n", "</think>"], (False, 4)),
        (["{", "42", "}\n", ("Wait", 0.9), "</think>"], (False, 5)),  # Sure of the answer, but not of being done.
        (["{", ("42", 0.5), "}\n", "</think>"], (False, 2)),
        (["{", *["1"] * 40], (False, TRIAL_TOKENS)),  # The answer never ends.
        (["\n", "</think>"], (False, 2)),
    ],
)
def test_a_trial_is_sure_if_its_answer_is_whole_and_every_token_likely(tokens, result):
    assert trial(TrialRule(0.99, "</think>"), *tokens) == result


@pytest.mark.parametrize(
    ("tokens", "result"),
    [
        (["{42", ("}\n", 0.55), "</think>"], (True, 3)),
        (["{42", ("}\n\n", 0.55), "</", "think", ">"], (True, 5)),
        (["{42}", ("\n", 0.55), ("\n", 0.55), "</think>"], (True, 4)),
        (["{42", ("}\n", 0.55), "\n</think>\n"], (True, 3)),
        (["{42", ("}\n", 0.45), "</think>"], (False, 2)),  # More likely than not, the line goes on.
        (["{4", ("2}\n", 0.55), "</think>"], (False, 2)),
        (["{42", ("}", 0.55), "\n", "</think>"], (False, 2)),
        (["{42", ("}\n", 0.55), "So", "\n", "</think>"], (False, 3)),
        (["{42", ("}\n", 0.55), "</", "b", "</think>"], (False, 4)),
        (["{42", ("}\n", 0.55), ("</think>", 0.55)], (False, 3)),
        (["{42", ("}\n", 0.55)], (False, 2)),
        (["{", *["1"] * (TRIAL_TOKENS - 2), ("}\n", 0.55), "</think>"], (False, TRIAL_TOKENS)),
    ],
)
def test_doubt_over_the_line_break_before_the_end_marker_is_not_doubt_over_the_answer(tokens, result):
    """SmolLM3 splits about evenly between one newline and two after an answer that it is sure of."""
    assert trial(TrialRule(0.99, "</think>"), *tokens) == result


@pytest.mark.parametrize(
    ("threshold", "answers", "closes_at"),
    [
        (0.99, [("7", 0.8)] * 3, 3),
        (0.99, [("7", 0.8), ("8", 0.8), ("8", 0.8), ("8", 0.8)], 4),
        (0.99, [("7", 0.8), ("7", 0.8), ("7", 0.7), ("7", 0.8), ("7", 0.8)], None),
        (0.999, [("7", 0.8)] * 3, None),
        (0.8, [("7", 0.7)] * 3, None),
    ],
)
def test_three_trials_in_a_row_that_agree_need_only_be_near(threshold, answers, closes_at):
    rule = TrialRule(threshold, "</think>")
    verdicts = [trial(rule, answer, "\n")[0] for answer in answers]
    assert verdicts == [number == closes_at for number in range(1, len(answers) + 1)]


def test_trials_thin_out_until_one_comes_near():
    rule, made = TrialRule(0.99, "</think>"), []
    for point in range(400):
        if rule.begin():
            made.append(point)
            rule.read(TrialToken("7\n</think>", log(0.9 if point > 390 else 0.5)))
        if point > 390 and made[-1] == point:
            break
    assert made[:9] == [0, 1, 2, 3, 5, 7, 9, 11, 14]
    assert len(made) < 60
    assert rule.begin()


def test_a_point_is_the_first_boundary_far_enough_from_the_last():
    points = TrialPoints(10)
    assert [at for at in (4, 9, 13, 20, 22, 23, 90) if points.reached(at)] == [13, 23, 90]
