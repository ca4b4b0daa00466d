"""Reads one choice from an upstream's own chat stream, for `delegate` mode. No I/O."""

from dataclasses import replace
from typing import get_args

from thinkcap.chat.events import Content, Event, Finish, Reasoning, Sampled, ToolCallDelta
from thinkcap.chat.generation import Timings
from thinkcap.chat.logprobs import read_step
from thinkcap.chat.request import Json, Request
from thinkcap.core import (
    MAX_CHAR_TOKENS,
    Delta,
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
    """`plan` is None for a model that does not reason. `split` is for an upstream that leaves the markers in."""

    def __init__(
        self, model: Model, request: Request, plan: Plan | None, choice: int, split: bool, capped: bool
    ) -> None:
        self.reason: FinishReason | None = None
        self._plan, self._choice, self._capped = plan, choice, capped
        self._vocabulary = model.format.files.vocabulary
        self._splitter = _splitter(model, request) if plan and split else None
        self._said: list[Reasoning | Content | ToolCallDelta] = []
        self._tokens: list[Token] = []
        self._streams_tokens = request.stream
        self._usage: Json = {}
        self._timings: Timings | None = None
        # An upstream with no parser for the model's calls leaves them in the text.
        self.answer = Answer(request, model.calls, choice, self._said.append)

    def receive(self, chunk: Json) -> list[Event]:
        before, tokens_before = len(self._said), len(self._tokens)
        self._usage = chunk.get("usage") or self._usage
        if timings := chunk.get("timings"):
            self._timings = {name: value for name, value in timings.items() if value is not None}
        for choice in [] if self.answer.over else chunk.get("choices") or []:
            self._read(choice.get("delta") or {})
            self._read_tokens(choice)
            if reason := choice.get("finish_reason"):
                self.reason = reason if reason in get_args(FinishReason) else None
        tokens = self._tokens[tokens_before:] if self._streams_tokens else []
        return [*(Sampled(self._choice, token) for token in tokens), *self._said[before:]]

    def finish(self) -> list[Event]:
        if not self.reason and not self.answer.over:
            raise UpstreamError("the upstream's reply broke off")
        before = len(self._said)
        if self._splitter:
            self._say(self._splitter.finish())
        reason = self.answer.finish(self.reason or "stop")
        if reason == "stop" and any(isinstance(event, ToolCallDelta) for event in self._said):
            reason = "tool_calls"  # Some upstreams say "stop" after a call that was asked for by name.
        counted = (self._usage.get("completion_tokens_details") or self._usage).get("reasoning_tokens")
        # SGLang counts the end marker too, and text that is spelled again can come out a token longer than it was.
        reasoning_tokens = min(filter(None, (counted, self._count(Reasoning))), default=0)
        finish = Finish(
            self._choice,
            reason=reason,
            stop_sequence=self.answer.stops.matched,
            prompt_tokens=self._usage.get("prompt_tokens", 0),
            completion_tokens=self._usage.get("completion_tokens") or reasoning_tokens + self._count(Content),
            report=replace(self._report(reasoning_tokens), forced_tokens=None, mode="delegate"),
            tokens=self._tokens,
            cached_tokens=(self._usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            timings=self._timings,
        )
        return [*self._said[before:], finish]

    def _read(self, delta: Json) -> None:
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            self._splitter = None  # It parses after all.
            self._say(Delta(thought, ""))
        if (text := delta.get("content")) and self._splitter:
            for token in self._vocabulary.encode(text.encode()):
                self._say(self._splitter.append(token))
        elif text:
            self._say(Delta("", text))
        for call in delta.get("tool_calls") or []:
            function = call.get("function") or {}
            arguments, name = function.get("arguments") or "", function.get("name")
            call_id = name and (call.get("id") or new_call_id())
            self.answer.flush()
            self._said.append(ToolCallDelta(self._choice, call.get("index", 0), arguments, call_id, name))

    def _read_tokens(self, choice: Json) -> None:
        """Which of them were forced is not said, and a token is taken for thought if it comes with some."""
        ids, steps = choice.get("token_ids") or [], (choice.get("logprobs") or {}).get("content") or []
        if len(ids) == len(steps):
            steps = [step | {"id": token} for step, token in zip(steps, ids, strict=True)]
        for token in [each for step in steps for each in read_step(step, self._vocabulary)] or map(Token, ids):
            token.thinking = bool(self._said) and isinstance(self._said[-1], Reasoning)
            self._tokens.append(token)

    def _say(self, delta: Delta) -> None:
        if delta.reasoning:
            self._said.append(Reasoning(self._choice, delta.reasoning))
        if delta.content:
            self.answer.feed(delta.content)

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
