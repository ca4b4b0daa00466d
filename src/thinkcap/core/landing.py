"""Where a cut falls, for a caller that sees each token before it keeps it. Otherwise the table decides.

The table decides before the next token exists, so it cannot tell the dot of `shutil.copy` from a full stop, or 13 from
the start of 13250. One token more tells both.
"""

from collections.abc import Sequence

import regex

from thinkcap.core.alphabet import AFTER_TERMINAL
from thinkcap.core.machine import Machine, State
from thinkcap.core.parse_state import IN_BLOCK, Phase
from thinkcap.core.report import Token

_LONGEST_WORD = 16  # In tokens. A longer one is cut at the ceiling.
_LOOK_BACK = 8  # These tokens hold an abbreviation, or a full stop that is spelled in bytes.

# These match at the place between two tokens, and follow Unicode's rules for sentences and words (UAX #29).
# The dot of `e.g.`, `Dr.` or a list's `1.` ends nothing.
_SENTENCE_END = regex.compile(
    rf"""
    (?<=\n\s*) | (?=\ *\n)
    | (?<=(?![.!?])\p{{Sentence_Terminal}}{AFTER_TERMINAL}\s*) (?![\p{{Sentence_Terminal}}\p{{Pe}}\p{{Pf}}*])
    | (?<=(?:[!?] | (?<!\.\p{{L}} | \b\p{{Lu}}[^\P{{Ll}}aeiou]{{1,2}} | \n\s*\d+)\.){AFTER_TERMINAL}\s*)
      (?:(?<=\s)|(?=\s)) (?!\s*[\p{{SB=Lower}}\p{{SB=SContinue}}\p{{Sm}}])
    """,
    regex.VERBOSE,
)
_IN_WORD = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}\p{WB=Numeric}\p{WB=Extend}]"
_JOINED = r"[\p{WB=Extend}\p{WB=ZWJ}] | (?<=\p{WB=ZWJ})"  # A letter and its marks, or the parts of an emoji.
_WORD_GOES_ON = regex.compile(
    rf"(?<=\S)(?=\S*{_IN_WORD}) | (?<={_IN_WORD})\ufffd | (?<=\d)[.,:/] | {_JOINED}", regex.VERBOSE
)
_INSIDE_WORD = regex.compile(
    rf"(?<={_IN_WORD}|\ufffd)(?={_IN_WORD}|\ufffd) | (?<=\d)[.,:/] | (?<=\d[.,:/])\d | {_JOINED}", regex.VERBOSE
)


def ends_sentence(before: str, following: str) -> bool:
    """Whether a line or a sentence ends between two texts."""
    return bool(_SENTENCE_END.match(before + following, len(before)))


def continues_word(before: str, following: str) -> bool:
    """Whether more of a word follows with no space between, as in `os.path`."""
    return bool(_WORD_GOES_ON.match(before + following, len(before)))


def _is_inside_word(before: str, following: str) -> bool:
    """The narrower test, for text without spaces: only letters and digits hold together."""
    return bool(_INSIDE_WORD.match(before + following, len(before)))


class Landing:
    """Follows one response. Near the ceiling it holds each word back until the next token shows that it is whole."""

    def __init__(self, machine: Machine, start: State, looks_ahead: bool) -> None:
        """Unless it `looks_ahead`, it leaves the place to the table, and no token is ever taken back for a cut."""
        self._machine, self._window = machine, start.cursor.window if looks_ahead else 0
        self._longest_word = min(_LONGEST_WORD, start.budget // 2) if looks_ahead and machine.policy.window != 0 else 0
        self._held: list[Token] = []
        self._follows_space = False  # Then all up to the next space is held, so that `os.path` stays whole too.
        # With no window, the table cuts only at the ceiling.
        self.start = start._replace(cursor=start.cursor._replace(window=0)) if looks_ahead else start
        self.reach = max(self._window, self._longest_word)  # How far before the ceiling a cut may fall,
        self.extra_tokens = int(self._longest_word > 0)  # and how far past it the tokens must go.

    def is_near(self, state: State) -> bool:
        """Whether the next token must go through `judge`."""
        machine = self._machine
        return self.reach > 0 and machine.tokens_left(state) < self.reach + _LOOK_BACK and machine.in_block(state)

    def judge(self, kept: list[Token], pending: list[Token], state: State, token: Token) -> tuple[list[Token], bool]:
        """The tokens to keep now, and whether the cut follows them. `state` is after `kept` and before `pending`."""
        machine, unread = self._machine, [*pending, *self._held]
        state = machine.replay(state, [each.id for each in unread])
        parsed, after = machine.parse_state(state), machine.parse_state_after(state, token.id)
        before, following = self._text([*kept[-_LOOK_BACK:], *unread]), self._text([token])
        is_markup = parsed.partial or after.partial or after.phase not in IN_BLOCK or token.id in machine.eos_token_ids
        if is_markup:
            return [*self.release(), token], False
        if parsed.phase is not Phase.THINKING or not machine.directive(state).permits(token.id):
            splits_word = self._held and (continues_word if self._follows_space else _is_inside_word)(before, following)
            held = self.release()
            return ([], True) if splits_word else ([*held, token], False)

        left = machine.tokens_left(state)
        # Whitespace may be the start of the model's own close.
        may_end = following.strip() and not (parsed.start_is_free or parsed.owed)
        if left < self._window and may_end and ends_sentence(before, following):
            return self.release(), True
        is_space = following[:1].isspace() or before.endswith("\n")
        begins_word = is_space or not (self._follows_space or _is_inside_word(before, following))
        whole = self.release() if begins_word else []
        if self._held or (begins_word and left <= self._longest_word):
            self._held.append(token)
            self._follows_space |= is_space
            return whole, False
        return [*whole, token], False

    def release(self) -> list[Token]:
        held, self._held, self._follows_space = self._held, [], False
        return held

    def _text(self, tokens: Sequence[Token]) -> str:
        return b"".join(self._machine.vocabulary.piece(token.id) for token in tokens).decode(errors="replace")
