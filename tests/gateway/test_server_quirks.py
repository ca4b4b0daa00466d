"""What real servers were found to do, kept by the stand-ins."""

from support.gateway import QUESTION, gateway_before
from support.script import run_on
from support.toy import encode


def delegated(running, *deltas, **usage):
    ending = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}
    running.upstream.chat_chunks = [*({"choices": [{"delta": delta}]} for delta in deltas), ending]
    return running.chat(thinking_budget=8)


def test_llama_cpp_shows_its_whole_eos_set(before):
    running = before("llamacpp")
    running.upstream.say(" so</think><|endoftext|>42<|im_end|>")
    assert running.chat().choices[0].message.content == "42"
    [other_eos] = encode(running.upstream.tokenizer, "<|endoftext|>")
    assert any([other_eos, False] in body.get("logit_bias", ()) for _, body, _ in running.upstream.calls)


def test_sglang_continues_a_message_as_the_others_do(before):
    running = before("sglang")
    messages = [*QUESTION, {"role": "assistant", "content": "<think>\nso we"}]
    reply = running.chat(messages, thinking_budget=5, continue_final_message=True, add_generation_prompt=False)
    assert (reply.choices[0].message.reasoning.split(), reply.thinkcap["reasoning_tokens"]) == (run_on(3).split(), 5)


def test_the_end_marker_in_sglangs_count_is_not_reported():
    def prepare(upstream):
        upstream.server_info = {"enable_strict_thinking": True, "reasoning_parser": "qwen3"}

    with gateway_before("sglang", prepare=prepare, mode="delegate") as running:
        reply = delegated(running, {"reasoning_content": run_on(8)}, {"content": "42"}, reasoning_tokens=11)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 8


def test_a_vllm_with_a_cap_but_no_parser_leaves_the_split_to_the_gateway():
    with gateway_before("vllm", mode="delegate") as running:
        running.upstream.chat_message = {"content": "</think>Hello"}
        message = delegated(running, {"content": "so we</think>42"}).choices[0].message
    assert (message.reasoning, message.content) == ("so we", "42")
    [(_, body, _)] = running.upstream.calls
    assert (body["thinking_token_budget"], body["skip_special_tokens"]) == (8, False)
