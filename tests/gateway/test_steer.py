"""Steering through each kind of upstream, seen from the real openai client."""

import openai
import pytest

from thinkcap.session.bans import MOST_RETRIES

from support.cases import ANSWER, CASES, CLOSE, ENDLESS
from support.drivers.transformers import play
from support.gateway import add_up
from support.script import Script, run_on
from support.standin import KINDS, MODEL
from support.toy import encode, prompt_ids

each_kind = pytest.mark.parametrize("kind", KINDS)
NEEDS_IDS = {
    "prefix_is_no_answer_yet",
    "marker_tokenised_another_way",
    "spelled_marker_does_not_close",
    "no_eos_before_the_answer",
}
FIELDS = {"message": "thinking_message", "window": "thinking_window"}


@each_kind
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "tools" not in case.options])
def test_the_gateway_gives_what_the_in_process_adapter_gives(before, kind, name):
    case = CASES[name]
    if kind == "ollama" and (name in NEEDS_IDS or "hesitation_penalty" in case.options):
        pytest.skip("Ollama takes no ids and no biases")
    if kind == "tensorrt_llm" and "confidence_margin" in case.options:
        with pytest.raises(openai.BadRequestError, match="confidence_margin needs log-probabilities"):
            before(kind).chat(confidence_margin=1)
        return
    _, prompt, *_ = arguments = case.arguments()
    expected, running = play(*arguments, **case.options), before(kind, case.layout)
    running.upstream.say(case.wants, case.after_close, case.end)
    running.upstream.prompts = [prompt]
    fields = {"thinking_budget": case.budget} | {
        FIELDS.get(option, option): value for option, value in case.options.items()
    }

    ask = {"model": MODEL, "prompt": prompt, "max_tokens": case.max_tokens, "extra_body": fields}
    whole = running.client.completions.create(**ask)
    chunks = list(running.client.completions.create(**ask, stream=True))

    [choice] = whole.choices
    text = choice.text if choice.reasoning else choice.text.lstrip()  # Only the gateway keeps a raw prompt's space.
    assert (choice.reasoning or "", text, choice.finish_reason) == (
        expected.reasoning,
        expected.content,
        expected.finish_reason,
    )
    for field in ("budget", "reasoning_tokens", "closed_by", *([] if kind == "ollama" else ["eos_token_id"])):
        assert whole.thinkcap[field] == getattr(expected.report, field)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert chunks[-1].thinkcap == whole.thinkcap


@each_kind
def test_two_calls_one_prompt_and_a_report(before, kind):
    running = before(kind)
    reply, tokenizer = running.chat(thinking_budget=5, max_tokens=100, temperature=0.3), running.upstream.tokenizer
    prompt, message = prompt_ids(tokenizer), reply.choices[0].message

    assert (message.reasoning_content, message.reasoning, message.content) == (run_on(5).strip(),) * 2 + ("42",)
    assert reply.thinkcap == {
        "resumes": 0,
        "requested_budget": 5,
        "budget": 5,
        "reasoning_tokens": 5,
        "forced_tokens": 3,
        "eos_token_id": None if kind == "ollama" else tokenizer.eos_token_id,
        "closed_by": "budget",
        "mode": "steer",
        "trials": 0,
        "trial_tokens": 0,
        "estimated": False,
    }
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 10)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    (_, first, first_headers), (_, second, second_headers) = running.upstream.calls
    continued = prompt + encode(tokenizer, run_on(5) + CLOSE)
    assert second["prompt"] == (tokenizer.decode(continued) if kind == "ollama" else continued)
    assert first_headers["X-Session-Id"] == second_headers["X-Session-Id"]
    assert first.get("options", first)["temperature"] == second.get("options", second)["temperature"] == 0.3


@each_kind
def test_streamed_and_whole_agree(before, kind):
    running = before(kind)
    running.upstream.say("兔 so 🦔" * 30, "好。🦔 so<|im_end|>")
    whole = running.chat(thinking_budget=21, max_tokens=100)
    chunks = list(running.chat(stream=True, thinking_budget=21, max_tokens=100, stream_options={"include_usage": True}))
    message = whole.choices[0].message
    assert add_up(chunks) == (message.reasoning, "好。🦔 so", "stop")
    assert "\ufffd" not in message.reasoning
    assert (chunks[-1].usage, chunks[-1].thinkcap) == (whole.usage, whole.thinkcap)
    assert 18 <= whole.thinkcap["reasoning_tokens"] <= 21


@each_kind
def test_stop_strings_hold_in_the_answer_only(before, kind):
    running = before(kind)
    running.upstream.say(" so END we\n" + ENDLESS, "42 EN and END more<|im_end|>")
    [choice] = running.chat(thinking_budget=9, stop=["END", "\n"]).choices
    assert "END" in choice.message.reasoning
    assert (choice.message.content, choice.finish_reason) == ("42 EN and ", "stop")
    assert not any("stop" in body for _, body, _ in running.upstream.calls)


@each_kind
@pytest.mark.parametrize("wants", [ENDLESS, f" so{CLOSE}{ANSWER}"], ids=["cut", "own_close"])
def test_a_schema_goes_to_the_answer_only(before, kind, wants):
    running = before(kind)
    running.upstream.say(wants)
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    assert running.chat(thinking_budget=5, response_format=wanted).choices[0].message.content == "42"
    assert ["integer" in str(body) for _, body, _ in running.upstream.calls] == [False, True]


def test_each_choice_has_its_own_state_seed_and_report(before):
    running = before()
    wants = {7: f" so{CLOSE}{ANSWER}", 8: ENDLESS}
    running.upstream.writes = lambda prompt, body: Script(running.upstream.tokenizer, wants[body["seed"]], ANSWER)
    reply = running.chat(thinking_budget=5, n=2, seed=7)
    assert [choice.thinkcap["closed_by"] for choice in reply.choices] == ["model", "budget"]
    assert reply.usage.prompt_tokens == len(prompt_ids(running.upstream.tokenizer))
    assert reply.usage.completion_tokens_details.reasoning_tokens == 6


def test_several_raw_prompts(before):
    running = before()
    prompts = ["so <think>", "we add <think>\n"]
    reply = running.client.completions.create(model=MODEL, prompt=prompts, n=2, extra_body={"thinking_budget": 3})
    assert [(choice.index, choice.text) for choice in reply.choices] == [(index, "42") for index in range(4)]
    assert reply.usage.prompt_tokens == len(encode(running.upstream.tokenizer, prompts))


def test_a_model_that_insists_on_ending_costs_a_bounded_number_of_calls(before):
    running = before("ollama")
    running.upstream.say(" so<|im_end|>", "<|im_end|>")
    reply = running.chat(thinking_budget=50)
    assert (reply.choices[0].finish_reason, reply.thinkcap["closed_by"]) == ("length", "eos")
    assert len(running.upstream.calls) == 2 + MOST_RETRIES


def test_the_context_bounds_max_tokens(before):
    running = before()
    messages = [{"role": "user", "content": run_on(4000)}]
    reply = running.chat(messages, thinking_budget=500, max_tokens=1000)
    assert (reply.thinkcap["closed_by"], reply.choices[0].message.content) == ("answer_reserve", "42")
    assert reply.usage.total_tokens < 4096
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as refused:
        running.chat([{"role": "user", "content": run_on(5000)}])
    assert refused.value.code == "context_length_exceeded"


@each_kind
@pytest.mark.parametrize("off", [{"thinking_budget": 0}, {"reasoning_effort": "none"}, {"max_tokens": 2}])
def test_off_uses_the_templates_switch(before, kind, off):
    running = before(kind)
    running.upstream.say(ANSWER)
    assert running.chat(**off).choices[0].message.content == "42"
    [(_, body, _)] = running.upstream.calls
    prompt = prompt_ids(running.upstream.tokenizer, enable_thinking=False)
    assert body["prompt"] in (prompt, running.upstream.tokenizer.decode(prompt))


def test_a_budget_with_no_room_for_an_answer_is_refused(before):
    with pytest.raises(openai.BadRequestError, match="raise max_tokens"):
        before().chat(thinking_budget=100, max_tokens=3)


def test_reasoning_can_be_hidden(before):
    reply = before().chat(thinking_budget=5, include_reasoning=False)
    assert (reply.choices[0].message.reasoning, reply.thinkcap["reasoning_tokens"]) == (None, 5)


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "sglang"])
def test_fields_that_are_not_ours_reach_the_upstream(before, kind):
    running = before(kind)
    running.chat(thinking_budget=5, mirostat=2, custom_params={"thinking_budget": 5, "theirs": 1})
    assert [(body["mirostat"], body["custom_params"]) for _, body, _ in running.upstream.calls] == [
        (2, {"theirs": 1})
    ] * 2


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        ("vllm", {"prompt_logprobs": 1}),
        ("vllm", {"ignore_eos": True}),
        ("vllm", {"prompt": "another"}),
    ],
)
def test_fields_that_cannot_be_carried_are_refused_by_name(before, kind, field):
    with pytest.raises(openai.BadRequestError) as refused:
        before(kind).chat(thinking_budget=5, **field)
    assert refused.value.param == next(iter(field))


@pytest.mark.parametrize("layout", ["pre_opened", "tags"])
@pytest.mark.parametrize("budget", [0, 1])
def test_a_grammar_that_spells_the_markers_opens_no_thought(before, layout, budget):
    running, spelled = before("llamacpp", layout), f"<think>{run_on(55)}</think>42"
    tokenizer = running.upstream.tokenizer

    async def under_the_grammar(request, sent):
        if "grammar" not in await request.json():
            return None
        text = [{"content": tokenizer.decode([each]), "tokens": [each]} for each in encode(tokenizer, spelled)]
        return text[sent] if sent < len(text) else {"content": "", "tokens": [], "stop": True, "stop_type": "eos"}

    running.upstream.say(("<think>" if layout == "tags" else "") + ENDLESS, run_on(99))
    running.upstream.interfere = under_the_grammar
    reply = running.chat(thinking_budget=budget, grammar=f'root ::= "{spelled}"')
    assert (reply.thinkcap["reasoning_tokens"], reply.choices[0].message.content) == (budget, spelled)


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
@pytest.mark.parametrize(("then", "closed_by"), [(CLOSE, "model"), ("</think>", "model"), (" A new one", "budget")])
def test_a_thought_that_the_model_was_closing_itself_is_not_reported_as_cut(before, kind, then, closed_by):
    running = before(kind)
    running.upstream.say(f"{run_on(14)}.{then}{ANSWER}", ANSWER)
    report = running.chat(thinking_budget=20, thinking_window=10).thinkcap
    assert (report["reasoning_tokens"], report["closed_by"]) == (15, closed_by)
