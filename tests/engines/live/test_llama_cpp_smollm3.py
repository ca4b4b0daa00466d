"""The gateway in front of llama-server with a real reasoning model, which opens its own thought."""

import json

import pytest

from support.live_gateway import GREEDY, direct, gateway_before_server, metric
from support.servers import MODEL_NAME, fetch, llama_server

# This replaces 245 tokens that the template would add.
SYSTEM = {"role": "system", "content": "Think step by step inside <think> </think> first. /system_override"}
PUZZLE = [SYSTEM, {"role": "user", "content": "鸡兔同笼，共35个头，94只脚。兔有几只？"}]


@pytest.fixture(scope="module")
def url():
    with llama_server(model="smollm3.gguf") as url:
        yield url


@pytest.fixture(scope="module")
def running(url):
    with gateway_before_server(url) as running:
        yield running


def test_chinese_is_streamed_with_no_broken_character(url, running):
    """Quantized weights round differently on each CPU, so the thought is begun where its next character is sure."""
    prompt = json.loads(fetch(f"{url}/apply-template", {"messages": PUZZLE})[1])["prompt"] + "<think>\n这个经典问题叫鸡"

    def own(max_tokens):
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0}
        return json.loads(fetch(f"{url}/completion", body)[1])["content"]

    own(1)  # Both runs below then start from the same cached prompt, and so round alike.
    fields = {"thinking_budget": 24, "max_tokens": 44, **GREEDY}
    chunks = list(running.client.completions.create(model=MODEL_NAME, prompt=prompt, stream=True, extra_body=fields))
    thought = "".join(getattr(chunk.choices[0], "reasoning", "") for chunk in chunks)
    answer = "".join(chunk.choices[0].text for chunk in chunks)
    assert thought.startswith("兔")  # It is two tokens, and the server's stream leaves out the first.
    assert own(28).startswith(thought)
    assert answer.strip() and "\ufffd" not in thought + answer and "think>" not in answer
    assert 21 <= chunks[-1].thinkcap["reasoning_tokens"] <= 24


def test_the_second_call_evaluates_only_the_close_and_one_token(url, running):
    """A wrong id for any token of the thought would miss the cache from there on."""

    def evaluated_for(ask):
        before = metric(url, "llamacpp:prompt_tokens_total")
        reply = ask()
        return metric(url, "llamacpp:prompt_tokens_total") - before, reply

    direct(url, PUZZLE, max_tokens=1)
    first_call, _ = evaluated_for(lambda: direct(url, PUZZLE, max_tokens=1))  # The prompt is cached by now.
    both_calls, reply = evaluated_for(lambda: running.chat(PUZZLE, thinking_budget=24, max_tokens=44, **GREEDY))
    assert reply.thinkcap["forced_tokens"] <= both_calls - first_call <= reply.thinkcap["forced_tokens"] + 1
