"""The clock, and the operator's settings for early closes. The shared cases cover loops and confidence."""

import openai
import pytest

from thinkcap.formats.load import format_of
from thinkcap.gateway.config import Config, Rules
from thinkcap.gateway.events import add_up
from thinkcap.gateway.model import Model
from thinkcap.gateway.plan import make_plan
from thinkcap.gateway.request import Request, Thinking
from thinkcap.gateway.session import Chunk, Prompt, Session

from support.cases import ANSWER, CLOSE
from support.gateway import gateway_before
from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer


def session_with(seconds):
    tokenizer = toy_tokenizer("tags")
    model = Model.compiled("toy", format_of(tokenizer, frozenset(), None, None), None)
    plan = make_plan(model, Rules(), Request(None, Thinking(seconds=seconds), prompts=["?"], max_tokens=200))
    session = Session(plan, Prompt(prompt_ids(tokenizer), 1), choice=0)
    session.next_call()
    return session, lambda text, now: session.receive(Chunk(encode(tokenizer, text)), now)


def test_the_clock_starts_with_the_thought_and_the_close_waits_for_no_half_character():
    session, receive = session_with(seconds=2)
    receive("<think>\n so", now=100)
    receive(" we", now=101.9)
    assert session.listening
    session.receive(Chunk(encode(toy_tokenizer("tags"), " add兔")[:-1]), now=102)
    assert not session.listening
    assert toy_tokenizer("tags").decode(session.next_call().generated) == "<think>\n so we add" + CLOSE
    receive(ANSWER, now=500)
    [choice] = add_up(session.take_events())
    assert (choice.content, choice.finish.report["closed_by"]) == ("42", "deadline")


def test_a_deadline_leaves_an_answer_alone():
    session, receive = session_with(seconds=2)
    receive("<think>\n so", now=0)
    receive(CLOSE + "so", now=5)
    receive(" we<|im_end|>", now=9)
    [choice] = add_up(session.take_events())
    assert (choice.content, choice.finish.report["closed_by"]) == ("so we", "model")


def test_a_request_sets_a_deadline(before):
    reply = before().chat(think_seconds=0, max_tokens=900)
    assert (reply.choices[0].message.content, reply.thinkcap["closed_by"]) == ("42", "deadline")


def test_a_request_overrides_the_operators_settings():
    with gateway_before("vllm", config=Config(loop_rescue=False, confidence_margin=6)) as running:
        running.upstream.say(" so we" * 400)
        assert running.chat(max_tokens=600).thinkcap["closed_by"] == "answer_reserve"
        assert running.chat(max_tokens=600, loop_rescue=True).thinkcap["closed_by"] == "loop"
        running.upstream.say(" so. we</think>" + run_on(5) + ANSWER)
        assert running.chat().thinkcap["closed_by"] == "confidence"
        assert running.chat(confidence_margin=0).thinkcap["closed_by"] == "model"


@pytest.mark.parametrize(
    "fields", [{"think_seconds": -1}, {"think_seconds": "2"}, {"confidence_margin": True}, {"loop_rescue": "no"}]
)
def test_a_bad_value_is_refused_by_name(before, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        before().chat(**fields)


@pytest.mark.parametrize(("name", "meant"), [("thinking_seconds", "think_seconds"), ("loop_resue", "loop_rescue")])
def test_a_near_miss_is_refused(before, name, meant):
    with pytest.raises(openai.BadRequestError, match=f"did you mean {meant}"):
        before().chat(**{name: 1})


@pytest.mark.parametrize("name", ["think_seconds", "confidence_margin"])
def test_delegate_refuses_what_it_cannot_do(name):
    with gateway_before("vllm", mode="delegate") as running, pytest.raises(openai.BadRequestError, match=name):
        running.chat(**{name: 1})
