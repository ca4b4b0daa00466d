"""Asks each question once with no budget, and then under each setting through the client's own loop."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import isfinite
from typing import Literal

from msgspec.structs import replace

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.form import schema_constraint
from thinkcap.chat.generation import GenerateRequest, Prompt
from thinkcap.chat.history import fit_history
from thinkcap.chat.request import Request, Thinking
from thinkcap.client.driver import Driver, together
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.handle import RequestHandle
from thinkcap.client.progress import progress_bar
from thinkcap.client.reply import collect_reply
from thinkcap.core import (
    BudgetError,
    Machine,
    Markers,
    Policy,
    Report,
    RequestError,
    ToolCallError,
    Transcript,
    TrialRule,
    UpstreamError,
    fit_context,
    pick_options,
)
from thinkcap.models.model import Model
from thinkcap.models.tool_choice import why_not_steered
from thinkcap.session.closes.early import TOP_LOGPROBS, end_marker_gap
from thinkcap.session.plan import make_plan
from thinkcap.tuning.branching import Branching
from thinkcap.tuning.calibration import replay
from thinkcap.tuning.chat_rows import calls_as_text
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.questions import Question
from thinkcap.tuning.recording import read_to_end, record_trials
from thinkcap.tuning.results import Outcome, Recording, Results, Setup, Thought
from thinkcap.tuning.settings import RESERVE, UNLIMITED, Setting
from thinkcap.upstreams.base import Job, Upstream

_LEFT_ALONE = {"answer_tokens": 1, "window": 0, "loop_rescue": False}  # No cut falls on a thought that ends in time.


@dataclass(frozen=True)
class Sweep:
    upstream: Upstream
    model: Model
    setup: Setup
    settings: Sequence[Setting]
    results: Results

    def missing(self, question: Question) -> list[Setting]:
        return [setting for setting in self.settings if (question.key, setting) not in self.results.outcomes]

    def outcomes(self, questions: Sequence[Question], setting: Setting) -> list[Outcome]:
        return [self.results.outcomes[question.key, setting] for question in questions]

    async def run(self, questions: Sequence[Question], parallel: int) -> None:
        """Gets every outcome that is missing. Questions that are the same are asked once."""
        different = {question.key: question for question in questions}.values()
        total, left = len(different) * len(self.settings), sum(len(self.missing(each)) for each in different)
        waiting = filter(self.missing, different)

        async def work() -> None:
            for question in waiting:
                try:
                    await self._ask(question, advance)
                except (BudgetError, RequestError, UpstreamError) as error:
                    raise TuneError(f"the question on line {question.line} failed: {error}") from None

        with progress_bar("answers", total, done=total - left) as advance:
            await together(work() for _ in range(parallel))

    def request(self, question: Question, setting: Setting) -> Request:
        sampling = {"temperature": self.setup.temperature, "seed": self.setup.seed}
        options = setting.options
        if setting.budget is None and not question.is_plain:
            options |= _LEFT_ALONE
        return Request(
            self.model.name,
            Thinking(pick_options(options), enabled=setting.budget != 0),
            messages=fit_history(question.messages(self.setup.system), self.model.template_limits),
            max_tokens=self.setup.max_tokens,
            tools=question.tools,
            constraint=schema_constraint(question.schema) if question.schema else {},
            upstream_fields={name: value for name, value in sampling.items() if value is not None},
        )

    async def _ask(self, question: Question, advance: Callable[[], object]) -> None:
        for style, settings in groupby(self.missing(question), key=lambda setting: setting.style):
            await self._ask_in_style(question, style, [*settings], advance)

    async def _ask_in_style(
        self, question: Question, style: Setting, settings: list[Setting], advance: Callable[[], object]
    ) -> None:
        """These settings share a prompt and a thought."""
        whole = UNLIMITED if style == RESERVE else style
        request = make_plan(self.model, BudgetDefaults(), self.request(question, whole)).request
        if reason := why_not_steered(self.model, request):
            raise RequestError(reason)
        prompt = await self.upstream.chat_prompt(self.model, request)
        key = question.key if style == RESERVE else f"{question.key} {json.dumps(style.options)}"
        if key not in self.results.thoughts and style == RESERVE:
            self.results.add(await self._think(question, request, prompt))
        elif key not in self.results.thoughts and (len(settings) > 1 or settings[0].threshold):
            outcome = await self._steer(recorder := Branching(self.upstream, prompt, None), question, style)
            self.results.add(recorder.as_thought(key))
            self.results.add(outcome)
        branching = Branching(self.upstream, prompt, thought := self.results.thoughts.get(key))
        for setting in settings:
            if thought and setting.threshold:
                recording = await self._recording(question, setting, prompt, thought)
                self.results.add(await self._replay(branching, question, setting, recording))
            elif thought and setting.budget is None:
                outcome = self._read(prompt, thought)
                # Even with no budget, a server would hold the answer to its schema, or read the calls in it.
                is_final = question.is_plain or not outcome.content.strip()
                self.results.add(outcome if is_final else await self._steer(branching, question, setting))
            else:
                await self._outcome(branching, question, setting)
            advance()

    async def _outcome(self, branching: Branching, question: Question, setting: Setting) -> Outcome:
        if (question.key, setting) not in self.results.outcomes:
            self.results.add(await self._steer(branching, question, setting))
        return self.results.outcomes[question.key, setting]

    async def _recording(self, question: Question, setting: Setting, prompt: Prompt, thought: Thought) -> Recording:
        if (key := (thought.question, setting.trial_every, setting.trial_text)) not in self.results.recordings:
            plan = make_plan(self.model, BudgetDefaults(), self.request(question, setting))
            job = Job(self.model, plan.request, 0, question.key)
            state = plan.machine.start(prompt.last_ids, plan.max_tokens(prompt.tokens))
            self.results.add(await record_trials(self.upstream, job, plan.machine, state, prompt, thought))
        return self.results.recordings[key]

    async def _replay(
        self, branching: Branching, question: Question, setting: Setting, recording: Recording
    ) -> Outcome:
        """Thresholds that close at the same point share the answer that the model writes from there."""
        rule = TrialRule(setting.threshold or 0, self.model.format.table.markers.end)
        closed_at, _, spent = replay(rule, recording.trials, recording.suffix_tokens)
        cut = replace(setting.style, budget=closed_at.at, window=0) if closed_at else setting.style
        written = await self._outcome(branching, question, cut)
        closed_by = "trial" if closed_at else written.closed_by
        return replace(written, setting=setting, tokens=written.tokens + spent, closed_by=closed_by, trial_tokens=spent)

    async def _think(self, question: Question, request: Request, prompt: Prompt) -> Thought:
        machine = self._reader()
        max_tokens = fit_context(self.setup.max_tokens, prompt.tokens, self.model.context_tokens)
        watched = any(setting.margin for setting in self.settings)
        call = GenerateRequest(
            prompt, [], max_tokens or self.setup.max_tokens, logprobs=TOP_LOGPROBS if watched else None
        )
        chunks = await read_to_end(self.upstream, Job(self.model, request, 0, question.key), call)
        tokens, eos = [token for chunk in chunks for token in chunk.tokens], chunks[-1].eos
        end: Literal["stop", "length"] = "stop" if chunks[-1].end == "stop" else "length"
        gaps = [gap if isfinite(gap := end_marker_gap(machine, token)) else None for token in tokens]
        return Thought(
            question.key, [token.id for token in tokens], end, eos.id if eos else None, gaps if watched else None
        )

    def _read(self, prompt: Prompt, thought: Thought) -> Outcome:
        machine = self._reader()
        transcript = Transcript(machine, machine.start(prompt.last_ids))
        for token in thought.tokens:
            transcript.append(token)
        transcript.finish()
        response, tokens = transcript.response(), len(thought.tokens) + (thought.eos is not None)
        return self._new_outcome(thought.question, UNLIMITED, response.content, tokens, response.report)

    async def _steer(self, branching: Branching, question: Question, setting: Setting) -> Outcome:
        handle, endpoint = RequestHandle(question.key), Endpoint.around(branching)
        driver = Driver([endpoint], endpoint, self.model, BudgetDefaults(), handle)
        try:
            reply = await collect_reply(partial(driver.run, self.request(question, setting)))
        except ToolCallError:
            outcome = self._new_outcome(question.key, setting, "", len(branching.written), handle.sessions[0].report())
            return replace(outcome, broken_call=True)
        outcome = self._new_outcome(question.key, setting, reply.content, reply.completion_tokens, reply.report)
        calls = calls_as_text((call.name, call.arguments) for call in reply.tool_calls)
        return replace(outcome, content=calls or reply.content)

    def _new_outcome(self, key: str, setting: Setting, content: str, tokens: int, report: Report) -> Outcome:
        stray = has_stray_marker(self.model.format.table.markers, content)
        return Outcome(key, setting, content, tokens, report.reasoning_tokens, report.closed_by, stray)

    def _reader(self) -> Machine:
        return Machine(self.model.format.table, Policy(loop_rescue=False))


def has_stray_marker(markers: Markers, content: str) -> bool:
    return any(text and text in content for text in (markers.start, markers.end, markers.user_header, *markers.headers))
