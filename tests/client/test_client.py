import asyncio
import gc
import signal
import threading

import pytest
from aiohttp import web

import thinkcap
from thinkcap import AsyncClient, BudgetError, Client, ContextError, RequestError, ThinkcapError, UpstreamError
from thinkcap.client.keywords import BudgetKeywords
from thinkcap.core import OPTIONS

from support.cases import CLOSE, ENDLESS
from support.gateway import eventually, listen, stand_in
from support.script import Script
from support.thinker import thinker_folder
from support.tool_loop import TOOLS, hermes
from support.toy import prompt_ids, toy_folder


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "sglang"])
def test_a_reply_lists_its_tokens(kind):
    with stand_in(kind) as server, Client(server.url.removeprefix("http://"), budget=5) as client:
        server.say(ENDLESS)
        reply = client.chat("How many legs?", max_tokens=100, top_logprobs=2)
    decode = server.tokenizer.decode
    assert (reply.content, reply.finish_reason, reply.report.closed_by) == ("42", "stop", "budget")
    assert reply.prompt_ids == prompt_ids(server.tokenizer)
    assert decode([token.id for token in reply.tokens if token.thinking]).strip() == reply.reasoning
    assert decode([token.id for token in reply.tokens if token.forced]) == CLOSE
    assert [token.logprob for token in reply.tokens[:-1]] == [-0.25] * 5 + [None] * 3 + [-0.25]
    assert reply.tokens[-1].id == reply.report.eos_token_id
    assert reply.tokens[0].top_logprobs[0].piece == decode(reply.tokens[0].id).encode()


def test_a_stream_adds_up_to_the_reply(client):
    with client.stream("Hi", budget=9) as stream:
        deltas = [*stream]
    reply = client.chat("Hi", budget=9)
    assert ["".join(texts) for texts in zip(*deltas, strict=True)] == [reply.reasoning, reply.content]
    assert stream.reply() == reply


def test_answer_now_closes_the_thought_where_the_reader_is(client, server):
    asked = threading.Event()

    async def wait_for_the_reader(request, sent):
        if sent == 3:
            await asyncio.to_thread(asked.wait, 60)

    server.interfere, words = wait_for_the_reader, []
    with client.stream("Hi", max_tokens=900) as stream:
        for delta in stream:
            words += delta.reasoning.split()
            if len(words) == 3:
                stream.answer_now()
                asked.set()
        reply = stream.reply()
    assert (reply.report.reasoning_tokens, reply.report.closed_by, reply.content) == (3, "request", "42")


def test_leaving_a_stream_cancels_the_server(client, server):
    async def stall(request, sent):
        if sent == 2:
            await asyncio.sleep(600)

    server.interfere = stall
    with client.stream("Hi") as stream:
        next(stream)
    eventually(lambda: not server.generating)
    with pytest.raises(RuntimeError, match="closed before its end"):
        stream.reply()


def test_a_batch_keeps_its_order_and_loses_no_reply_to_an_error(client, server, capsys):
    async def fail_one(request, sent):
        fails = "again" in server.tokenizer.decode((await request.json())["prompt"])
        return web.json_response({"error": "busy"}, status=429) if fails else None

    server.writes = lambda prompt, body: Script(server.tokenizer, f" so{CLOSE}{prompt.split('#')[1]}<|im_end|>")
    server.interfere = fail_one
    replies = client.batch(["#one#", "#again#", "#two#", "so " * 5000, [], "#three#"], budget=9, concurrency=3)
    assert [getattr(each, "content", type(each)) for each in replies] == [
        *("one", UpstreamError, "two", ContextError, RequestError, "three")
    ]
    assert replies[1].status == 429
    assert capsys.readouterr().err.endswith("6/6 prompts, 3 failed\n")
    assert client.batch([]) == []


def test_an_error_of_any_type_stays_with_its_prompt(client):
    unsendable = [{"role": "user", "content": "Hi", "sent_at": object()}]
    first, odd, half, last = client.batch(["Hi", unsendable, "\ud83d", "Hi"], budget=2, progress=False)
    assert (first.content, type(odd), type(half), last.content) == ("42", ThinkcapError, RequestError, "42")
    assert str(odd.__cause__) in str(odd)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_interrupted_batch_stops_and_returns_what_is_done(client, server, caplog, request, is_async):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    prompts, keywords = ["Hi", "Hi", "stall", "Hi"], {"budget": 2, "concurrency": 1, "progress": False}
    interrupts = [lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)]

    async def interrupt_at_the_third(request, sent):
        if "stall" in server.tokenizer.decode((await request.json())["prompt"]):
            interrupts[-1]()
            await asyncio.sleep(600)

    async def ask():
        task = asyncio.current_task()
        interrupts.append(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
        async with AsyncClient(server.url) as other:
            return await other.batch(prompts, **keywords)

    server.interfere = interrupt_at_the_third
    replies = asyncio.run(ask()) if is_async else client.batch(prompts, **keywords)
    assert [each.content for each in replies[:2]] == ["42", "42"]
    assert [isinstance(each, ThinkcapError) and "interrupted" in str(each) for each in replies[2:]] == [True, True]
    assert "2 of 4 prompts done" in caplog.text
    eventually(lambda: not server.generating)


def test_a_tool_loop(client, server):
    server.say(f" so we{CLOSE}{hermes('weather', city='Oslo')}<|im_end|>")
    messages = [{"role": "user", "content": "Weather?"}]
    reply = client.chat(messages, tools=TOOLS)
    [call] = reply.tool_calls
    assert (call.name, call.arguments, reply.finish_reason) == ("weather", {"city": "Oslo"}, "tool_calls")
    assert reply.message["reasoning_content"] == reply.reasoning == "so we"
    server.say(ENDLESS)
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    prompt = server.tokenizer.decode(client.chat(messages, tools=TOOLS, budget=2).prompt_ids)
    assert all(text in prompt for text in ("so we", "Oslo", "Rain"))


def test_a_schema_binds_the_answer_alone(client, server):
    client.chat("Hi", budget=3, schema={"type": "integer"}, temperature=0, extra_body={"mirostat": 0})
    sent = [(body.get("json_schema"), body["temperature"], body["mirostat"]) for _, body, _ in server.calls]
    assert sent == [(None, 0, 0), ({"type": "integer"}, 0, 0)]


@pytest.mark.parametrize(
    ("defaults", "keywords", "budget"),
    [
        ({}, {"effort": "minimal"}, 256),
        ({}, {"effort": "none"}, 0),
        ({}, {"effort": "low", "budget": 7}, 7),
        ({"budget": 7}, {"effort": "low"}, 1024),
        ({"effort": "low"}, {"budget": None}, 1024),
        ({"effort": "low"}, {"thinking": False}, 0),
        ({"effort": "none"}, {"budget": 7}, 7),
        ({"effort": "low", "budget": 7}, {}, 7),
    ],
)
def test_an_effort_stands_for_a_budget(server, defaults, keywords, budget):
    server.say(f" so{CLOSE}42<|im_end|>")
    with Client(server.url, **defaults) as client:
        assert client.chat("Hi", **keywords).report.requested_budget == budget


def test_a_last_message_from_the_assistant_is_continued(client, server):
    server.say(" all<|im_end|>")
    reply = client.chat([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "count them"}])
    assert server.tokenizer.decode(reply.prompt_ids).endswith("count them")


def test_the_client_works_inside_a_running_loop_and_agrees_with_the_async_one(client, server):
    async def notebook():
        async with AsyncClient(server.url) as other, other.stream("Hi", budget=4) as stream:
            texts = [delta.content async for delta in stream]
            return client.chat("Hi", budget=4), await stream.reply(), *await other.batch(["Hi"], budget=4), texts[-1]

    blocking, streamed, batched, last = asyncio.run(notebook())
    assert (blocking, batched, last) == (streamed, streamed, "42")


@pytest.mark.parametrize(
    ("keywords", "kind", "cause"),
    [
        ({"budgte": 5}, BudgetError, "did you mean 'budget'"),
        ({"thinking_budget": 5}, BudgetError, "no option 'thinking_budget'"),
        ({"budget": True}, BudgetError, "budget must be a whole number"),
        ({"budget": 5, "max_tokens": 4}, BudgetError, "raise max_tokens"),
        ({"budget": 5, "thinking": False}, RequestError, "contradict"),
        ({"effort": "high", "thinking": False}, RequestError, "effort and thinking contradict"),
        ({"effort": "none", "budget": 5}, RequestError, "budget and effort contradict"),
        ({"effort": "hard"}, RequestError, "effort must be none, minimal"),
        ({"schema": int}, RequestError, "or a pydantic 2 class"),
        ({"max_tokens": 0}, RequestError, "max_tokens"),
        ({"temperature": "hot"}, RequestError, "temperature"),
        ({"tools": [{"name": "clock"}]}, RequestError, r"tools\[0\] is malformed"),
        ({"tools": TOOLS, "tool_choice": "teleport"}, RequestError, "not in tools"),
        ({"extra_body": {"reasoning_budget": 5}}, RequestError, "would be ignored"),
        ({"extra_body": {"ignore_eos": True}}, RequestError, "ignore_eos"),
    ],
)
def test_a_bad_request_is_refused_before_any_generation(client, server, keywords, kind, cause):
    with pytest.raises(kind, match=cause):
        client.chat("Hi", **keywords)
    with pytest.raises(kind, match=cause), client.stream("Hi", **keywords):
        pass
    assert server.calls == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", "half \ud83d"),
        ("prompt", [{"role": "user", "content": [{"type": "text", "text": "caf\udce9"}]}]),
        ("system", "\ud83d"),
        ("message", "\ud83d"),
        ("stop", ["\ud83d"]),
        ("chat_template_kwargs", {"\ud83d": 1}),
    ],
    ids=ascii,
)
def test_half_an_emoji_is_refused_by_name(client, name, value):
    with pytest.raises(RequestError, match=rf"^{name} holds '\\ud...', which is half of an emoji"):
        client.chat(**{"prompt": "Hi", name: value})


def test_half_an_emoji_in_a_default_is_refused_at_once(server):
    with pytest.raises(RequestError, match=r"^message holds"):
        Client(server.url, message="\ud83d")


def test_errors_name_no_flag():
    listener, nobody = listen()
    listener.close()
    with stand_in("tensorrt_llm") as nameless:
        for source in (nobody, nameless.url, toy_folder("plain"), "./no/such/folder"):
            with Client(source) as client, pytest.raises(ThinkcapError) as raised:
                client.chat("Hi", budget=5)
            assert " --" not in str(raised.value)


def test_a_client_that_is_dropped_ends_its_thread(server):
    client = Client(server.url)
    client.chat("Hi", budget=1)
    thread = client._thread
    del client
    gc.collect()
    eventually(lambda: not thread.is_alive())


def test_a_model_in_this_process():
    with Client(thinker_folder()) as client:
        reply = client.chat("Why is the sky blue?", budget=4, max_tokens=20, top_logprobs=2, temperature=0)
    sampled = [token for token in reply.tokens if not token.forced]
    assert (sum(token.thinking for token in reply.tokens), reply.report.closed_by) == (4, "budget")
    assert len(reply.tokens) - len(sampled) == reply.report.forced_tokens > 0
    assert all(token.logprob <= token.top_logprobs[0].logprob < 0 for token in sampled)


def test_every_option_is_a_typed_keyword_and_every_public_name_exists():
    assert BudgetKeywords.__optional_keys__ == OPTIONS.keys()
    assert all(getattr(thinkcap, name) for name in thinkcap.__all__)
