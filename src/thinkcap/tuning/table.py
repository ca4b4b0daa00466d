"""The scores as rows, for a file and for the terminal."""

import re
from collections.abc import Sequence

from thinkcap.tuning import files
from thinkcap.tuning.scores import Score

_QUOTED = re.compile(r'(, "[^"]{40})[^"]{2,}"')  # A long message would push the figures off the screen.


def figures(score: Score) -> dict[str, str | float | None]:
    low, high = score.interval
    count, share = ("right", "accuracy") if score.has_gold else ("same", "agreement")
    after_cut, after_own_close = map(score.mean_answer_tokens, (True, False))
    return {
        "setting": score.name,
        "questions": len(score.right),
        count: sum(score.right),
        share: round(score.accuracy, 4),
        f"{share}_low": round(low, 4),
        f"{share}_high": round(high, 4),
        "empty_answers": score.empty_answers,
        "stray_markers": score.stray_markers,
        "mean_tokens": round(score.mean_tokens, 1),
        "mean_reasoning_tokens": round(score.mean_reasoning_tokens, 1),
        "mean_trial_tokens": round(score.mean_trial_tokens, 1),
        "mean_answer_tokens_after_cut": after_cut and round(after_cut, 1),
        "mean_answer_tokens_after_own_close": after_own_close and round(after_own_close, 1),
        **({} if score.in_form is None else {"in_form": score.in_form}),
    }


def as_csv(scores: Sequence[Score]) -> bytes:
    rows = [*map(figures, scores)]
    return files.as_csv(rows[0], rows)


def as_text(scores: Sequence[Score]) -> str:
    rows = [*map(_cells, scores)]
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in rows[0]}
    lines = ({heading: heading for heading in widths}, *rows)
    return "\n".join(
        "  ".join((str.ljust if name == "setting" else str.rjust)(cell, widths[name]) for name, cell in line.items())
        for line in lines
    )


def _cells(score: Score) -> dict[str, str]:
    counts = {
        "empty": score.empty_answers,
        "stray": score.stray_markers,
        "tokens": score.mean_tokens,
        "thought": score.mean_reasoning_tokens,
        "trials": score.mean_trial_tokens,
        "after cut": score.mean_answer_tokens(after_cut=True),
        "after own": score.mean_answer_tokens(after_cut=False),
    }
    return {
        "setting": _QUOTED.sub(r'\1…"', score.name),
        "right" if score.has_gold else "same": f"{score.accuracy:.0%}",
        "95% interval": "{:.0%} to {:.0%}".format(*score.interval),
        **({} if score.in_form is None else {"in form": f"{score.in_form / len(score.right):.0%}"}),
        **{heading: "-" if count is None else f"{count:.0f}" for heading, count in counts.items()},
    }
