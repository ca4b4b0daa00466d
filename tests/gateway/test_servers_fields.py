"""Fields beyond OpenAI's that the bare servers put in a reply."""

import json


def test_a_matched_stop_string_is_named(before):
    running = before()
    running.upstream.say(" so</think>\n\nwe add one<|im_end|>", None)
    [whole], [*_, last] = running.chat(stop=" add").choices, running.chat(stop=" add", stream=True)
    assert [(each.stop_reason, each.matched_stop) for each in (whole, last.choices[0])] == [(" add", " add")] * 2
    assert "stop_reason" not in running.chat().choices[0].to_dict()


def test_usage_has_sglangs_count_of_the_thought(before):
    assert before().chat(thinking_budget=3).usage.reasoning_tokens == 3


def test_a_response_repeats_its_user(before):
    reply = before().send("/v1/responses", {"input": "Hi", "user": "ann", "thinking_budget": 2})
    assert json.loads(reply.text)["user"] == "ann"


def test_a_responses_last_event_has_llama_servers_timings(before):
    reply = before("llamacpp").send("/v1/responses", {"input": "Hi", "stream": True, "thinking_budget": 2})
    last = json.loads(reply.text.rpartition("data: ")[2])
    assert last["timings"] == last["response"]["timings"]
