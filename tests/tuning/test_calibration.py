import random
from math import log

import pytest

from thinkcap.core import TrialRule, TrialToken
from thinkcap.tuning.agreement import result_of
from thinkcap.tuning.calibration import Trial, count_certified, prompts_needed, replay
from thinkcap.tuning.grading import by_form
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import Setting
from thinkcap.tuning.verdict import by_accuracy, by_agreement


def test_a_replay_stops_at_the_first_sure_trial_and_counts_what_was_read():
    chances = {100: 0.3, 200: 0.95, 300: 0.999}
    recorded = [Trial(at, [TrialToken("7", log(chance)), TrialToken("\n", 0)]) for at, chance in chances.items()]
    replays = [replay(TrialRule(threshold, "</think>"), recorded, 8) for threshold in (0.9, 0.99, 1)]
    assert [(closed and closed.at, spent) for closed, _, spent in replays] == [(200, 19), (300, 29), (None, 27)]


@pytest.mark.parametrize(
    ("differing", "prompts", "certified"),
    [([0], 44, 0), ([0], 45, 1), ([0, 1, 2], 100, 2), ([0, 9, 0], 100, 1), ([0], 0, 0), ([470, 480], 10_000, 1)],
)
def test_settings_are_certified_in_order_until_one_fails(differing, prompts, certified):
    assert count_certified(differing, prompts, 0.05) == certified


def test_a_setting_just_over_the_tolerance_is_seldom_certified():
    chance = random.Random(0)
    counts = [sum(chance.random() < 0.051 for _ in range(200)) for _ in range(500)]
    assert 0 < sum(count_certified([count], 200, 0.05) for count in counts) <= 50


def test_the_prompts_needed_grow_with_the_rate_so_far():
    assert [prompts_needed([0, count], 40, 0.05) for count in (0, 1, 2)] == [45, 132, None]
    assert prompts_needed([0], 40, 0) is None


@pytest.mark.parametrize(
    ("own", "same", "other"),
    [
        ("3 + 4 makes \\boxed{7}.", "So there are 7 pens.", "3 + 4 makes \\boxed{8}."),
        ("She pays $1,200.50 in all.", "\\boxed{1200.5}", "She pays $1,200 in all."),
        ("The answer is B. It has 3 legs.", "Answer: (B)", "The answer is C. It has 3 legs."),
        ('```json\n{"a": 1, "b": 2}\n```', '{"b": 2, "a": 1}', '{"a": 5, "b": 2}'),
        ("The answer is Paris.", "\\boxed{Paris}", "The answer is Lyon."),
    ],
)
def test_answers_are_compared_by_their_results(own, same, other):
    assert [by_form(given, result_of(own)) for given in (own, same, other)] == [True, True, False]


def scores(prompts, *rows):
    return [
        Score(setting.name, setting, [number >= wrong for number in range(prompts)], 0, 0, tokens, tokens)
        for setting, wrong, tokens in rows
    ]


STRICT, LOOSE = Setting(-1, threshold=0.99), Setting(-1, threshold=0.9)


def test_the_verdict_names_a_certified_setting_and_what_more_prompts_would_buy():
    rows = (Setting(-1), 0, 1000), (STRICT, 1, 700), (LOOSE, 3, 600), (Setting(512), 20, 500), (Setting(256), 0, 300)
    verdict = by_agreement(scores(100, *rows), 0.05)
    assert (verdict.chosen.setting, verdict.more_prompts > 0) == (STRICT, True)
    assert "answer reserve. Trials save 30%" in verdict.notes[0]
    assert "would certify trials 0.9." in verdict.notes[1]


@pytest.mark.parametrize(("tokens", "chosen"), [(680, STRICT), (600, LOOSE)])
def test_a_looser_threshold_must_save_enough_more_to_be_chosen(tokens, chosen):
    verdict = by_agreement(scores(100, (Setting(), 0, 1000), (STRICT, 0, 700), (LOOSE, 1, tokens)), 0.05)
    assert (verdict.chosen.setting, len(verdict.certified)) == (chosen, 2)


@pytest.mark.parametrize("judge", [by_accuracy, by_agreement])
def test_the_verdict_says_when_thinking_off_is_as_good(judge):
    rows = (Setting(-1), 0, 1000), (STRICT, 0, 700), (Setting(256), 20, 300), (Setting(0), 1, 100)
    verdict = judge(scores(100, *rows), 0.05)
    assert verdict.notes[0] == "Trials are not needed here: thinking off is as good, and costs no more."
