"""The clock, and the operator's settings for early closes. The shared cases cover loops and confidence."""

import openai
import pytest

from thinkcap.gateway.policy.config import Config

from support.cases import ANSWER
from support.gateway import gateway_before
from support.script import run_on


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


def test_delegate_refuses_what_it_cannot_do():
    asked = {"think_seconds": 0, "confidence_margin": 1, "thinking_message": "so", "thinking_window": 5}
    with gateway_before("vllm", mode="delegate") as running:
        for name, value in (asked | {"loop_rescue": True}).items():
            with pytest.raises(openai.BadRequestError, match=f"{name} needs a cut that vLLM does not allow"):
                running.chat(**{name: value})
        running.upstream.chat_chunks = [{"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}]
        reply = running.chat(confidence_margin=0, thinking_message="", thinking_window=0, loop_rescue=False)
    assert reply.thinkcap["mode"] == "delegate"
