"""Each kind of fault at every token gives the unbroken reply, or the right error."""

import asyncio
import random
from dataclasses import replace
from email.utils import formatdate
from functools import cache, partial
from itertools import count
from types import SimpleNamespace

import pytest

from thinkcap import Token, UpstreamError
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.generation import Chunk, TokenPrompt
from thinkcap.client import retries
from thinkcap.client.driver import Driver
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.handle import RequestHandle
from thinkcap.client.keywords import Question
from thinkcap.client.reply import collect_reply
from thinkcap.core import Fault
from thinkcap.formats.load import format_of
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Capabilities, Upstream

from support.script import Script, run_on
from support.toy import TOOLS, encode, prompt_ids, toy_tokenizer

EOS, CALL = "<|im_end|>", '<tool_call>\n{"name": "ls", "arguments": {"a": "so"}}\n</tool_call>'
SCENES = {  # What the model wants, what it writes after a cut, and the request.
    "cut": (f" so 兔 we{run_on()}", f"42 兔{EOS}", {"budget": 12, "message": "so then"}),
    "own close": (f" so we\n</think>\n\n42 so{EOS}", None, {"budget": 50}),
    "ban": (run_on(), f"<think>42{EOS}", {"budget": 4}),
    "stop string": (run_on(), f"42 so we add{EOS}", {"budget": 3, "stop": " we add"}),
    "call": (run_on(), CALL + EOS, {"budget": 3, "tools": TOOLS}),
    "schema": (run_on(), f"42{EOS}", {"budget": 3, "schema": {"type": "object"}}),
    "guided call": (run_on(), CALL + EOS, {"budget": 3, "tools": TOOLS, "tool_choice": "ls"}),
}
PASSING = {Fault.BUSY, Fault.BROKEN, Fault.UNREACHABLE, Fault.STALLED, Fault.FAILED}


@cache
def model(layout="pre_opened"):
    return Model.compiled("toy", format_of(toy_tokenizer(layout), frozenset(), None, None), None)


class Flaky(Upstream):
    """`fault(step)` gives the error, if any, before the nth token that it sends over all its calls."""

    name = "flaky"

    def __init__(self, scene="cut", fault=lambda step: None, layout="pre_opened"):
        self.wants, self.after_close, self.keywords = SCENES[scene]
        self.fault, self.layout, self.steps, self.calls = fault, layout, count(), 0
        self.under_schema = '{"a": "so"}'

    async def model(self, name):
        return model(self.layout)

    def capabilities(self, model):
        return Capabilities(slots=1)

    async def chat_prompt(self, model, request):
        return TokenPrompt(prompt_ids(toy_tokenizer(self.layout)))

    async def encode(self, model, text):
        raise NotImplementedError

    async def generate(self, job, call, receive):
        self.calls += 1
        tokens = self._tokens(call)
        for token in tokens:
            if error := self.fault(next(self.steps)):
                raise error
            if not await receive(Chunk([Token(token)])):
                return False
        await receive(Chunk([], "length"))
        return True

    def _tokens(self, call):
        tokenizer = toy_tokenizer(self.layout)
        if call.constrained:
            return encode(tokenizer, self.under_schema + EOS)
        script = Script(tokenizer, self.wants, self.after_close)
        script.serve(call)
        return script.output[len(call.generated) :]


def once(at, kind, retry_after=None):
    return lambda step: UpstreamError("planned", retry_after=retry_after, kind=kind) if step == at else None


def dead_from(at):
    return lambda step: UpstreamError("planned", kind=Fault.UNREACHABLE) if step >= at else None


def ask(*upstreams):
    async def main():
        endpoints, handle = [*map(Endpoint.around, upstreams)], RequestHandle()
        request = Question(upstreams[0].keywords).request("?")

        async def serve(emit, endpoint):
            found = await endpoint.upstream.model(None)
            await Driver(endpoints, endpoint, found, BudgetDefaults(), handle).run(request, emit)

        try:
            return await collect_reply(lambda emit: retries.on_any(endpoints, handle, partial(serve, emit)))
        finally:
            assert [(await each.queues.usage()).held for each in endpoints] == [0] * len(endpoints)

    return asyncio.run(main())


def outcome(reply):
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls, reply.finish_reason, reply.tokens, replace(reply.report, resumes=0)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Time passes only in the pauses, which take none."""
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(retries, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: 1 + sum(slept), time=lambda: 1e9))
    return slept


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("kind", Fault)
@pytest.mark.parametrize("has_spare", [False, True])
def test_each_fault_at_every_token(scene, kind, has_spare):
    wanted = outcome(ask(sound := Flaky(scene)))
    for step in range(next(sound.steps)):
        upstreams = [Flaky(scene, once(step, kind)), *[Flaky(scene)] * has_spare]
        waits = {Fault.BUSY, Fault.BROKEN} | ({Fault.UNREACHABLE, Fault.FAILED} if step else set())
        if (scene, step) == ("guided call", 4) and kind in (Fault.REFUSED, Fault.FAILED):
            assert outcome(ask(*upstreams))[:4] == wanted[:4]  # It is put down to the schema, which is dropped.
        elif kind in (PASSING if has_spare else waits):
            reply = ask(*upstreams)
            assert (outcome(reply), reply.report.resumes) == (wanted, bool(step)), step
        else:
            with pytest.raises(UpstreamError, match="planned") as raised:
                ask(*upstreams)
            assert (raised.value.kind, next(upstreams[0].steps), upstreams[-1].calls * has_spare) == (kind, step + 1, 0)


@pytest.mark.parametrize("scene", SCENES)
def test_many_faults_on_two_servers(scene):
    wanted = outcome(ask(Flaky(scene)))
    for seed in range(30):
        chance = random.Random(seed)

        def fault(step, chance=chance):
            kind = chance.choice([Fault.BUSY, Fault.BROKEN])
            return UpstreamError("planned", kind=kind) if chance.random() < 0.06 else None

        assert outcome(ask(Flaky(scene, fault), Flaky(scene, fault))) == wanted, seed


def test_the_pauses_grow_and_end(pauses):
    with pytest.raises(UpstreamError, match="planned"):
        ask(Flaky(fault=dead_from(3)))
    assert pauses[:6] == sorted(pauses[:6])
    assert retries.PATIENCE / 2 < sum(pauses) < retries.PATIENCE + 1


@pytest.mark.parametrize("retry_after", ["7", formatdate(1e9 + 7, usegmt=True), formatdate(1e9 + 7)])
def test_retry_after_is_respected(pauses, retry_after):
    assert ask(Flaky(fault=once(3, Fault.BUSY, retry_after))).report.resumes == 1
    assert 7 <= sum(pauses) < 9


@pytest.mark.parametrize(("step", "retry_after"), [(0, "7"), (3, "600"), (3, "inf")])
def test_a_wait_that_is_too_long_is_left_to_the_client(pauses, step, retry_after):
    with pytest.raises(UpstreamError) as raised:
        ask(Flaky(fault=once(step, Fault.BUSY, retry_after)))
    assert (raised.value.retry_after, pauses) == (retry_after, [])


@pytest.mark.parametrize("retry_after", ["soon", "nan", "-1", "", "1 Jan 2001 00:00 +99999999999999999999"])
def test_a_retry_after_that_is_no_time_is_passed_over(pauses, retry_after):
    ask(Flaky(fault=once(3, Fault.BUSY, retry_after)))
    assert 0 < sum(pauses) < 1


def test_one_servers_retry_after_holds_while_another_is_retried():
    first = Flaky(fault=once(3, Fault.BUSY, "20"))
    spare = Flaky(fault=lambda step: UpstreamError("planned", kind=Fault.BUSY) if step < 3 else None)
    assert (ask(first, spare).content, first.calls) == ("42 兔", 1)


def test_time_outside_the_pauses_uses_up_no_patience(pauses):
    def after_a_long_queue(step):
        pauses.append(100)
        return once(0, Fault.BUSY)(step)

    assert ask(Flaky(fault=once(0, Fault.BUSY)), Flaky(fault=after_a_long_queue)).content == "42 兔"


def test_a_reply_to_an_image_goes_on_only_where_the_image_can_follow():
    first, blind, sighted = Flaky(fault=dead_from(3)), Flaky(), Flaky()
    first.keywords = first.keywords | {"images": "data:image/png;base64,AA=="}
    first.capabilities = sighted.capabilities = lambda model: Capabilities(slots=1, images=True)
    assert (ask(first, blind, sighted).content, blind.calls) == ("42 兔", 0)


def test_a_server_with_another_vocabulary_never_goes_on_from_the_tokens():
    other, same = Flaky(layout="text_markers"), Flaky()
    with pytest.raises(UpstreamError, match="planned"):
        ask(Flaky(fault=dead_from(3)), other)
    assert outcome(ask(Flaky(fault=dead_from(3)), other, same)) == outcome(ask(Flaky()))
    assert other.calls == 0


def test_a_dead_spare_does_not_end_the_wait_for_a_busy_server():
    assert outcome(ask(Flaky(fault=once(0, Fault.BUSY)), Flaky(fault=dead_from(0)))) == outcome(ask(Flaky()))


def test_an_answer_under_a_schema_that_comes_out_otherwise_is_an_error_and_never_a_mixture():
    def fault(step):
        upstream.under_schema = '{"b": 1}' if step >= 8 else upstream.under_schema
        return once(8, Fault.BROKEN)(step)

    with pytest.raises(UpstreamError, match="wrote another"):
        ask(upstream := Flaky("schema", fault))


def test_a_fault_at_the_same_token_of_each_attempt_is_not_retried_for_ever():
    upstream = Flaky("schema")
    upstream.fault = lambda step: UpstreamError("planned", kind=Fault.BROKEN) if step > 4 and step % 3 == 0 else None
    with pytest.raises(UpstreamError, match="planned"):
        ask(upstream)
