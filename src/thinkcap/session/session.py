"""Steers one choice through as many upstream calls as it needs. No I/O: tokens go in, events and calls come out.

A server cannot be masked step by step, so it runs freely and each token is judged on arrival. The first one that the
rule forbids ends the call. The next call starts from what was kept, with the close appended or the token banned.

`Status` says what the session expects of its caller:

    READY --next_call--> RECEIVING --receive--> READY or DONE
    READY --next_call--> SIDE_CALL --receive or end_call--> READY

`Mode` says how the tokens of a call are judged, and `_NEXT_MODES` lists every change of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from thinkcap.core import (
    CONFIDENT,
    IN_BLOCK,
    MAX_CHAR_TOKENS,
    NO_HINT,
    ClosedBy,
    Delta,
    FinishReason,
    Phase,
    Report,
    State,
    Token,
    Transcript,
    UpstreamError,
)
from thinkcap.session.answer import Answer
from thinkcap.session.call import Call, Chunk, Prompt, Steering
from thinkcap.session.early_closes import EarlyClose, SideCall, early_closes
from thinkcap.session.events import Event, Finish, Reasoning, Sampled
from thinkcap.session.guided_call import GuidedCall
from thinkcap.session.plan import Plan
from thinkcap.session.tool_choice import banned_openers, call_opening, forced_tool
from thinkcap.session.trials import trials_for
from thinkcap.session.usage import Usage

MOST_RETRIES = 4


class Status(Enum):
    READY = auto()  # No call is wanted any more; ask for the next.
    RECEIVING = auto()
    SIDE_CALL = auto()
    DONE = auto()


class Mode(Enum):
    STEER = auto()  # Keep what the rule permits.
    RETRY = auto()  # The model tried a forbidden token; a short call bans them all.
    AWAIT_TOOL_CALL = auto()  # The request demands a call, which is opened once the thought is over.
    OPEN_TOOL_CALL = auto()  # The model would answer instead, so the call is opened now.
    CONSTRAINED = auto()  # The answer is written under the request's schema, and every token is kept as its text.
    GUIDED_TOOL_CALL = auto()  # A tool call's arguments are written under its schema, and go straight to the answer.


_NEXT_MODES = {
    Mode.STEER: {Mode.RETRY, Mode.CONSTRAINED, Mode.GUIDED_TOOL_CALL},
    Mode.RETRY: {Mode.STEER, Mode.CONSTRAINED, Mode.GUIDED_TOOL_CALL},
    Mode.AWAIT_TOOL_CALL: {Mode.OPEN_TOOL_CALL, Mode.STEER},
    Mode.OPEN_TOOL_CALL: {Mode.STEER},
    Mode.CONSTRAINED: set(),
    Mode.GUIDED_TOOL_CALL: {Mode.STEER},
}


class Session:
    def __init__(
        self,
        plan: Plan,
        prompt: Prompt,
        choice: int = 0,
        closes: Sequence[EarlyClose] = (),
        schemas: bool = False,
        start: State | None = None,
    ) -> None:
        """`closes` are the caller's own, beside those that the plan asks for. `schemas`: the upstream takes them."""
        self.status = Status.READY
        self.mode = Mode.AWAIT_TOOL_CALL if plan.request.must_call else Mode.STEER
        self._plan, self._prompt, self._choice = plan, prompt, choice
        self._machine = plan.machine
        self._eos_token_ids = plan.machine.eos_token_ids
        self._max_tokens = plan.max_tokens(prompt.tokens)
        self._transcript = Transcript(plan.machine, start or plan.start(prompt))
        self._events: list[Event] = []
        self._streams_tokens = plan.request.stream and plan.request.wants_tokens
        self._schemas, can_redo = schemas, schemas and not self._streams_tokens  # A redo takes tokens back.
        self._answer = Answer(plan.request, plan.model.calls, choice, self._events.append, can_redo)
        self._early_closes = [*closes, *early_closes(plan.machine), *trials_for(plan.machine)]
        self._side_call: tuple[SideCall, ClosedBy, Token, float] | None = None  # With the token that waits for it.
        self._tokens: list[Token] = []  # All that the next call goes on from.
        self._pending: list[Token] = []  # An open character or marker, which the next call may yet drop.
        self._usage = Usage()
        self._retries = 0
        self._tried: set[int | None] = set()  # The forbidden tokens that the model has written.

    @property
    def wants_more(self) -> bool:
        """Whether the current call should go on."""
        return self.status is Status.RECEIVING or self.status is Status.SIDE_CALL

    @property
    def may_think(self) -> bool:
        """Whether a thought is open, or nothing has been written yet."""
        return self._phase is Phase.BEFORE or self._transcript.thinking

    def report(self) -> Report:
        """As it stands."""
        report = replace(self._machine.report(self._state), mode="steer")
        for close in self._early_closes:
            report = close.amend(report)
        return report

    def take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def next_call(self) -> Call | None:
        """None once the choice has finished."""
        assert not self.wants_more, "the last call has not ended"
        if self.status is Status.READY and self._side_call:
            side = self._side_call[0]
            self.status = Status.SIDE_CALL
            self._call = Call(self._prompt, self._ids() + side.suffix, side.max_tokens, logprobs=0, greedy=True)
            return self._call
        self._pending.clear()
        if self.status is Status.READY:
            self._force(self._machine.forced_run(self._state))
            if self._is_time_for_tool_call():
                self._open_tool_call()
            if not self._tokens_left:
                self._finish("length")
            if self._answer.redo:
                self._guide_tool_call()
        if self.status is Status.DONE:
            return None
        if self._plan.request.constraint and self._phase in (Phase.AFTER, Phase.ANSWER):
            self._enter(Mode.CONSTRAINED)
        self._call, self.status = self._make_call(), Status.RECEIVING
        self._usage.begin(self._call)
        return self._call

    def receive(self, chunk: Chunk, now: float = 0) -> None:
        """`now` is when it arrived, in seconds on any clock."""
        for close in self._early_closes:
            close.observe(self._call, chunk)
        if self.status is Status.SIDE_CALL and self._side_call:
            if (closes := self._side_call[0].receive(chunk)) is not None:
                self._end_side_call(closes)
            return
        self._usage.add(chunk)
        for token in chunk.tokens:
            if self.status is Status.RECEIVING:
                self._on_token(token, chunk.hint, now, chunk.unsteered)
        if self.status is Status.RECEIVING and chunk.end == "stop":
            self._on_eos(chunk.eos)
        elif self.status is Status.RECEIVING and chunk.end == "length":
            self._on_limit()
        elif self.status is Status.RECEIVING and chunk.end == "loop":
            self._on_loop()

    def end_call(self) -> None:
        """The upstream will send no more. Only a side call may break off."""
        if self.status is Status.RECEIVING:
            raise UpstreamError("the upstream's reply broke off")
        if self.status is Status.SIDE_CALL:
            self._end_side_call(closes=False)

    def drop_schema(self) -> bool:
        """The upstream has refused the current call. Returns whether it is worth making without a tool's schema."""
        if self.status is not Status.RECEIVING or not self._call.schema or self._ids() != self._call.generated:
            return False
        self._guided.schema, self.status = None, Status.READY
        return True

    # Making calls.

    def _make_call(self) -> Call:
        request, may_think = self._plan.request, self.may_think
        max_tokens, ban = self._tokens_left, self._machine.directive(self._state).ban
        steering: Steering | None = Steering(self._machine, self._state, self._tokens_left)
        if not self._is_steering:
            ban, steering = (), None
        elif self.mode is Mode.RETRY:
            max_tokens = MAX_CHAR_TOKENS  # The whole ban holds for one character only.
        else:
            ban = self._machine.lasting_ban(self._state) if self._tried else ()  # Some servers refuse any ban.
            if may_think:
                max_tokens = self._machine.tokens_to_cut(self._state)
        watching = self._early_closes if may_think or self._phase is Phase.PREAMBLE else []
        wanted = (request.logprobs, *(close.logprobs for close in watching))
        return Call(
            self._prompt,
            self._ids(),
            max(min(max_tokens, self._tokens_left), 1),
            banned_openers(self._plan.model, request) + self._tried_first(ban),
            constrained=self.mode is Mode.CONSTRAINED,
            schema=self._guided.schema if self.mode is Mode.GUIDED_TOOL_CALL else None,
            logprobs=max((count for count in wanted if count is not None), default=None),
            steering=steering,
        )

    def _tried_first(self, ban: tuple[int, ...]) -> tuple[int, ...]:
        """A server may take only the start of a long ban."""
        return tuple(sorted(ban, key=lambda token: token not in self._tried))

    def _is_time_for_tool_call(self) -> bool:
        """Once the thought is over, or the model has shown that it will have none."""
        if self.mode is Mode.AWAIT_TOOL_CALL:
            return not self._transcript.thinking and (self._closed or self._phase is not Phase.BEFORE)
        return self.mode is Mode.OPEN_TOOL_CALL

    def _open_tool_call(self) -> None:
        self._enter(Mode.STEER)
        opening = call_opening(self._plan.model, self._plan.request, self._ids() if self._closed else [])
        is_guided = self._schemas and len(opening) < self._tokens_left
        self._answer.expect_call(forced_tool(self._plan.request) if is_guided else None)
        self._force(opening)

    def _guide_tool_call(self) -> None:
        self._enter(Mode.GUIDED_TOOL_CALL)
        self._guided = GuidedCall(self._plan, self._answer)
        # The rule has no say inside a call, so its state stands. What the transcript still holds was the call's.
        self._transcript = Transcript(self._machine, self._state._replace(eos_token_id=None))
        kept, opening = self._guided.rewind(self._tokens)
        del self._tokens[kept:]
        self._add_to_tool_call(opening)

    def _add_to_tool_call(self, ids: list[int]) -> None:
        for each in ids[: self._tokens_left]:
            self._add(Token(each, forced=True))
        if not self._tokens_left:
            self._finish("length")

    # Judging what comes back.

    def _on_token(self, token: Token, hint: int, now: float, unsteered: bool = False) -> None:
        if hint == CONFIDENT:  # The engine has steered itself, and this token begins the close.
            self._transcript.request_close("confidence")
        before = (
            self._machine.replay(self._state, [each.id for each in self._pending]) if self._pending else self._state
        )
        directive = self._machine.directive(before)
        if directive.force is not None and unsteered and token.id not in self._eos_token_ids:
            self._transcript.state = self._machine.credit_own_close(self._state, token.id)
        if not self._tokens_left:
            self.status = Status.READY
        elif self._early_closes and self._closes_early(before, token, now):
            pass
        elif token.id in self._eos_token_ids:
            self._on_eos(token)
        elif self.mode is Mode.GUIDED_TOOL_CALL:
            self._add(token)
            self._guided.receive(token)
            self._heed_answer()
        elif self.mode is Mode.CONSTRAINED:
            self._keep(token)
        elif not directive.permits(token.id):
            self._on_forbidden(token)
        else:
            self._on_permitted(before, token, hint)
            if self.mode is Mode.RETRY and not self._pending and self._machine.directive(self._state) is not directive:
                self._end_call(Mode.STEER)

    def _on_permitted(self, before: State, token: Token, hint: int) -> None:
        after, awaiting = self._machine.parse_state_after(before, token.id), self.mode is Mode.AWAIT_TOOL_CALL
        begins_answer = after.phase in (Phase.PREAMBLE, Phase.ANSWER)
        constrained = bool(self._plan.request.constraint) and not self._transcript.thinking
        if begins_answer and constrained:
            self._end_call(Mode.CONSTRAINED)
        elif begins_answer and (awaiting or self._plan.request.constraint):
            self._on_answer_for_tool_call()
        elif (
            after.owed
            or (constrained and after.partial)
            or (awaiting and self._may_lead_elsewhere(self._machine.advance(before, token.id)))
        ):
            self._pending.append(token)
        else:
            for each in (*self._pending, token):
                self._keep(each, hint)
            self._pending.clear()
            if awaiting and self._closed:
                self._end_call()

    def _may_lead_elsewhere(self, state: State) -> bool:
        """Whether the last tokens may turn out to be an answer's header, or the opener of another call."""
        parsed = self._machine.parse_state(state)
        return not state.closed_by and (bool(parsed.partial) or parsed.phase in (Phase.BEFORE, Phase.AFTER))

    def _on_answer_for_tool_call(self) -> None:
        if self._transcript.thinking:
            self._close("tool_call")
        else:
            self._end_call(Mode.OPEN_TOOL_CALL)

    def _on_forbidden(self, token: Token) -> None:
        if self._is_forcing:
            self._end_call()
        elif self._transcript.thinking:
            self._close(self._state.cause)  # The next character does not fit.
        elif self.mode is Mode.AWAIT_TOOL_CALL:
            self._on_answer_for_tool_call()
        elif self._machine.spells_end_marker(self._state, token.id):
            self._keep(token)  # The transcript drops it whole, where a retry would leave its first half.
        elif not self._retry(token.id):
            self._add(token)  # The model goes on from it, but the client never sees its text.

    def _on_eos(self, token: Token | None) -> None:
        # The upstream may stop at ids that the model's files do not list, or not say which it was.
        known = token.id if token and token.id in self._eos_token_ids else min(self._eos_token_ids, default=None)
        steering = self._is_steering
        too_soon = steering and known is not None and not self._machine.directive(self._state).permits(known)
        if steering and (self._is_forcing or self._transcript.thinking):
            self._close("eos")
        elif self.mode is Mode.AWAIT_TOOL_CALL:
            self._on_answer_for_tool_call()
        elif self.mode is Mode.GUIDED_TOOL_CALL and (closing := self._guided.end()) is not None:
            self._end_call(Mode.STEER)
            self._add_to_tool_call(closing)
        elif not (too_soon and self._retry(known)):
            if known is not None and self._tokens_left:
                self._add(token or Token(known))
                self._say(self._transcript.append(known))
            self._finish("stop", token.id if token else None)

    def _on_limit(self) -> None:
        self._end_call(Mode.STEER if self.mode is Mode.RETRY else self.mode)
        call = self._call
        received = len(self._tokens) - len(call.generated)
        if self._transcript.thinking and self._is_steering:
            # Some upstreams never send the tokens of an unfinished character.
            if not received or (
                received < call.max_tokens and self._machine.tokens_to_cut(self._state) < MAX_CHAR_TOKENS
            ):
                self._close(self._state.cause)
        elif not received or len(call.generated) + call.max_tokens == self._max_tokens:
            self._finish("length")

    def _on_loop(self) -> None:
        if self._transcript.thinking:
            self._close("loop")
        else:
            self._finish("length")

    # Closing early.

    def _closes_early(self, before: State, token: Token, now: float) -> bool:
        """Whether a close or a side call takes the token's place. A model that is closing by itself is left to."""
        if self._machine.phase(before) is not Phase.THINKING:
            return False
        for close in self._early_closes:
            verdict = close.judge(before, token, now)
            if verdict and self._machine.parse_state_after(before, token.id).phase in IN_BLOCK:
                if isinstance(verdict, SideCall):
                    self._side_call = verdict, close.cause, token, now
                    self._end_call()
                else:
                    self._close(close.cause)
                return True
        return False

    def _end_side_call(self, closes: bool) -> None:
        assert self._side_call
        _, cause, token, arrival = self._side_call
        self._side_call, self.status = None, Status.READY
        if closes:
            self._close(cause)
        else:
            self._on_token(token, NO_HINT, arrival)  # To sample it again would give the model a second chance to stop.

    def _close(self, cause: ClosedBy) -> None:
        self._end_call()
        if not self._is_forcing:
            self._transcript.request_close(cause)
            if not self._is_forcing:  # The prompt itself ends inside a character.
                self._finish("length")

    # Changing state.

    def _enter(self, mode: Mode) -> None:
        assert mode is self.mode or mode in _NEXT_MODES[self.mode], f"{self.mode} cannot lead to {mode}"
        self.mode = mode

    def _end_call(self, next_mode: Mode | None = None) -> None:
        self._enter(next_mode or self.mode)
        if self.status is Status.RECEIVING:
            self.status = Status.READY

    def _retry(self, forbidden: int | None) -> bool:
        self._tried.add(forbidden)
        self._retries += 1
        if self._retries > MOST_RETRIES:
            self._enter(Mode.STEER)
            return False
        self._end_call(Mode.RETRY)
        return True

    def _force(self, ids: list[int]) -> None:
        for each in ids[: self._tokens_left]:
            self._keep(Token(each, forced=True))

    def _keep(self, token: Token, hint: int = NO_HINT) -> None:
        self._add(token)
        verbatim = self.mode is Mode.CONSTRAINED
        self._say(self._transcript.record_verbatim(token) if verbatim else self._transcript.record(token, hint))
        self._heed_answer()

    def _heed_answer(self) -> None:
        if self._answer.over:
            self._finish("stop")
        elif self._answer.redo:
            self._end_call()

    def _add(self, token: Token) -> None:
        self._tokens.append(token)
        if self._streams_tokens:
            self._events.append(Sampled(self._choice, token))

    def _say(self, delta: Delta) -> None:
        if delta.reasoning:
            self._events.append(Reasoning(self._choice, delta.reasoning))
        if delta.content:
            self._answer.feed(delta.content)

    def _finish(self, reason: FinishReason, eos_token_id: int | None = None) -> None:
        if self.status is Status.DONE:
            return
        self._say(self._transcript.finish())
        reason = self._answer.finish(reason)
        self.status = Status.READY if self._answer.redo else Status.DONE
        if self._answer.redo:
            return
        forced_tokens = sum(token.forced for token in self._tokens)  # The rule does not count a tool call's opening.
        finish = Finish(
            self._choice,
            reason=reason,
            stop_sequence=self._answer.stops.matched,
            prompt_tokens=self._usage.prompt_tokens or self._prompt.tokens,
            completion_tokens=len(self._tokens),
            report=replace(self.report(), eos_token_id=eos_token_id, forced_tokens=forced_tokens),
            tokens=self._tokens,
            cached_tokens=self._usage.cached_within(self._prompt.tokens),
            timings=self._usage.timings(),
        )
        self._events.append(finish)

    def _ids(self) -> list[int]:
        return [token.id for token in self._tokens]

    @property
    def _state(self) -> State:
        return self._transcript.state

    @property
    def _phase(self) -> Phase:
        return self._machine.phase(self._state)

    @property
    def _closed(self) -> bool:
        return self._state.closed_by is not None

    @property
    def _is_steering(self) -> bool:
        return self.mode not in (Mode.CONSTRAINED, Mode.GUIDED_TOOL_CALL)

    @property
    def _is_forcing(self) -> bool:
        return self._machine.directive(self._state).force is not None

    @property
    def _tokens_left(self) -> int:
        return self._max_tokens - len(self._tokens)
