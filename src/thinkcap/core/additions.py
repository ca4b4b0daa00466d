"""What one request's options add to the table that all requests share: a message, an answer's prefix and a penalty."""

from thinkcap.core.alphabet import has_added_token
from thinkcap.core.directive import Directive, Penalty
from thinkcap.core.errors import BudgetError
from thinkcap.core.hesitation import hesitation_ids
from thinkcap.core.patterns import find
from thinkcap.core.policy import Policy
from thinkcap.core.table import Table


class Additions:
    def __init__(self, table: Table, policy: Policy) -> None:
        self._table = table
        message = policy.message or ""
        self.message_words = self._encode("message", message, in_thought=True)
        # On a line of its own, the message cannot be glued to half a word.
        line_break = table.alphabet.encode("\n") if self.message_words and not message[0].isspace() else []
        self.message = line_break + self.message_words
        prefix = self._encode("answer_prefix", policy.answer_prefix, in_thought=False)
        self.prefix = [Directive(force=token) for token in prefix]
        self.penalty = None
        if policy.hesitation_penalty and (ids := hesitation_ids(table.alphabet.vocabulary, policy.hesitation_words)):
            self.penalty = Penalty(ids, policy.hesitation_penalty)
        self._without_eos: dict[int, Directive] = {}

    def prefix_directive(self, steps_left: int, number: int) -> Directive:
        """The prefix's next token. After its last comes the table's directive `number`, and no EOS: it is no answer."""
        if steps_left > 1:
            return self.prefix[1 - steps_left]
        if number not in self._without_eos:
            ban = self._table.alphabet.eos_token_ids.union(self._table.directives[number].ban)
            self._without_eos[number] = Directive(ban=tuple(sorted(ban)))
        return self._without_eos[number]

    def _encode(self, option: str, text: str | None, in_thought: bool) -> list[int]:
        if not text:
            return []
        alphabet, patterns = self._table.alphabet, self._table.patterns
        words = alphabet.encode(spelling := alphabet.spell(text))
        markers = (patterns.end, *patterns.tool_openers)
        # Inside a thought, other markers are only text.
        has_markup = not in_thought and (patterns.start in spelling or has_added_token(spelling))
        if has_markup or find(spelling, markers)[1] or not alphabet.eos_token_ids.isdisjoint(words):
            raise BudgetError(f"the {option} {text!r} holds a marker or an EOS; give only its words")
        return words
