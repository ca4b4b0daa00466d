"""When to ask for a trial answer in mid-thought, and whether the model is sure enough of it to stop thinking.

A trial's confidence is the probability of its least likely token. That includes what follows the answer, since a
model can be sure of a guess and then write "Wait". It leaves out the line break before the end marker, where a model
that is sure may still waver between one newline and two. The thought is closed if one trial reaches the threshold, or
if three in a row come near it with the same answer.
"""

from math import exp
from typing import NamedTuple

DEFAULT_TRIAL_EVERY = 256
DEFAULT_TRIAL_TEXT = "**Final Answer**\n\\boxed"  # The brace is left to the model, which often merges it with more.
TRIAL_TOKENS = 20

_AGREEING_TRIALS = 3
_LEAST_NEAR = 0.75  # Below this, models repeat a wrong guess as readily as a right one.
_MISSES_PER_SKIP = 4


class TrialToken(NamedTuple):
    text: str  # An EOS is given as the end marker.
    logprob: float

    @property
    def is_likely_line_break(self) -> bool:
        """Vocabularies merge a newline with the punctuation before it, such as a closing brace."""
        return "\n" in self.text and not any(map(str.isalnum, self.text)) and exp(self.logprob) > 1 / 2


class TrialPoints:
    """Where a trial may be made. The points do not depend on the threshold, so one recording serves every threshold."""

    def __init__(self, every: int) -> None:
        self._every = self._next = every

    def reached(self, thought_tokens: int) -> bool:
        """Ask at each line or sentence end, in order."""
        if thought_tokens < self._next:
            return False
        self._next = thought_tokens + self._every
        return True


class TrialRule:
    """Follows the trials of one response: `begin` at each point, and then `read` until there is a verdict."""

    def __init__(self, threshold: float, end_marker: str) -> None:
        self._threshold, self._end_marker = threshold, end_marker
        # The doubts of the agreeing trials multiply to what the threshold allows a single one.
        self._near = min(threshold, max(1 - (1 - threshold) ** (1 / _AGREEING_TRIALS), _LEAST_NEAR))
        self._misses = 0  # Trials in a row that were not near the threshold.
        self._skips = 0  # Points to pass over before the next trial.
        self._last_answer, self._agreeing = "", 0
        self._tokens: list[TrialToken] = []

    def begin(self) -> bool:
        """Whether to make a trial at this point. They thin out while none comes near the threshold."""
        if self._skips:
            self._skips -= 1
            return False
        self._tokens = []
        return True

    def read(self, token: TrialToken) -> bool | None:
        """Whether to close the thought, or None to read on. One unlikely token is enough to give up."""
        self._tokens.append(token)
        is_whole = len(self._tokens) == TRIAL_TOKENS or self._end_marker in self._text()
        return self.end() if is_whole or self._confidence(goes_on=True) < self._near else None

    def end(self) -> bool:
        """The verdict on a trial that has no more tokens."""
        answer, confidence = self._answer(), self._confidence(goes_on=False)
        if not answer or confidence < self._near:
            self._misses, self._agreeing = self._misses + 1, 0
            self._skips = self._misses // _MISSES_PER_SKIP
            return False
        self._agreeing = self._agreeing + 1 if answer == self._last_answer else 1
        self._misses, self._last_answer = 0, answer
        return confidence >= self._threshold or self._agreeing >= _AGREEING_TRIALS

    def _confidence(self, goes_on: bool) -> float:
        """While the trial goes on, a line break is also left out if the end marker may yet follow it."""
        confidence, after = 1.0, ""
        for token in reversed(self._tokens):
            closes = after.startswith(self._end_marker) or (goes_on and self._end_marker.startswith(after))
            if not (closes and token.is_likely_line_break):
                confidence = min(confidence, exp(token.logprob))
            after = (token.text + after).lstrip()
        return confidence

    def _text(self) -> str:
        return "".join(token.text for token in self._tokens)

    def _answer(self) -> str:
        """The trial's first line. It is empty if that was cut short, since the doubt may lie in the rest."""
        written, closed, _ = self._text().partition(self._end_marker)
        line, line_end, _ = written.lstrip().partition("\n")
        return line.strip() if line_end or closed else ""
