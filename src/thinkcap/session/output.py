"""What one choice has written so far: its tokens, their text, and the events that tell of them."""

import codecs
import re
from dataclasses import replace
from functools import partial

from thinkcap.chat.events import Event, Finish, Reasoning, Sampled
from thinkcap.core import Delta, FinishReason, ParseState, Phase, Report, State, Token, ToolCallError, Transcript
from thinkcap.session.answer import Answer
from thinkcap.session.closes.early import EarlyClose
from thinkcap.session.plan import Plan
from thinkcap.session.usage import Usage
from thinkcap.tools.repair import Rewrite

_LONGEST_CLOSE, _LONGEST_SEAM = 32, 8  # In tokens.
_WORD = re.compile(r"[^\W_]|\ufffd")  # Part of a character may be part of a letter.


class Output:
    def __init__(
        self, plan: Plan, start: State, prompt_tokens: int, choice: int, schemas: bool, respells: bool
    ) -> None:
        self.max_tokens, self.choice, self._prompt_tokens = plan.max_tokens(prompt_tokens), choice, prompt_tokens
        self.usage, self.resumes = Usage(), 0
        self.tokens: list[Token] = []  # All that the next call goes on from.
        self.events: list[Event] = []
        self.transcript = Transcript(plan.machine, start)
        self._machine, self._vocabulary = plan.machine, plan.model.format.files.vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._settled = 0, start  # The number of tokens that no take-back can reach, and the state after them.
        self._streamed = self._events_taken = 0
        self._reported: State | None = None  # Once a block is hidden, the report tells of the close before it.
        self._earlier_thought = 0  # The tokens of the blocks before the latest hidden one.
        # If the model stopped at a call inside its thought: what was settled then, and how many events there had been.
        self._before_call: tuple[tuple[int, State], int] | None = None
        self._streams_tokens = plan.request.stream and (plan.request.wants_tokens or plan.request.running_usage)
        can_rewrite = schemas and not self._streams_tokens  # A rewrite takes tokens back.
        request, model, self._requested_stops = plan.request, plan.model, plan.request.stop
        stops = model.default_stop, model.turn_ends
        self._new_answer = partial(Answer, request, model.calls, choice, self.events.append, can_rewrite, *stops)
        self.answer = self._new_answer()
        self._start, self._respells = start, respells
        self._is_raw = bool(request.prompts)
        self._owes_space = self._is_raw and self.phase in (Phase.BEFORE, Phase.AFTER)

    @property
    def state(self) -> State:
        return self.transcript.state

    @property
    def phase(self) -> Phase:
        return self._machine.phase(self.transcript.state)

    @property
    def thinking(self) -> bool:
        return self.transcript.thinking

    @property
    def closed(self) -> bool:
        return self.transcript.state.closed_by is not None

    @property
    def has_answer(self) -> bool:
        return self.transcript.has_answer or self.answer.repair.has_called

    @property
    def is_forcing(self) -> bool:
        return self._machine.directive(self.transcript.state).force is not None

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.tokens)

    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def add(self, token: Token) -> None:
        """The model goes on from it, but the client is not shown its text."""
        self.tokens.append(token)
        self._settle()

    def add_text(self, text: bytes) -> None:
        for each in self._vocabulary.encode(text)[: self.tokens_left]:
            self.add(Token(each, forced=True))

    def keep(self, token: Token, hint: int) -> None:
        delta = self.transcript.record(token, hint)
        self.add(token)
        self._say(delta)

    def write_close(self) -> None:
        """Write what the rule forces here, if anything."""
        start = self._seam() if self.thinking and self._respells else 0
        for each in self._machine.forced_run(self.state)[: self.tokens_left]:
            self.tokens.append(token := Token(each, forced=True))
            self._say(self.transcript.record(token))
        if start and not self.thinking:
            self._respell(start)
        self._settle()

    def hide_block(self, opener: Token, most_tokens: int) -> None:
        """The rule reads the block that this token opens and charges the budget, but the client is not shown it."""
        self._reported, self._earlier_thought = self._reported or self.state, self._thought_tokens
        left = max(self._reported.budget - self._earlier_thought, 0)
        self.transcript.state = self._machine.reopened(min(most_tokens, left))
        self.add(opener)

    def keep_verbatim(self, token: Token) -> None:
        """A token that a grammar chose is answer text, whatever it spells."""
        self.add(token)
        self._say(self.transcript.record_verbatim(token))

    def keep_eos(self, token: Token, known_as: int) -> None:
        if self._machine.parse_state(self.state).in_thought_call and not self._call_began_in_prompt:
            self._before_call = self._settled, self._events_taken + len(self.events)
        delta = self.transcript.append(known_as)
        self.add(token)
        self._say(delta)

    def keep_guided(self, token: Token) -> None:
        """A token that a tool's schema chose goes straight to the answer."""
        self.add(token)
        self.answer.feed(self._decoder.decode(self._vocabulary.piece(token.id)))

    def ids_after_close(self, text: str) -> list[int]:
        """The tokens of a call's opening, after what is missing of the close if the model has just ended a thought."""
        if not self.closed:
            return self._vocabulary.encode(text.encode())
        alphabet, markers = self._machine.table.alphabet, self._machine.table.markers
        end = markers.end.encode()
        written = alphabet.to_bytes("".join(map(alphabet.spell_token, self.ids()[-_LONGEST_CLOSE:])))
        tail = (markers.tool_close or markers.close).encode().partition(end)[2]
        return self._vocabulary.encode((tail + text.encode()).removeprefix(written.rpartition(end)[2]))

    def rewrite(self, rewrite: Rewrite) -> None:
        """The tokens that already spell the start of the new text stay."""
        pieces = [self._vocabulary.piece(token.id) for token in self.tokens]
        if self.tokens[-1].id in self._machine.eos_token_ids:
            pieces.pop()
        written = b"".join(pieces)
        if (head := written.rfind(rewrite.old.strip().encode())) < 0:
            raise ToolCallError(f"the model wrote a tool call that cannot be taken up again: {rewrite.old:.4000}")
        before, size = written[:head], len(written)
        wanted = before + (rewrite.new.lstrip() if before[-1:].isspace() else rewrite.new).encode()
        while size > len(wanted) or written[head:size] != wanted[head:size]:
            size -= len(pieces.pop())
        del self.tokens[len(pieces) :]
        # The rule has no say inside a call, so its state stands. What the transcript still holds was the call's.
        self.transcript = Transcript(self._machine, self.state._replace(eos_token_id=None))
        self._decoder.reset()
        self.force_in_call(rewrite.new, wanted[size:])

    def force_in_call(self, text: str, missing: bytes) -> None:
        """The answer reads all of `text`, and the tokens get the part that they lack."""
        self.answer.feed(text)
        self.add_text(missing)

    def call_reaches_ceiling(self, before: State, after: ParseState, token: Token) -> bool:
        """Whether a call inside the thought must be taken back. One that the prompt itself began cannot be."""
        if not (after.in_thought_call or self._machine.parse_state(before).in_thought_call):
            return False
        return not self._call_began_in_prompt and self._machine.call_reaches_ceiling(before, token.id)

    def take_back(self) -> None:
        """Drop the call that has begun. The client has seen neither its text nor its tokens."""
        kept, state = self._settled
        self.transcript = Transcript(self._machine, state)
        del self.tokens[kept:]

    def take_back_broken_call(self) -> bool:
        """Drop the call that ended the thought, unless the client has seen any of it. Returns whether it did."""
        if not self._before_call or self._before_call[1] < self._events_taken:
            return False
        (self._settled, events), self._before_call = self._before_call, None
        del self.events[events - self._events_taken :]
        self.answer, self._streamed = self._new_answer(), self._settled[0]
        self.take_back()
        return True

    def report(self, closes: list[EarlyClose]) -> Report:
        report = replace(self._machine.report(self._reported or self.state), mode="steer", resumes=self.resumes)
        report = replace(report, reasoning_tokens=self._thought_tokens)
        for close in closes:
            report = close.amend(report)
        return report

    def finish(self, reason: FinishReason, eos_token_id: int | None, closes: list[EarlyClose]) -> bool:
        """Release the text that is held back. Returns False if it shows that a tool call must be written again."""
        self._stream_tokens()
        self._say(self.transcript.finish())
        self._say_leading_space()
        reason = self.answer.finish(reason)
        if self.answer.repair.is_due:
            return False
        has_answer = self.has_answer and not self._machine.awaits_own_words(self.state)
        if reason == "stop" and not (has_answer or self.answer.over or (self._is_raw and not self.closed)):
            reason = "length"  # Clients take "stop" to mean that the answer is whole.
        forced = sum(token.forced for token in self.tokens)  # The rule does not count a tool call's opening.
        finish = Finish(
            self.choice,
            reason=reason,
            stop_sequence=matched if (matched := self.answer.stops.matched) in self._requested_stops else None,
            prompt_tokens=self.usage.prompt_tokens or self._prompt_tokens,
            completion_tokens=len(self.tokens),
            report=replace(self.report(closes), eos_token_id=eos_token_id, forced_tokens=forced),
            tokens=self.tokens,
            cached_tokens=self.usage.cached_within(self._prompt_tokens),
            timings=self.usage.timings(),
        )
        self.events.append(finish)
        return True

    def take_events(self) -> list[Event]:
        events = self.events.copy()
        self.events.clear()
        self._events_taken += len(events)
        return events

    @property
    def _thought_tokens(self) -> int:
        return self._earlier_thought + self._machine.report(self.state).reasoning_tokens

    @property
    def _call_began_in_prompt(self) -> bool:
        return self._machine.parse_state(self._settled[1]).in_thought_call

    def _seam(self) -> int:
        """Where the signs and whitespace after the thought's last word begin. A close may merge with them."""
        at = len(self.tokens)
        while at > max(len(self.tokens) - _LONGEST_SEAM, 0):
            if _WORD.search(self._vocabulary.piece(self.tokens[at - 1].id).decode(errors="replace")):
                break
            at -= 1
        return at

    def _respell(self, start: int) -> None:
        """Spell the close as the template and the tokenizer will when the thought comes back, to keep the cache."""
        old, markers, piece = self.tokens[start:], self._machine.markers, self._vocabulary.piece
        thought, end, tail = b"".join(piece(token.id) for token in old).partition(markers.end.encode())
        thought, lead = thought.rstrip(), markers.lead.encode()
        new, at = [], 0
        for each in self._vocabulary.encode(thought + lead + end + tail):
            new.append(Token(each, forced=True, thinking=at < len(thought)))
            at += len(piece(each))
        saved = sum(token.thinking for token in old) - sum(token.thinking for token in new)
        if end and self.state.cursor.budget_left + saved >= 0 and start + len(new) <= self.max_tokens:
            for at, (token, twin) in enumerate(zip(old, new, strict=False)):
                if token.id != twin.id:
                    break
                token.thinking, new[at] = twin.thinking, token  # The model's own token keeps its log-probability.
            self.tokens[start:] = new
            self.transcript.state = self._machine.refund(self.state, saved)

    def _settle(self) -> None:
        if self._machine.is_settled(state := self.transcript.state):
            self._settled = len(self.tokens), state
            self._stream_tokens(holds_seam=True)

    def _stream_tokens(self, holds_seam: bool = False) -> None:
        if self._streams_tokens:
            ready = self.tokens[self._streamed : self._seam() if holds_seam and self.thinking else None]
            self.events += [Sampled(self.choice, token) for token in ready]
            self._streamed += len(ready)

    def _say(self, delta: Delta) -> None:
        if delta.reasoning and not self._reported:
            self.events.append(Reasoning(self.choice, delta.reasoning))
        if delta.content:
            self._say_leading_space()
            self.answer.feed(delta.content)

    def _say_leading_space(self) -> None:
        """The rule drops it, as a thought may follow. Where none does, it joins the text to a raw prompt's end."""
        if self._owes_space and not self.thinking and self.state.closed_by == self._start.closed_by:
            written = b"".join(map(self._vocabulary.piece, self.ids()))
            self.answer.feed(written.removesuffix(written.lstrip()).decode())
        self._owes_space = False
