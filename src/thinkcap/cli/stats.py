"""`thinkcap stats`: what the gateway's log says of the budget."""

import json
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, FileBinaryRead, Option

from thinkcap.cli import flags
from thinkcap.cli.terminal import printable
from thinkcap.core import ThinkcapError

if TYPE_CHECKING:
    from thinkcap.gateway.ops.stats import ModelStats

_BAR_WIDTH = 40
_MOST_CHARTED = 8


def stats(
    log: Annotated[FileBinaryRead, Argument(help="What `thinkcap serve` wrote to stderr, or - to read a pipe.")],
    chart: Annotated[Path | None, Option(help="Also draw the busiest models into this PNG, SVG or PDF file.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Show for each model how long its thoughts run, what closed them, and how the answers ended."""
    from thinkcap.gateway.ops.stats import summarise

    models, damaged, first_damaged = summarise(log)
    if damaged:
        print(
            f"Damaged lines, which no figure counts: {damaged:,}. The first is line {first_damaged}.", file=sys.stderr
        )
    if not models:
        raise ThinkcapError(f"{log.name} shows no answers; save the log with: thinkcap serve ... 2> gateway.log")
    if as_json:
        print(json.dumps({name: each.to_dict() for name, each in models.items()}))
    else:
        print("\n\n".join(_describe(name, each) for name, each in models.items()))
    if chart:
        _draw(dict([*models.items()][:_MOST_CHARTED]), chart)


def _describe(name: str, model: "ModelStats") -> str:
    thoughts = model.closed_by.total()
    lines = [
        f"{printable(name)}: {model.requests:,} requests, {model.failed:,} failed",
        f"  answers    {model.answers:,}: {_share(model.empty, model.answers)} empty, "
        f"{_share(model.out_of_tokens, model.answers)} ran out of tokens",
        f"  thoughts   {thoughts:,}" + (f": {_share(model.cut.total(), thoughts)} cut" if thoughts else ""),
    ]
    lines += [
        f"  key        {printable(key)}: {each.requests:,} requests, {each.failed:,} failed, "
        f"{each.cut.total():,} of {each.closed_by.total():,} thoughts cut"
        for key, each in sorted(model.keys.items())
    ]
    if not thoughts:
        return "\n".join(lines)
    causes = (f"{printable(cause)} {_share(count, thoughts)}" for cause, count in model.closed_by.most_common())
    lines += [
        f"  closed by  {', '.join(causes)}",
        f"  tokens     {_lengths(model.percentiles())}",
        *(
            f"  answer     {kind.replace('_', ' ')}: {_lengths(lengths)} tokens"
            for kind, lengths in model.answer_tokens().items()
            if lengths
        ),
        f"  {'up to':>9}  █ finished  ░ cut",
    ]
    histogram = model.histogram()
    tallest = max(finished + cut for _, finished, cut in histogram)
    for up_to, *counts in histogram:
        bars = (mark * -(-count * _BAR_WIDTH // tallest) for mark, count in zip("█░", counts, strict=True))
        lines.append(f"  {up_to:>9,}  {''.join(bars)} {sum(counts):,}")
    return "\n".join(lines)


def _lengths(percentiles: dict[str, int]) -> str:
    return ", ".join(f"{label} {length:,}" for label, length in percentiles.items())


def _share(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})"


def _draw(models: dict[str, "ModelStats"], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 0.5 + 2.6 * len(models)), dpi=120, layout="constrained")
    for (axes,), (name, model) in zip(figure.subplots(len(models), squeeze=False), models.items(), strict=True):
        histogram = model.histogram()
        labels, finished = [f"{row[0]:,}" for row in histogram], [row[1] for row in histogram]
        axes.bar(labels, finished, label="finished by the model")
        axes.bar(labels, [row[2] for row in histogram], bottom=finished, label="cut")
        endings = f"{model.answers:,} answers, {model.empty:,} empty, {model.out_of_tokens:,} ran out of tokens"
        axes.set_title(f"{printable(name)[:60]}: {endings}", loc="left", parse_math=False)
        axes.set(xlabel="Reasoning tokens, up to", ylabel="Thoughts")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure.savefig(path)
    except (OSError, ValueError) as error:
        raise ThinkcapError(f"cannot write {path}: {error}") from None
