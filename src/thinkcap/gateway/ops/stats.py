"""Sums up the gateway's log for each model, in one pass and in little memory."""

import codecs
import io
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from thinkcap.core import OWN_ENDINGS

_PERCENTILES = (50, 90, 99, 100)
_Tokens = Annotated[int, Meta(ge=0, le=1 << 40)]


class _Choice(Struct, kw_only=True):
    reasoning_tokens: _Tokens | None = None
    completion_tokens: _Tokens | None = None
    closed_by: str | None = None
    finish_reason: str | None = None
    empty: bool = False


class _Line(_Choice):
    status: int | None = None  # A request's line has this, and any other a level.
    level: str | None = None
    model: str | None = None
    key: str | None = None
    other_choices: list[_Choice] = []


@dataclass
class ModelStats:
    requests: int = 0
    failed: int = 0
    answers: int = 0
    empty: int = 0
    out_of_tokens: int = 0
    closed_by: Counter[str] = field(default_factory=Counter)
    # How many thoughts had each length.
    finished: Counter[int] = field(default_factory=Counter)
    cut: Counter[int] = field(default_factory=Counter)
    # How many answers had each length, after each kind of thought.
    after_finished: Counter[int] = field(default_factory=Counter)
    after_cut: Counter[int] = field(default_factory=Counter)
    keys: dict[str, "ModelStats"] = field(default_factory=lambda: defaultdict(ModelStats))  # Each one's share.

    def add(self, line: _Line) -> None:
        self.requests += 1
        self.failed += (line.status or 0) >= 400
        for choice in (line, *line.other_choices):
            if choice.reasoning_tokens is None:
                continue
            self.answers += 1
            self.empty += choice.empty
            self.out_of_tokens += choice.finish_reason == "length"
            if choice.reasoning_tokens:  # A block that is closed at once is thinking turned off.
                self._add_thought(choice, choice.reasoning_tokens)

    def _add_thought(self, choice: _Choice, tokens: int) -> None:
        is_own = choice.closed_by in OWN_ENDINGS
        self.closed_by[choice.closed_by or "nothing"] += 1
        (self.finished if is_own else self.cut)[tokens] += 1
        if choice.closed_by and choice.completion_tokens is not None:
            (self.after_finished if is_own else self.after_cut)[max(choice.completion_tokens - tokens, 0)] += 1

    def percentiles(self) -> dict[str, int]:
        """Of the thoughts' lengths."""
        return _percentiles(self.finished + self.cut)

    def answer_tokens(self) -> dict[str, dict[str, int]]:
        """Longer answers after a cut show that the model goes on working there."""
        kinds = {"after_cut": self.after_cut, "after_own_close": self.after_finished}
        return {kind: _percentiles(lengths) for kind, lengths in kinds.items()}

    def histogram(self) -> list[tuple[int, int, int]]:
        """For lengths up to each power of two: that power, the thoughts that finished, and those that were cut."""
        finished, cut = _by_power(self.finished), _by_power(self.cut)
        powers = range(min(finished + cut, default=0), max(finished + cut, default=-1) + 1)
        return [(1 << power, finished[power], cut[power]) for power in powers]

    def to_dict(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("requests", "failed", "answers", "empty", "out_of_tokens")}
        return (
            counts
            | {
                "thoughts": self.closed_by.total(),
                "cut": self.cut.total(),
                "reasoning_tokens": self.percentiles(),
                "answer_tokens": self.answer_tokens(),
                "closed_by": dict(self.closed_by.most_common()),
                "histogram": [dict(zip(("up_to", "finished", "cut"), row, strict=True)) for row in self.histogram()],
            }
            | ({"keys": {name: each.to_dict() for name, each in self.keys.items()}} if self.keys else {})
        )


def _percentiles(counts: Counter[int]) -> dict[str, int]:
    """By nearest rank."""
    if not (counted := sorted(counts.items())):
        return {}
    ranks = np.cumsum([count for _, count in counted])
    lengths = (counted[ranks.searchsorted(ranks[-1] * each / 100)][0] for each in _PERCENTILES)
    return dict(zip(("p50", "p90", "p99", "max"), lengths, strict=True))


def _by_power(lengths: Counter[int]) -> Counter[int]:
    counts = Counter[int]()
    for length, count in lengths.items():
        counts[(length - 1).bit_length()] += count
    return counts


class Summary(NamedTuple):
    models: dict[str, ModelStats]  # Those that gave any answer, busiest first.
    damaged: int  # Lines that are not as the gateway writes them.
    first_damaged: int | None


def summarise(log: BinaryIO) -> Summary:
    """Any prefix to a line, such as a container's name, is passed over."""
    models, damaged, first_damaged = defaultdict[str, ModelStats](ModelStats), 0, None
    decoder = msgspec.json.Decoder(_Line)
    for number, text in enumerate(_as_text(log), 1):
        try:
            line = decoder.decode(text[text.find("{") :])
        except (msgspec.DecodeError, RecursionError):
            line = _Line()
        if line.status is None and line.level is None:
            if text.strip():
                damaged, first_damaged = damaged + 1, first_damaged or number
        elif line.model and line.status is not None:
            models[line.model].add(line)
            if line.key:
                models[line.model].keys[line.key].add(line)
    busiest = sorted(models.items(), key=lambda pair: -pair[1].requests)
    return Summary({name: each for name, each in busiest if each.answers}, damaged, first_damaged)


def _as_text(log: BinaryIO) -> io.TextIOWrapper:
    """PowerShell's `2>` saves UTF-16. A byte that cannot be decoded becomes an escape that JSON does not have."""
    buffered = io.BufferedReader(log)  # type: ignore[type-var]
    is_wide = buffered.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(buffered, "utf-16" if is_wide else "utf-8-sig", errors="backslashreplace")
