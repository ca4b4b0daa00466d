import json
import re

import pytest

from thinkcap.tuning import grading
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.grading import choose_grader
from thinkcap.tuning.questions import Question
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import Setting
from thinkcap.tuning.verdict import by_accuracy

from support.shared import shared_path

grade = choose_grader("auto", [])


@pytest.mark.parametrize(
    ("given", "right", "wrong"),
    [
        ("3 hens lay 18.", "18", "3"),
        (r"So \boxed{\$70{,}000} in 2 years", "70,000", "2"),
        (r"\boxed{3 \times 6 = 18 \text{ eggs}}", "18.0", "3"),
        ("The answer is **-4**, since 3 - 7 is below 0.", "-4", "4"),
        ("It takes 10 to 12", "12", "10"),
        ("After day 3, 18 are left (of the eggs)!", "18", "3"),
        ("Answer: 18 (3 a day)", "18", "3"),
        ("Steps:\n- 5 hens\n- 18 a day", "18", "-18"),
        (r"So \[ x = 3 \times 6 = 18. \] Put it in \boxed{}.", "18", "6"),
        (r"\boxed{15 \text{ cm}^2}", "15", "2"),
        ("It drives 60 km/h, at $5/hour", "5", "60"),
        (r"\boxed{90^\circ}", "90", "0"),
        (r"\boxed{1\frac{4}{5}}", "1.8", "14/5"),
        (r"\boxed{-\dfrac12}", "-0.5", "0.5"),
        ("It is 3½", "3.5", "31/2"),
        ('So:\n```json\n{"b": [1.0, null], "a": "€"}\n```', '{"a": "€", "b": [1, null]}', '{"a": "€", "b": [1]}'),
        ('Not {"ok": 1} but {"ok": true}.', '{"ok": true}', '{"ok": 1}'),
        ('{"a": {"b": 1}}', '{"a": {"b": 1}}', '{"b": 1}'),
        ("[1,2]", "[1, 2]", "[2, 1]"),
        ("2024-01-05", "2024-01-05", "2024-05-01"),
        ("listen", "listen", "silent"),
        (r"\boxed{\frac{1}{2}}", "0.5", "2"),
        ("It costs $1,234.50.", "1234.5", "1234"),
        ("答案是２３只鸡，12只兔", "23", "12"),
        ("1250.75", "1 250,75", "250,75"),
        ("Il reste 1\u202f250,75 €.", "1250.75", "1"),
        ("1250", "1,250", "1,25"),
        (r"\boxed{1, -2}", "-2,1", "2,1"),
        ("1,2,3", "1, 2, 3", "3, 2, 1"),
        ("About 25%", "25%", "2"),
        ("A careful look shows that the answer is (C), not D.", "C", "A"),
        ("B) Mars. I think A is wrong.", "b", "A"),
        ("c", "C", "B"),
        ("B", "Option B", "option_c"),
        ("So I pick K.", "K", "L"),
        ("It is B, at 5 N.", "B", "A"),
        ("  **Paris**. ", "paris", "Par"),
        ("It is not Lyon. Answer: New  York", "new york", "Lyon"),
        (r"\boxed{\text{blue}}", "Blue", "text"),
    ],
)
def test_built_in_graders(given, right, wrong):
    assert (grade(given, right), grade(given, wrong)) == (True, False)


@pytest.mark.parametrize("frame", [r"With 7 of them, \boxed{{{}}}.", "The answer is ${}$, not 7.", "Of 7 we get {}."])
@pytest.mark.parametrize(
    "formula",
    [
        *(
            r"\sqrt{2}",
            "sqrt(2)",
            "√2",
            "2^{10}",
            "2**10",
            "5²",
            r"2\pi",
            "2π",
            "2x",
            "2 + 3",
            "10-12",
            r"3 \times 10^8",
        ),
        *("(3, 5)", "3, 5, 8", "3:4", "x > 5", r"x \le 5", "52_8", r"\frac{\pi}{2}", r"\frac{1}{2^{\sqrt{3^{4}}}}"),
    ],
)
def test_the_plain_grader_reads_no_number_out_of_an_expression(frame, formula):
    parts = [*re.findall(r"\d+", formula), "7", "52"]
    assert [part for part in parts if grading.by_number(frame.format(formula), part)] == []


@pytest.mark.parametrize("name", ["auto", "math"])
@pytest.mark.parametrize(
    ("given", "right", "wrong"),
    [
        (r"\boxed{2^{10}}", "1024", "2"),
        ("So we get 2^{10}.", "1024", "10"),
        (r"\boxed{\sqrt{2}}", r"2^{1/2}", "2"),
        (r"The answer is $\frac{1}{\sqrt 3}$.", r"\frac{\sqrt{3}}{3}", r"\sqrt{3}"),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", r"\left( \frac{\pi}{2}, 3 \right)"),
        (r"\dfrac{a}{b}", r"\frac{a}{b}", r"\frac{b}{a}"),
        (r"\boxed{1 + x}", "x+1", "x-1"),
        (r"\boxed{2\pi\sqrt{3}}", "2π√3", "2π"),
        (r"\boxed{\left[2, \frac{10}{2}\right)}", "[2,5)", "[2,6)"),
        (r"\boxed{5}", r"5\text{ cm}", r"6\text{ cm}"),
        (r"\boxed{9i + 6}", "6+9i", "9+6i"),
    ],
)
def test_math_verify_compares_formulas_by_value(name, given, right, wrong):
    grader = choose_grader(name, [])
    assert (grader(given, right), grader(given, wrong)) == (True, False)


@pytest.mark.parametrize("given", ["3.5", "Es sind 3,5 Meter.", r"\boxed{3{,}5}", r"\boxed{\frac{\sqrt{49}}{2}}"])
@pytest.mark.parametrize("expected", ["3,5", "3.5"])
def test_a_decimal_comma_is_read_on_both_sides(given, expected):
    assert (grade(given, expected), grade(given, "35"), grade(given, "5")) == (True, False, False)


def test_each_solution_of_math_500_is_right_for_its_own_answer_alone():
    rows = [json.loads(line) for line in shared_path("data/math500/test.jsonl").read_text().splitlines()]
    assert [row["answer"] for row in rows if not grade(row["solution"], row["answer"])] == []
    roots = [row for row in rows if re.search(r"\\sqrt|\\pi|\\frac", row["answer"])]
    assert len(roots) > 50
    assert not any(grade(row["solution"], part) for row in roots for part in re.findall(r"\d+", row["answer"]))


@pytest.mark.parametrize("given", ['{"a": 1', '{"b": {"a": 1}, oops}', "[" * 100_000], ids=["cut", "broken", "deep"])
def test_broken_json_is_wrong(given):
    assert not grade(given, '{"a": 1}')


@pytest.mark.parametrize("given", ["none", "9" * 5000, "1/0"])
def test_no_usable_number_is_wrong(given):
    assert not grade(given, "7")


def test_a_named_grader_must_fit_every_answer():
    with pytest.raises(TuneError, match="line 9: the answer 'Paris' is not a number"):
        choose_grader("number", [Question("?", "4", 8), Question("?", "Paris", 9)])


def test_the_users_own_function(tmp_path):
    (tmp_path / "own.py").write_text("def longer(given, expected):\n    return len(given) > int(expected)\n")
    longer = choose_grader(f"{tmp_path}/own.py:longer", [])
    assert (longer("abc", "2"), longer("abc", "3")) == (True, False)
    with pytest.raises(TuneError, match="the grader raised ValueError"):
        longer("abc", "x")
    for name, cause in ((f"{tmp_path}/own.py:other", "no function other"), ("no.py:f", "cannot load"), ("x", "takes")):
        with pytest.raises(TuneError, match=cause):
            choose_grader(name, [])


def score(budget, right, count):
    return Score(str(budget), Setting(budget), [n < right for n in range(count)], 0, 0, budget or 1, 0)


def test_wilsons_interval():
    assert score(1, 81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe's example of 1998.
    assert score(1, 0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_cheapest_within_the_tolerance_is_chosen_and_a_small_sample_is_said_to_be():
    def advice(scale):
        rights = {None: 100, 400: 180, 200: 178, 100: 170}
        return by_accuracy([score(budget, right * scale, 200 * scale) for budget, right in rights.items()], 0.02)

    assert (advice(1).chosen.name, advice(1).settled) == ("200", False)
    assert advice(10).settled
