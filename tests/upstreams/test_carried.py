"""What a server's own chat route would have applied is applied to steered calls too."""

import json

import pytest

from support.gateway import QUESTION, gateway_before
from support.script import run_on

SCHEMA = {"type": "object", "properties": {"legs": {"type": "integer"}}}


def sent(server, field):
    return [body.get(field) for _, body, _ in server.calls]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_template_sees_the_schema(served, kind):
    server, client = served(kind)
    client.chat("Hi", budget=4, schema=SCHEMA)
    rendered = [body for path, body in server.requests if path.endswith("/tokenize") and "messages" in body]
    assert rendered[-1]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_sglangs_sampling_defaults_are_those_beside_the_weights(served, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    server, client = served("sglang", server_info={"model_path": str(tmp_path)})
    client.chat("Hi", budget=4)
    assert sent(server, "top_k") == [7, 7]


def test_each_call_has_its_own_rid_that_begins_with_the_clients():
    with gateway_before("sglang") as running:
        running.upstream.say(run_on())
        running.chat(thinking_budget=4, n=2, rid="mine")
    rids = sent(running.upstream, "rid")
    assert (len(set(rids)), {rid[:4] for rid in rids}) == (4, {"mine"})


def test_penalties_go_with_every_call(served):
    server, client = served()
    client.chat("Hi", budget=4, extra_body={"presence_penalty": 1.5, "frequency_penalty": 0.5})
    assert (sent(server, "presence_penalty"), sent(server, "frequency_penalty")) == ([1.5] * 2, [0.5] * 2)


@pytest.mark.parametrize("mode", ["steer", "delegate"])
@pytest.mark.parametrize(("layout", "start"), [("pre_opened", ""), ("tags", "<think>\n")])
def test_sglang_is_given_a_prefills_thought_in_its_content(mode, layout, start):
    def prepare(server):
        server.server_info = {"enable_strict_thinking": True, "reasoning_parser": "qwen3"}
        server.chat_chunks = [{"choices": [{"delta": {"content": "2"}, "finish_reason": "stop"}]}]
        server.say("2<|im_end|>", "2<|im_end|>")

    prefill = {"role": "assistant", "reasoning_content": "so we", "content": "4"}
    with gateway_before("sglang", layout, prepare=prepare, mode=mode) as running:
        running.chat([*QUESTION, prefill], continue_final_message=True, thinking_budget=20)
    last = [body["messages"][-1] for _, body in running.upstream.requests if "messages" in body][-1]
    assert last == {"role": "assistant", "content": f"{start}so we\n</think>\n\n4"}


def test_each_chunk_counts_the_tokens_so_far_if_asked():
    with gateway_before("vllm") as running:
        running.upstream.say(run_on())
        options = {"include_usage": True, "continuous_usage_stats": True}
        *chunks, total = running.chat(stream=True, thinking_budget=4, stream_options=options)
    thought = [each.usage.completion_tokens for each in chunks if getattr(each.choices[0].delta, "reasoning", None)]
    assert thought == [1, 2, 3, 4]
    assert {each.usage.prompt_tokens for each in chunks} == {total.usage.prompt_tokens}
    assert chunks[-1].usage.total_tokens == total.usage.total_tokens
