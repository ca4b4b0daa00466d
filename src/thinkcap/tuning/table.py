"""The scores as rows, for a file and for the terminal."""

from collections.abc import Sequence

from thinkcap.tuning.scores import Score


def figures(score: Score) -> dict[str, str | float]:
    low, high = score.interval
    count, share = ("right", "accuracy") if score.has_gold else ("same", "agreement")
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
    }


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
