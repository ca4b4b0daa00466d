"""One request's policy over a model's table. States are immutable: to roll back or fork, keep the old one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

from thinkcap.core.additions import Additions
from thinkcap.core.directive import CONFIDENT, NO_HINT, WANTED_EOS, ConfidenceExit, Directive, Penalty
from thinkcap.core.errors import BudgetError
from thinkcap.core.loops import MIN_LOOP_TOKENS, LoopDetector
from thinkcap.core.parse_state import CUTTING, IN_BLOCK, Call, Header, ParseState, Phase
from thinkcap.core.patterns import find
from thinkcap.core.policy import Policy
from thinkcap.core.report import ClosedBy, Report
from thinkcap.core.stepper import Cursor
from thinkcap.core.table import Table
from thinkcap.core.turn import current_turn, offers_tools
from thinkcap.core.values import UNLIMITED, whole_number


class State(NamedTuple):
    """One sequence. The cursor steers it up to its answer, and most of the rest is for the report."""

    cursor: Cursor
    budget: int  # The one in force.
    cause: ClosedBy  # What `closed_by` will be if the thought is cut.
    forced_tokens: int = 0
    closed_by: ClosedBy | None = None
    eos_token_id: int | None = None
    prefix_left: int = 0  # Steps of the answer's prefix still to come. The last is the model's own first word.


class Machine:
    def __init__(self, table: Table, policy: Policy) -> None:
        self.table = table
        self.policy = policy
        self._stepper = table.stepper
        self.markers = table.markers
        self.vocabulary = table.alphabet.vocabulary
        self.vocab_size = table.alphabet.size
        self.eos_token_ids = table.alphabet.eos_token_ids
        self.end_first_id = table.end_first_id
        self._added = added = Additions(table, policy)
        self.directives = table.directives_with([Directive(force=token) for token in reversed(added.message)])
        self._amends = bool(policy.confidence_margin or added.penalty)
        self._amended: dict[tuple[int, int], Directive] = {}

    def check(self, max_tokens: int | None) -> None:
        """Refuse a `max_tokens` that cannot hold the markers and an answer."""
        max_tokens = whole_number("max_tokens", max_tokens, least=1)
        if max_tokens is None:
            if self.policy.answer_tokens:
                raise BudgetError("answer_tokens is taken out of max_tokens, so give max_tokens too")
        elif self._steps_until_close(max_tokens) < self.table.opening_tokens:
            markers = self.table.opening_tokens + self.table.closing_tokens
            raise BudgetError(
                f"only {max_tokens} tokens can be generated, but the markers take {markers} and the answer needs "
                f"{self.policy.reserve(max_tokens)}; raise max_tokens, lower answer_tokens or shorten the prompt"
            )

    def start(self, prompt_ids: Sequence[int], max_tokens: int | None = None) -> State:
        """The state before the first generated token. A `max_tokens` that `check` refuses leaves a budget of 0."""
        steps_left = UNLIMITED if max_tokens is None else self._steps_until_close(max_tokens)
        budget = self.policy.ceiling
        cause: ClosedBy = "budget"
        if max_tokens is not None and steps_left - self.table.opening_tokens < budget:
            budget, cause = max(steps_left - self.table.opening_tokens, 0), "answer_reserve"
        turn = current_turn(self.table.alphabet, self.table.patterns, prompt_ids)
        if (tools := self.policy.tools) is None:
            tools = offers_tools(self.vocabulary, self.markers, prompt_ids)
        first = self.table.first_state[tools]
        cursor = self._resume(first, turn, budget) or self._take_as_prefill(first, turn, budget)
        state = State(self._resettle(cursor._replace(steps_left=steps_left)), budget, cause)
        prefix_tokens = len(self._added.prefix)
        if self.phase(state) is not Phase.ANSWER and self.policy.writes_prefix(prefix_tokens, max_tokens, tools):
            return state._replace(prefix_left=prefix_tokens + 1)
        return state

    def directive(self, state: State) -> Directive:
        """What to do to the next token's scores."""
        cursor = state.cursor
        if state.prefix_left and self._is_past_forced_close(cursor):
            return self._added.prefix_directive(state.prefix_left, cursor.directive)
        directive: Directive = self.directives[cursor.directive]
        if not self._amends:
            return directive
        if (key := (cursor.parse_state, cursor.directive)) not in self._amended:
            self._amended[key] = self._amend(directive, state)
        return self._amended[key]

    def penalty(self, state: State) -> Penalty | None:
        """For a server, which takes one for a whole call. The call must end where this changes."""
        return self._added.penalty if self._added.penalty and self.in_block(state) else None

    def apply_hint(self, state: State, hint: int) -> State:
        """The state that a step's token follows, once the step's scores are known."""
        if hint != CONFIDENT or not self._stepper.at_boundary[state.cursor.parse_state]:
            return state
        return self.request_close(state, "confidence")

    def advance(self, state: State, token: int, hint: int = NO_HINT) -> State:
        """The state after a token, in constant time. The token need not be one that the directive permits."""
        state = self.apply_hint(state, hint) if hint else state
        before, budget, cause, forced_tokens, closed_by, eos_token_id, prefix_left = state
        edge = self._stepper.edge(before.parse_state, token, hint == WANTED_EOS)
        cursor = self._stepper.follow(before, edge, token)
        event = self.table.closed_by[edge]
        if prefix_left and self._is_past_forced_close(before):
            if self.directive(state).force == token:
                forced_tokens, prefix_left = forced_tokens + 1, prefix_left - 1
            elif prefix_left > 1 or self.table.alphabet.token(token).visible:
                prefix_left = 0
        elif self.directives[before.directive].force == token or event == "eos":  # Or it stands in for an EOS.
            forced_tokens += 1
        if event:
            closed_by = cause if event == "cut" else cast(ClosedBy, event)
        elif cursor.detector.looping:
            cause = "loop"
        elif cursor.steps_left < cursor.budget_left and cause == "budget" and self._cut_began(before, cursor):
            cause = "answer_reserve"  # Tokens that are not thought have used up the room.
        if eos_token_id is None and token in self.eos_token_ids:
            eos_token_id = token
        # Quicker than the constructor.
        return tuple.__new__(State, (cursor, budget, cause, forced_tokens, closed_by, eos_token_id, prefix_left))

    def replay(self, state: State, tokens: Iterable[int]) -> State:
        for token in tokens:
            state = self.advance(state, token)
        return state

    def request_close(self, state: State, cause: ClosedBy = "request") -> State:
        """Close the block from here, or as soon as one opens. A cut that has begun keeps its cause."""
        if self.is_cutting(state):
            return state
        cursor = self._stepper.close(state.cursor, now=True, with_message=cause not in ("eos", "confidence"))
        return state._replace(cursor=cursor, cause=cause)

    def land(self, state: State) -> State:
        """Begin here the cut that the ceiling was about to bring."""
        is_reserve = state.cause == "budget" and state.cursor.steps_left < state.cursor.budget_left
        return self.request_close(state, "answer_reserve" if is_reserve else state.cause)

    def refund(self, state: State, tokens: int) -> State:
        """The state after a close, once the thought is spelled in that many fewer tokens, or more if negative."""
        return state._replace(cursor=state.cursor._replace(budget_left=state.cursor.budget_left + tokens))

    def credit_own_close(self, state: State, wanted: int) -> State:
        """A cut that the model meets with its own end marker took nothing from the thought, and is not reported."""
        closes = self.is_cutting(state) and self.parse_state_after(state, wanted).phase not in IN_BLOCK
        return state._replace(cause="model", prefix_left=0) if closes and not state.cursor.message_left else state

    def forced_run(self, state: State) -> list[int]:
        """The tokens that are certain to come next, for engines that append instead of masking."""
        run = []
        while (token := self.directive(state).force) is not None:
            run.append(token)
            state = self.advance(state, token)
        return run

    def answer_opening(self, state: State) -> list[int]:
        """The tokens that begin an answer here, in a format whose messages each say whom they are for."""
        patterns = self.table.patterns
        text = patterns.answer_header if self.phase(state) is Phase.BEFORE else patterns.end + patterns.tail[False]
        return self.table.alphabet.encode(text)

    def tokens_to_cut(self, state: State) -> int:
        """The most tokens that can come before a cut, counting the markers of a block that is yet to open."""
        cursor, parsed = state.cursor, self.parse_state(state)
        uncharged = int(parsed.blank_is_free) if parsed.phase in IN_BLOCK else self.table.opening_tokens
        return self.tokens_left(state._replace(cursor=cursor._replace(budget_left=cursor.budget_left + uncharged)))

    def tokens_left(self, state: State) -> int:
        """The tokens of thought that can come before a cut."""
        cursor = state.cursor
        left = min(cursor.budget_left, cursor.steps_left) - cursor.message_left
        return 0 if cursor.close_requested else int(max(left, 0))

    def call_reaches_ceiling(self, state: State, token: int) -> bool:
        """Whether a call inside the thought, if it were counted, would with this token leave no room for a cut.

        Whoever can take tokens back then returns to the last state that `is_settled`, and closes the thought there.
        """
        after = self.advance(state, token)
        parsed, cursor = self.parse_state(after), after.cursor
        if not parsed.in_thought_call and parsed.phase not in IN_BLOCK:
            return False
        uncounted = cursor.held if parsed.call_pending else 0
        needed = cursor.message_left + parsed.owed + (parsed.call is Call.IN_THOUGHT)
        return bool(min(cursor.budget_left - uncounted, cursor.steps_left) < needed)

    def is_settled(self, state: State) -> bool:
        """Whether no later token can make a tool call, or the start of one, out of those that have come."""
        parsed = self.parse_state(state)
        if parsed.partial or parsed.owed or parsed.header is not Header.NONE or parsed.in_thought_call:
            return False
        return not (state.cursor.held and parsed.phase is Phase.THINKING)

    def phase(self, state: State) -> Phase:
        return self.table.parse_states[int(state.cursor.parse_state)].phase

    def in_block(self, state: State) -> bool:
        return self.phase(state) in IN_BLOCK

    def at_boundary(self, state: State) -> bool:
        """Whether a line or a sentence of thought has just ended."""
        return bool(self._stepper.at_boundary[state.cursor.parse_state])

    def is_cutting(self, state: State) -> bool:
        """Whether a cut has begun, and its end marker is yet to come."""
        return self.phase(state) in CUTTING

    def awaits_own_words(self, state: State) -> bool:
        """Whether the answer so far is only its prefix."""
        return state.prefix_left == 1

    def close_forced(self, state: State) -> bool:
        return self.parse_state(state).close_forced

    def parse_state(self, state: State) -> ParseState:
        return self.table.parse_states[int(state.cursor.parse_state)]

    def parse_state_after(self, state: State, token: int) -> ParseState:
        """Where a token leads, before any cut that it makes due. Much quicker than `advance`."""
        edge = self._stepper.edges[self._stepper.edge(state.cursor.parse_state, token, False)]
        return self.table.parse_states[int(edge.parse_state)]

    def lasting_ban(self, state: State) -> tuple[int, ...]:
        """The part of the ban that holds to the response's end, for a server that takes one ban for a whole call.

        With tools there is none, since a call's arguments may hold any text.
        """
        parsed = self.parse_state(state)
        if self.policy.tools or not parsed.close_forced or parsed.partial:
            return ()
        markers = set(self.vocabulary.added.values()) - self.eos_token_ids
        return tuple(token for token in self.directive(state).ban if token in markers)

    def spells_end_marker(self, state: State, token: int) -> bool:
        """Whether a token spells out some of the end marker in plain text, which a transcript drops from an answer."""
        stump = self.table.patterns.stump
        text = self.parse_state(state).partial + self.table.alphabet.spell_token(token)
        return bool(stump) and (stump in text or stump.startswith(text.lstrip()))

    def continues_answer(self, state: State, token: int) -> bool:
        """Whether a token neither changes the phase nor follows an end marker with the start of a header."""
        after, end = self.parse_state_after(state, token), self.table.patterns.end
        opens_header = after.header is not Header.NONE or (after.partial.startswith(end) and after.partial != end)
        return after.phase is self.phase(state) and not opens_header

    def forbidden_start(self, state: State, token: int) -> Literal["thought", "header", "turn"] | None:
        """What a token that is banned outside a block begins: a thought, a message's header or a made-up turn."""
        patterns, parsed = self.table.patterns, self.parse_state(state)
        if self.parse_state_after(state, token).phase in IN_BLOCK:
            return "thought"
        if patterns.channels:
            return "header"
        _, banned = find(parsed.partial + self.table.alphabet.spell_token(token), patterns.banned(parsed))
        if not banned or patterns.end.startswith(banned):
            return None
        return "thought" if patterns.start.startswith(banned) else "turn"

    def reopened(self, budget: int) -> State:
        """The state at the start of a block that could not be prevented, which gets a budget of its own."""
        first, start = self.table.first_state[self.policy.tools], self.table.alphabet.encode(self.table.patterns.start)
        return State(self._take_as_prefill(first, start, budget), budget, "budget")

    def report(self, state: State) -> Report:
        return Report(
            requested_budget=self.policy.budget,
            budget=None if state.budget == UNLIMITED else state.budget,
            reasoning_tokens=state.budget - state.cursor.budget_left,
            forced_tokens=state.forced_tokens,
            eos_token_id=state.eos_token_id,
            closed_by="tool_call" if self.parse_state(state).call_pending else state.closed_by,
        )

    def _amend(self, directive: Directive, state: State) -> Directive:
        """Add what the request's own options do to a thought's scores."""
        if self.phase(state) is not Phase.THINKING:
            return directive
        if (margin := self.policy.confidence_margin) and self.at_boundary(state):
            force = self.forced_run(self.apply_hint(state, CONFIDENT))[0]
            directive = replace(directive, exit=ConfidenceExit(self.table.end_first_id, margin, force))
        return replace(directive, penalty=self._added.penalty) if self._added.penalty else directive

    def _is_past_forced_close(self, cursor: Cursor) -> bool:
        parsed = self.table.parse_states[int(cursor.parse_state)]
        return parsed.close_forced and parsed.phase in (Phase.AFTER, Phase.ANSWER)

    def _steps_until_close(self, max_tokens: int) -> int:
        return max_tokens - self.policy.reserve(max_tokens) - self.table.closing_tokens

    def _cut_began(self, before: Cursor, after: Cursor) -> bool:
        states = self.table.parse_states
        return states[after.parse_state].phase in CUTTING and states[before.parse_state].phase not in CUTTING

    def _follow(self, cursor: Cursor, token: int) -> Cursor:
        return self._stepper.follow(cursor, self._stepper.edge(cursor.parse_state, token, False), token)

    def _resettle(self, cursor: Cursor) -> Cursor:
        return self._stepper.settle(cursor.parse_state, *cursor[2:])

    def _fresh(self, budget: int, parse_state: int, spent: int = 0, held: int = 0) -> Cursor:
        message, words = len(self._added.message), len(self._added.message_words)
        message_left = message if self.policy.message_fits(budget, words, spent + message) else 0
        detector = LoopDetector(MIN_LOOP_TOKENS if self.policy.loop_rescue else UNLIMITED)
        window = self.policy.landing_window(budget)
        return self._stepper.settle(
            parse_state=parse_state,
            budget_left=budget - spent,
            held=held,
            steps_left=UNLIMITED,
            close_requested=0,
            message_left=message_left,
            window=window,
            detector=detector,
        )

    def _resume(self, first_state: int, turn: list[int], budget: int) -> Cursor | None:
        """Read the turn as earlier output under this budget, so that a close once forced stays forced."""
        if budget == 0:
            return None  # A template's empty block looks just like a close forced at once.
        cursor = self._fresh(budget, first_state)
        for token in turn:
            if not self.directives[cursor.directive].permits(token):
                return None
            cursor = self._follow(cursor, token)
        return cursor

    def _take_as_prefill(self, first_state: int, turn: list[int], budget: int) -> Cursor:
        """Read the turn as the user's own words, which no budget has shaped, and charge for its thought."""
        cursor = self._fresh(UNLIMITED, first_state)._replace(detector=LoopDetector(UNLIMITED))
        for token in turn:
            cursor = self._follow(cursor, token)
        return self._fresh(budget, cursor.parse_state, UNLIMITED - cursor.budget_left, cursor.held)
