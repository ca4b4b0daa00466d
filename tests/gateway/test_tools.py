"""Tool calls while steering, seen from the real openai client."""

import json

import openai
import pytest

from thinkcap.gateway import reply
from thinkcap.upstreams.embedded import upstream as embedded

from support.cases import ENDLESS
from support.gateway import gateway, gateway_before
from support.script import Script, run_on
from support.shared import real_tokenizer
from support.standin import KINDS
from support.tool_loop import TOOLS, WEATHER, hermes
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


def ask(running, **fields):
    """The text, calls, finish reason and report, which must be the same streamed and whole."""
    fields = {"tools": TOOLS, "thinking_budget": 20, "max_tokens": 400} | fields
    whole, chunks = running.chat(**fields), list(running.chat(stream=True, **fields))
    [choice], deltas = whole.choices, [chunk.choices[0].delta for chunk in chunks]
    made, streamed = choice.message.tool_calls or [], [call for delta in deltas for call in delta.tool_calls or []]
    assert [call.function.model_dump() for call in streamed] == [call.function.model_dump() for call in made]
    assert [call.index for call in streamed] == [*range(len({call.id for call in made}))]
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


def test_a_call_that_begins_in_the_thought_is_never_cut(before):
    running, city = before(), run_on(60)
    running.upstream.say(f" so{hermes('weather', city=city)}<|im_end|>", None)
    *outcome, report = ask(running, thinking_budget=5)
    assert outcome == ["", [("weather", {"city": city})], "tool_calls"]
    assert (report["closed_by"], report["forced_tokens"]) == ("tool_call", 0)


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
    assert ask(running, max_tokens=200)[:3] == ("42", [PARIS], "length")


@pytest.mark.parametrize(
    ("call", "tools", "cause"),
    [
        (HERMES.replace("2}", "2"), TOOLS, "cannot be parsed"),
        (hermes("weather", city="\ud83d"), TOOLS, "half of a character"),
        (hermes("weather", city=1), [{"type": "function", "function": WEATHER | {"strict": True}}], "strict schema"),
    ],
    ids=["json", "surrogate", "strict"],
)
def test_a_broken_call_is_an_error_and_never_text(before, call, tools, cause):
    running, said = before(), []
    running.upstream.say(ENDLESS, f"{call}<|im_end|>")
    with pytest.raises(openai.InternalServerError, match=cause):
        running.chat(tools=tools, thinking_budget=5)
    with pytest.raises(openai.APIError, match=cause):
        said.extend(
            chunk.choices[0].delta.content for chunk in running.chat(stream=True, tools=tools, thinking_budget=5)
        )
    assert not any(said)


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
    assert ("weather" in turn) == (choice == NAMED)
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


def test_a_stream_is_kept_alive_while_a_call_is_written(before, monkeypatch):
    running = before()
    running.upstream.say(ENDLESS, f"{HERMES}<|im_end|>")
    monkeypatch.setattr(reply, "_LONGEST_SILENCE", -1)
    body = {"model": "toy", "messages": [{"role": "user", "content": "?"}], "extra_body": {"thinking_budget": 5}}
    with running.client.chat.completions.with_streaming_response.create(**body, tools=TOOLS, stream=True) as raw:
        assert ": keep-alive" in raw.text().partition('"tool_calls"')[0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "tool_choice asks for a tool that is not in tools"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "tool_choice asks for a tool that is not in tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, r"tools\[0\]"),
        ({"tools": [{"type": "function", "function": {"name": ""}}]}, "must each have a name"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, r"tool_calls\[0\]"),
    ],
)
def test_bad_tools_are_refused_by_name(before, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        before().chat(**fields)


class ScriptedRunner:
    """An engine for the embedded upstream."""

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
