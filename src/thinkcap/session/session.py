"""Steers one choice through as many upstream calls as it needs. No I/O: tokens go in, events and calls come out.

A server cannot be masked step by step, so it runs freely and each token is judged on arrival. The first one that the
rule forbids ends the call. The next call starts from what was kept, with the close appended or the token banned.
`states.py` names the states.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from thinkcap.chat.events import Event, Finish
from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt, Steering
from thinkcap.core import (
    CONFIDENT,
    IN_BLOCK,
    MAX_CHAR_TOKENS,
    NO_HINT,
    ClosedBy,
    Fault,
    FinishReason,
    ParseState,
    Phase,
    Report,
    State,
    Token,
    UpstreamError,
)
from thinkcap.session.bans import Bans
from thinkcap.session.closes.early import EarlyClose, SideCall, early_closes
from thinkcap.session.closes.trials import trials_for
from thinkcap.session.guided_call import GuidedCall
from thinkcap.session.output import Output
from thinkcap.session.plan import Plan
from thinkcap.session.replay import Replay
from thinkcap.session.states import NEXT_STAGES, UNSTEERED, Stage, Status
from thinkcap.session.tool_choice import banned_openers, call_opening, forced_tool
from thinkcap.session.usage import Usage

_VISIBLE = (Phase.PREAMBLE, Phase.ANSWER)


class _Interruption(NamedTuple):
    """A side call, and the token that waits for its verdict."""

    call: SideCall
    cause: ClosedBy
    token: Token
    arrival: float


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
        """`closes` are the caller's own, beside those that the plan asks for. `schemas` is whether the upstream takes
        them. `start` saves reading the prompt again for each of its choices.
        """
        self.status = Status.READY
        self.stage = Stage.AWAIT_TOOL_CALL if plan.request.must_call else Stage.STEER
        self._plan, self._prompt, self._schemas = plan, prompt, schemas
        self._machine, self._eos_token_ids = plan.machine, plan.machine.eos_token_ids
        self._out = Output(plan, start or plan.start(prompt), plan.max_tokens(prompt.tokens), choice, schemas)
        self._pending: list[Token] = []  # An open character or marker, which the next call may yet drop.
        self._early_closes = [*closes, *early_closes(plan.machine), *trials_for(plan.machine)]
        self._side_call: _Interruption | None = None
        self._bans, self._usage = Bans(plan.machine), Usage()
        self._replay, self._resumes = Replay(), 0

    @property
    def wants_more(self) -> bool:
        """Whether the current call should go on."""
        return self.status is Status.RECEIVING or self.status is Status.SIDE_CALL

    @property
    def may_think(self) -> bool:
        """Whether a thought is open, or nothing has been written yet."""
        return self._out.phase is Phase.BEFORE or self._out.thinking

    @property
    def progress(self) -> int:
        """The tokens that have been kept."""
        return len(self._out.tokens)

    def report(self) -> Report:
        """As it stands."""
        report = replace(self._machine.report(self._out.state), mode="steer", resumes=self._resumes)
        for close in self._early_closes:
            report = close.amend(report)
        return report

    def take_events(self) -> list[Event]:
        return self._out.take_events()

    def next_call(self, now: float = 0) -> GenerateRequest | None:
        """None once the choice has finished. `now` is in seconds, on any clock."""
        assert not self.wants_more, "the last call has not ended"
        if self.status is Status.INTERRUPTED:
            self.status, self._replay = Status.RECEIVING, Replay(self._out.tokens[len(self._call.generated) :])
            return self._call
        if self.status is Status.READY and self._side_call:
            side = self._side_call.call
            self.status = Status.SIDE_CALL
            self._call = GenerateRequest(
                self._prompt, self._out.ids() + side.suffix, side.max_tokens, logprobs=0, greedy=True
            )
            return self._call
        self._pending.clear()
        if self.status is Status.READY:
            if self._out.thinking and (due := next((each for each in self._early_closes if each.is_due(now)), None)):
                self._out.transcript.request_close(due.cause)  # That saves a call for a single token.
            self._force(self._machine.forced_run(self._out.state))
            if self._is_time_for_tool_call():
                self._open_tool_call()
            if not self._out.tokens_left:
                self._finish("length")
            if self._out.answer.redo:
                self._guide_tool_call()
        if self.status is Status.DONE:
            return None
        if self._plan.request.constraint and self._out.phase in (Phase.AFTER, Phase.ANSWER):
            self._enter(Stage.CONSTRAINED)
        self._call, self.status = self._make_call(), Status.RECEIVING
        self._usage.begin(self._call)
        return self._call

    def receive(self, chunk: Chunk, now: float = 0) -> None:
        """`now` is when it arrived."""
        for close in self._early_closes:
            close.observe(self._call, chunk)
        if self.status is Status.SIDE_CALL and self._side_call:
            if (closes := self._side_call.call.receive(chunk)) is not None:
                self._end_side_call(closes)
            return
        self._usage.add(chunk)
        for token in self._replay.new_tokens(chunk.tokens, ends=bool(chunk.end)):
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
            raise UpstreamError("the upstream's reply broke off", kind=Fault.BROKEN)
        if self.status is Status.SIDE_CALL:
            self._end_side_call(closes=False)

    def resume(self) -> bool:
        """The current call has failed. Returns whether the next can go on from what was kept, as it always can here."""
        if self.status is Status.RECEIVING:
            self.status = Status.INTERRUPTED if self.stage in UNSTEERED else Status.READY
        self._resumes += 1
        return True

    def drop_schema(self) -> bool:
        """The upstream has refused the current call. Returns whether it is worth making without a tool's schema."""
        if self.status is not Status.RECEIVING or not self._call.schema or self._out.ids() != self._call.generated:
            return False
        self._guided.schema, self.status = None, Status.READY
        return True

    # Making calls.

    def _make_call(self) -> GenerateRequest:
        request, may_think, steers = self._plan.request, self.may_think, self.stage not in UNSTEERED
        max_tokens = self._out.tokens_left
        if self.stage is Stage.RETRY:
            max_tokens = MAX_CHAR_TOKENS  # The whole ban holds for one character only.
        elif steers and may_think:
            max_tokens = self._machine.tokens_to_cut(self._out.state)
        ban = self._bans.for_call(self._out.state, retrying=self.stage is Stage.RETRY) if steers else ()
        watching = self._early_closes if may_think or self._out.phase is Phase.PREAMBLE else []
        wanted = (request.logprobs, *(close.logprobs for close in watching))
        return GenerateRequest(
            self._prompt,
            self._out.ids(),
            max(min(max_tokens, self._out.tokens_left), 1),
            banned_openers(self._plan.model, request) + ban,
            constrained=self.stage is Stage.CONSTRAINED,
            schema=self._guided.schema if self.stage is Stage.GUIDED_TOOL_CALL else None,
            logprobs=max((count for count in wanted if count is not None), default=None),
            steering=Steering(self._machine, self._out.state, self._out.tokens_left) if steers else None,
        )

    def _is_time_for_tool_call(self) -> bool:
        """Once the thought is over, or the model has shown that it will have none."""
        if self.stage is Stage.AWAIT_TOOL_CALL:
            return not self._out.thinking and (self._out.closed or self._out.phase is not Phase.BEFORE)
        return self.stage is Stage.OPEN_TOOL_CALL

    def _open_tool_call(self) -> None:
        self._enter(Stage.STEER)
        opening = call_opening(self._plan.model, self._plan.request, self._out.ids() if self._out.closed else [])
        is_guided = self._schemas and len(opening) < self._out.tokens_left
        self._out.answer.expect_call(forced_tool(self._plan.request) if is_guided else None)
        self._force(opening)

    def _guide_tool_call(self) -> None:
        self._enter(Stage.GUIDED_TOOL_CALL)
        self._guided = GuidedCall(self._plan, self._out.answer)
        kept, opening = self._guided.rewind(self._out.tokens)
        self._out.rewind_tool_call(kept)
        self._add_to_tool_call(opening)

    def _add_to_tool_call(self, ids: list[int]) -> None:
        for each in ids[: self._out.tokens_left]:
            self._out.add(Token(each, forced=True))
        if not self._out.tokens_left:
            self._finish("length")

    # Judging what comes back.

    def _on_token(self, token: Token, hint: int, now: float, unsteered: bool = False) -> None:
        if hint == CONFIDENT:  # The engine has steered itself, and this token begins the close.
            self._out.transcript.request_close("confidence")
        before = self._out.transcript.state
        if self._pending:
            before = self._machine.replay(before, [each.id for each in self._pending])
        directive = self._machine.directive(before)
        if directive.force is not None and unsteered and token.id not in self._eos_token_ids:
            self._out.transcript.state = self._machine.credit_own_close(self._out.state, token.id)
        if not self._out.tokens_left:
            self.status = Status.READY
        elif self._early_closes and self._closes_early(before, token, now):
            pass
        elif token.id in self._eos_token_ids:
            self._on_eos(token)
        elif self.stage in UNSTEERED:
            self._on_unsteered(token)
        elif not directive.permits(token.id):
            self._on_forbidden(token)
        else:
            self._on_permitted(before, token, hint)
            if (
                self.stage is Stage.RETRY
                and not self._pending
                and self._machine.directive(self._out.state) is not directive
            ):
                self._end_call(Stage.STEER)

    def _on_unsteered(self, token: Token) -> None:
        if self.stage is Stage.CONSTRAINED:
            self._out.keep_verbatim(token)
        else:
            self._out.add(token)
            self._guided.receive(token)
        self._follow_answer()

    def _on_permitted(self, before: State, token: Token, hint: int) -> None:
        after, awaiting = self._machine.parse_state_after(before, token.id), self.stage is Stage.AWAIT_TOOL_CALL
        begins_answer = after.phase in _VISIBLE
        constrained = bool(self._plan.request.constraint) and not self._out.thinking
        if begins_answer and constrained:
            self._end_call(Stage.CONSTRAINED)
        elif begins_answer and (awaiting or self._plan.request.constraint):
            self._on_answer_for_tool_call()
        elif self._call_reaches_ceiling(before, after, token):
            self._close_before_call()
        elif self._calls_unoffered_tool(after):
            self._answer_in_place_of_call()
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
            if awaiting and self._out.closed:
                self._end_call()

    def _call_reaches_ceiling(self, before: State, after: ParseState, token: Token) -> bool:
        in_call = after.in_thought_call or self._machine.parse_state(before).in_thought_call
        return in_call and self._out.can_take_back and self._machine.call_reaches_ceiling(before, token.id)

    def _close_before_call(self) -> None:
        self._out.take_back()
        self._out.transcript.request_close(self._out.state.cause)
        self._end_call()

    def _calls_unoffered_tool(self, after: ParseState) -> bool:
        """Some models call the tools that they were trained with. A raw prompt may offer tools that we cannot see."""
        return after.in_answer_call and not self._machine.policy.tools and bool(self._plan.request.messages)

    def _answer_in_place_of_call(self) -> None:
        """Each time costs an upstream call, so a model that insists is stopped."""
        self._out.take_back()
        self._end_call()
        if self._bans.may_retry(None):
            self._force(self._machine.answer_opening(self._out.state))
        else:
            self._finish("stop")

    def _may_lead_elsewhere(self, state: State) -> bool:
        """Whether the last tokens may turn out to be an answer's header, or the opener of another call."""
        parsed = self._machine.parse_state(state)
        return not state.closed_by and (bool(parsed.partial) or parsed.phase in (Phase.BEFORE, Phase.AFTER))

    def _on_answer_for_tool_call(self) -> None:
        if self._out.thinking:
            self._close("tool_call")
        else:
            self._end_call(Stage.OPEN_TOOL_CALL)

    def _on_forbidden(self, token: Token) -> None:
        if self._out.is_forcing:
            self._end_call()
        elif self._out.thinking:
            self._close(self._out.state.cause)  # The next character does not fit.
        elif self.stage is Stage.AWAIT_TOOL_CALL:
            self._on_answer_for_tool_call()
        elif self._machine.spells_end_marker(self._out.state, token.id):
            self._keep(token)  # The transcript drops it whole, where a retry would leave its first half.
        elif self._out.transcript.in_quotation:
            self._keep(token)  # There it is text, which the rule's few states cannot know.
        elif not self._retry(token.id):
            self._out.add(token)  # The model goes on from it, but the client never sees its text.

    def _on_eos(self, token: Token | None) -> None:
        # The upstream may stop at ids that the model's files do not list, or not say which it was.
        known = token.id if token and token.id in self._eos_token_ids else min(self._eos_token_ids, default=None)
        steering = self.stage not in UNSTEERED
        too_soon = steering and known is not None and not self._machine.directive(self._out.state).permits(known)
        if steering and (self._out.is_forcing or self._out.thinking):
            self._close("eos")
        elif self.stage is Stage.AWAIT_TOOL_CALL:
            self._on_answer_for_tool_call()
        elif self.stage is Stage.GUIDED_TOOL_CALL and (closing := self._guided.end()) is not None:
            self._end_call(Stage.STEER)
            self._add_to_tool_call(closing)
        elif not (too_soon and self._retry(known)):
            if known is not None and self._out.tokens_left:
                self._out.keep_eos(token or Token(known), known)
            self._finish("stop", token.id if token else None)

    def _on_limit(self) -> None:
        self._end_call(Stage.STEER if self.stage is Stage.RETRY else self.stage)
        call = self._call
        received = len(self._out.tokens) - len(call.generated)
        if self._out.thinking and self.stage not in UNSTEERED:
            # Some upstreams never send the tokens of an unfinished character.
            if not received or (
                received < call.max_tokens and self._machine.tokens_to_cut(self._out.state) < MAX_CHAR_TOKENS
            ):
                self._close(self._out.state.cause)
        elif not received or len(call.generated) + call.max_tokens == self._out.max_tokens:
            self._finish("length")

    def _on_loop(self) -> None:
        if self._out.thinking:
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
                    self._side_call = _Interruption(verdict, close.cause, token, now)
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
        if not self._out.is_forcing:
            self._out.transcript.request_close(cause)
            if not self._out.is_forcing:  # The prompt itself ends inside a character.
                self._finish("length")

    # Changing state.

    def _enter(self, stage: Stage) -> None:
        assert stage is self.stage or stage in NEXT_STAGES[self.stage], f"{self.stage} cannot lead to {stage}"
        self.stage = stage

    def _end_call(self, next_stage: Stage | None = None) -> None:
        self._enter(next_stage or self.stage)
        if self.status is Status.RECEIVING:
            self.status = Status.READY

    def _retry(self, forbidden: int | None) -> bool:
        if not self._bans.may_retry(forbidden):
            self._enter(Stage.STEER)
            return False
        self._end_call(Stage.RETRY)
        return True

    def _force(self, ids: list[int]) -> None:
        for each in ids[: self._out.tokens_left]:
            self._keep(Token(each, forced=True))

    def _keep(self, token: Token, hint: int = NO_HINT) -> None:
        self._out.keep(token, hint)
        self._follow_answer()

    def _follow_answer(self) -> None:
        if self._out.answer.over:
            self._finish("stop")
        elif self._out.answer.redo:
            self._end_call()

    def _finish(self, reason: FinishReason, eos_token_id: int | None = None) -> None:
        if self.status is Status.DONE:
            return
        reason = self._out.finish(reason)
        self.status = Status.READY if self._out.answer.redo else Status.DONE
        if self._out.answer.redo:
            return
        forced_tokens = sum(
            token.forced for token in self._out.tokens
        )  # The rule does not count a tool call's opening.
        finish = Finish(
            self._out.choice,
            reason=reason,
            stop_sequence=self._out.answer.stops.matched,
            prompt_tokens=self._usage.prompt_tokens or self._prompt.tokens,
            completion_tokens=len(self._out.tokens),
            report=replace(self.report(), eos_token_id=eos_token_id, forced_tokens=forced_tokens),
            tokens=self._out.tokens,
            cached_tokens=self._usage.cached_within(self._prompt.tokens),
            timings=self._usage.timings(),
        )
        self._out.events.append(finish)
