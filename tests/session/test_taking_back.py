"""Calls that may not be made: inside a thought at its ceiling, or to a tool that was never offered."""

import random
from functools import cache

import pytest

from thinkcap import BudgetError, Token
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Sampled, add_up
from thinkcap.chat.generation import Chunk, TokenPrompt
from thinkcap.chat.request import Request, Thinking
from thinkcap.formats.load import format_of
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan
from thinkcap.session.session import Session

from support.cases import ANALYSIS, ANSWER, CLOSE, FINAL
from support.script import run_on
from support.toy import TOOLS, encode, prompt_ids, toy_tokenizer

EOS, NEXT = "<|im_end|>", "<|end|><|start|>assistant"
TAGGED = pytest.mark.parametrize("layout", ["pre_opened", "text_markers"])


def call(words):
    return f'<tool_call>\n{{"name": "ls", "arguments": {{"a": "{run_on(words)}"}}}}\n</tool_call>'


@cache
def model(layout):
    return Model.compiled("toy", format_of(toy_tokenizer(layout), frozenset(), None, None), None)


def play(layout, wants, then=ANSWER, tools=TOOLS, max_tokens=600, prefill="", max_budget=None, **options):
    """The choice, its tokens as text, and the number of calls. Once it has been overruled, the model writes `then`."""
    tokenizer, chat = toy_tokenizer(layout), [{"role": "user", "content": "?"}]
    request = Request(None, Thinking(options), chat, max_tokens=max_tokens, tools=tools, stream=True, token_ids=True)
    session = Session(
        make_plan(model(layout), BudgetDefaults(max_budget=max_budget), request),
        TokenPrompt(prompt_ids(tokenizer, prefill=prefill)),
    )
    script, calls = encode(tokenizer, wants), 0
    while asked := session.next_call():
        calls, done = calls + 1, len(asked.generated)
        ids = script[done:] if script[:done] == asked.generated else encode(tokenizer, then)
        session.receive(Chunk([*map(Token, ids[: asked.max_tokens])], "length"))
    events = session.take_events()
    [choice] = add_up(events)
    assert [event.token for event in events if isinstance(event, Sampled)] == choice.finish.tokens
    return choice, tokenizer.decode([token.id for token in choice.finish.tokens]), calls


@TAGGED
@pytest.mark.parametrize("ending", [EOS, f" we{CLOSE}{ANSWER}", CLOSE + call(1) + EOS])
def test_a_call_that_reaches_the_ceiling_is_taken_back_in_one_more_call(layout, ending):
    choice, text, calls = play(layout, f" so\n{call(40)}{ending}", budget=40)
    assert (text, choice.reasoning, choice.tool_calls, calls) == (f" so{CLOSE}{ANSWER}", "so", [], 2)
    assert (choice.finish.report.reasoning_tokens, choice.finish.report.closed_by) == (1, "budget")


@TAGGED
def test_the_model_may_make_the_call_again(layout):
    choice, _, _ = play(layout, f" so\n{call(40)}{EOS}", then=call(40) + EOS, budget=40)
    assert ([each.name for each in choice.tool_calls], choice.finish.reason) == (["ls"], "tool_calls")


def test_a_call_that_never_ends_leaves_room_for_the_answer():
    choice, _, _ = play("pre_opened", ' so<tool_call>\n{"name": "' + run_on(400), max_tokens=100)
    assert (choice.content, choice.finish.report.closed_by) == ("42", "answer_reserve")


def test_a_call_within_the_ceiling_is_left_alone():
    wants = f" so\n{call(3)}{EOS}"
    choice, text, _ = play("pre_opened", wants, budget=len(encode(toy_tokenizer("pre_opened"), wants)) - 1)
    assert (text, choice.finish.report.closed_by) == (wants, "tool_call")


def test_a_call_that_the_prompt_began_is_finished():
    head, tail = call(20).split("arguments")
    assert play("pre_opened", tail + EOS, prefill=f"so{head}arguments")[1] == tail + EOS


@pytest.mark.parametrize("ceiling", [{"budget": 64}, {"max_budget": 64}])
@pytest.mark.parametrize("begun", [call(3)[:-20], call(3)])
def test_under_a_ceiling_the_prompt_may_not_begin_a_call_inside_its_thought(ceiling, begun):
    with pytest.raises(BudgetError, match="ends in a tool call inside a thought"):
        play("pre_opened", run_on(), prefill=f"so\n{begun}", **ceiling)
    assert play("pre_opened", EOS, prefill=f"so{CLOSE}{begun}", **ceiling)[1] == EOS


@TAGGED
@pytest.mark.parametrize("broken", [call(3)[:-20], call(60)[:-20], call(1) + call(3)[:-20]])
def test_a_broken_call_that_ends_the_thought_is_taken_back(layout, broken):
    choice, text, _ = play(layout, f" so\n{broken}{EOS}", budget=400)
    assert (text, choice.content, choice.tool_calls) == (f" so{CLOSE}{ANSWER}", "42", [])
    assert choice.finish.report.closed_by == "eos"


@pytest.mark.parametrize(("guided", "content", "calls"), [('{"a": "so"}', "", 1), ('{"a": "so', "42", 0)])
def test_such_a_call_is_first_asked_for_again_under_its_schema(guided, content, calls):
    tokenizer, chat = toy_tokenizer("pre_opened"), [{"role": "user", "content": "?"}]
    plan = make_plan(model("pre_opened"), BudgetDefaults(), Request(None, Thinking({}), chat, tools=TOOLS))
    session, events = Session(plan, TokenPrompt(prompt_ids(tokenizer)), schemas=True), []
    broken = f' so\n<tool_call>\n{{"name": "{TOOLS[0]["function"]["name"]}", "arguments": {{"a": "we'
    while asked := session.next_call():
        closed = tokenizer.decode(asked.generated).endswith(CLOSE)
        text = guided if asked.schema else "42" if closed else "" if asked.generated else broken
        session.receive(Chunk([*map(Token, encode(tokenizer, text + EOS))], "stop"))
        events += session.take_events()
    [choice] = add_up(events)
    assert (choice.reasoning, choice.content, len(choice.tool_calls)) == ("so", content, calls)


@TAGGED
def test_no_mixture_of_thought_and_calls_passes_the_ceiling(layout):
    for seed in range(120):
        chance = random.Random(seed)
        pieces = [" so", " we.\n", "\n", "兔", call(0), call(9), "<tool_call>", "<tool_call>\n{", "</tool_call>"]
        wants = "".join(chance.choices(pieces, k=8)) + f"\n</tool_call> we{run_on(200)}"
        budget, message = chance.randrange(1, 150), chance.choice(["", "so then"])
        choice, _, _ = play(layout, wants, budget=budget, message=message)
        spent = choice.finish.report.reasoning_tokens
        assert spent == sum(token.thinking for token in choice.finish.tokens) <= budget, seed
        assert (choice.content, choice.tool_calls) == ("42", []), seed


@pytest.mark.parametrize("header", [" to=browser.search<|channel|>analysis", "<|channel|>commentary to=python"])
@pytest.mark.parametrize(
    ("before", "kept", "content"),
    [
        (f"{ANALYSIS}so{NEXT}", f"{ANALYSIS}so{FINAL}", "42"),
        ("", "<|channel|>final<|message|>", "42"),
        (f"<|channel|>commentary<|message|>we{NEXT}", f"<|channel|>commentary<|message|>we{FINAL}", "we\n\n42"),
    ],
)
def test_a_call_to_a_tool_that_was_not_offered_gives_way_to_an_answer(header, before, kept, content):
    choice, text, _ = play("channels", f"{before}{header}<|message|>{{}}<|call|>", then="42<|return|>", tools=[])
    assert (text, choice.content) == (f"{kept}42<|return|>", content)


def test_a_model_that_insists_on_such_a_call_is_stopped():
    insists = "<|channel|>commentary to=python<|message|>{}<|call|>"
    choice, _, calls = play("channels", insists, then=insists, tools=[])
    assert (choice.content, calls) == ("", 5)


@TAGGED
@pytest.mark.parametrize(
    "answer",
    [
        "```\n<think>\nso\n</think>\n```",
        "so <think>we</think> to",
        "so `we</think>`",
        "**</think>** we",
        'so\n  - "<|im_start|>" we',
    ],
)
def test_an_answer_after_a_cut_may_quote_markers(layout, answer):
    assert play(layout, run_on(), then=answer + EOS, tools=[], budget=3)[0].content == answer


@TAGGED
@pytest.mark.parametrize("before", ["- so\n  - we\n  so 42.", "so ` we 42."])
def test_an_indent_or_a_lone_backtick_does_not_make_a_joined_marker_text(layout, before):
    choice, _, _ = play(layout, run_on(), then=f"{before}</think>\n\n42{EOS}", tools=[], budget=3)
    assert choice.content.startswith(before)
    assert "think" not in choice.content


@pytest.mark.parametrize("before", ["so\n  - we", "so ` we", "so ", "```\nso"])
def test_a_thought_that_keeps_reopening_in_what_may_be_a_quotation_costs_few_calls(before):
    then = f"{before}{NEXT}{ANALYSIS}{run_on(20)}<|return|>"
    choice, _, calls = play("channels", ANALYSIS + run_on(), then=then, tools=[], budget=3)
    assert calls <= 12
    assert choice.finish.report.reasoning_tokens == 3
