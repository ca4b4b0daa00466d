"""What one choice has written on a chat route, over all its calls: its text, its events and its cost."""

from dataclasses import dataclass, replace

from thinkcap.chat.events import Content, Event, Finish, Reasoning, ToolCallDelta
from thinkcap.chat.generation import CallPiece, Chunk, Timings
from thinkcap.chat.images import prompt_text
from thinkcap.chat.request import Request
from thinkcap.core import FinishReason, Report, Token
from thinkcap.formats.generic import rough_count
from thinkcap.models.model import Model
from thinkcap.session.answer import Answer
from thinkcap.tools.outgoing_call import new_call_id


@dataclass
class CallUsage:
    """What the upstream says of one call. It says nothing of one that is cancelled."""

    added_tokens: int  # Of the turn so far, which this call's prompt holds beyond the first's.
    seen_tokens: int = 0  # Counted here.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    timings: Timings | None = None

    def add(self, chunk: Chunk) -> None:
        assert chunk.parsed
        if chunk.prompt_tokens or chunk.parsed.completion_tokens:
            self.prompt_tokens, self.cached_tokens = chunk.prompt_tokens, chunk.cached_tokens
            self.completion_tokens, self.reasoning_tokens = (
                chunk.parsed.completion_tokens,
                chunk.parsed.reasoning_tokens,
            )
        self.timings = chunk.timings or self.timings


class ChatOutput:
    def __init__(self, model: Model, request: Request, choice: int) -> None:
        self.events: list[Event] = []
        self.tokens: list[Token] = []
        self.calls: list[CallUsage] = []
        self.has_called = False
        # They are counted as they arrive, since where a server splits its text says much about the tokens.
        self.thought_tokens = self.answer_tokens = self.hidden_tokens = 0
        self._model, self._request = model, request
        self._call_ids: dict[str, int] = {}
        self._call_numbers: dict[int, int] = {}  # Ours, by the upstream's. Some give every call the same.
        self._choice, self._thought, self._text = choice, list[str](), list[str]()
        # An upstream with no parser for the model's calls leaves them in the text.
        self.answer = Answer(request, model.calls, choice, self._tell)

    @property
    def thought(self) -> str:
        return "".join(self._thought)

    @property
    def text(self) -> str:
        """The answer as the upstream wrote it."""
        return "".join(self._text)

    @property
    def has_thought(self) -> bool:
        return bool(self._thought)

    @property
    def has_answered(self) -> bool:
        return bool(self._text) or self.has_called

    def think(self, text: str, tokens: int) -> None:
        self.thought_tokens += tokens
        if text:
            self._thought.append(text)
            self.events.append(Reasoning(self._choice, text))

    def say(self, part: str | CallPiece) -> None:
        if isinstance(part, str):
            self._text.append(part)
            self.answer_tokens += rough_count(part)
            self.answer.feed(part)
        else:
            self.answer.flush()
            call_id = part.name and (part.id or new_call_id())
            if call_id and (part.id or part.number not in self._call_numbers):
                self._call_numbers[part.number] = self._call_ids.setdefault(call_id, len(self._call_ids))
            number = self._call_numbers.get(part.number, part.number)
            self._tell(ToolCallDelta(self._choice, number, part.arguments, call_id, part.name))

    def finish(self, reason: FinishReason, report: Report, adds_up: bool) -> None:
        """With `adds_up`, the usage is that of all the calls, and otherwise that of the one turn which they made."""
        reason, calls = self.answer.finish(reason), self.calls
        if reason == "stop" and self.has_called:
            reason = "tool_calls"  # Some upstreams say "stop" after a call that was asked for by name.
        prompt = next((each.prompt_tokens - each.added_tokens for each in calls if each.prompt_tokens), None)
        if prompt is None:
            prompt, report = self._model.count(prompt_text(self._request)), replace(report, estimated=True)
        completion = calls[-1].added_tokens + (calls[-1].completion_tokens or calls[-1].seen_tokens)
        cached = calls[0].cached_tokens
        if adds_up:
            prompt = sum(each.prompt_tokens or prompt + each.added_tokens for each in calls)
            completion = sum(each.completion_tokens or each.seen_tokens for each in calls)
            counts = [each.cached_tokens for each in calls if each.cached_tokens is not None]
            cached = sum(counts) if counts else None
            report = replace(report, estimated=report.estimated or not all(each.prompt_tokens for each in calls))
        stop, timings = self.answer.stops.matched, calls[-1].timings
        finish = Finish(self._choice, reason, stop, max(prompt, 0), completion, report, self.tokens, cached, timings)
        self.events.append(replace(finish, shares_prompt=not adds_up))

    def _tell(self, event: Content | ToolCallDelta) -> None:
        self.has_called |= isinstance(event, ToolCallDelta)
        self.events.append(event)
