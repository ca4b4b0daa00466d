"""The scores as rows, for a file and for the terminal."""

import csv
from collections.abc import Sequence
from pathlib import Path

from thinkcap.tuning.scores import Score


def figures(score: Score) -> dict[str, str | float]:
    low, high = score.interval
    count, share = ("right", "accuracy") if score.has_gold else ("same", "agreement")
    return {
        "setting": score.name,  # It begins with our own words, so a spreadsheet never takes it for a formula.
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
    }


def write_csv(scores: Sequence[Score], path: Path) -> None:
    rows = [figures(score) for score in scores]
    # Quoted, since a spreadsheet set to semicolons would split a message at one. Excel needs the byte order mark.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0].keys(), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(rows)


def as_text(scores: Sequence[Score]) -> str:
    width = max(len(score.name) for score in scores)
    count = "right" if scores[0].has_gold else " same"
    lines = [f"{'setting':<{width}}  {count}  95% interval  empty  stray  tokens  thought  trials"]
    for score in scores:
        interval = "{:.0%} to {:.0%}".format(*score.interval)
        lines.append(
            f"{score.name:<{width}}  {score.accuracy:>5.0%}  {interval:>12}  {score.empty_answers:>5}  "
            f"{score.stray_markers:>5}  {score.mean_tokens:>6.0f}  {score.mean_reasoning_tokens:>7.0f}  "
            f"{score.mean_trial_tokens:>6.0f}"
        )
    return "\n".join(lines)
