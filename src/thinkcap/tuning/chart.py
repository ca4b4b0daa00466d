"""Accuracy against tokens, as a picture."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, product
from math import dist
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any, NamedTuple

from thinkcap.tuning.scores import Score

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEVEL = re.compile(r"(?<= )\d[\d.]*")  # Names that differ only in their first number are one family.
_DIAMETER, _RING, _LINE_HEIGHT = 8, 5, 11  # In points.
_ALIGNMENT = {1: "left", -1: "right"}


class _Point(NamedTuple):
    x: float
    y: float
    label: str
    color: str
    is_chosen: bool


def draw(scores: Sequence[Score], chosen: Score | None, title: str, path: Path) -> "Figure":
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Names hold the user's text, in which $ starts no formula and a character may have no glyph.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(10, 6), dpi=120, layout="constrained")
        axes = figure.subplots()
        points = _draw_families(axes, scores, chosen)
        counted = "Right answers" if scores[0].has_gold else "Answers that are the model's own"
        axes.set(xlabel="Mean tokens of thought, trials and answer", ylabel=f"{counted} in %, with 95% intervals")
        axes.set_title(title)
        axes.set_xlim(0, 1.2 * max(point.x for point in points) + 1)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.draw_without_rendering()  # Rings and labels are placed on the page, so its layout must be final.
        figure.set_layout_engine("none")
        _draw_labels(axes, points, _draw_rings(axes, points))
        figure.savefig(path, metadata={"Software": None})
    return figure


def _draw_families(axes: "Axes", scores: Sequence[Score], chosen: Score | None) -> list[_Point]:
    """Draws a curve through each family, in the order of its levels, and each setting's interval."""
    families: dict[str, list[tuple[float, Score]]] = defaultdict(list)
    for score in scores:
        level = _LEVEL.search(score.name)
        families[_LEVEL.sub("N", score.name, count=1)].append((float(level[0]) if level else -1, score))
    points = []
    for color, (name, members) in zip(cycle(f"C{number}" for number in range(10)), families.items()):
        members.sort(key=lambda member: member[0])
        curve = []
        for _, score in members:
            label = score.name.partition(', "')[0]  # The legend gives the wrap-up message.
            curve.append(_Point(score.mean_tokens, 100 * score.accuracy, label, color, score is chosen))
            low, high = score.interval
            axes.vlines(score.mean_tokens, 100 * low, 100 * high, color=color, alpha=0.25)
        if members[0][0] >= 0:
            xs, ys = [point.x for point in curve], [point.y for point in curve]
            axes.plot(xs, ys, color=color, label=shorten(name, 40, placeholder='…"'))
        points += curve
    return points


def _draw_rings(axes: "Axes", points: Sequence[_Point]) -> list[float]:
    """Each point is hollow, and wider than those that it would cover. Returns their diameters."""
    centres = [axes.transData.transform((point.x, point.y)) * 72 / axes.figure.dpi for point in points]
    diameters: list[float] = []
    for point, centre in zip(points, centres, strict=True):
        covered = (size for size, other in zip(diameters, centres, strict=False) if dist(centre, other) < _DIAMETER)
        diameters.append(max(covered, default=_DIAMETER - _RING) + _RING)
        axes.plot(
            point.x, point.y, "o", color=point.color, fillstyle="none", markersize=diameters[-1], mew=1.6, clip_on=False
        )
    return diameters


def _draw_labels(axes: "Axes", points: Sequence[_Point], diameters: Sequence[float]) -> None:
    """Each label takes the nearest place inside the axes that is clear of rings, curves and other labels."""
    taken = [line.get_window_extent() for line in axes.lines if line.get_marker() == "o"]
    curves = [axes.transData.transform_path(line.get_path()) for line in axes.lines if line.get_marker() != "o"]
    for point, diameter in zip(points, diameters, strict=True):
        text, weight = (f"{point.label}, recommended", "bold") if point.is_chosen else (point.label, "normal")
        style: dict[str, Any] = {"va": "center", "color": point.color, "fontsize": 9, "fontweight": weight}
        label = axes.annotate(text, (point.x, point.y), (0, 0), textcoords="offset points", **style)
        for lines, down, side in product(range(2 * len(points)), (1, -1), (1, -1)):
            label.set(position=(side * (diameter / 2 + 4), -down * lines * _LINE_HEIGHT), ha=_ALIGNMENT[side])
            box = label.get_window_extent()
            is_inside = axes.bbox.count_contains(box.corners()) == 4
            crosses_a_curve = any(curve.intersects_bbox(box, filled=False) for curve in curves)
            if is_inside and not crosses_a_curve and not box.count_overlaps(taken):
                break
        taken.append(label.get_window_extent())
