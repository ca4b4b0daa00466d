"""One choice that the upstream's own chat route writes. It is driven as a `Session` is, and has no I/O.

In `delegate` and `none` that takes one call. In `chat` and `reask` the thought is watched, the call is ended at the
cut, and the next call is given the turn so far.
"""

from collections.abc import Sequence
from dataclasses import replace

from thinkcap.chat.continuation import split_prefill
from thinkcap.chat.events import Begin, Event, Sampled
from thinkcap.chat.generation import CallPiece, ChatRequest, ChatWay, Chunk, TokenPrompt
from thinkcap.chat.request import Request
from thinkcap.core import (
    BudgetError,
    ClosedBy,
    Fault,
    FinishReason,
    Report,
    TextThought,
    UpstreamError,
)
from thinkcap.formats.generic import rough_count
from thinkcap.models.model import Model
from thinkcap.session.chat_output import CallUsage, ChatOutput
from thinkcap.session.chat_reader import ChatReader
from thinkcap.session.chat_report import OVERRUN, chat_report
from thinkcap.session.closes.early import EarlyClose, early_closes
from thinkcap.session.plan import Plan

_MOST_RESUMES = 8  # Each sends the whole prompt again.


class ChatSession:
    """`plan` is None for a model that does not reason."""

    def __init__(
        self,
        begin: Begin,
        model: Model,
        request: Request,
        plan: Plan | None,
        choice: int,
        way: ChatWay,
        closes: Sequence[EarlyClose] = (),
    ) -> None:
        self.wants_more = self._is_done = False
        self._begin, self._model, self._request, self._plan = begin, model, request, plan
        self._choice, self._way = choice, way
        self._out = ChatOutput(model, request, choice)
        self._rule = _rule_for(plan) if plan and way.cuts else None
        self._closes = [*closes, *early_closes(plan.machine)] if plan else []
        self._resumes, self._may_bound = 0, way.is_billed
        self._upstreams_report: Report | None = None
        # Of the current call.
        self._call: ChatRequest
        self._reader: ChatReader
        self._reason: FinishReason | None = None
        self._is_bounded = False  # Whether it has a lower `max_tokens` than the request would give it.
        self._held: list[str | CallPiece] = []

    @property
    def may_think(self) -> bool:
        return not (self._out.has_answered or self._held or (self._rule and self._rule.closed_by))

    @property
    def progress(self) -> int:
        return len(self._out.thought) + len(self._out.text)

    @property
    def can_resume(self) -> bool:
        """No chat route goes on from the middle of a tool call, or of text under a schema."""
        is_in_the_middle = self._out.has_called or (self._request.constraint and self._out.text)
        return bool(self._rule) and not is_in_the_middle and self._resumes < _MOST_RESUMES

    def take_events(self) -> list[Event]:
        events, self._out.events = self._out.events, []
        return events

    def next_call(self, now: float = 0) -> ChatRequest | None:
        if self._is_done:
            return None
        if self._rule and self.may_think:
            self._close_before_call(self._rule, now)
        if self._way.mode == "chat" and not (self.may_think or self._out.has_answered):
            self._begin_answer()
        out, way, thinks = self._out, self._way, self.may_think
        written = out.thought_tokens + out.answer_tokens
        left = self._request.max_tokens and max(self._request.max_tokens - written, 1)
        max_tokens = min(filter(None, (left, self._own_bound())), default=None)
        self._call = ChatRequest(
            way.budget, max_tokens, out.thought, out.text, thinks, way.mode == "chat" and not thinks
        )
        self._reader = ChatReader(self._model, self._request, self._call, way)
        self._reason, self._held, self.wants_more = None, [], True
        self._is_bounded = max_tokens != left
        out.calls.append(CallUsage(written))
        return self._call

    def receive(self, chunk: Chunk, now: float = 0) -> None:
        assert chunk.parsed
        out = self._out
        out.calls[-1].add(chunk)
        self._upstreams_report = chunk.parsed.report or self._upstreams_report
        if chunk.parsed.prompt_ids and not self._begin.prompts:
            self._begin.prompts = [TokenPrompt(chunk.parsed.prompt_ids)]
        if not self.wants_more:
            return
        place = len(out.events)
        self._read(*self._reader.read(chunk), now)
        if self.wants_more or out.answer.over:
            self._reason = self._reason or chunk.parsed.finish_reason
            for token in chunk.tokens:  # Which were forced is not said. One is thought if it comes with some.
                token.thinking = self.may_think and out.has_thought
            out.tokens += chunk.tokens
            out.events[place:place] = [Sampled(self._choice, token) for token in chunk.tokens if self._request.stream]

    def end_call(self) -> None:
        out, rule = self._out, self._rule
        if self.wants_more and not self._reason:
            raise UpstreamError("the upstream's reply broke off", kind=Fault.BROKEN)
        if self.wants_more:
            self._read(*self._reader.finish(), now=0)
        was_cut, self.wants_more = not (self.wants_more or out.answer.over), False
        if rule and self.may_think and out.has_thought and self._reason in ("stop", "length"):
            self._cut(rule, "eos" if self._reason == "stop" else "answer_reserve")
        elif not (was_cut or (self._reason == "length" and self._is_bounded and not out.answer.over)):
            for part in self._held:
                out.say(part)
            out.finish(self._reason or "stop", self.report(), self._way.adds_up)
            self._is_done = True
        elif rule and self.may_think:
            self._cut(rule, "answer_reserve")  # The call's tokens went on a thought that the upstream did not show.

    def resume(self) -> None:
        """The current call has failed, and the next is to go on from what was kept."""
        self._resumes, self._held = self._resumes + 1, []
        if self._rule and self.may_think and (held := self._rule.release()) + self._out.thought:
            self._think(self._rule, f"{held}\n")  # The model would glue a new sentence to the last word.

    def simplify_call(self) -> str | None:
        """The upstream has refused the current call. Returns what the next will leave out, if that may help."""
        if self._out.calls[-1].seen_tokens:
            return None
        if self._call.prefills and self._way.can_reask:  # Some take no prefill beside tools or images.
            self._way, left_out = replace(self._way, mode="reask"), "its prefill"
        elif self._is_bounded and not self._request.max_tokens:
            self._may_bound, left_out = False, "our own max_tokens"
        else:
            return None
        self._out.calls.pop()
        return left_out

    def report(self) -> Report:
        """As it stands."""
        if self._upstreams_report and not self._rule:
            return self._upstreams_report
        return replace(chat_report(self._model, self._plan, self._way, self._out, self._rule), resumes=self._resumes)

    def _own_bound(self) -> int | None:
        """Some hosts generate and bill on after a disconnect. A long tool call is not cut short for that."""
        if not (self._plan and self._rule and self.may_think and self._may_bound):
            return None
        policy = self._plan.machine.policy
        is_exempt = self._request.tools and self._request.max_tokens and not policy.answer_tokens
        return None if is_exempt else policy.call_bound(self._rule.tokens_left)

    def _close_before_call(self, rule: TextThought, now: float) -> None:
        if due := next((each for each in self._closes if each.is_due(now)), None):
            self._cut(rule, due.cause)
        elif not rule.tokens_left:
            self._cut(rule, rule.cause)

    def _begin_answer(self) -> None:
        assert self._plan
        policy, request = self._plan.machine.policy, self._request
        prefix = "" if split_prefill(request.messages)[2] else policy.answer_prefix or ""
        if policy.writes_prefix(self._model.count(prefix), request.max_tokens, policy.tools):
            self._out.say(prefix)

    def _read(self, thought: str, parts: list[str | CallPiece], now: float) -> None:
        out, rule, pieces = self._out, self._rule, self._model.split(thought)
        out.calls[-1].seen_tokens += len(pieces)
        if rule is None:
            out.think(thought, len(pieces))
        elif self.may_think:
            self._watch(rule, pieces, now)
        elif pieces:
            self._hide(len(pieces))
        for part in parts if self.wants_more else ():
            out.calls[-1].seen_tokens += rough_count(part if isinstance(part, str) else part.arguments)
            if rule and self.may_think:
                self._think(rule, rule.release())
            # What cannot be gone on from waits, in case our own bound cuts it short.
            if self._is_bounded and (self._held or self._request.constraint or not isinstance(part, str)):
                self._held.append(part)
            else:
                out.say(part)
        self.wants_more &= not out.answer.over

    def _watch(self, rule: TextThought, pieces: list[str], now: float) -> None:
        for piece in pieces:
            if close := next((each for each in self._closes if each.closes_at_token(now)), None):
                self._cut(rule, close.cause)
            else:
                self._think(rule, rule.take(piece))
            if rule.closed_by:
                self.wants_more = False
                return

    def _hide(self, tokens: int) -> None:
        """A thought after the close is not shown."""
        assert self._plan
        out, ceiling = self._out, self._plan.machine.policy.max_budget
        out.hidden_tokens += tokens
        if ceiling is not None and out.hidden_tokens > OVERRUN:
            raise BudgetError("the model went on thinking after the cut, so the ceiling cannot be kept on this request")

    def _cut(self, rule: TextThought, cause: ClosedBy) -> None:
        self._think(rule, rule.release() + rule.close(cause))

    def _think(self, rule: TextThought, text: str) -> None:
        self._out.think(text, rule.tokens - rule.spent - self._out.thought_tokens)


def _rule_for(plan: Plan) -> TextThought:
    """A thought that the client has begun counts against the budget."""
    policy, count = plan.machine.policy, plan.model.count
    state = plan.machine.start([], plan.request.max_tokens)
    spent = count(split_prefill(plan.request.messages)[1])
    return TextThought(policy, state.budget, state.cause, spent, count(policy.message or ""))
