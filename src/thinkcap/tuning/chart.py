"""Accuracy against tokens, as a picture."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

from thinkcap.tuning.scores import Score

_MARKERS = "osD^vP*X"


def draw(scores: Sequence[Score], chosen: Score | None, title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Names hold the user's text, in which $ starts no formula and a character may have no glyph.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(10, 5), dpi=120, layout="constrained")
        axes = figure.subplots()
        for number, score in enumerate(sorted(scores, key=lambda score: score.mean_tokens)):
            point, (low, high) = (score.mean_tokens, 100 * score.accuracy), score.interval
            color, label = f"C{number}", shorten(score.name, 48, placeholder='…"')
            axes.vlines(score.mean_tokens, 100 * low, 100 * high, color=color, alpha=0.45)
            axes.plot(*point, _MARKERS[number % len(_MARKERS)], color=color, markersize=8, label=label)
            if score is chosen:
                axes.plot(*point, "o", color="black", fillstyle="none", markersize=18, label="recommended")
        axes.set(xlabel="Mean tokens, thought and answer", ylabel="Right answers in %, with 95% intervals")
        axes.set(xlim=0, ylim=(-2, 102), title=title)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right center", frameon=False, labelspacing=0.9)
        figure.savefig(path, metadata={"Software": None})
