"""Splits generated tokens into thought and answer, by the same rule that steers and counts them."""

import codecs
from functools import lru_cache
from typing import NamedTuple

from thinkcap.core.alphabet import WHITESPACE
from thinkcap.core.directive import NO_HINT
from thinkcap.core.machine import Machine, State
from thinkcap.core.parse_state import Charge, Kind, Phase, Reading, Span
from thinkcap.core.reading import flush, read
from thinkcap.core.report import ClosedBy, Response, Token
from thinkcap.core.strays import StrayFilter
from thinkcap.core.table import Table

_THOUGHT, _ANSWER = Kind.THOUGHT, Kind.ANSWER  # An enum's members are slow to look up, and each token needs these.


class Delta(NamedTuple):
    """New text, in whole characters and free of markers."""

    reasoning: str
    content: str


@lru_cache(maxsize=1 << 15)
def _read(table: Table, parse_state: int, token: int) -> Reading:
    """The table knows only a token's class, so its text needs the slow rule."""
    described = table.alphabet.token(token)
    reading = read(table.patterns, table.parse_states[parse_state], described)
    if table.alphabet.spell_token(token):
        return reading
    # An id beyond the tokenizer has no text.
    return reading._replace(spans=tuple(s._replace(text=s.text.removesuffix(described.text)) for s in reading.spans))


class Transcript:
    """Follows one sequence. The deltas that it returns add up to the response."""

    def __init__(self, machine: Machine, state: State) -> None:
        self.machine = machine
        self.state = state
        self.tokens: list[Token] = []
        self._deltas: list[Delta] = []
        self._held: list[Token] = []  # The records of the tokens that the cursor holds.
        self._waiting: list[Span] = []  # Undecided text, and all that has come after it.
        self._thought = _Thought(machine, machine.in_block(state) and machine.report(state).reasoning_tokens > 0)
        self._answer = _Answer(machine, has_begun=machine.phase(state) in (Phase.PREAMBLE, Phase.ANSWER))
        self._answer.strays.close_forced = machine.close_forced(state)

    @property
    def finished(self) -> bool:
        return self.state.eos_token_id is not None

    @property
    def thinking(self) -> bool:
        return self.machine.in_block(self.state)

    @property
    def may_quote(self) -> bool:
        """Whether a marker that comes next in the answer may be only text."""
        return self._answer.strays.may_quote

    @property
    def has_answer(self) -> bool:
        """Whether the answer has begun to show, here or in the prompt."""
        return self._answer.strays.has_shown

    def append(self, token: int, hint: int = NO_HINT) -> Delta:
        return self.record(Token(token), hint)

    def record(self, token: Token, hint: int = NO_HINT) -> Delta:
        """Append a token's record, and fill in whether it was forced and whether it is thought.

        A later token can change `thinking`: whitespace may prove part of the close, and a call may prove a draft.
        """
        before = self.machine.apply_hint(self.state, hint) if hint else self.state
        after = self.state = self.machine.advance(before, token.id, hint)
        self.tokens.append(token)
        if after.forced_tokens > before.forced_tokens:
            token.forced, token.logprob, token.top_logprobs = True, None, ()
        reading = _read(self.machine.table, before.cursor.parse_state, token.id)
        self._mark_thinking(token, reading.charge)
        if reading.closed_by:
            self._answer.strays.close_forced = reading.parse_state.close_forced
        return self._emit(reading.spans, final=after.eos_token_id is not None)

    def record_verbatim(self, token: Token) -> Delta:
        """Append a token that a grammar chose. It is answer text whatever it spells, so no block can open."""
        self.tokens.append(token)
        return Delta("", self._answer.verbatim(self.machine.table.alphabet.spell_token(token.id)))

    def request_close(self, cause: ClosedBy) -> None:
        self.state = self.machine.request_close(self.state, cause)

    def finish(self) -> Delta:
        """Release the text held back, once no more tokens will come."""
        state = self.machine.parse_state(self.state)
        # Half of a close that was being forced is not thought.
        return self._emit(() if self.finished or state.phase is Phase.CLOSING else flush(state).spans, final=True)

    def response(self) -> Response:
        return Response(
            reasoning="".join(delta.reasoning for delta in self._deltas),
            content="".join(delta.content for delta in self._deltas),
            finish_reason="stop" if self.finished else "length",
            report=self.machine.report(self.state),
            tokens=self.tokens,
        )

    def _mark_thinking(self, token: Token, charge: Charge) -> None:
        cost, holds, keeps_held, held_cost = charge
        token.thinking = cost > 0
        if held_cost:
            for held in self._held:
                held.thinking = held_cost > 0
        if self._held and not keeps_held:
            self._held.clear()
        if holds:
            self._held.append(token)

    def _emit(self, spans: tuple[Span, ...], final: bool) -> Delta:
        is_plain = len(spans) == 1 and not (final or self._waiting)  # As most tokens are.
        if is_plain and spans[0].kind is _THOUGHT:
            texts = self._thought.feed(spans[0].text, ends=False), ""
        elif is_plain and spans[0].kind is _ANSWER:
            texts = "", self._answer.feed(_ANSWER, spans[0].text)
        else:
            texts = self._split(spans, final)
        self._deltas.append(delta := tuple.__new__(Delta, texts))  # Quicker than the constructor.
        return delta

    def _split(self, spans: tuple[Span, ...], final: bool) -> tuple[str, str]:
        reasoning, content = [], []
        for kind, text, _ in self._decided(spans):
            if kind in (Kind.THOUGHT, Kind.BLOCK_END):
                reasoning.append(self._thought.feed(text, ends=kind is Kind.BLOCK_END))
            else:
                content.append(self._answer.feed(kind, text))
        if final:
            reasoning.append(self._thought.feed("", ends=True))
            content.append(self._answer.finish())
        return "".join(reasoning), "".join(content)

    def _decided(self, spans: tuple[Span, ...]) -> list[Span]:
        """The spans whose kind is now known, in their order."""
        decided = []
        for span in spans:
            if span.decides:
                alike = (Kind.UNDECIDED, Kind.HEADER) if span.kind is Kind.CALL else (Kind.UNDECIDED,)
                decided += [each._replace(kind=span.kind) if each.kind in alike else each for each in self._waiting]
                self._waiting.clear()
            if self._waiting or span.kind is Kind.UNDECIDED or span.kind is Kind.HEADER:
                self._waiting.append(span)
            else:
                decided.append(span)
        return decided


class _Decoder:
    """Turns spellings into text, in whole characters."""

    def __init__(self, machine: Machine) -> None:
        self._to_bytes, self._unfinished = machine.table.alphabet.to_bytes, b""

    def decode(self, spelling: str, final: bool = False) -> str:
        if spelling.isascii() and not self._unfinished:
            return spelling  # ASCII spells itself.
        data = self._unfinished + self._to_bytes(spelling)
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._unfinished = data[used:]
        return text


class _Thought:
    """The reasoning's text, without the format's whitespace at the edges of its blocks."""

    def __init__(self, machine: Machine, has_begun: bool) -> None:
        self._decode = _Decoder(machine).decode
        self._has_begun = has_begun
        self._trailing_space = ""

    def feed(self, spelling: str, ends: bool) -> str:
        decoded = self._decode(spelling, ends)
        text = self._trailing_space + decoded if self._has_begun else decoded.lstrip(WHITESPACE)
        shown = text.rstrip(WHITESPACE)
        self._trailing_space = text[len(shown) :] or ("\n" if ends else "")  # The newline keeps two blocks apart.
        self._has_begun = self._has_begun or bool(shown)
        return shown


class _Answer:
    """The answer's text, with its tool calls as the model wrote them."""

    def __init__(self, machine: Machine, has_begun: bool) -> None:
        table, tools = machine.table, machine.policy.tools
        self._decode = _Decoder(machine).decode
        # Where the rule cannot tell a call's start, any of the text may be one.
        calls_unmarked = not (table.patterns.tool_openers or table.patterns.channels)
        self.strays = StrayFilter(table.stray_patterns, in_call=bool(tools) and calls_unmarked, has_shown=has_begun)
        self._separator = ""

    def feed(self, kind: Kind, spelling: str) -> str:
        shown = ""
        if spelling and kind is _ANSWER:
            shown, self._separator = self.strays.feed(self._separator + spelling), ""
        elif spelling and kind is Kind.CALL:
            shown = self.strays.begin_call() + self.strays.feed(spelling)
        elif kind is Kind.HEADER_END and self.strays.has_shown:
            self._separator = "\n\n"  # It keeps two messages apart.
        return self._decode(shown)

    def verbatim(self, spelling: str) -> str:
        spelling = spelling if self.strays.has_shown else spelling.lstrip(WHITESPACE)
        self.strays.has_shown |= bool(spelling)
        return self._decode(spelling)

    def finish(self) -> str:
        return self._decode(self.strays.finish(), final=True)
