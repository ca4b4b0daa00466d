"""Judges each token that an upstream sends, and writes those that the rule forces. `states.py` names the stages."""

from typing import NamedTuple

from thinkcap.chat.generation import Chunk, GenerateRequest
from thinkcap.core import (
    CONFIDENT,
    IN_BLOCK,
    MAX_CHAR_TOKENS,
    NO_HINT,
    ClosedBy,
    FinishReason,
    Landing,
    Phase,
    State,
    Token,
    ToolCallError,
)
from thinkcap.session.bans import Bans
from thinkcap.session.closes.early import EarlyClose, SideCall
from thinkcap.session.output import Output
from thinkcap.session.plan import Plan
from thinkcap.session.states import NEXT_STAGES, UNSTEERED, Stage
from thinkcap.tools.repair import CallRepair

_MOST_HIDDEN_BLOCKS = 2
_ANSWER_LEAD = b"Answer:\n"  # It takes the place of one more block, and the client is not shown it.


class Interruption(NamedTuple):
    """A side call, and the token that waits for its verdict."""

    call: SideCall
    cause: ClosedBy
    token: Token
    arrival: float


class Judge:
    def __init__(self, plan: Plan, out: Output, closes: list[EarlyClose], schemas: bool, looks_ahead: bool) -> None:
        self.stage = Stage.AWAIT_TOOL_CALL if plan.request.must_call else Stage.STEER
        self.wants_more = self.done = False  # Whether the current call should go on, and whether the choice is over.
        self.interruption: Interruption | None = None
        self.bans = Bans(plan.machine)
        self._request, self._machine, self._eos_token_ids = plan.request, plan.machine, plan.machine.eos_token_ids
        self._out, self._early_closes, self._schemas = out, closes, schemas
        self._pending: list[Token] = []  # An open character or marker, which the next call may yet drop.
        self._reopenings = 0
        self.landing = Landing(plan.machine, out.state, looks_ahead)
        out.transcript.state = self.landing.start

    @property
    def _repair(self) -> CallRepair:
        return self._out.answer.repair

    def begin_call(self, now: float) -> None:
        """Write what must come before the model's next token. That may finish the choice."""
        self._pending.clear()
        self.landing.release()
        if self._out.thinking and (due := next((each for each in self._early_closes if each.is_due(now)), None)):
            self._out.transcript.request_close(due.cause)  # That saves a call for a single token.
        self._out.write_close()
        if self._is_time_for_tool_call():
            self._enter(Stage.STEER)
            opening = self._out.ids_after_close(self._repair.forced_opening())
            self._repair.expect_forced_opening(may_guide=self._schemas and len(opening) < self._out.tokens_left)
            self._force(opening)
        self._finish_if_full()
        if self._repair.is_due:
            self._enter(Stage.GUIDED_TOOL_CALL)
            self._out.rewrite(self._repair.rewrite())
            self._finish_if_full()
        self.wants_more = not self.done
        if self.wants_more and self._request.constraint and self._out.phase in (Phase.AFTER, Phase.ANSWER):
            self._enter(Stage.CONSTRAINED)

    def receive(self, call: GenerateRequest, chunk: Chunk, tokens: list[Token], now: float) -> None:
        """`tokens` are those of the chunk that are new."""
        try:
            for token in tokens:
                self._on_arrival(token, now, chunk)
                if chunk.unsteered and self.stage not in UNSTEERED and self._is_outdated(call):
                    self._end_call()
            if chunk.end:
                self._on_tokens(self.landing.release(), NO_HINT, now, chunk)
            if self.wants_more and chunk.end:
                self._on_end(call, chunk)
        except ToolCallError:
            if not self._out.take_back_broken_call():
                raise
            self._enter(Stage.STEER)
            self._close("eos")

    def _on_arrival(self, token: Token, now: float, chunk: Chunk) -> None:
        if chunk.hint:  # The engine has begun the close by itself.
            self._on_tokens(self.landing.release(), NO_HINT, now, chunk)
        elif self.wants_more and self.landing.is_near(self._out.state):
            self._land(token, now, chunk)
            return
        self._on_tokens([token], chunk.hint, now, chunk)

    def _is_outdated(self, call: GenerateRequest) -> bool:
        """Whether a thought has opened or closed, so that the call's later tokens have the wrong penalty."""
        return call.penalty is not self._machine.penalty(self._out.state)

    def _land(self, token: Token, now: float, chunk: Chunk) -> None:
        whole, cuts = self.landing.judge(self._out.tokens, self._pending, self._out.state, token)
        self._on_tokens(whole, NO_HINT, now, chunk)
        if cuts and self.wants_more:
            self._out.transcript.state = self._machine.land(self._out.state)
            self._end_call()

    def _on_tokens(self, tokens: list[Token], hint: int, now: float, chunk: Chunk) -> None:
        for token in tokens:
            if self.wants_more:
                self._on_token(token, hint, now, chunk.unsteered)

    def _on_end(self, call: GenerateRequest, chunk: Chunk) -> None:
        if chunk.end == "stop":
            self._on_eos(chunk.eos)
        elif chunk.end == "length":
            self._on_limit(call)
        elif self._out.thinking:
            self._close("loop")
        else:
            self._finish("length")

    def end_side_call(self, closes: bool) -> None:
        assert self.interruption
        _, cause, token, arrival = self.interruption
        self.interruption = None
        if closes:
            self._close(cause)
        else:
            self._on_token(token, NO_HINT, arrival)  # To sample it again would give the model a second chance to stop.

    def _is_time_for_tool_call(self) -> bool:
        """Once the thought is over, or the model has shown that it will have none."""
        if self.stage is Stage.AWAIT_TOOL_CALL:
            return not self._out.thinking and (self._out.closed or self._out.phase is not Phase.BEFORE)
        return self.stage is Stage.OPEN_TOOL_CALL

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
            self._end_call()
        elif self._early_closes and self._closes_early(before, token, now):
            pass
        elif token.id in self._eos_token_ids:
            self._on_eos(token)
        elif self.stage in UNSTEERED:
            keep = self._out.keep_verbatim if self.stage is Stage.CONSTRAINED else self._out.keep_guided
            keep(token)
            self._follow_answer()
        elif not directive.permits(token.id):
            self._on_forbidden(token)
        else:
            self._on_permitted(before, token, hint)
            retrying = self.stage is Stage.RETRY and not self._pending
            if retrying and self._machine.directive(self._out.state) is not directive:
                self._end_call(Stage.STEER)

    def _on_permitted(self, before: State, token: Token, hint: int) -> None:
        after, awaiting = self._machine.parse_state_after(before, token.id), self.stage is Stage.AWAIT_TOOL_CALL
        begins_answer = after.phase in (Phase.PREAMBLE, Phase.ANSWER)
        constrained = bool(self._request.constraint) and not self._out.thinking
        if begins_answer and constrained:
            self._end_call(Stage.CONSTRAINED)
        elif begins_answer and (awaiting or self._request.constraint):
            self._on_answer_for_tool_call()
        elif self._out.call_reaches_ceiling(before, after, token):
            self._out.take_back()
            self._out.transcript.request_close(self._out.state.cause)
            self._end_call()
        elif after.in_answer_call and not self._machine.policy.tools and self._request.messages:
            # Some models call the tools that they were trained with. A raw prompt may offer tools that we cannot see.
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

    def _answer_in_place_of_call(self) -> None:
        """Each time costs an upstream call, so a model that insists is stopped."""
        self._out.take_back()
        self._end_call()
        if self.bans.may_retry(None):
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
        elif self._out.transcript.may_quote and self._machine.continues_answer(self._out.state, token.id):
            self._keep(token)  # The transcript tells whether it is text, which the rule's few states cannot.
        elif not self._retry(token.id):
            self._on_unbanned(token)

    def _on_unbanned(self, token: Token) -> None:
        """The model insists on a forbidden token, and the upstream does not ban it."""
        begins = self._machine.forbidden_start(self._out.state, token.id)
        if begins == "header":
            self._keep(token)  # The rule reads the header, and so knows whose text follows.
        elif begins == "thought":
            self._on_reopened(token)
        elif begins == "turn" and self._out.phase is Phase.ANSWER:
            self._finish("stop")
        else:
            self._out.add(token)

    def _on_reopened(self, opener: Token) -> None:
        """The first such block is closed at once, and the second may use what is left of the budget."""
        self._reopenings += 1
        if self._reopenings <= _MOST_HIDDEN_BLOCKS:
            self._out.hide_block(opener, self._out.tokens_left // 2 if self._reopenings > 1 else 0)
            return
        self._out.take_back()  # The marker may have begun in earlier tokens.
        if self._reopenings == _MOST_HIDDEN_BLOCKS + 1 and not self._out.has_answer:
            self._out.add_text(_ANSWER_LEAD)
            self._end_call()
        else:
            self._finish("stop")

    def _on_eos(self, token: Token | None) -> None:
        # The upstream may stop at ids that the model's files do not list, or not say which it was.
        known = token.id if token and token.id in self._eos_token_ids else min(self._eos_token_ids, default=None)
        steering = self.stage not in UNSTEERED
        too_soon = steering and known is not None and not self._machine.directive(self._out.state).permits(known)
        if steering and (self._out.is_forcing or self._out.thinking):
            self._close("eos")
        elif self.stage is Stage.AWAIT_TOOL_CALL:
            self._on_answer_for_tool_call()
        elif self.stage is Stage.GUIDED_TOOL_CALL and (closing := self._repair.end_attempt()) is not None:
            self._end_call(Stage.STEER)
            self._out.force_in_call(closing, closing.encode())
            self._finish_if_full()
        elif not (too_soon and self._retry(known)):
            if known is not None and self._out.tokens_left:
                self._out.keep_eos(token or Token(known), known)
            self._finish("stop", token.id if token else None)

    def _on_limit(self, call: GenerateRequest) -> None:
        self._end_call(Stage.STEER if self.stage is Stage.RETRY else self.stage)
        received = len(self._out.tokens) - len(call.generated)
        if self._out.thinking and self.stage not in UNSTEERED:
            # Some upstreams never send the tokens of an unfinished character.
            near_cut = self._machine.tokens_to_cut(self._out.state) < MAX_CHAR_TOKENS
            if not received or (received < call.max_tokens and near_cut):
                self._close(self._out.state.cause)
        elif not received or len(call.generated) + call.max_tokens == self._out.max_tokens:
            self._finish("length")

    def _closes_early(self, before: State, token: Token, now: float) -> bool:
        """Whether a close or a side call takes the token's place. A model that is closing by itself is left to."""
        if self._machine.phase(before) is not Phase.THINKING:
            return False
        for close in self._early_closes:
            verdict = close.judge(before, token, now)
            if verdict and self._machine.parse_state_after(before, token.id).phase in IN_BLOCK:
                if isinstance(verdict, SideCall):
                    self.interruption = Interruption(verdict, close.cause, token, now)
                    self._end_call()
                else:
                    self._close(close.cause)
                return True
        return False

    def _close(self, cause: ClosedBy) -> None:
        self._end_call()
        if not self._out.is_forcing:
            self._out.transcript.request_close(cause)
            if not self._out.is_forcing:  # The prompt itself ends inside a character.
                self._finish("length")

    def _enter(self, stage: Stage) -> None:
        assert stage is self.stage or stage in NEXT_STAGES[self.stage], f"{self.stage} cannot lead to {stage}"
        self.stage = stage

    def _end_call(self, next_stage: Stage | None = None) -> None:
        self._enter(next_stage or self.stage)
        self.wants_more = False

    def _retry(self, forbidden: int | None) -> bool:
        if not self.bans.may_retry(forbidden):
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
        if (answer := self._out.answer).over:
            self._finish("stop")
        elif answer.repair.is_due:
            self._end_call()

    def _finish_if_full(self) -> None:
        if not self._out.tokens_left:
            self._finish("length")

    def _finish(self, reason: FinishReason, eos_token_id: int | None = None) -> None:
        self.wants_more = False
        self.done = self.done or self._out.finish(reason, eos_token_id, self._early_closes)
