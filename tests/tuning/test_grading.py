import pytest

from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.grading import choose_grader
from thinkcap.tuning.questions import Question
from thinkcap.tuning.scores import Score, advise
from thinkcap.tuning.settings import Setting

grade = choose_grader("auto", [])


@pytest.mark.parametrize(
    ("given", "right", "wrong"),
    [
        ("3 hens lay 18.", "18", "3"),
        (r"So \boxed{\$70{,}000} in 2 years", "70,000", "2"),
        (r"\boxed{3 \times 6 = 18 \text{ eggs}}", "18.0", "3"),
        ("The answer is **-4**, since 3 - 7 is below 0.", "-4", "4"),
        ("It takes 10-12", "12", "-12"),
        (r"\boxed{\frac{1}{2}}", "0.5", "2"),
        ("It costs $1,234.50.", "1234.5", "1234"),
        ("答案是２３只鸡，12只兔", "23", "12"),
        ("About 25%", "25%", "2"),
        ("A careful look shows that the answer is (C), not D.", "C", "A"),
        ("B) Mars. I think A is wrong.", "b", "A"),
        ("c", "C", "B"),
        ("  **Paris**. ", "paris", "Par"),
        ("It is not Lyon. Answer: New  York", "new york", "Lyon"),
        (r"\boxed{\text{blue}}", "Blue", "text"),
    ],
)
def test_built_in_graders(given, right, wrong):
    assert (grade(given, right), grade(given, wrong)) == (True, False)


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
        return advise([score(budget, right * scale, 200 * scale) for budget, right in rights.items()], tolerance=0.02)

    assert (advice(1).chosen.name, advice(1).best.name, advice(1).is_settled) == ("200", "400", False)
    assert advice(10).is_settled
