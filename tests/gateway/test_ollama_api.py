"""Ollama's API, seen from the real client."""

import json

import ollama
import pytest

from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.gateway import QUESTION, gateway, gateway_before
from support.script import Script, run_on
from support.servers import fetch
from support.standin import KINDS
from support.tool_loop import TOOLS, hermes

BUDGET = {"thinking_budget": 8}
JPEG = b"\xff\xd8\xff\xe0"
UNSTEERED = {"tools": TOOLS, "format": "json"}


def client(running):
    return ollama.Client(running.url, trust_env=False)


def post(running, route, **body):
    running.upstream.calls = []
    status, text = fetch(f"{running.url}/api/{route}", {"model": "toy", "stream": False} | body)
    return status, json.loads(text)


def chat(running, stream, messages=QUESTION, **fields):
    """The message and the last line of a reply."""
    reply = client(running).chat("toy", messages, stream=stream, **{"options": BUDGET} | fields)
    *pieces, last = [*reply] if stream else [reply]
    assert last.done and not any(piece.done for piece in pieces)
    parts = [piece.message for piece in (*pieces, last)]
    message = ollama.Message(
        role="assistant",
        content="".join(part.content for part in parts),
        thinking="".join(part.thinking or "" for part in parts),
        tool_calls=[call for part in parts for call in part.tool_calls or ()],
    )
    return message, last


def prompts(running):
    sent = [body["prompt"] for _, body, _ in running.upstream.calls]
    return [each if isinstance(each, str) else running.upstream.tokenizer.decode(each) for each in sent]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_keeps_the_budget_and_the_thought(before, kind, stream):
    running, calls = before(kind), f"{hermes('weather', city='Köln')}{hermes('clock')}"
    running.upstream.writes = lambda prompt, body: Script(
        running.upstream.tokenizer, ENDLESS, f"{'It is warm.' if 'Noon' in prompt else calls}<|im_end|>"
    )
    first, _ = chat(running, stream, tools=TOOLS)
    assert [(call.function.name, call.function.arguments) for call in first.tool_calls] == [
        ("weather", {"city": "Köln"}),
        ("clock", {}),
    ]
    results = [
        {"role": "tool", "tool_name": name, "content": said} for name, said in (("weather", "Sun"), ("clock", "Noon"))
    ]
    second, last = chat(running, stream, [*QUESTION, first, *results], tools=TOOLS)
    assert (len(first.thinking.split()), second.content, last.done_reason) == (8, "It is warm.", "stop")
    assert f"<think>\n{first.thinking}\n</think>\n\n<tool_call>" in prompts(running)[-1]
    assert min(last.prompt_eval_count, last.eval_count, last.eval_duration, last.prompt_eval_duration) > 0


def test_a_result_finds_its_call_by_name(before):
    running = before("vllm", "channels")  # Each call takes a turn, just before its result.
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "clock")]
    results = [{"role": "tool", "tool_name": "clock", "content": "Noon"}, {"role": "tool", "content": "Sun"}]
    post(running, "chat", messages=[*QUESTION, {"role": "assistant", "tool_calls": calls}, *results], think=False)
    words = ["clock", "Noon", "weather", "Sun"]
    assert sorted(words, key=prompts(running)[0].index) == words


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        (BUDGET, 8),
        ({"options": {"think_budget": 8}}, 8),
        ({"think": 8}, 8),
        ({"think": "low"}, 1024),
        ({"think": False}, 0),
    ],
)
def test_each_spelling_of_a_budget(before, fields, budget):
    running = before()
    running.upstream.say("so\n</think>\n\n42<|im_end|>" if budget else "42<|im_end|>")
    _, reply = post(running, "chat", messages=QUESTION, **fields)
    assert (reply["thinkcap"]["requested_budget"], reply["message"]["content"]) == (budget, "42")


def test_generate_streams_by_default_and_takes_a_system_or_a_raw_prompt(before):
    running = before()
    lines = fetch(f"{running.url}/api/generate", {"model": "toy:latest", "prompt": "Hi", "system": "Rule", **BUDGET})[1]
    pieces = [*map(json.loads, lines.splitlines())]
    assert ("".join(piece["response"] for piece in pieces), pieces[-1]["model"]) == ("42", "toy:latest")
    assert prompts(running)[0].startswith("<|im_start|>system\nRule<|im_end|>\n<|im_start|>user\nHi")
    running.upstream.calls = []
    raw = client(running).generate("toy", "Hi <think>", raw=True, options=BUDGET)
    assert (len(raw.thinking.split()), raw.response, prompts(running)[0]) == (8, "42", "Hi <think>")


def test_options_limit_stop_and_sample_and_the_runners_are_left_out(before):
    running, runner = before("tensorrt_llm"), {"num_ctx": 8192, "num_gpu": 99, "use_mmap": False, "mirostat": 0}
    running.upstream.say(ENDLESS, f"42 END{run_on()}")
    sampling = {"temperature": 0.5, "repeat_penalty": 1.1, "seed": -1, "num_predict": -1, "stop": ["END"]}
    message, last = chat(running, False, options=BUDGET | runner | sampling, keep_alive="5m")
    sent = running.upstream.calls[0][1]
    assert (message.content, last.done_reason, sent["temperature"], sent["repetition_penalty"]) == (
        "42 ",
        "stop",
        0.5,
        1.1,
    )
    assert not sent.keys() & {*runner, "options", "keep_alive", "seed"}
    _, last = chat(running, True, options=BUDGET | {"num_predict": 30})
    assert (last.done_reason, last.eval_count) == ("length", 30)


@pytest.mark.parametrize(("given", "schema"), [("json", {"type": "object"}), ({"type": "integer"},) * 2])
def test_a_format_holds_for_the_answer_only(before, given, schema):
    running = before("llamacpp")
    chat(running, False, format=given)
    assert [body.get("json_schema") for _, body, _ in running.upstream.calls] == [None, schema]


def test_an_image_goes_to_the_servers_own_cap(before):
    running = before()
    running.upstream.chat_chunks = [{"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}]
    assert chat(running, True, [{"role": "user", "content": "What?", "images": [JPEG]}])[0].content == "42"
    sent = running.upstream.calls[-1][1]
    assert sent["messages"][0]["content"][0]["image_url"]["url"] == "data:image/jpeg;base64,/9j/4A=="
    assert sent["thinking_token_budget"] == 8


@pytest.mark.parametrize("kind", ["vllm", "ollama"])
def test_logprobs_list_every_token_but_the_eos(before, kind):
    ask = {"model": "toy", "messages": QUESTION, "options": BUDGET, "logprobs": True, "top_logprobs": 2}
    whole, pieces = client(before(kind)).chat(**ask), client(before(kind)).chat(**ask, stream=True)
    assert [entry for piece in pieces for entry in piece.logprobs or ()] == whole.logprobs
    assert "".join(entry.token for entry in whole.logprobs).strip() == f"{whole.message.thinking}\n</think>\n\n42"
    assert (whole.logprobs[-1].logprob, len(whole.logprobs[-1].top_logprobs)) == (-0.25, 2)


def test_another_servers_models_are_listed_shown_and_always_loaded(before):
    running = before("llamacpp")
    api = client(running)
    assert [each.model for each in api.list().models] == [each.model for each in api.ps().models] == ["toy"]
    shown = api.show("toy")
    assert (shown.capabilities, shown.modelinfo["unknown.context_length"]) == (
        ["completion", "tools", "thinking"],
        4095,
    )
    assert json.loads(fetch(f"{running.url}/api/version")[1]).keys() == {"version"}
    assert (api.generate("toy").done_reason, api.chat("toy", keep_alive="0s").done_reason) == ("load", "unload")
    assert not running.upstream.calls


def test_the_list_holds_every_upstreams_models(before):
    with gateway(upstream=[before("ollama").upstream.url, before("llamacpp").upstream.url]) as running:
        assert [each.model for each in client(running).list().models] == ["toy"]  # This Ollama's list fails.


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"suffix": "end"}, "suffix needs Ollama itself"),
        ({"context": [1]}, "context needs Ollama itself"),
        ({"options": {"thinking_budgte": 8}}, "did you mean options.thinking_budget"),
        ({"options": {"stop": 5}}, "options is malformed"),
    ],
)
def test_a_refusal_reaches_the_client_as_text(before, fields, cause):
    with pytest.raises(ollama.ResponseError, match=cause) as refused:
        client(before()).generate("toy", "Hi", **fields)
    assert (refused.value.status_code, type(refused.value.error)) == (400, str)


def test_a_fault_in_mid_stream_reaches_the_client(before):
    running = before()

    async def fail(request, sent):
        return {"error": {"message": "out of memory"}} if sent == 2 else None

    running.upstream.interfere = fail
    with pytest.raises(ollama.ResponseError, match="out of memory"):
        chat(running, True)


def with_its_own_replies(upstream):
    """As Ollama, it also answers what is passed through, with the body that it got."""
    render_chat, generate = upstream._render_only, upstream._generate

    async def chat_route(request, body):
        return await render_chat(request, body) if body.get("_debug_render_only") else {"own": body}

    async def generate_route(request, body):
        if body.get("_debug_render_only"):
            return {"_debug_info": {"rendered_template": f"{body.get('template', '')}{body['prompt']}<think>"}}
        return await generate(request, body) if "X-Session-Id" in request.headers else {"own": body}

    upstream._render_only, upstream._generate = chat_route, generate_route


@pytest.fixture(scope="module")
def before_ollama():
    with gateway_before("ollama", prepare=with_its_own_replies) as running:
        running.upstream.say(ENDLESS)
        yield running


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("generate", {"keep_alive": 0}),
        ("chat", {"messages": [], "keep_alive": -1}),
        ("generate", {"prompt": "a", "raw": True, "think": False}),
        ("generate", {"prompt": "a", "suffix": "b", "options": {"num_ctx": 64, "stop": ["c"]}}),
        ("chat", {"messages": QUESTION, "tools": TOOLS, "format": "json"}),
    ],
)
def test_ollama_itself_serves_what_needs_no_budget_or_can_have_none(before_ollama, route, fields):
    assert post(before_ollama, route, **fields) == (200, {"own": {"model": "toy", "stream": False} | fields})


def test_ollama_gets_its_own_options_and_gives_a_context(before_ollama):
    options = {"num_ctx": 64, "num_gpu": 0, "seed": -1}
    _, reply = post(before_ollama, "generate", prompt="Hi", template="T:", keep_alive="1h", options=options | BUDGET)
    sent = before_ollama.upstream.calls[-1][1]
    assert (sent["keep_alive"], sent["options"].items() >= options.items()) == ("1h", True)
    written = before_ollama.upstream.tokenizer.decode(reply["context"])
    assert written == f"T:Hi<think> {reply['thinking']}\n</think>\n\n42"


def test_no_spelling_slips_past_the_operators_ceiling():
    with gateway_before("ollama", prepare=with_its_own_replies, config=Config(max_budget=4)) as running:
        running.upstream.say(ENDLESS)
        for fields in ({"Prompt": "Hi"}, {"extra_body": {"PROMPT": "Hi"}}, {"prompt": "Hi<think>", "raw": True}):
            assert post(running, "generate", **fields)[1]["thinkcap"]["reasoning_tokens"] == 4
        status, reply = post(running, "chat", messages=QUESTION, **UNSTEERED)
        assert (status, "no budget can be kept" in reply["error"]) == (400, True)


def test_tools_beside_a_format_are_budgeted_on_ollamas_own_chat_route():
    call = {"function": {"name": "clock", "arguments": {}}}
    deltas = [*[{"reasoning": " so"}] * 3000, {"tool_calls": [call]}]
    with gateway_before("ollama", config=Config(budget=16)) as running:
        running.upstream.can_stop_thinking = True
        running.upstream.chat_chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        _, reply = post(running, "chat", messages=QUESTION, options={"num_ctx": 999}, **UNSTEERED)
    [made] = reply["message"]["tool_calls"]
    assert (reply["message"]["thinking"].split(), made["function"]["name"]) == (["so"] * 16, "clock")
    assert {"mode": "reask", "closed_by": "budget"}.items() <= reply["thinkcap"].items()
    sent = [(body["think"], body["options"]["num_ctx"], body["format"]) for _, body, _ in running.upstream.calls]
    assert sent == [(None, 999, {"type": "object"}), (False, 999, {"type": "object"})]


def with_no_switch(upstream):
    with_its_own_replies(upstream)
    show = upstream._show

    async def without_thinking(request, body):
        return await show(request, body) | {"capabilities": ["completion"]}

    upstream._show = without_thinking


@pytest.mark.parametrize(
    ("prepare", "route", "fields"),
    [
        (with_its_own_replies, "chat", {"messages": [*QUESTION, {"role": "assistant", "content": "<think>"}]}),
        (with_no_switch, "chat", {"messages": QUESTION}),
    ],
)
def test_a_think_of_false_that_may_not_hold_does_not_lift_the_ceiling(prepare, route, fields):
    with gateway_before("ollama", prepare=prepare, config=Config(max_budget=4)) as running:
        status, reply = post(running, route, think=False, **UNSTEERED, **fields)
    assert (status, "ceiling" in reply["error"]) == (400, True)


def test_an_ollama_that_ignores_render_only_does_not_generate_past_the_ceiling():
    def prepare(upstream):
        upstream.intercept = lambda path, body: {"message": {"thinking": "so"}} if path == "/api/chat" else None

    with gateway_before("ollama", prepare=prepare, config=Config(max_budget=4)) as running:
        status, reply = post(running, "chat", messages=QUESTION, _debug_render_only=True)
    assert (status, reply["error"].endswith("upgrade it")) == (503, True)
