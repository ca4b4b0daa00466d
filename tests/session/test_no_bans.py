"""A model that undoes a forced close, on an upstream that takes no bans."""

import pytest

from thinkcap import Token
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import add_up
from thinkcap.chat.generation import Chunk, TokenPrompt
from thinkcap.chat.request import Request, Thinking
from thinkcap.formats.load import format_of
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan
from thinkcap.session.session import Session

from support.cases import ANALYSIS, CLOSE, FINAL
from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer

EOS, NEXT = "<|im_end|>", "<|end|><|start|>assistant"


def play(layout, scripts, budget=3, **template_options):
    """The model takes up its next script each time that it is overruled, and repeats the last."""
    tokenizer = toy_tokenizer(layout)
    model = Model.compiled("toy", format_of(tokenizer, frozenset(), None, None), None)
    request = Request(None, Thinking({"budget": budget}), [{"role": "user", "content": "?"}], max_tokens=300)
    prompt = TokenPrompt(prompt_ids(tokenizer, **template_options))
    session, wishes, turn = Session(make_plan(model, BudgetDefaults(), request), prompt), [], -1
    while call := session.next_call():
        if not wishes or wishes[: len(call.generated)] != call.generated:
            turn = min(turn + 1, len(scripts) - 1)
            wishes = call.generated + encode(tokenizer, scripts[turn])
        session.receive(Chunk([*map(Token, wishes[len(call.generated) :][: call.max_tokens])], "length"))
    [choice] = add_up(session.take_events())
    return choice


@pytest.mark.parametrize(
    ("layout", "start", "close", "eos"),
    [
        ("tags", "<think>\n", CLOSE, EOS),
        ("text_markers", "<think>\n", CLOSE, EOS),
        ("named_channel", "<|channel>thought\n", "\n<channel|>", "<turn|>"),
    ],
)
def test_a_reopened_thought_is_not_shown(layout, start, close, eos):
    first, again = start + run_on(), f"{start}legs legs{close}42{eos}"
    choice = play(layout, [first, again, f"42{eos}"])
    assert (choice.reasoning, choice.content) == (run_on(3).strip(), "42")
    assert (choice.finish.report.budget, choice.finish.report.reasoning_tokens) == (3, 3)


@pytest.mark.parametrize("layout", ["tags", "text_markers"])
@pytest.mark.parametrize("budget", [0, 3])
def test_a_model_that_only_thinks_keeps_to_the_budget_and_is_not_said_to_have_answered(layout, budget):
    choice = play(layout, ["<think>\n" + run_on()], budget)
    thought = sum(token.thinking for token in choice.finish.tokens)
    assert (thought, choice.finish.report.reasoning_tokens) == (budget, budget)
    assert (choice.content, choice.finish.reason) == ("", "length")


def test_a_hidden_thought_gets_what_an_early_close_left_and_is_counted():
    choice = play("tags", [f"<think>\nso{EOS}", "<think>\n" + run_on(), "<think>\n" + run_on(), f"42{EOS}"], budget=9)
    thought = sum(token.thinking for token in choice.finish.tokens)
    assert (choice.reasoning, choice.content, choice.finish.report.closed_by) == ("so", "42", "eos")
    assert 1 < thought == choice.finish.report.reasoning_tokens <= 9


def test_an_answer_is_begun_for_a_model_that_keeps_reopening():
    choice = play("tags", ["<think>\n" + run_on()] * 4 + [f"42{EOS}"])
    assert toy_tokenizer("tags").decode([token.id for token in choice.finish.tokens]).endswith(f"Answer:\n42{EOS}")
    assert (choice.content, choice.finish.reason) == ("42", "stop")


def test_a_thought_with_thinking_off_is_not_shown():
    choice = play("tags", [f"<think>\nlegs{CLOSE}42{EOS}", f"42{EOS}"], budget=0, enable_thinking=False)
    assert (choice.reasoning, choice.content) == ("", "42")


def test_a_thought_in_the_middle_of_the_answer_is_not_shown():
    scripts = ["<think>" + run_on(), f"so\n<think>\nlegs{CLOSE}", f"42{EOS}"]
    assert play("tags", scripts).content == "so\n42"


def test_a_reopened_thought_that_never_ends_leaves_room_for_the_answer():
    assert play("tags", ["<think>" + run_on()] * 3 + [f"42{EOS}"]).content == "42"


@pytest.mark.parametrize("between", ["", f"{NEXT}{ANALYSIS}legs"])
def test_a_header_after_a_cut_is_read(between):
    scripts = [ANALYSIS + run_on(), f"so{between}{FINAL}42<|return|>", "42<|return|>"]
    assert play("channels", scripts).content == "so\n\n42"


def test_a_made_up_turn_ends_the_answer():
    choice = play("tags", ["<think>" + run_on(), f"42<|im_start|>user\nso{EOS}"])
    assert (choice.content, choice.finish.reason) == ("42", "stop")
