"""The one generation loop: it carries a session's calls to an upstream, and its events back."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from thinkcap.chat.events import Emit
from thinkcap.chat.form import schema_constraint
from thinkcap.chat.generation import Call, Chunk, GenerateRequest
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.handle import RequestHandle
from thinkcap.client.retries import Retries
from thinkcap.client.route import why_not_steerable
from thinkcap.client.slots import Lease, Step
from thinkcap.core import Fault, FormatError, ModelError, RequestError, ThinkcapError, UpstreamError
from thinkcap.models.model import Model
from thinkcap.session.chat_session import ChatSession
from thinkcap.session.session import Session
from thinkcap.upstreams.base import Job

log = logging.getLogger("thinkcap")

_LEAST_LEAD = 0.05  # Seconds by which a thought is closed before its answer is due.


class ChoiceLoop:
    """Drives one choice, in one slot. `endpoints` are all that list its model, `endpoint` among them."""

    _lease: Lease
    _session: Session | ChatSession

    def __init__(
        self, endpoints: Sequence[Endpoint], endpoint: Endpoint, job: Job, handle: RequestHandle, emit: Emit
    ) -> None:
        self.answer_within: float | None = None
        self._endpoints, self._endpoint, self._job, self._handle, self._emit = endpoints, endpoint, job, handle, emit
        self._has_siblings = job.request.n * max(len(job.request.prompts), 1) > 1
        self._retries: Retries | None = None  # For the faults since the last new token.
        self._progress = 0
        self._last_chunk_at = self._chunk_seconds = 0.0
        self._follows_cut = self._met_fault = False

    def closes_at(self) -> float:
        """When the thought must end, for this answer and those in the queue to be on time."""
        return min(self._closes_by() or 0, self._lease.granted_at + self._lease.think_seconds)

    async def run(self, session: Session | ChatSession) -> None:
        self._session = session
        await self._take_lease()
        try:
            await self._loop(session)
        finally:
            self._lease.release()
        await self._emit(session.take_events())

    async def _loop(self, session: Session | ChatSession) -> None:
        was_cancelled, was_thinking = False, True
        while call := session.next_call(time.monotonic()):
            if events := session.take_events():  # Of a close that was forced.
                self._handle.has_output = True
                await self._emit(events)
            if was_thinking and not session.may_think:
                self._lease.report(Step.THOUGHT_ENDED)
                self._follows_cut = bool(self._last_chunk_at)
            if was_cancelled:
                await self._endpoint.upstream.wait_after_cancel(self._job.model, self._chunk_seconds)
            try:
                was_cancelled = not await self._generate(call)
                session.end_call()
                self._endpoint.may_not_generate = False
            except ThinkcapError as error:
                was_cancelled, self._met_fault = False, True
                await self._recover(call, error)
            was_thinking = session.may_think

    async def _generate(self, call: Call) -> bool:
        job = self._job
        if isinstance(call, GenerateRequest) and call.schema is not None:  # To an upstream, it is the request's own.
            job = replace(job, request=replace(job.request, constraint=schema_constraint(call.schema)))
            call = replace(call, constrained=True)
        if self._has_siblings:
            await self._handle.yield_to_others()
        self._handle.calls += 1
        self._lease.report(Step.CALL_SENT)
        try:
            return await self._endpoint.upstream.generate(job, call, self._receive)
        finally:
            self._lease.report(Step.CALL_ENDED)

    async def _receive(self, chunk: Chunk) -> bool:
        now, session = time.monotonic(), self._session
        self._last_chunk_at, self._chunk_seconds = now, now - (self._last_chunk_at or now)
        if self._follows_cut:
            self._follows_cut = False
            self._handle.pauses.append(self._chunk_seconds)
            if not self._met_fault:
                self._endpoint.cut_seconds += (self._chunk_seconds - self._endpoint.cut_seconds) / 4
        if self._has_siblings:
            await self._handle.yield_to_others()
        self._handle.has_output = True
        session.receive(chunk, now)
        await self._emit(session.take_events())
        return session.wants_more

    async def _recover(self, call: Call, error: ThinkcapError) -> None:
        """Leave the session ready for its next call, or raise."""
        session = self._session
        if isinstance(call, GenerateRequest) and call.greedy:
            log.warning("a trial failed, and the thought goes on: %s", error)
            session.end_call()
        elif _may_be_refusal(error) and (dropped := session.simplify_call()):
            log.warning("a call was refused, and is made again without %s: %s", dropped, error)
        elif isinstance(error, UpstreamError) and self._handle.has_output and session.can_resume:
            if self._retries is None or session.progress > self._progress:
                self._retries = Retries(self._endpoints, self._endpoint, self._handle)
            self._progress = session.progress
            await self._find_endpoint(self._retries, error)
            session.resume()
        else:
            raise error

    async def _find_endpoint(self, retries: Retries, error: UpstreamError) -> None:
        """Even the same server may have come back with another model."""
        model = None
        while model is None:
            await retries.after(error)
            try:
                if (model := await self._same_model_on(retries.endpoint)) is None:
                    retries.exclude()
            except UpstreamError as fault:
                error = fault
        self._job = replace(self._job, model=model)
        if retries.endpoint is not self._endpoint:
            self._lease.release()
            self._endpoint, self._handle.endpoint = retries.endpoint, retries.endpoint.name
            await self._take_lease()

    async def _same_model_on(self, endpoint: Endpoint) -> Model | None:
        try:
            model = await endpoint.upstream.model(self._job.model.name)
        except (ModelError, FormatError):
            return None
        ours, theirs = self._endpoint.upstream.capabilities(self._job.model), endpoint.upstream.capabilities(model)
        if isinstance(self._session, Session):
            serves_alike = ours.token_ids == theirs.token_ids and not why_not_steerable(
                model, self._job.request, theirs
            )
        else:
            serves_alike = theirs.chat
        return model if serves_alike and self._job.model.writes_like(model) else None

    async def _take_lease(self) -> None:
        self._lease = await self._endpoint.lease(self._handle, self._job.model, self._closes_by())
        self._job = replace(self._job, rank=self._lease.rank if self._handle.rank is None else self._handle.rank)

    def _closes_by(self) -> float | None:
        """A close waits for the next token, and then for the call after it.

        That is given half the time at most. With no thought there would be no cut, to show that cuts are quick again.
        """
        if (seconds := self.answer_within) is None:
            return None
        return self._handle.arrived + seconds - min(2 * self._endpoint.cut_seconds + _LEAST_LEAD, seconds / 2)


def _may_be_refusal(error: ThinkcapError) -> bool:
    """Servers answer a schema or a prefill that they cannot take with a refusal, or with an error of their own."""
    kind = error.kind if isinstance(error, UpstreamError) else None
    return isinstance(error, RequestError) or kind in (Fault.REFUSED, Fault.FAILED)
