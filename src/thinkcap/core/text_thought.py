"""The rule for a thought that arrives as text from a chat route, where there are no ids to step a table with."""

from zlib import crc32

from thinkcap.core.landing import continues_word, ends_sentence
from thinkcap.core.loops import MIN_LOOP_TOKENS, LoopDetector, step_detector, text_kind
from thinkcap.core.policy import Policy
from thinkcap.core.report import ClosedBy
from thinkcap.core.stepper import choose
from thinkcap.core.values import UNLIMITED

_LONGEST_WORD = 8  # In tokens. This near the ceiling, a word is held back until it is known to fit.
_SENTENCE_TAIL = 16  # In characters.


class TextThought:
    """It is given the text of one token at a time, and the cut falls before the token that shows it to be due."""

    def __init__(self, policy: Policy, budget: int, cause: ClosedBy, spent: int, message_tokens: int) -> None:
        """`budget` is the one in force, `cause` how a cut for it is reported, and `spent` what the prompt used."""
        self.tokens, self.spent, self.cause = spent, spent, cause
        self.closed_by: ClosedBy | None = None
        fits = policy.message_fits(budget, message_tokens, spent + message_tokens)
        self._message, self._message_tokens = (policy.message, message_tokens) if fits else (None, 0)
        self._room, self._window = budget - self._message_tokens, policy.landing_window(budget)
        self._detector = LoopDetector(MIN_LOOP_TOKENS if policy.loop_rescue else UNLIMITED)
        self._tail, self._word = "", list[str]()

    @property
    def tokens_left(self) -> int:
        return max(self._room - self.tokens - len(self._word), 0)

    def take(self, piece: str) -> str:
        """The text that is now known to be part of the thought. At the cut, that is the wrap-up message."""
        begins_word = not continues_word(self._tail, piece)
        shown = self.release() if begins_word else ""
        left = self.tokens_left
        if not left or (left <= self._window and ends_sentence(self._tail, piece)):
            return shown + self.close(self.cause)
        self._tail = self._tail[-_SENTENCE_TAIL:] + piece
        self._word.append(piece)
        self._detector = step_detector(self._detector, crc32(piece.encode()), text_kind(piece), 1, choose)
        if self._detector.looping:
            return shown + self.close("loop")
        return shown + (self.release() if left > _LONGEST_WORD or not self._window else "")

    def release(self) -> str:
        """The text that was held back, once its word or the thought has ended."""
        word, self._word = self._word, []
        self.tokens += len(word)
        return "".join(word)

    def close(self, cause: ClosedBy) -> str:
        """Cut the thought here. Returns the words that end it."""
        self.closed_by, self._word = cause, []
        if not self._message or cause == "eos":
            return ""
        self.tokens += self._message_tokens
        return self._message if self._message[0].isspace() else f"\n{self._message}"
