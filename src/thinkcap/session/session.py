"""Steers one choice through as many upstream calls as it needs. No I/O: tokens go in, events and calls come out.

A server cannot be masked step by step, so it runs freely and each token is judged on arrival. The first one that the
rule forbids ends the call. The next call starts from what was kept, with the close appended or the token banned.
This file makes the calls, `judge.py` judges their tokens, and `states.py` names the states.
"""

from collections import deque
from collections.abc import Sequence

from thinkcap.chat.events import Event
from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt, Steering
from thinkcap.core import MAX_CHAR_TOKENS, Fault, Phase, Report, State, Token, UpstreamError
from thinkcap.models.tool_choice import banned_openers
from thinkcap.session.closes.early import EarlyClose, early_closes
from thinkcap.session.closes.trials import trials_for
from thinkcap.session.judge import Judge
from thinkcap.session.output import Output
from thinkcap.session.plan import Plan
from thinkcap.session.states import UNSTEERED, Stage, Status

_WORTH_A_CALL = 32  # Fewer tokens are read again about as quickly.
_MOST_READ_AGAIN = 512


class Session:
    can_resume = True

    def __init__(
        self,
        plan: Plan,
        prompt: Prompt,
        choice: int = 0,
        closes: Sequence[EarlyClose] = (),
        schemas: bool = False,
        start: State | None = None,
        steers_itself: bool = False,
    ) -> None:
        """`closes` are the caller's own, beside those that the plan asks for. `schemas` is whether the upstream takes
        them. `start` saves reading the prompt again for each of its choices. An upstream that `steers_itself` cuts
        as the table does, and no token is taken back for it: that could make it read the whole thought again.
        """
        self.status = Status.READY
        self._plan, self._prompt, self._machine = plan, prompt, plan.machine
        self._out = Output(
            plan, start or plan.start(prompt), prompt.tokens, choice, schemas, respells=not steers_itself
        )
        self._early_closes = [*closes, *early_closes(plan.machine), *trials_for(plan.machine)]
        self._judge = Judge(plan, self._out, self._early_closes, schemas, looks_ahead=not steers_itself)
        self._call: GenerateRequest  # The current one, from the first `next_call` on.
        self._to_repeat = deque[int]()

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
        return self._out.report(self._early_closes)

    def take_events(self) -> list[Event]:
        return self._out.take_events()

    def next_call(self, now: float = 0) -> GenerateRequest | None:
        """None once the choice has finished. `now` is in seconds, on any clock."""
        assert not self.wants_more, "the last call has not ended"
        if self.status is Status.INTERRUPTED:
            self.status, self._to_repeat = Status.RECEIVING, deque(self._out.ids()[len(self._call.generated) :])
        elif side := self._judge.interruption:
            self.status, ids = Status.SIDE_CALL, self._out.ids() + side.call.suffix
            self._call = GenerateRequest(self._prompt, ids, side.call.max_tokens, logprobs=0, greedy=True)
        elif self.status is Status.READY:
            self._judge.begin_call(now)
            self._follow_judge()
            if self._judge.wants_more:
                self._call = self._make_call()
                self._out.usage.begin(self._call)
        return self._call if self.wants_more else None

    def receive(self, chunk: Chunk, now: float = 0) -> None:
        """`now` is when it arrived."""
        for close in self._early_closes:
            close.observe(self._call, chunk)
        if self.status is Status.SIDE_CALL and (side := self._judge.interruption):
            if (closes := side.call.receive(chunk)) is not None:
                self._end_side_call(closes)
            return
        self._out.usage.add(chunk)
        if self.status is Status.RECEIVING:
            self._judge.receive(self._call, chunk, self._new_tokens(chunk) if self._to_repeat else chunk.tokens, now)
            self._follow_judge()

    def end_call(self) -> None:
        """The upstream will send no more. Only a side call may break off."""
        if self.status is Status.RECEIVING:
            raise UpstreamError("the upstream's reply broke off", kind=Fault.BROKEN)
        if self.status is Status.SIDE_CALL:
            self._end_side_call(closes=False)

    def resume(self) -> None:
        """The current call has failed, and the next is to go on from what was kept."""
        if self.status is Status.RECEIVING:
            self.status = Status.INTERRUPTED if self._judge.stage in UNSTEERED else Status.READY
        self._out.resumes += 1

    def simplify_call(self) -> str | None:
        """The upstream has refused the current call. Returns what the next will leave out, if that may help."""
        if self.status is not Status.RECEIVING or not self._call.schema or self._out.ids() != self._call.generated:
            return None
        self._out.answer.repair.drop_schema()
        self.status = Status.READY
        return "its tool's schema"

    def _make_call(self) -> GenerateRequest:
        request, may_think, stage = self._plan.request, self.may_think, self._judge.stage
        max_tokens, steers = self._out.tokens_left, stage not in UNSTEERED
        if stage is Stage.RETRY:
            max_tokens = MAX_CHAR_TOKENS  # The whole ban holds for one character only.
        elif steers and may_think:
            max_tokens = self._tokens_to_think()
        ban = self._judge.bans.for_call(self._out.state, retrying=stage is Stage.RETRY) if steers else ()
        watching = self._early_closes if may_think or self._out.phase is Phase.PREAMBLE else []
        wanted = (request.logprobs, *(close.logprobs for close in watching))
        return GenerateRequest(
            self._prompt,
            self._out.ids(),
            max(min(max_tokens, self._out.tokens_left), 1),
            banned_openers(self._plan.model, request) + ban,
            constrained=stage is Stage.CONSTRAINED,
            schema=self._out.answer.repair.schema,
            logprobs=max((count for count in wanted if count is not None), default=None),
            steering=Steering(self._machine, self._out.state, self._out.tokens_left) if steers else None,
            penalty=self._machine.penalty(self._out.state) if steers else None,
        )

    def _tokens_to_think(self) -> int:
        """A server runs past a cut that comes before the call's end, and then has to take those tokens back.

        With a recurrent model it can only return to where a call began, so the stretch with the cut gets its own call.
        Under a penalty it also runs past the model's own close, which may come anywhere.
        """
        tokens, landing = self._machine.tokens_to_cut(self._out.state), self._judge.landing
        before_cut = tokens - landing.reach - MAX_CHAR_TOKENS
        splits = self._plan.model.is_recurrent and before_cut >= _WORTH_A_CALL
        if splits and self._machine.policy.hesitation_penalty:
            return min(before_cut, _MOST_READ_AGAIN)
        return before_cut if splits else tokens + landing.extra_tokens

    def _new_tokens(self, chunk: Chunk) -> list[Token]:
        """No server can take a grammar up in the middle, so after a fault such a call is made again from its start.

        The client may have seen the tokens that came before the fault, so the call must repeat them.
        """
        expected = self._to_repeat
        repeated = min(len(expected), len(chunk.tokens))
        if any(token.id != expected.popleft() for token in chunk.tokens[:repeated]) or (chunk.end and expected):
            raise UpstreamError(
                "the upstream failed inside an answer under a schema, and then wrote another; try again"
            )
        return chunk.tokens[repeated:]

    def _end_side_call(self, closes: bool) -> None:
        self._judge.end_side_call(closes)
        self._follow_judge()

    def _follow_judge(self) -> None:
        self.status = Status.DONE if self._judge.done else Status.RECEIVING if self._judge.wants_more else Status.READY
