"""The flags of `thinkcap tune` that say which settings to try."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from typer import BadParameter

from thinkcap.core import OPTIONS, BudgetError, Machine, Policy, amount, check_hesitation_words
from thinkcap.models.model import Model
from thinkcap.tuning.calibration import THRESHOLDS
from thinkcap.tuning.search import Split
from thinkcap.tuning.settings import PENALTY, Setting, variations
from thinkcap.upstreams.base import Upstream

Number = TypeVar("Number", int, float)


class SearchFlags:
    """What cannot be tried is an error for a user who named it, and is left out if it is only a default."""

    def __init__(
        self, brevity: list[str] | None, penalties: str | None, words: str | None, prefixes: list[str] | None
    ) -> None:
        checked = (OPTIONS["brevity"].checked("--brevity", each) for each in brevity or ["true"])
        self._wordings = [*filter(None, checked)]
        self._penalties = [PENALTY] if penalties is None else numbers("--penalties", penalties, float)
        amount("--penalties", max(self._penalties, default=0), most=OPTIONS["hesitation_penalty"].most)
        self._words = OPTIONS["hesitation_words"].checked("--hesitation-words", words)
        self._prefixes = [each for each in prefixes or () if each.strip()]
        self._names_penalty = bool(penalties or words)
        self._names_any = bool((brevity and self._wordings) or self._names_penalty or self._prefixes)

    def check(self, parts: Split, budgets: Sequence[int]) -> None:
        if parts.why_no_search and self._names_any:
            raise BadParameter(f"brevity, penalties and prefixes are tried in a search, but {parts.why_no_search}")
        if self._words and not self._penalties:
            raise BadParameter("it does nothing without --penalties", param_hint="--hesitation-words")
        if self._prefixes and not budgets:
            raise BadParameter("it does nothing without --budgets", param_hint="--answer-prefix")
        if self._prefixes and not all(each.is_plain for each in (*parts.choosing, *parts.held_out)):
            raise BadParameter("it cannot begin a tool call or an answer under a schema", param_hint="--answer-prefix")

    async def candidates(
        self, upstream: Upstream, model: Model, plain: Sequence[Setting], max_tokens: int
    ) -> list[Setting]:
        for prefix in self._prefixes:
            if not Machine(model.format.table, Policy(answer_prefix=prefix)).start([], max_tokens).prefix_left:
                why = f"{prefix!r} would take over half of the answer's reserve; shorten it, or raise --max-tokens"
                raise BadParameter(why, param_hint="--answer-prefix")
        penalties = self._penalties if self._penalties and await self._keeps_penalty(upstream, model) else []
        return variations(plain, self._wordings, penalties, self._prefixes, self._words)

    async def _keeps_penalty(self, upstream: Upstream, model: Model) -> bool:
        try:
            check_hesitation_words(model.format.files.vocabulary, self._words)
            if not await upstream.takes_biases(model):
                raise BudgetError(f"a hesitation penalty needs logit_bias, which {upstream.name} does not take")
        except BudgetError:
            if self._names_penalty:
                raise
            return False
        return True


def trial_settings(thresholds: str | None, every: int | None, text: str | None) -> list[Setting]:
    given = THRESHOLDS if thresholds is None else numbers("--thresholds", thresholds, float)
    amount("--thresholds", max(given, default=0), most=1)
    if not given and (every or text):
        raise BadParameter("--trial-every and --trial-text do nothing without one", param_hint="--thresholds")
    strictest_first = sorted(given, reverse=True)
    return [Setting(-1, threshold=each, trial_every=every, trial_text=text or None) for each in strictest_first]


def numbers(flag: str, text: str, kind: Callable[[str], Number]) -> list[Number]:
    try:
        found = [kind(word) for word in text.replace(",", " ").split()]
    except ValueError:
        found = [kind("0")]
    if not all(0 < number < 1e9 for number in found):
        raise BadParameter(f"give numbers above 0 with commas between; got {text!r}", param_hint=flag)
    return found
