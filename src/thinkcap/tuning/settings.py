"""The settings that a sweep compares."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from thinkcap.core import DEFAULT_BREVITY

MESSAGE = "I am out of time, so I will answer now."
REMINDER = "I am out of time. Now I will reply in exactly the form that the user asked for, with nothing else."
PENALTY = 5.0
_POLICY_NAMES = {
    "margin": "confidence_margin",
    "threshold": "trial_threshold",
    "penalty": "hesitation_penalty",
    "words": "hesitation_words",
    "prefix": "answer_prefix",
}


class Setting(Struct, frozen=True, omit_defaults=True):
    """A budget of None is the model without thinkcap, and -1 only keeps room for the answer."""

    budget: int | None = None
    message: str | None = None
    margin: float | None = None
    threshold: float | None = None
    trial_every: int | None = None
    trial_text: str | None = None
    window: int | None = None  # With 0, the budget is the point at which a trial closed one thought.
    brevity: str | None = None
    penalty: float | None = None
    words: str | None = None  # The penalty's.
    prefix: str | None = None

    @property
    def style(self) -> "Setting":
        """The setting that gives the whole thought, of which this one keeps a part."""
        return Setting(-1, brevity=self.brevity, penalty=self.penalty, words=self.words)

    @property
    def name(self) -> str:
        added = [self.brevity and "brevity", self.penalty and f"penalty {self.penalty:g}", self.prefix and "prefix"]
        is_whole_thought = any(added) and self == self.style
        parts = filter(None, added if is_whole_thought else [self._limit, *added])
        texts = filter(None, (self.message, self.brevity != DEFAULT_BREVITY and self.brevity, self.prefix))
        return " + ".join(map(str, parts)) + "".join(f', "{text}"' for text in texts)

    @property
    def _limit(self) -> str:
        if self.threshold:
            return f"trials {self.threshold:g}"
        if self.margin:
            return f"margin {self.margin:g}"
        return {None: "no budget", -1: "answer reserve", 0: "thinking off"}.get(self.budget, f"budget {self.budget}")

    @property
    def options(self) -> dict[str, Any]:
        """These are the setting's values under their names in `Policy`."""
        return {_POLICY_NAMES.get(name, name): value for name, value in asdict(self).items() if value is not None}

    @property
    def flags(self) -> list[str]:
        """These are the flags that give `thinkcap serve` this setting."""
        return [word for name, value in self.options.items() for word in (f"--{name.replace('_', '-')}", str(value))]


UNLIMITED, RESERVE, THINKING_OFF = Setting(), Setting(-1), Setting(0)


def ladder(
    budgets: Sequence[int], messages: Sequence[str], margins: Sequence[float], trials: Sequence[Setting] = ()
) -> list[Setting]:
    """Orders the settings longest first, so that each branch finds its prefix still in the server's cache."""
    capped = (Setting(budget, message) for budget in sorted(budgets, reverse=True) for message in (None, *messages))
    confident = (Setting(-1, margin=margin) for margin in sorted(margins))
    return list(dict.fromkeys((UNLIMITED, RESERVE, *trials, *confident, *capped, THINKING_OFF)))


def variations(
    plain: Sequence[Setting],
    wordings: Sequence[str],
    penalties: Sequence[float],
    prefixes: Sequence[str],
    words: str | None = None,
) -> list[Setting]:
    """Each new option, alone and with the others, over the reserve, the trials and the budgets of the ladder."""
    bases = [each for each in plain if each.budget and not (each.message or each.margin)]
    varied = (
        replace(base, brevity=brevity, penalty=penalty, words=words if penalty else None, prefix=prefix)
        for brevity, penalty, base in product((None, *wordings), (None, *penalties), bases)
        for prefix in ((None,) if base.budget == -1 else (None, *prefixes))
    )
    return [each for each in dict.fromkeys(varied) if each not in plain]


def default_budgets(max_tokens: int) -> list[int]:
    return [budget for budget in (max_tokens // 16, max_tokens // 8, max_tokens // 4, max_tokens // 2) if budget >= 16]
