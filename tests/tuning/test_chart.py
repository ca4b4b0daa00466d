from itertools import combinations

import pytest

from thinkcap.tuning.chart import draw
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import ladder

SETTINGS = ladder([32, 64, 16], ["so 2"], [2, 6])


def drawn(tmp_path, tokens_of, settings=SETTINGS):
    scores = [Score(each.name, each, [True, False], 0, 0, tokens_of(each), 0) for each in settings]
    [axes] = draw(scores, scores[1], "title", tmp_path / "chart.png").axes
    return axes


def test_each_family_is_one_curve_in_the_order_of_its_levels(tmp_path):
    axes = drawn(tmp_path, lambda each: 100 + each.margin if each.margin else abs(each.budget or 0))
    curves = {line.get_label(): list(line.get_xdata()) for line in axes.lines if line.get_marker() != "o"}
    assert curves == {"margin N": [102, 106], "budget N": [16, 32, 64], 'budget N, "so 2"': [16, 32, 64]}


@pytest.mark.parametrize("settings", [SETTINGS, ladder([], [], [])], ids=["a ladder", "no family"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_settings_that_score_alike_hide_neither_points_nor_labels(tmp_path, settings):
    axes = drawn(tmp_path, lambda _: 50, settings)
    rings = [line for line in axes.lines if line.get_marker() == "o" and line.get_fillstyle() == "none"]
    assert len({ring.get_markersize() for ring in rings}) == len(axes.texts) == len(settings)
    assert not any(a.overlaps(b) for a, b in combinations([label.get_window_extent() for label in axes.texts], 2))
    assert "answer reserve, recommended" in [label.get_text() for label in axes.texts]
