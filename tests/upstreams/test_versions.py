"""Servers that are older, newer or set up otherwise than the builds that the live tests run."""

import logging
import shutil
from itertools import islice

import pytest
from transformers import AutoTokenizer

from thinkcap import BudgetError, Client, ContextError, UpstreamError
from thinkcap.upstreams.servers import completions

from support.cases import ENDLESS
from support.gateway import gateway_before
from support.script import Script, run_on
from support.standin import refusal
from support.toy import PRE_OPENED, encode, toy_folder

REOPENS = "<think>42<|im_end|>"
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def bodies(server):
    return [body for _, body, _ in server.calls]


def with_template(tmp_path, template):
    shutil.copytree(toy_folder("tags"), folder := tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return AutoTokenizer.from_pretrained(folder)


def test_one_log_line_says_what_was_found(served, caplog):
    _, client = served("text")
    with caplog.at_level(logging.INFO, "thinkcap"):
        client.chat("Hi", budget=4), client.chat("Hi", budget=4)
    [line] = caplog.messages
    assert "steered on text, so counts can be a little off; no log-probabilities" in line


def test_a_ban_is_sent_only_once_the_model_has_tried_something_forbidden(served):
    server, client = served()
    assert client.chat("Hi", budget=4).content == "42"
    assert not any("logit_bias" in body for _, body in server.requests)
    server.say(ENDLESS, REOPENS)
    assert client.chat("Hi", budget=4).content == "42"
    assert ["logit_bias" in body for body in bodies(server)[2:5]] == [False, False, True]


@pytest.mark.parametrize("kind", ["vllm", "tensorrt_llm"])
def test_a_server_that_refuses_bans_is_sent_one_and_a_probe_and_no_more(served, kind):
    server, client = served(kind, intercept=lambda _, body: refusal("no biases") if "logit_bias" in body else None)
    server.say(ENDLESS, REOPENS)
    assert [client.chat("Hi", budget=4).content for _ in range(2)] == ["42", "42"]
    assert sum("logit_bias" in body for _, body in server.requests) == 2


def test_a_refusal_of_one_clients_biases_does_not_end_the_bans_of_others(served):
    def few(_, body):
        return refusal("too many biases") if len(body.get("logit_bias", ())) > 20 else None

    server, client = served(intercept=few)
    server.say(ENDLESS, REOPENS)
    biases = {"logit_bias": dict.fromkeys(map(str, range(20)), 0)}
    assert client.chat("Hi", budget=4, extra_body=biases).content == "42"
    server.calls.clear()
    client.chat("Hi", budget=4)
    assert any("logit_bias" in body for body in bodies(server))


def test_a_context_that_only_one_clients_request_overflows_is_not_believed(served):
    _, client = served(intercept=lambda path, body: overflow(100, 100)(path, body) if "mine" in body else None)
    with pytest.raises(ContextError):
        client.chat("Hi", budget=200, extra_body={"mine": 1})
    assert client.chat("Hi", budget=200).report.budget == 200


def test_a_refusal_for_another_reason_does_not_end_the_bans(served):
    server, client = served()
    server.say(ENDLESS, REOPENS)
    server.intercept = lambda path, _: refusal("no") if path == "/v1/completions" and len(server.calls) == 2 else None
    with pytest.raises(UpstreamError, match="answered 400"):
        client.chat("Hi", budget=4)
    server.intercept = None
    client.chat("Hi", budget=4)
    assert any("logit_bias" in body for body in bodies(server))


def test_a_ban_too_long_for_the_server_keeps_the_token_that_was_tried(served, monkeypatch):
    monkeypatch.setattr(completions, "_MOST_BIASES", 1)
    server, client = served()
    server.say(ENDLESS, "</think>42<|im_end|>")
    assert client.chat("Hi", budget=4).content == "42"
    assert bodies(server)[2]["logit_bias"] == {str(*encode(server.tokenizer, "</think>")): -100}


def test_a_cap_that_is_accepted_and_ignored_is_not_relied_on(served):
    server, client = served(chat_message={"reasoning_content": run_on(16)})
    with pytest.raises(BudgetError, match="it ignores thinking_token_budget"):
        client.chat(PICTURE, budget=20)
    deltas = {"reasoning": run_on(200)}, {"content": "42"}
    server.chat_chunks = [{"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas]
    report = client.chat(PICTURE, max_tokens=210).report
    assert (report.budget, report.closed_by, report.reasoning_tokens) == (None, "model", 200)


def test_a_thought_that_outran_the_servers_cap_is_not_reported_as_cut(served):
    server, client = served(mode="delegate")
    deltas = {"reasoning": run_on(200)}, {"content": "42"}
    server.chat_chunks = [{"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas]
    assert client.chat("Hi", budget=20).report.closed_by == "model"


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("route", ["/tokenize", "/v1/completions"])
def test_a_probe_that_meets_a_busy_server_is_not_remembered(served, route, status):
    server, client = served(intercept=lambda path, _: refusal("busy", status) if path == route else None)
    with pytest.raises(UpstreamError, match="busy"):
        client.chat("Hi", budget=4)
    server.intercept = None
    assert client.chat("Hi", budget=4).prompt_ids


def test_an_effort_reaches_vllm_where_harmony_reads_it(served, tmp_path):
    template = "{{ reasoning_effort | default('medium') }}" + PRE_OPENED
    with gateway_before("vllm", tokenizer=with_template(tmp_path, template)) as running:
        running.upstream.say(" so</think>42<|im_end|>")
        running.chat(reasoning_effort="low")
    assert [body for _, body in running.upstream.requests if "messages" in body][-1]["reasoning_effort"] == "low"


@pytest.mark.parametrize("waits", [False, True])
def test_a_grammar_that_waits_for_an_end_marker_is_given_one(served, waits):
    def writes(prompt, body):
        applies = "response_format" in body and ("</think>" in server.tokenizer.decode(body["prompt"]) or not waits)
        return Script(server.tokenizer, "{}<|im_end|>" if applies else "so we<|im_end|>")

    server, client = served(layout="tags", writes=writes, _idle=writes)
    assert client.chat("Hi", schema={"type": "object"}).content == "{}"
    assert ("</think>" in server.tokenizer.decode(bodies(server)[-1]["prompt"])) == waits


def test_whether_schemas_apply_is_asked_with_no_prompt_of_a_users(served):
    server, client = served(layout="tags")
    server.say("{}<|im_end|>")
    client.chat("zzz", schema={"type": "object"})
    prompts = [body["prompt"] for path, body in server.requests if path == "/v1/completions"]
    assert sum("zzz" in server.tokenizer.decode(each) for each in prompts) == len(server.calls)


def test_guided_json_is_sent_in_the_old_spelling_and_the_new():
    with gateway_before("vllm") as running:
        running.upstream.say(ENDLESS)
        running.chat(thinking_budget=4, guided_json={"type": "integer"})
    body = bodies(running.upstream)[-1]
    assert body["structured_outputs"] == {"json": body["guided_json"]}


def test_the_first_request_keeps_room_within_vllms_cap_on_a_response(served):
    def cap(path, body):
        if path == "/v1/completions":
            body["max_tokens"] = most = min(body["max_tokens"], 40)
            if body.get("min_tokens", 0) > most:
                return refusal(f"min_tokens must be less than or equal to max_tokens={most}, got {body['min_tokens']}.")
        return None

    server, client = served(intercept=cap)
    server.say(ENDLESS, "42" + ENDLESS)
    reply = client.chat("Hi", max_tokens=300)
    assert (reply.completion_tokens, reply.report.closed_by, reply.content[:2]) == (40, "answer_reserve", "42")


def test_a_call_that_ends_early_is_taken_for_no_cap(served):
    def shorten(path, body):
        if path == "/v1/completions" and "mine" in body:
            body["max_tokens"] = min(body["max_tokens"], 16)

    _, client = served(intercept=shorten)
    for fields in ({"mine": 1}, {}):
        reply = client.chat("Hi", budget=100, window=0, extra_body=fields)
        assert (reply.report.reasoning_tokens, reply.content) == (100, "42")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_model_with_no_template_is_switched_on_through_the_servers_own(served, tmp_path, kind):
    tokenizer = with_template(tmp_path, "")
    (tmp_path / "model" / "chat_template.jinja").unlink()
    tokenizer.chat_template = PRE_OPENED.replace("enable_thinking is false", "not thinking")
    server, client = served(kind, tokenizer=tokenizer)
    reply = client.chat("Hi", budget=4)
    assert (reply.reasoning.split(), reply.content) == (run_on(4).split(), "42")
    assert server.tokenizer.decode(reply.prompt_ids).endswith("<think>\n")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"reasoning_effort": "max"}, "max|"),
        ({"chat_template_kwargs": {"reasoning_effort": "max", "thinking_budget": 3}}, "max|3"),
        ({"reasoning_effort": "low"}, "high|"),
        ({"reasoning_effort": 30, "thinking": {"clear_thinking": False}}, "30|False"),
    ],
)
def test_efforts_and_variables_reach_a_template_that_only_the_server_has(tmp_path, fields, shown):
    tokenizer = with_template(tmp_path, "")
    (tmp_path / "model" / "chat_template.jinja").unlink()
    tokenizer.chat_template = (
        "{% set effort = thinking_effort | default('high') %}"
        "{% if effort is string and effort not in ['high', 'max'] %}{{ raise_exception('no such effort') }}{% endif %}"
        "{{ effort }}|{{ thinking_budget }}{{ clear_thinking }}" + PRE_OPENED
    )
    with gateway_before("vllm", tokenizer=tokenizer) as running:
        running.upstream.say("so</think>42<|im_end|>")
        running.chat(**fields)
        assert tokenizer.decode(running.upstream.calls[0][1]["prompt"]).startswith(f"{shown}<|im_start|>")


def overflow(limit, stated):
    def refuse(path, body):
        if path == "/v1/completions" and len(body["prompt"]) + body["max_tokens"] > limit:
            return refusal(f"Requested token count exceeds the model's maximum context length of {stated} tokens.")
        return None

    return refuse


@pytest.mark.parametrize("budget", [4, None])
@pytest.mark.parametrize(("limit", "stated"), [(4092, 4096), (200, 200)], ids=["drafts", "pool"])
def test_the_true_context_is_learnt_from_a_refusal(served, limit, stated, budget):
    server, client = served("sglang", intercept=overflow(limit, stated))
    server.say(run_on(300) + "</think>42<|im_end|>")
    assert client.chat("Hi", budget=budget).content == "42"
    server.intercept = lambda path, body: overflow(limit, stated)(path, body) and pytest.fail("asked for too much")
    assert client.chat("Hi", budget=budget).content == "42"


def test_sglangs_kv_pool_bounds_max_tokens(served):
    _, client = served("sglang", server_info={"max_req_input_len": 100})
    reply = client.chat("Hi")
    assert (reply.content, reply.prompt_tokens + reply.completion_tokens <= 100) == ("42", True)


def test_a_prompt_that_the_server_finds_too_long_is_a_context_error_and_harms_no_other(served):
    server, client = served()
    client.chat("Hi", budget=4)
    server.intercept = overflow(50, 50)
    with pytest.raises(ContextError, match=r"^prompt is too long"):
        client.chat(run_on(60), budget=4)
    server.intercept = None
    assert client.chat(run_on(60), budget=4).content == "42"


def test_an_sglang_with_no_token_ids_and_no_chat_tokenizer_is_steered_on_text(served):
    def old(path, body):
        if path == "/v1/tokenize" and "messages" in body:
            return refusal("prompt: field required")
        return refusal("Not Found", 404) if path == "/server_info" else None

    server, client = served("sglang", intercept=old)
    server._completions = server._text_completions
    reply = client.chat("Hi", budget=6)
    assert (reply.reasoning.split(), reply.content, reply.prompt_ids) == (run_on(6).split(), "42", [])


def test_ollama_giving_up_on_a_loop_closes_the_thought(served):
    server, client = served("ollama")
    stream = server._stream
    server._stream = lambda request, body, events, framing: stream(request, body, islice(events, 31), framing)
    server.say(" so" * 100)
    reply = client.chat("Hi", budget=90)
    assert (reply.report.closed_by, reply.content) == ("loop", "42")


@pytest.mark.parametrize("shown", [{"model_info": {}}, {"remote_host": "cloud"}])
def test_an_ollama_model_with_no_vocabulary_is_budgeted_on_its_chat_route(served, shown):
    shown = shown | {"capabilities": ["thinking"]}
    server, client = served("ollama", intercept=lambda path, _: shown if path == "/api/show" else None)
    server.can_stop_thinking = True
    server.chat_chunks = [{"choices": [{"delta": delta}]} for delta in [*[{"reasoning": " so"}] * 9, {"content": "42"}]]
    reply = client.chat("Hi", budget=4)
    assert (reply.reasoning, reply.content, reply.report.mode) == (" so" * 4, "42", "reask")
    if "model_info" in shown:
        with Client(server.url, tokenizer=server.tokenizer.name_or_path) as cured:
            assert cured.chat("Hi", budget=4).content == "42"


WRONG = [[], "text", {"tokens": "many", "prompt": 7, "_debug_info": [], "choices": 3}, {"tokens": [-1]}]


@pytest.mark.parametrize(("kind", "route"), [("llamacpp", "/apply-template"), ("vllm", "/tokenize")])
def test_a_reply_of_the_wrong_shape_is_an_upstream_error(served, kind, route):
    server, client = served(kind)
    client.chat("Hi", budget=4)
    for wrong in WRONG:
        server.intercept = lambda path, _, wrong=wrong: wrong if path == route else None
        with pytest.raises(UpstreamError, match="malformed"):
            client.chat("Hi", budget=4)


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "ollama", "text"])
def test_an_event_of_the_wrong_shape_is_an_upstream_error(served, kind):
    async def garble(request, sent):
        return {"choices": [{"token_ids": [None]}], "tokens": ["a"], "response": 7}

    _, client = served(kind, interfere=garble)
    with pytest.raises(UpstreamError, match="malformed"):
        client.chat("Hi", budget=4)
