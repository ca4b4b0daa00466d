"""Splits generated tokens into thought and answer, by the same rule that steers and counts them."""

import codecs
from functools import lru_cache
from typing import NamedTuple

from thinkcap.core.alphabet import WHITESPACE, has_added_token
from thinkcap.core.directive import NO_HINT
from thinkcap.core.machine import Machine, State
from thinkcap.core.patterns import unfinished
from thinkcap.core.reading import IN_BLOCK, Phase, Reading, flush, read
from thinkcap.core.report import ClosedBy, Response, Token
from thinkcap.core.table import Table


class Delta(NamedTuple):
    """New text, in whole characters and free of markers."""

    reasoning: str
    content: str


@lru_cache(maxsize=1 << 15)
def _read(table: Table, place: int, token: int) -> Reading:
    """The table knows only a token's class, so its text needs the slow rule."""
    described = table.alphabet.token(token)
    reading = read(table.patterns, table.parse_states[place], described)
    if table.alphabet.spell_token(token):
        return reading
    thought, answer = (text.removesuffix(described.text) for text in (reading.thought, reading.answer))
    return reading._replace(thought=thought, answer=answer)  # An id beyond the tokenizer has no text.


class Transcript:
    """Follows one sequence. The deltas that it returns add up to the response."""

    def __init__(self, machine: Machine, state: State) -> None:
        self.machine = machine
        self.state = state
        self.tokens: list[Token] = []
        self._deltas: list[Delta] = []
        self._decode_thought, self._decode_answer = (
            codecs.getincrementaldecoder("utf-8")(errors="replace").decode for _ in range(2)
        )
        place = machine.parse_state(state)
        self._has_thought = place.phase in IN_BLOCK and machine.report(state).reasoning_tokens > 0
        self._trailing_space = ""  # Held back, since whitespace before the end marker is the format's.
        self._turn_end = ""  # Likewise, what may be the format's wrapping after the answer.

    @property
    def finished(self) -> bool:
        return self.state.eos_token_id is not None

    def append(self, token: int, hint: int = NO_HINT) -> Delta:
        return self.record(Token(token), hint)

    def record(self, token: Token, hint: int = NO_HINT) -> Delta:
        """Append a token's record, and fill in whether it was forced and whether it is thought."""
        before = self.machine.apply_hint(self.state, hint)
        after = self.state = self.machine.advance(before, token.id, hint)
        self.tokens.append(token)
        if after.forced_tokens > before.forced_tokens:
            token.forced, token.logprob, token.top_logprobs = True, None, ()
        if charged := before.cursor.budget_left - after.cursor.budget_left:
            self._mark_thinking(charged)
        return self._emit(_read(self.machine.table, before.cursor.parse_state, token.id), final=self.finished)

    @property
    def thinking(self) -> bool:
        return self.machine.parse_state(self.state).phase in IN_BLOCK

    def request_close(self, cause: ClosedBy) -> None:
        self.state = self.machine.request_close(self.state, cause)

    def finish(self) -> Delta:
        """Release the text held back, once no more tokens will come."""
        return self._emit(Reading(self.machine.parse_state(self.state)) if self.finished else self._flush(), final=True)

    def response(self) -> Response:
        return Response(
            reasoning="".join(delta.reasoning for delta in self._deltas),
            content="".join(delta.content for delta in self._deltas),
            finish_reason="stop" if self.finished else "length",
            report=self.machine.report(self.state),
            tokens=self.tokens,
        )

    def _mark_thinking(self, charged: int) -> None:
        """A negative charge is a refund: the latest tokens of thought turned out to be part of the close."""
        thinking, count = charged > 0, abs(charged)
        for token in reversed(self.tokens):
            if token.thinking is not thinking:
                token.thinking, count = thinking, count - 1
                if not count:
                    return

    def _flush(self) -> Reading:
        place = self.machine.parse_state(self.state)
        return Reading(place) if place.phase is Phase.CLOSING else flush(place)

    def _emit(self, reading: Reading, final: bool) -> Delta:
        delta = Delta(self._thought(reading, final), self._answer(reading.answer, final))
        self._deltas.append(delta)
        return delta

    def _thought(self, reading: Reading, final: bool) -> str:
        block_ends = final or reading.closed_by is not None
        if not reading.thought and not block_ends:
            return ""
        decoded = self._decode_thought(self.machine.table.alphabet.to_bytes(reading.thought), block_ends)
        text = self._trailing_space + decoded if self._has_thought else decoded.lstrip(WHITESPACE)
        shown = text.rstrip(WHITESPACE)
        self._trailing_space = text[len(shown) :] or ("\n" if block_ends else "")  # Keeps two blocks apart.
        self._has_thought = self._has_thought or bool(shown)
        return shown

    def _answer(self, spelling: str, final: bool) -> str:
        if not spelling and not final:
            return ""
        table = self.machine.table
        text = self._turn_end + spelling
        self._turn_end = unfinished(text, [table.patterns.turn_end]) if table.patterns.turn_end[:1] in text else ""
        if final and self._turn_end != table.patterns.turn_end and not has_added_token(self._turn_end):
            self._turn_end = ""  # Plain text that only looked like it.
        return self._decode_answer(table.alphabet.to_bytes(text[: len(text) - len(self._turn_end)]), final)
