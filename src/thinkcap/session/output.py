"""What one choice has written so far: its tokens, their text, and the events that tell of them."""

from thinkcap.chat.events import Event, Reasoning, Sampled
from thinkcap.core import Delta, FinishReason, Phase, State, Token, Transcript
from thinkcap.session.answer import Answer
from thinkcap.session.plan import Plan


class Output:
    def __init__(self, plan: Plan, start: State, max_tokens: int, choice: int, schemas: bool) -> None:
        self.max_tokens, self.choice = max_tokens, choice
        self.tokens: list[Token] = []  # All that the next call goes on from.
        self.events: list[Event] = []
        self.transcript = Transcript(plan.machine, start)
        self._machine = plan.machine
        self._settled = 0, start  # The number of tokens that no take-back can reach, and the state after them.
        self._streamed = 0
        self._streams_tokens = plan.request.stream and plan.request.wants_tokens
        can_redo = schemas and not self._streams_tokens  # A redo takes tokens back.
        self.answer = Answer(plan.request, plan.model.calls, choice, self.events.append, can_redo)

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
    def can_take_back(self) -> bool:
        """A call that the prompt itself began cannot be."""
        return not self._machine.parse_state(self._settled[1]).in_thought_call

    @property
    def closed(self) -> bool:
        return self.transcript.state.closed_by is not None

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

    def keep(self, token: Token, hint: int) -> None:
        delta = self.transcript.record(token, hint)
        self.add(token)
        self._say(delta)

    def keep_verbatim(self, token: Token) -> None:
        """A token that a grammar chose is answer text, whatever it spells."""
        self.add(token)
        self._say(self.transcript.record_verbatim(token))

    def keep_eos(self, token: Token, known_as: int) -> None:
        delta = self.transcript.append(known_as)
        self.add(token)
        self._say(delta)

    def rewind_tool_call(self, kept: int) -> None:
        """The rule has no say inside a call, so its state stands. What the transcript still holds was the call's."""
        self.transcript = Transcript(self._machine, self.state._replace(eos_token_id=None))
        del self.tokens[kept:]

    def take_back(self) -> None:
        """Drop the call that has begun. The client has seen neither its text nor its tokens."""
        kept, state = self._settled
        self.transcript = Transcript(self._machine, state)
        del self.tokens[kept:]

    def finish(self, reason: FinishReason) -> FinishReason:
        """Release the text that is held back. Returns the reason as the client should hear it."""
        self._stream_tokens()
        self._say(self.transcript.finish())
        return self.answer.finish(reason)

    def take_events(self) -> list[Event]:
        events = self.events.copy()
        self.events.clear()
        return events

    def _settle(self) -> None:
        if self._machine.is_settled(state := self.transcript.state):
            self._settled = len(self.tokens), state
            self._stream_tokens()

    def _stream_tokens(self) -> None:
        if self._streams_tokens:
            self.events += [Sampled(self.choice, token) for token in self.tokens[self._streamed :]]
            self._streamed = len(self.tokens)

    def _say(self, delta: Delta) -> None:
        if delta.reasoning:
            self.events.append(Reasoning(self.choice, delta.reasoning))
        if delta.content:
            self.answer.feed(delta.content)
