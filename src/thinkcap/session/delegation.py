"""One choice that the upstream's own chat route writes, in one call. It is driven as a `Session` is, and has no I/O."""

from dataclasses import replace
from typing import cast, get_args

from thinkcap.chat.events import Begin, Content, Event, Finish, Reasoning, Sampled, ToolCallDelta
from thinkcap.chat.generation import ChatRequest, Chunk, Parsed, Timings, TokenPrompt
from thinkcap.chat.request import Request
from thinkcap.core import (
    MAX_CHAR_TOKENS,
    Delta,
    Fault,
    FinishReason,
    FormatError,
    Machine,
    Policy,
    Report,
    Token,
    Transcript,
    UpstreamError,
)
from thinkcap.models.model import Model
from thinkcap.session.answer import Answer
from thinkcap.session.plan import Plan
from thinkcap.tools.outgoing_call import new_call_id


class Delegation:
    """`plan` is None for a model that does not reason."""

    def __init__(
        self, begin: Begin, model: Model, request: Request, plan: Plan | None, choice: int, call: ChatRequest
    ) -> None:
        self._begin, self._plan, self._choice, self._capped = begin, plan, choice, call.budget.holds
        self._call: ChatRequest | None = call
        self._vocabulary = model.format.files.vocabulary
        self._splitter = _splitter(model, request) if plan and not call.budget.parses_reasoning else None
        self._said: list[Reasoning | Content | ToolCallDelta] = []
        self._events: list[Event] = []
        self._tokens: list[Token] = []
        self._streams_tokens = request.stream
        self._reason: FinishReason | None = None
        self._usage, self._timings = Chunk([]), Timings()  # The latest that the upstream gave of each.
        # An upstream with no parser for the model's calls leaves them in the text.
        self._answer = Answer(request, model.calls, choice, self._tell)

    @property
    def wants_more(self) -> bool:
        return not self._answer.over

    @property
    def may_think(self) -> bool:
        return not self._said or isinstance(self._said[-1], Reasoning)

    def next_call(self, now: float = 0) -> ChatRequest | None:
        call, self._call = self._call, None
        return call

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def receive(self, chunk: Chunk, now: float = 0) -> None:
        parsed = chunk.parsed
        assert parsed
        if chunk.prompt_tokens or parsed.completion_tokens:
            self._usage = chunk
        self._timings = chunk.timings or self._timings
        if parsed.prompt_ids:
            self._begin.prompts = [TokenPrompt(parsed.prompt_ids)]
        if self._answer.over:
            return
        if self._streams_tokens:
            self._events += [Sampled(self._choice, token) for token in chunk.tokens]
        self._read(chunk.text, parsed)
        for token in chunk.tokens:  # Which were forced is not said, and one is taken for thought if it comes with some.
            token.thinking = bool(self._said) and self.may_think
        self._tokens += chunk.tokens
        if parsed.finish_reason in get_args(FinishReason):
            self._reason = cast(FinishReason, parsed.finish_reason)

    def end_call(self) -> None:
        if not self._reason and not self._answer.over:
            raise UpstreamError("the upstream's reply broke off", kind=Fault.BROKEN)
        if self._splitter:
            self._say(self._splitter.finish())
        reason, counts = self._answer.finish(self._reason or "stop"), self._usage.parsed
        if reason == "stop" and any(isinstance(event, ToolCallDelta) for event in self._said):
            reason = "tool_calls"  # Some upstreams say "stop" after a call that was asked for by name.
        # SGLang counts the end marker too, and text that is spelled again can come out a token longer than it was.
        counted = counts.reasoning_tokens if counts else None
        reasoning_tokens = min(filter(None, (counted, self._count(Reasoning))), default=0)
        completed = counts.completion_tokens if counts else None
        finish = Finish(
            self._choice,
            reason=reason,
            stop_sequence=self._answer.stops.matched,
            prompt_tokens=self._usage.prompt_tokens or 0,
            completion_tokens=completed or reasoning_tokens + self._count(Content),
            report=replace(self._report(reasoning_tokens), forced_tokens=None, mode="delegate"),
            tokens=self._tokens,
            cached_tokens=self._usage.cached_tokens,
            timings=self._timings or None,
        )
        self._events.append(finish)

    def _read(self, text: str, parsed: Parsed) -> None:
        if parsed.reasoning:
            self._splitter = None  # It parses after all.
            self._say(Delta(parsed.reasoning, ""))
        if text and self._splitter:
            for token in self._vocabulary.encode(text.encode()):
                self._say(self._splitter.append(token))
        elif text:
            self._say(Delta("", text))
        for number, arguments, call_id, name in parsed.calls:
            self._answer.flush()
            self._tell(ToolCallDelta(self._choice, number, arguments, name and (call_id or new_call_id()), name))

    def _tell(self, event: Reasoning | Content | ToolCallDelta) -> None:
        self._said.append(event)
        self._events.append(event)

    def _say(self, delta: Delta) -> None:
        if delta.reasoning:
            self._tell(Reasoning(self._choice, delta.reasoning))
        if delta.content:
            self._answer.feed(delta.content)

    def _count(self, kind: type[Reasoning | Content]) -> int:
        text = "".join(event.text for event in self._said if isinstance(event, kind))
        return len(self._vocabulary.encode((text.strip() if kind is Reasoning else text).encode()))

    def _report(self, reasoning_tokens: int) -> Report:
        """The upstream does not say what it forced or why, so a thought that ends at the budget is taken as cut."""
        if self._plan is None:
            return Report(None, None, reasoning_tokens, None, None, None)
        machine = self._plan.machine
        state = machine.start([], self._plan.request.max_tokens if self._capped else None)
        report = replace(machine.report(state), reasoning_tokens=reasoning_tokens)
        if reasoning_tokens and not isinstance(self._said[-1] if self._said else None, Reasoning):
            early = max(machine.policy.landing_window(state.budget), MAX_CHAR_TOKENS)
            late = MAX_CHAR_TOKENS + len(self._vocabulary.encode((machine.policy.message or "").encode()))
            cut = self._capped and -early < reasoning_tokens - state.budget <= late
            report = replace(report, closed_by=state.cause if cut else "model")
        return report


def _splitter(model: Model, request: Request) -> Transcript:
    """Whether a prompt opens the thought depends on its last turn and options, and not on its pictures."""
    template, machine = model.format.template, Machine(model.format.table, Policy(tools=bool(request.tools)))
    if template is None:
        raise FormatError(
            f"{model.name} has no chat template to tell its thought from its answer; name its tokenizer",
            settings=("tokenizer",),
        )
    prompt = template.sample(**request.template_options)
    return Transcript(machine, machine.start(model.format.files.vocabulary.encode(prompt.encode())))
