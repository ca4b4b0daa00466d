"""`brevity`, `hesitation_penalty` and `answer_prefix`. The cases that every adapter shares are in `support.cases`."""

import copy
import json
import logging

import openai
import pytest

from thinkcap import BudgetError, Client
from thinkcap.core import DEFAULT_BREVITY
from thinkcap.engines.transformers import ThinkingBudget
from thinkcap.gateway.policy.config import Config

from support.cases import ANSWER, CLOSE, ENDLESS, PENALTY, PREFIX
from support.gateway import QUESTION, add_up, gateway_before
from support.hosts import DeepSeek, OpenRouter, gateway_to
from support.script import run_on
from support.standin import refusal
from support.toy import TOOLS, encode, toy_tokenizer
from support.trials import TRIAL_TEXT, TRIALS, sure_after

SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "sum", "schema": {"type": "object"}}}}
CALL = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
HESITANT = f" so add we{CLOSE}add so<|im_end|>"


def first_prompt(running, messages=QUESTION, **fields):
    running.upstream.calls.clear()
    running.chat(messages, **{"thinking_budget": 3, **fields})
    return running.upstream.tokenizer.decode(running.upstream.calls[0][1]["prompt"])


def said(reply):
    return reply.choices[0].message.reasoning_content, reply.choices[0].message.content


@pytest.mark.parametrize(
    ("given", "words"),
    [(True, DEFAULT_BREVITY), ("True", DEFAULT_BREVITY), ("Be quick.", "Be quick."), (False, ""), ("off", "")],
)
def test_brevity_ends_the_users_message(before, given, words):
    ending = words and f"\n\n{words}"
    assert f"How many legs?{ending}<|im_end|>" in first_prompt(before(), brevity=given)


def test_with_brevity_each_turns_prompt_begins_with_the_last_ones(before):
    running, system = before(), [{"role": "system", "content": "You count."}]
    turns = [
        QUESTION,
        [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "a", "content": "2"}],
        [{"role": "assistant", "content": "Two."}, {"role": "user", "content": [{"type": "text", "text": "Heads?"}]}],
    ]
    prompts = [
        first_prompt(running, sum(turns[:count], system), brevity="Be quick.", after_tool_budget=0)
        for count in (1, 2, 3)
    ]
    earlier = [prompt.rpartition("<think>")[0] for prompt in prompts]
    assert [prompts[1].startswith(earlier[0]), prompts[2].startswith(earlier[1])] == [True, True]
    assert [prompt.count("Be quick.") for prompt in prompts] == [1, 1, 2]
    assert first_prompt(running, system + QUESTION).startswith(prompts[0].partition("\n\nBe quick.")[0])


def test_an_operators_brevity_gives_way_to_the_request_and_needs_a_thought():
    with gateway_before("vllm", config=Config(brevity="Be quick.")) as running:
        running.upstream.say(ENDLESS)
        asked = [{}, {"brevity": False}, {"thinking_budget": 0}]
        assert ["Be quick." in first_prompt(running, **fields) for fields in asked] == [True, False, False]
        assert running.client.completions.create(model="toy", prompt="so", max_tokens=20).choices


def test_a_client_before_a_gateway_asks_for_brevity_once(before):
    running = before()
    with Client(running.url) as client:
        client.chat("How many legs?", budget=3, brevity="Be quick.")
    assert running.upstream.tokenizer.decode(running.upstream.calls[0][1]["prompt"]).count("Be quick.") == 1


def test_brevity_leaves_a_servers_own_cap_in_use():
    with gateway_before("vllm", mode="delegate") as running:
        running.upstream.chat_chunks = [{"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}]
        assert running.chat(thinking_budget=9, brevity="Be quick.").thinkcap["mode"] == "delegate"
    assert running.upstream.calls[-1][1]["messages"] == [{"role": "user", "content": "How many legs?\n\nBe quick."}]


def test_a_chat_route_that_takes_a_prefill_keeps_brevity_and_the_prefix():
    with gateway_to(host := DeepSeek()) as running:
        reply = running.chat(thinking_budget=40, max_tokens=100, brevity="Be quick.", answer_prefix="The answer is:")
        off = running.chat(enable_thinking=False, answer_prefix="The answer is:")
    assert (reply.thinkcap["mode"], said(reply)[1], off.choices[0].message.content) == (
        "chat",
        "The answer is:Four.",
        "Four.",
    )
    prompts = [host.prompt(call.body) for call in host.calls[:2]]
    assert [(prompt.count("Be quick."), prompt.count("The answer is:")) for prompt in prompts] == [(1, 0), (1, 1)]


@pytest.mark.parametrize(("kind", "fields"), [(DeepSeek, {"hesitation_penalty": 5}), (OpenRouter, PREFIX)])
def test_what_a_chat_route_cannot_keep_is_refused(kind, fields):
    with gateway_to(kind()) as running, pytest.raises(openai.BadRequestError, match=f"{min(fields)} needs steer mode"):
        running.chat(thinking_budget=40, **fields)


def test_a_default_that_no_cut_would_keep_leaves_a_servers_own_cap_in_use(caplog):
    with gateway_before("vllm", mode="delegate", config=Config(**PENALTY, **PREFIX)) as running:
        running.upstream.chat_chunks = [{"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}]
        assert running.chat(thinking_budget=9).thinkcap["mode"] == "delegate"
    assert all(f"the default {name} is not kept" in caplog.text for name in (*PENALTY, *PREFIX))


def test_brevity_leaves_a_tools_result_that_is_sent_as_the_users(before):
    result = [{"role": "assistant", "content": "ls"}, {"role": "user", "content": "<tool_response>2</tool_response>"}]
    assert first_prompt(before(), QUESTION + result, brevity="Be quick.").count("Be quick.") == 1


def test_brevity_waits_for_a_thought_that_is_off_by_default():
    tokenizer = copy.copy(toy_tokenizer("pre_opened"))
    tokenizer.chat_template = tokenizer.chat_template.replace("enable_thinking is false", "enable_thinking is not true")
    with gateway_before("llamacpp", tokenizer=tokenizer, config=Config(brevity="Be quick.")) as running:
        running.upstream.say(ENDLESS)
        asked = [{"thinking_budget": None}, {"thinking_budget": None, "enable_thinking": True, "max_tokens": 2}, {}]
        assert ["Be quick." in first_prompt(running, **fields) for fields in asked] == [False, False, True]


def test_one_failed_probe_does_not_show_that_biases_are_refused():
    with gateway_before("vllm") as running:
        faults = [refusal("a passing fault", 500)]
        running.upstream.intercept = lambda _, body: faults.pop() if faults and body.get("logit_bias") else None
        running.upstream.say(HESITANT)
        assert (said(running.chat(**PENALTY)), faults) == (("so we", "add so"), [])


def test_a_prefix_alone_is_not_reported_as_a_whole_answer(before):
    running = before("ollama")
    running.upstream.say(ENDLESS, "<|im_end|>")
    reply = running.chat(thinking_budget=3, **PREFIX)
    assert (said(reply)[1], reply.choices[0].finish_reason) == ("so then", "length")


@pytest.mark.parametrize(("kind", "as_sent"), [("vllm", dict), ("llamacpp", list)])
def test_the_penalty_is_added_to_a_requests_own_bias_in_the_thought_alone(before, kind, as_sent):
    running = before(kind)
    running.upstream.say(HESITANT)
    [token] = encode(running.upstream.tokenizer, " add")
    reply = running.chat(logit_bias={str(token): -3}, **PENALTY | {"hesitation_penalty": 3})
    sent = [body["logit_bias"] for _, body, _ in running.upstream.calls]
    pairs = [each.items() if as_sent is dict else each for each in sent]
    assert [sum(bias for named, bias in each if int(named) == token) for each in pairs] == [-6, -3]
    assert said(reply) == ("so we", "add so")


def test_all_three_combine_with_trials(before):
    running = before("llamacpp")
    running.upstream.writes = sure_after(running.upstream, 3)
    fields = {**TRIALS, **PREFIX, **PENALTY, "hesitation_penalty": 1, "brevity": True, "thinking_budget": 100}
    reply = running.chat(**fields)
    assert (reply.thinkcap["closed_by"], said(reply)[1]) == ("trial", "so then42")
    prompts = [(running.upstream.tokenizer.decode(body["prompt"]), body) for _, body, _ in running.upstream.calls]
    for prompt, body in prompts:
        is_thought = not prompt.endswith(TRIAL_TEXT) and "</think>" not in prompt
        assert (DEFAULT_BREVITY in prompt, "logit_bias" in body) == (True, is_thought)
    assert add_up(list(running.chat(stream=True, **fields)))[:2] == said(reply)


def refuses_biases(upstream):
    upstream.intercept = lambda _, body: refusal("no logit_bias here") if body.get("logit_bias") else None


@pytest.mark.parametrize(("kind", "prepare"), [("ollama", None), ("vllm", refuses_biases)])
def test_without_biases_a_requests_penalty_is_refused_and_an_operators_is_logged(kind, prepare, caplog):
    with gateway_before(kind, prepare=prepare, config=Config(**PENALTY)) as running:
        running.upstream.say(HESITANT)
        with pytest.raises(openai.BadRequestError, match="hesitation_penalty needs logit_bias"):
            running.chat(stream=True, hesitation_penalty=2)
        assert not running.upstream.calls
        with caplog.at_level(logging.WARNING):
            assert (said(running.chat()), len(running.upstream.calls)) == (("so add we", "add so"), 1)
    assert "the default hesitation_penalty is not kept" in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hesitation_penalty": -1}, "at least 0"),
        ({"hesitation_penalty": 101}, "from 0 to 100"),
        ({"hesitation_words": "add"}, "does nothing without hesitation_penalty"),
        ({"hesitation_penalty": 5}, "finds none of its words"),
        (PENALTY | {"hesitation_words": "add, on second thought"}, "'on second thought', which is not one token"),
        (PENALTY | {"hesitation_words": ["add"] * 65}, "may hold 64 words"),
        (PENALTY | {"hesitation_words": ["add", 3]}, "must be text"),
        ({"answer_prefix": "<think>"}, "holds a marker"),
        ({"answer_prefix": "so<|im_start|>user"}, "holds a marker"),
        ({"answer_prefix": "42<|im_end|>"}, "holds a marker"),
        ({"brevity": 3}, "must be text"),
    ],
)
def test_a_bad_value_is_refused_before_generation(before, fields, cause):
    running = before()
    with pytest.raises(openai.BadRequestError, match=cause):
        running.chat(**fields)
    assert not running.upstream.calls
    with pytest.raises((BudgetError, ValueError), match=cause):
        ThinkingBudget(toy_tokenizer("pre_opened"), 5, **fields)


def test_what_sees_no_messages_refuses_brevity(before):
    with pytest.raises(openai.BadRequestError, match="brevity needs a chat's messages"):
        before().client.completions.create(model="toy", prompt="so", extra_body={"brevity": True})
    with pytest.raises(BudgetError, match="cannot keep brevity"):
        ThinkingBudget(toy_tokenizer("pre_opened"), 5, brevity=True)


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, SCHEMA])
def test_a_prefix_begins_no_call_and_no_answer_under_a_schema(fields):
    with gateway_before("vllm", config=Config(budget=3, **PREFIX)) as running:
        running.upstream.say(ENDLESS, "{}<|im_end|>")
        assert [said(running.chat(**each))[1] for each in (fields, {})] == ["{}", "so then{}"]
        with pytest.raises(openai.BadRequestError, match="answer_prefix cannot begin"):
            running.chat(**fields, **PREFIX)


def test_a_model_that_meets_the_cut_with_its_own_close_gets_no_prefix(before):
    running = before()
    running.upstream.say(f"{run_on(5)}</think>\n\n{ANSWER}")
    reply = running.chat(thinking_budget=5, **PREFIX)
    assert (reply.thinkcap["closed_by"], said(reply)[1]) == ("model", "42")


def test_a_stop_string_in_the_prefix_ends_the_reply(before):
    reply = before().chat(thinking_budget=3, stop=[" then"], **PREFIX)
    assert (said(reply)[1], reply.choices[0].finish_reason) == ("so", "stop")


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/api/chat"])
def test_each_dialect_takes_them(before, path):
    running = before()
    running.upstream.say(" add so we one leg to each")
    body = {"input" if "responses" in path else "messages": QUESTION, "stream": False, "thinking_budget": 3}
    text = running.send(path, body | PENALTY | PREFIX | {"brevity": True}).text
    assert (json.dumps("so we one") in text, json.dumps("so then42") in text) == (True, True)
    assert DEFAULT_BREVITY in running.upstream.tokenizer.decode(running.upstream.calls[0][1]["prompt"])
