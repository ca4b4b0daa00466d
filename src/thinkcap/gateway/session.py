"""Steers one choice through as many upstream calls as it needs. No I/O: tokens go in, events and calls come out.

An upstream cannot be masked step by step, so it runs freely and each token is judged on arrival. The first one that
the rule forbids ends the call. The next call starts from what was kept, with the close appended or the token banned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from math import inf
from typing import Literal, NamedTuple

from thinkcap.core import (
    CONFIDENT,
    IN_BLOCK,
    MAX_CHAR_TOKENS,
    NO_HINT,
    ClosedBy,
    Delta,
    Phase,
    State,
    Transcript,
    is_confident,
)
from thinkcap.gateway.answer import Answer
from thinkcap.gateway.events import Event, Finish, FinishReason, Reasoning
from thinkcap.gateway.plan import Plan
from thinkcap.gateway.tool_choice import banned_openers, call_opening

MOST_RETRIES = 4


@dataclass(frozen=True)
class Prompt:
    """A text-level upstream has the text, and ids for its end only."""

    ids: list[int]
    tokens: int
    text: str = ""


@dataclass(frozen=True)
class Call:
    """Go on from the prompt and `generated`."""

    prompt: Prompt
    generated: list[int]
    max_tokens: int  # As far as the cut.
    ban: tuple[int, ...]
    constrained: bool
    # An engine in this process can steer itself from here, for all of the room that is left.
    state: State
    room: int
    watched: int | None = None  # Say how far this token is behind the best, at each step.


class Chunk(NamedTuple):
    """Tokens from the upstream. With `end`, the call is over; `eos` is the token that ended it, if known."""

    tokens: list[int]
    end: Literal["stop", "length"] | None = None
    eos: int | None = None
    hint: int = NO_HINT
    gaps: Sequence[float] = ()  # One for each token, if the call watches one.
    prompt_tokens: int | None = None  # This call's, from an upstream that counts better than we can.


class Session:
    def __init__(self, plan: Plan, prompt: Prompt, choice: int) -> None:
        self.listening = False
        """Whether more of the current call is wanted."""
        self._plan, self._prompt, self._choice = plan, prompt, choice
        self._machine = plan.machine
        self._eos_token_ids = plan.machine.table.alphabet.eos_token_ids
        self._max_tokens = plan.max_tokens(prompt.tokens)
        self._transcript = Transcript(plan.machine, plan.machine.start(prompt.ids, self._max_tokens))
        self._events: list[Event] = []
        self._answer = Answer(plan.request, plan.model.calls, choice, self._events.append)
        self._generated: list[int] = []
        self._unsettled: list[int] = []  # An open character or marker, which the next call may yet drop.
        self._prompt_tokens: int | None = None
        self._deadline = inf
        self._retries = 0
        self._retrying = self._constrained = self._finished = False
        self._owes_tool_call, self._would_answer = plan.request.must_call, False
        self._opening_tokens = 0

    def take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def next_call(self) -> Call | None:
        """None once the choice has finished."""
        self._unsettled.clear()
        if not self._finished:
            for token in self._machine.forced_run(self._state)[: self._room]:
                self._keep(token)
            if self._owes_tool_call:
                self._open_tool_call()
        if not self._finished and not self._room:
            self._finish("length")
        if self._finished:
            return None
        phase, ban = self._phase(self._state), self._machine.directive(self._state).ban
        self._constrained |= bool(self._plan.request.constraint) and phase in (Phase.AFTER, Phase.ANSWER)
        if self._constrained:
            self._retrying, limit, ban = False, self._room, ()
        elif self._retrying:
            limit = MAX_CHAR_TOKENS  # The whole ban holds for one character only.
        else:
            limit = self._machine.tokens_to_cut(self._state) if phase in (Phase.BEFORE, *IN_BLOCK) else self._room
            lasting = (
                self._machine.parse_state(self._state).close_forced
                and not self._machine.parse_state(self._state).partial
            )
            ban = tuple(token for token in ban if lasting and token not in self._eos_token_ids)
        limit, ban = max(min(limit, self._room), 1), ban + banned_openers(self._plan.model, self._plan.request)
        watches = self._machine.policy.confidence_margin and phase in (Phase.BEFORE, Phase.PREAMBLE, *IN_BLOCK)
        watched = self._machine.table.end_first_id if watches else None
        self._call = Call(
            self._prompt, [*self._generated], limit, ban, self._constrained, self._state, self._room, watched
        )
        self.listening = True
        return self._call

    def receive(self, chunk: Chunk, now: float = 0) -> None:
        """`now` is when it arrived, in seconds on any clock."""
        if chunk.prompt_tokens and self._prompt_tokens is None:
            self._prompt_tokens = chunk.prompt_tokens - len(self._call.generated)
        for token, gap in zip(chunk.tokens, chain(chunk.gaps, repeat(inf)), strict=False):
            if self.listening:
                self._judge(token, chunk.hint, gap)
        if self.listening and chunk.end == "stop":
            self._on_eos(chunk.eos)
        elif self.listening and chunk.end == "length":
            self._on_limit()
        if self._plan.think_seconds is not None and self._transcript.thinking and not self._finished:
            self._deadline = min(self._deadline, now + self._plan.think_seconds)
            if now >= self._deadline and self._machine.directive(self._state).force is None:
                self._close("deadline")

    def _judge(self, token: int, hint: int, gap: float) -> None:
        if hint == CONFIDENT:  # The engine has steered itself, and this token begins the close.
            self._transcript.request_close("confidence")
        before = self._machine.replay(self._state, self._unsettled)
        directive = self._machine.directive(before)
        if not self._room:
            self.listening = False
        elif directive.exit and is_confident(gap, directive.exit.margin):
            self._close("confidence")
        elif token in self._eos_token_ids:
            self._on_eos(token)
        elif self._constrained:
            self._keep(token)
        elif not directive.permits(token):
            self._on_forbidden(token)
        elif self._plan.request.constraint and self._begins_answer(before, token):
            self._constrained, self.listening = True, False
        elif self._owes_tool_call and self._begins_answer(before, token):
            self._on_answer_for_tool_call()
        elif self._machine.parse_state_after(before, token).owed or (
            self._owes_tool_call and self._may_lead_elsewhere(self._machine.advance(before, token))
        ):
            self._unsettled.append(token)
        else:
            for each in (*self._unsettled, token):
                self._keep(each, hint)
            self._unsettled.clear()
            if self._retrying and self._machine.directive(self._state) is not directive:
                self._retrying = self.listening = False
            if self._owes_tool_call and self._state.closed_by:
                self.listening = False

    def _may_lead_elsewhere(self, state: State) -> bool:
        """Whether the last tokens may turn out to be an answer's header, or the opener of another call."""
        place = self._machine.parse_state(state)
        return not state.closed_by and (bool(place.partial) or place.phase is Phase.BEFORE)

    def _on_answer_for_tool_call(self) -> None:
        if self._transcript.thinking:
            self._close("tool_call")
        else:
            self._would_answer, self.listening = True, False

    def _open_tool_call(self) -> None:
        """Once the thought is over, or the model has shown that it will have none."""
        closed, may_think = self._state.closed_by, self._phase(self._state) is Phase.BEFORE and not self._would_answer
        if self._transcript.thinking or (may_think and not closed):
            return
        opening = call_opening(self._plan.model, self._plan.request, self._generated if closed else [])[: self._room]
        self._owes_tool_call, self._opening_tokens = False, len(opening)
        for token in opening:
            self._keep(token)

    def _on_forbidden(self, token: int) -> None:
        if self._machine.directive(self._state).force is not None:
            self.listening = False
        elif self._phase(self._state) in IN_BLOCK:
            self._close(self._state.cause)  # The next character does not fit.
        elif not self._retry():
            self._generated.append(token)  # The model goes on from it, but the client never sees it.

    def _on_eos(self, token: int | None) -> None:
        # The upstream may stop at ids that the model's files do not list, or not say which it was.
        known = token if token in self._eos_token_ids else min(self._eos_token_ids, default=None)
        directive = self._machine.directive(self._state)
        if not self._constrained and (directive.force is not None or self._phase(self._state) in IN_BLOCK):
            self._close("eos")
        elif self._owes_tool_call:
            self._on_answer_for_tool_call()
        elif self._constrained or known is None or directive.permits(known) or not self._retry():
            if known is not None and self._room:
                self._keep(known)
            self._finish("stop", token)

    def _on_limit(self) -> None:
        self.listening = self._retrying = False
        received = len(self._generated) - len(self._call.generated)
        if self._phase(self._state) in IN_BLOCK and not self._constrained:
            # Some upstreams never send the tokens of an unfinished character.
            if not received or (
                received < self._call.max_tokens and self._machine.tokens_to_cut(self._state) < MAX_CHAR_TOKENS
            ):
                self._close(self._state.cause)
        elif not received or self._call.max_tokens == self._call.room:
            self._finish("length")

    def _close(self, cause: ClosedBy) -> None:
        self.listening = False
        if self._machine.directive(self._state).force is None:
            self._transcript.request_close(cause)
            if self._machine.directive(self._state).force is None:  # The prompt itself ends inside a character.
                self._finish("length")

    def _retry(self) -> bool:
        self._retries += 1
        self._retrying = self._retries <= MOST_RETRIES
        self.listening = not self._retrying
        return self._retrying

    def _keep(self, token: int, hint: int = NO_HINT) -> None:
        self._generated.append(token)
        self._say(self._transcript.append(token, hint))
        if self._answer.over:
            self._finish("stop")

    def _say(self, delta: Delta) -> None:
        if delta.reasoning:
            self._events.append(Reasoning(self._choice, delta.reasoning))
        if delta.content:
            self._answer.feed(delta.content)

    def _finish(self, reason: FinishReason, eos: int | None = None) -> None:
        if self._finished:
            return
        self._finished, self.listening = True, False
        self._say(self._transcript.finish())
        reason, state = self._answer.finish(reason), self._state
        state = state._replace(eos_token_id=eos, forced_tokens=state.forced_tokens + self._opening_tokens)
        report = self._plan.report(self._machine.report(state), mode="steer")
        counts = self._prompt_tokens or self._prompt.tokens, len(self._generated)
        self._events.append(Finish(self._choice, reason, self._answer.stops.matched, *counts, report))

    def _begins_answer(self, state: State, token: int) -> bool:
        return self._machine.parse_state_after(state, token).phase in (Phase.PREAMBLE, Phase.ANSWER)

    def _phase(self, state: State) -> Phase:
        return self._machine.parse_state(state).phase

    @property
    def _state(self) -> State:
        return self._transcript.state

    @property
    def _room(self) -> int:
        return self._max_tokens - len(self._generated)
