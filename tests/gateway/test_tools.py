"""Tool calls while steering, seen from the real openai client."""

import json
from itertools import groupby

import openai
import pytest
from aiohttp import web

from thinkcap.gateway import writer
from thinkcap.upstreams.embedded import upstream as embedded

from support.cases import CLOSE, ENDLESS
from support.faults import slowly
from support.gateway import QUESTION, gateway, gateway_before
from support.script import Script, run_on
from support.shared import real_tokenizer
from support.standin import KINDS
from support.tool_loop import ANTHROPIC_TOOLS, RESPONSES_TOOLS, TOOLS, WEATHER, anthropic_client, hermes
from support.toy import encode, toy_folder, toy_tokenizer

PARIS, CLOCK = ("weather", {"city": "Paris", "days": 2}), ("clock", {})
HERMES = hermes("weather", city="Paris", days=2)
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
ARGUMENTS = '{"city": "Paris", "days": 2}'
ANALYSIS, THOUGHT = "<|channel|>analysis<|message|>", "<|channel>thought\n"
COMMENTARY = f"<|channel|>commentary to=functions.weather json<|message|>{ARGUMENTS}<|call|>"
ADDRESSED = f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
QUOTED = "<|tool_call>call:weather{city:<|q|>Paris<|q|>,days:2}<tool_call|>"
NAMED = {"type": "function", "function": {"name": "weather"}}
STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}, TOOLS[1]]
# The model's own opening, its end marker, the rest of its close, and a call.
TURNS = {
    "pre_opened": ("", "</think>", "\n\n", f"{HERMES}<|im_end|>"),
    "tags": ("<think>\n", "</think>", "\n\n", f"{HERMES}<|im_end|>"),
    "text_markers": ("", "</think>", "\n\n", f"{HERMES}<|im_end|>"),
    "taught_calls": ("", "</think>", "\n\n", f"{HERMES}<|im_end|>"),
    "xml_calls": ("", "</think>", "\n\n", f"{XML}<|im_end|>"),
    "channels": (ANALYSIS, "<|end|>", "<|start|>assistant", COMMENTARY),
    "quoted_calls": (THOUGHT, "<channel|>", "", f"{QUOTED}<turn|>"),
}


def pieces_of(chunks):
    return [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or []]


def streamed_calls(chunks):
    """Only the first piece of a call has its id and name."""
    calls = []
    for index, (first, *rest) in groupby(pieces_of(chunks), lambda piece: piece.index):
        assert (index, bool(first.id)) == (len(calls), True)
        assert not any(piece.id or piece.function.name for piece in rest)
        calls.append((first.function.name, "".join(piece.function.arguments for piece in (first, *rest))))
    return calls


def ask(running, **fields):
    """The text, calls, finish reason and report, which must be the same streamed and whole."""
    fields = {"tools": TOOLS, "thinking_budget": 20, "max_tokens": 400} | fields
    whole, chunks = running.chat(**fields), list(running.chat(stream=True, **fields))
    [choice], deltas = whole.choices, [chunk.choices[0].delta for chunk in chunks]
    made = choice.message.tool_calls or []
    assert streamed_calls(chunks) == [(call.function.name, call.function.arguments) for call in made]
    assert len({call.id for call in made}) == len(made)
    assert "".join(delta.content or "" for delta in deltas) == (choice.message.content or "")
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in made]
    return choice.message.content or "", calls, choice.finish_reason, whole.thinkcap


def last_prompt(running):
    return running.upstream.tokenizer.decode(running.upstream.calls[-1][1]["prompt"])


@pytest.mark.parametrize(
    ("kind", "layout"), sorted({*((kind, "pre_opened") for kind in KINDS), *(("llamacpp", each) for each in TURNS)})
)
def test_a_call_follows_a_forced_close_or_the_models_own(before, kind, layout):
    running, (start, end, tail, call) = before(kind, layout), TURNS[layout]
    running.upstream.say(start + ENDLESS, call, end)
    *outcome, report = ask(running)
    assert outcome == ["", [PARIS], "tool_calls"]
    assert (report["mode"], report["reasoning_tokens"], report["closed_by"]) == ("steer", 20, "budget")

    running.upstream.say(f"{start}so we{end}{tail}{call}", None)
    *outcome, report = ask(running)
    assert (outcome, report["closed_by"]) == (["", [PARIS], "tool_calls"], "model")


@pytest.mark.parametrize(
    ("name", "start", "end", "call"),
    [
        ("qwen3_6", "", "</think>", f"{XML}<|im_end|>"),
        ("gpt_oss", ANALYSIS, "<|end|>", COMMENTARY.replace("json", "<|constrain|>json")),
        ("gemma4", THOUGHT, "<channel|>", QUOTED.replace("<|q|>", '<|"|>') + "<|tool_response>"),
    ],
    ids=["qwen3_6", "gpt_oss", "gemma4"],
)
def test_real_templates_and_tokenizers(name, start, end, call):
    with gateway_before("vllm", tokenizer=real_tokenizer(name)) as running:
        running.upstream.say(start + ENDLESS, call, end)
        *outcome, report = ask(running)
    assert (outcome, report["closed_by"]) == (["", [PARIS], "tool_calls"], "budget")


@pytest.mark.parametrize(("budget", "closed_by"), [(200, "tool_call"), (5, "budget")])
def test_a_call_that_begins_in_the_thought_arrives_whole(before, budget, closed_by):
    running, city = before(), run_on(60)
    call = f"{hermes('weather', city=city)}<|im_end|>"

    def writes(prompt, body):
        was_cut = "</think>" in running.upstream.tokenizer.decode(body["prompt"])
        return Script(running.upstream.tokenizer, f" so{CLOSE * was_cut}{call}")

    running.upstream.writes = writes
    *outcome, report = ask(running, thinking_budget=budget)
    assert outcome == ["", [("weather", {"city": city})], "tool_calls"]
    assert (report["closed_by"], report["reasoning_tokens"]) == (closed_by, 1)


def test_an_argument_may_hold_a_reasoning_marker_after_a_cut(before):
    running, city = before(), "<think>a</think> b"
    running.upstream.say(ENDLESS, f"{hermes('weather', city=city)}<|im_end|>")
    assert ask(running)[1] == [("weather", {"city": city})]


def test_text_and_parallel_calls(before):
    running = before()
    running.upstream.say(ENDLESS, f"Let me see.\n\n{HERMES}\n{hermes('clock')}<|im_end|>")
    assert ask(running)[:3] == ("Let me see.", [PARIS, CLOCK], "tool_calls")
    assert ask(running, parallel_tool_calls=False)[:3] == ("Let me see.", [PARIS], "tool_calls")


def test_stop_strings_end_text_and_never_arguments(before):
    running = before()
    running.upstream.say(ENDLESS, f"See Par{HERMES}<|im_end|>")
    assert ask(running, stop=["Paris", "\n", "<"])[:3] == ("See Par", [PARIS], "tool_calls")
    assert ask(running, stop=["Par"])[:3] == ("See ", [], "stop")


def test_a_call_that_is_cut_short_is_left_out(before):
    running = before()
    running.upstream.say(ENDLESS, f"42{HERMES}{hermes('weather', city=run_on())}<|im_end|>")
    assert ask(running, max_tokens=140)[:3] == ("42", [PARIS], "length")


def schema_in(body):
    """As each kind of server takes it."""
    return (
        body.get("json_schema")
        or body.get("format")
        or body.get("response_format", {}).get("json_schema", {}).get("schema")
    )


def schemas_sent(running):
    """Those of the latest request, in order."""
    latest = running.upstream.calls[-1][2]["X-Session-Id"]
    bodies = [body for _, body, headers in running.upstream.calls if headers["X-Session-Id"] == latest]
    return [*filter(None, map(schema_in, bodies))]


class Guided(Script):
    """It writes `under_schema` in a call that has one. Otherwise it goes on with the first of `turns` that fits."""

    def __init__(self, tokenizer, body, turns, under_schema):
        super().__init__(tokenizer, "")
        self._schema, self._turns, self._under_schema = schema_in(body), turns, under_schema

    def goes_on(self, max_tokens):
        if self._turns is not None:
            turn = next((turn for turn in self._turns if turn.startswith(self.text)), self.text)
            wish = turn.removeprefix(self.text)
            if self._schema:
                wish = '"weather"' if "enum" in self._schema else self._under_schema
            self._wishes.extend([*encode(self.tokenizer, wish), self._eos_token_ids[0]])
            self._turns = None
        return super().goes_on(max_tokens)


def guided(running, *turns, under_schema=ARGUMENTS):
    running.upstream.writes = lambda prompt, body: Guided(running.upstream.tokenizer, body, turns, under_schema)
    return running


def turn(layout, answer):
    start, end, tail, _ = TURNS[layout]
    return f"{start}so we{end}{tail}{answer}"


@pytest.mark.parametrize(
    ("kind", "layout", "broken"),
    [
        *((kind, "pre_opened", HERMES.replace('"Paris"', "Paris")) for kind in KINDS),
        ("vllm", "xml_calls", XML.replace("days", "city")),
        ("vllm", "quoted_calls", QUOTED.replace("<|q|>", "")),
        ("vllm", "channels", COMMENTARY.replace(":", "")),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_call_is_asked_for_again_under_its_schema(before, kind, layout, broken):
    running = guided(before(kind, layout), turn(layout, broken))
    assert ask(running)[:3] == ("", [PARIS], "tool_calls")
    assert schemas_sent(running) == [WEATHER["parameters"]]


@pytest.mark.parametrize("answer", ["<tool_call>", "<tool_call>\nweather(city='Paris')\n</tool_call>"])
def test_a_broken_call_with_no_name_is_asked_for_its_name_first(before, answer):
    running = guided(before(), turn("pre_opened", answer))
    assert ask(running)[:3] == ("", [PARIS], "tool_calls")
    assert schemas_sent(running) == [{"type": "string", "enum": ["weather", "clock"]}, WEATHER["parameters"]]


def test_a_broken_call_inside_the_thought_is_asked_for_again(before):
    running = guided(before(), " so" + HERMES.replace('"Paris"', "Paris"))
    assert ask(running, thinking_budget=200)[:3] == ("", [PARIS], "tool_calls")


def test_the_turn_goes_on_after_a_guided_call(before):
    wrong, mended = hermes("weather", city=1), HERMES.replace('"arguments": ', '"arguments":')
    answers = [f"See.\n{hermes('clock')}\n{call}\n{hermes('clock')}" for call in (wrong, mended)]
    running = guided(before(), *(turn("pre_opened", answer) for answer in answers))
    assert ask(running, tools=STRICT)[:3] == ("See.", [CLOCK, PARIS, CLOCK], "tool_calls")
    assert schemas_sent(running) == [WEATHER["parameters"]]
    reply = running.chat(tools=STRICT, return_token_ids=True)
    assert (
        running.upstream.tokenizer.decode(reply.choices[0].token_ids) == turn("pre_opened", answers[1]) + "<|im_end|>"
    )


@pytest.mark.parametrize("fields", [{"tool_choice": NAMED}, {"tool_choice": "required", "tools": TOOLS[:1]}])
def test_a_forced_call_in_json_is_guided_from_its_start(before, fields):
    running = guided(before(), turn("pre_opened", "42"), turn("pre_opened", HERMES.replace('ts": ', 'ts":') + " Or"))
    assert ask(running, **fields)[:3] == ("", [PARIS], "tool_calls")
    assert [bool(schema_in(body)) for _, body, _ in running.upstream.calls[:2]] == [False, True]


def test_a_forced_call_to_a_tool_that_is_not_offered_is_asked_for_again(before):
    running = guided(before(), turn("pre_opened", hermes("search", words="Paris")))
    assert ask(running, tool_choice="required")[:3] == ("", [PARIS], "tool_calls")


def test_a_strict_call_in_tags_is_guided_only_if_it_does_not_fit(before):
    city = run_on(60)
    running = guided(before("vllm", "xml_calls"), turn("xml_calls", XML.replace("Paris", city)))
    assert ask(running, tools=STRICT)[1] == [("weather", {"city": city, "days": 2})]
    assert schemas_sent(running) == []
    guided(running, turn("xml_calls", XML.replace("Paris", city).replace("2", "two")))
    assert ask(running, tools=STRICT)[1] == [PARIS]
    guided(running, turn("xml_calls", XML.replace("Paris", run_on())))
    assert ask(running, tools=STRICT, max_tokens=150)[1:3] == ([PARIS], "tool_calls")


def test_a_schema_that_the_upstream_refuses_is_left_out(before):
    async def refuse(request, sent):
        if schema_in(await request.json()):
            return web.json_response({"error": {"message": "unsupported schema"}}, status=400)
        return None

    running = guided(before(), turn("pre_opened", HERMES), under_schema="{}")
    running.upstream.interfere = refuse
    assert ask(running, tool_choice=NAMED)[:3] == ("", [PARIS], "tool_calls")


@pytest.mark.parametrize(
    ("call", "tools", "cause"),
    [
        (HERMES.replace('"Paris"', "Paris"), TOOLS, r'lacks its quotes.*It wrote: .*"city": Paris'),
        (hermes("weather", city=1), STRICT, r'do not fit the schema of weather \(\$.city.*"city": 1'),
    ],
    ids=["json", "strict"],
)
def test_a_call_that_is_broken_again_is_an_error_that_quotes_it(before, call, tools, cause):
    running, chunks = guided(before(), turn("pre_opened", call), under_schema=call[44:]), []
    with pytest.raises(openai.InternalServerError, match=cause):
        running.chat(tools=tools)
    with pytest.raises(openai.APIError, match=cause):
        chunks.extend(running.chat(stream=True, tools=tools))
    assert not pieces_of(chunks)
    assert not any(chunk.choices[0].delta.content for chunk in chunks)


def test_a_strict_schema_that_cannot_be_checked_is_refused(before):
    function = WEATHER | {"strict": True, "parameters": {"$ref": "#/$defs/absent"}}
    with pytest.raises(openai.BadRequestError, match="strict schema for 'weather' that cannot be checked"):
        guided(before(), turn("pre_opened", HERMES)).chat(tools=[{"type": "function", "function": function}])


def test_a_call_that_breaks_after_it_was_streamed_must_be_written_the_same_again(before):
    arguments = {"city": run_on(60), "days": 2}
    broken = turn("pre_opened", hermes("weather", **arguments).replace("2", "two"))
    running = guided(before(), broken, under_schema=json.dumps(arguments))
    assert ask(running)[1] == [("weather", arguments)]
    guided(running, broken, under_schema=ARGUMENTS)
    assert json.loads(running.chat(tools=TOOLS).choices[0].message.tool_calls[0].function.arguments) == PARIS[1]
    with pytest.raises(openai.APIError, match="lacks its quotes"):
        list(running.chat(stream=True, tools=TOOLS))


def stream_chat(running):
    return [piece.function.arguments for piece in pieces_of(running.chat(stream=True, tools=TOOLS))]


def stream_messages(running):
    question = [{"role": "user", "content": "?"}]
    with anthropic_client(running) as client:
        events = client.messages.create(
            model="toy", messages=question, max_tokens=400, tools=ANTHROPIC_TOOLS, stream=True
        )
        return [each.delta.partial_json for each in events if hasattr(getattr(each, "delta", None), "partial_json")]


def stream_responses(running):
    with running.client.responses.stream(model="toy", input="?", tools=RESPONSES_TOOLS) as events:
        return [each.delta for each in events if each.type == "response.function_call_arguments.delta"]


@pytest.mark.parametrize("stream", [stream_chat, stream_messages, stream_responses])
def test_a_long_argument_streams(before, stream, monkeypatch):
    monkeypatch.setattr(writer, "LONGEST_SILENCE", 0.001)  # The clients must take keep-alives between any two events.
    city, running = run_on(100), before("vllm", "xml_calls")
    running.upstream.interfere = slowly
    pieces = stream(guided(running, turn("xml_calls", XML.replace("Paris", city))))
    assert json.loads("".join(pieces)) == {"city": city, "days": 2}
    assert len(pieces) > 20


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [
        ("/chat/completions", {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS}, '"delta":{}'),
        ("/responses", {"input": "?", "tools": RESPONSES_TOOLS}, "event: response.in_progress"),
    ],
    ids=["chat", "responses"],
)
def test_real_events_keep_a_stream_alive_while_a_call_is_held(before, monkeypatch, path, body, event):
    monkeypatch.setattr(writer, "LONGEST_SILENCE", 0.001)
    body, running = body | {"model": "toy", "stream": True, "thinking_budget": 0}, before()
    running.upstream.interfere = slowly
    text = guided(running, HERMES).client.post(path, body=body, cast_to=str)
    assert text.partition("Paris")[0].count(event) > 5
    assert "\n:" not in text


class Evasive(Script):
    """It would answer in words, but finishes a call that is begun for it."""

    def __init__(self, tokenizer, wants, call, prompt=""):
        super().__init__(tokenizer, wants)
        self._call = call
        self._take_up(prompt)

    def accept(self, token):
        super().accept(token)
        self._take_up(self.text)

    def _take_up(self, text):
        if begun := next((n for n in range(len(self._call), 10, -1) if text.endswith(self._call[:n])), None):
            self._wishes.clear()
            self._wishes.extend(encode(self.tokenizer, self._call[begun:]))


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
@pytest.mark.parametrize("thought", ["endless", "short", "none"])
@pytest.mark.parametrize("layout", ["tags", "text_markers", "xml_calls", "channels", "quoted_calls"])
def test_a_call_that_is_asked_for_is_begun_after_the_thought(before, layout, thought, choice):
    running, (start, end, tail, call) = before("vllm", layout), TURNS[layout]
    call, header = (ADDRESSED, "<|channel|>final<|message|>") if layout == "channels" else (call, "")
    wants = {"endless": start + ENDLESS, "short": f"{start}so we\n{end}{tail}", "none": ""}[thought] + f"{header}42"
    running.upstream.writes = lambda prompt, body: Evasive(running.upstream.tokenizer, wants, call, prompt)
    switch = {"thinking_budget": 0} if thought == "none" and not start else {}
    assert ask(running, tool_choice=choice, **switch)[:3] == ("", [PARIS], "tool_calls")
    turn = last_prompt(running).rpartition("legs?")[2]
    assert "42" not in turn
    assert "final" not in turn
    assert thought == "none" or f"{end}{tail}{call[:11]}" in turn


def test_a_named_tool_overrules_a_call_that_begins_in_the_thought(before):
    running = before()
    wants, call = f" so{hermes('clock')}<|im_end|>", f"</think>\n\n{HERMES}{hermes('clock')}<|im_end|>"
    running.upstream.writes = lambda prompt, body: Evasive(running.upstream.tokenizer, wants, call)
    *outcome, report = ask(running, tool_choice=NAMED)
    assert (outcome, report["closed_by"]) == (["", [PARIS], "tool_calls"], "tool_call")


def test_tool_choice_none_hides_the_tools_and_bans_their_opener(before):
    running = before()
    running.upstream.say(" so</think>\n\n<tool_call>42<|im_end|>", None)
    assert ask(running, tool_choice="none")[:3] == ("42", [], "stop")
    assert "weather" not in last_prompt(running)
    running = before("ollama")  # It takes no bans.
    running.upstream.say(f" so</think>\n\n42{HERMES}<|im_end|>", None)
    assert ask(running, tool_choice="none")[:3] == ("42", [], "stop")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "tool_choice asks for a tool that is not in tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"tools": [{"type": "retrieval"}]}, r"tools\[0\]"),
        ({"tools": [{"type": "function", "function": {"name": ""}}]}, "must each have a name"),
    ],
)
def test_bad_tools_are_refused_by_name(before, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        before().chat(**fields)


class ScriptedRunner:
    """An engine for the embedded upstream."""

    cached_tokens = 0

    def __init__(self, tokenizer):
        self.tokenizer, self.script = tokenizer, None

    def encode(self, prompt):
        self._prompt = encode(self.tokenizer, prompt)
        return self._prompt

    def generate(self, prompt_ids, max_tokens, sampling, directive, accept):
        script = self.script()
        for token in prompt_ids[len(self._prompt) :]:
            script.accept(token)
        while script.goes_on(max_tokens):
            scores, order = script.scores(), directive()
            scores += sampling.bias(len(scores)) if sampling.bias else 0
            scores[[token for token in range(len(scores)) if not order.permits(token)]] = -100
            script.choose(scores)
            if not accept(script.output[-1], 0):
                return


def test_the_embedded_engine(monkeypatch):
    tokenizer = toy_tokenizer("xml_calls")
    runner = ScriptedRunner(tokenizer)
    monkeypatch.setattr(embedded, "load_runner", lambda name: runner)
    with gateway(model=str(toy_folder("xml_calls"))) as running:
        runner.script = lambda: Script(tokenizer, ENDLESS, f"{XML}\n{XML}<|im_end|>")
        assert ask(running)[:3] == ("", [PARIS, PARIS], "tool_calls")
        runner.script = lambda: Evasive(tokenizer, " so</think>\n\n42", f"{XML}<|im_end|>")
        assert ask(running, tool_choice=NAMED)[:3] == ("", [PARIS], "tool_calls")
        runner.script = lambda: Script(tokenizer, " so</think>\n\n<tool_call>42<|im_end|>")
        assert ask(running, tool_choice="none")[:3] == ("42", [], "stop")
        with pytest.raises(openai.BadRequestError, match="tools cannot be served by the embedded engine: a schema"):
            running.chat(tools=TOOLS, response_format={"type": "json_object"})


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"messages": QUESTION, "tool_choice": "required"}),
        ("responses", {"input": QUESTION, "tool_choice": "required", "tools": [{"type": "web_search"}]}),
        ("messages", {"messages": QUESTION, "tool_choice": {"type": "any"}}),
    ],
)
def test_a_call_that_is_required_of_no_tool_is_answered_in_text(before, route, fields):
    reply = before().send(f"/v1/{route}", fields | {"thinking_budget": 2})
    assert (reply.status, '"42"' in reply.text) == (200, True)
