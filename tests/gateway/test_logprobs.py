"""`logprobs`, `top_logprobs` and `return_token_ids`, across a cut."""

import json

import openai
import pytest

from support.cases import CLOSE
from support.gateway import QUESTION, gateway_before
from support.toy import prompt_ids


def entries(replies):
    return [entry for reply in replies for each in reply.choices if each.logprobs for entry in each.logprobs.content]


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "sglang", "ollama"])
def test_a_chat_gives_each_token_and_says_which_were_forced(before, kind):
    running, fields = before(kind), {"thinking_budget": 4, "logprobs": True, "top_logprobs": 2}
    whole, chunks = running.chat(**fields), [*running.chat(stream=True, **fields)]
    listed = entries([whole])
    assert "".join(each.token for each in listed).strip() == f"{whole.choices[0].message.reasoning}{CLOSE}42<|im_end|>"
    assert whole.thinkcap["forced_positions"] == chunks[-1].thinkcap["forced_positions"] == [4, 5, 6]
    assert [each.logprob for each in listed[:-1]] == [-0.25] * 4 + [0] * 3 + [-0.25]
    assert [len(each.top_logprobs) for each in listed[:-1]] == [2] * 4 + [0] * 3 + [2]
    assert (entries(chunks), len(listed)) == (listed, whole.usage.completion_tokens)


def test_a_reply_that_asks_for_no_tokens_gets_none(before):
    running = before()
    reply = running.chat(thinking_budget=4, logprobs=False, top_logprobs=0)
    assert (reply.choices[0].logprobs, "forced_positions" in reply.thinkcap) == (None, False)
    assert not any("logprobs" in body for _, body, _ in running.upstream.calls)


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_with_logprobs_0_gives_the_chosen_tokens(before, stream):
    running = before()
    prompt, fields = prompt_ids(running.upstream.tokenizer), {"thinking_budget": 2, "return_token_ids": True}
    reply = running.client.completions.create(model="toy", prompt=prompt, logprobs=0, stream=stream, extra_body=fields)
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    tokens, offsets, tops = (
        [value for each in choices if each.logprobs for value in getattr(each.logprobs, name)]
        for name in ("tokens", "text_offset", "top_logprobs")
    )
    ids = [token for each in choices for token in getattr(each, "token_ids", [])]
    assert (choices[0].prompt_token_ids, [*map(running.upstream.tokenizer.decode, ids)]) == (prompt, tokens)
    assert offsets == [len("".join(tokens[:count])) for count in range(7)]
    assert [[*top] for top in tops] == [[token] for token in tokens]


def test_a_chat_gives_its_ids(before):
    running = before("llamacpp")
    reply = running.chat(thinking_budget=2, return_token_ids=True)
    ids, forced = reply.choices[0].token_ids, reply.thinkcap["forced_positions"]
    assert reply.prompt_token_ids == prompt_ids(running.upstream.tokenizer)
    assert running.upstream.tokenizer.decode([ids[position] for position in forced]) == CLOSE
    assert next(running.chat(stream=True, thinking_budget=2, return_token_ids=True)).prompt_token_ids


@pytest.mark.parametrize(("kind", "field"), [("ollama", "return_token_ids"), ("tensorrt_llm", "logprobs")])
def test_what_steering_cannot_give_is_refused_beside_a_budget_and_else_left_to_the_upstream(before, kind, field):
    with pytest.raises(openai.BadRequestError, match=field):
        before(kind).chat(thinking_budget=5, **{field: True})
    reply = before(kind).send("/v1/chat/completions", {"messages": QUESTION, "enable_thinking": False, field: True})
    assert reply.headers["X-Thinkcap-Mode"] == "none"
    off = {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": False}}
    assert json.loads(reply.text)["echo"] == {"messages": QUESTION, field: True, **off}


def test_a_delegated_chat_passes_on_the_upstreams_own():
    with gateway_before("vllm", mode="delegate") as running:
        [token] = running.upstream.tokenizer.encode("42")
        step = {"token": "42", "logprob": -1.5, "top_logprobs": [{"token": "7", "logprob": -1}]}
        choice = {"delta": {"content": "42"}, "logprobs": {"content": [step]}, "token_ids": [token]}
        running.upstream.chat_chunks = [{"choices": [choice | {"finish_reason": "stop"}], "prompt_token_ids": [1, 2]}]
        reply = running.chat(logprobs=True, top_logprobs=1, return_token_ids=True)
    [entry] = entries([reply])
    assert (entry.token, entry.logprob, entry.top_logprobs[0].token) == ("42", -1.5, "7")
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == ([1, 2], [token])
    assert reply.thinkcap["forced_positions"] is None
