"""Where a session's cut falls, and how its close is spelled."""

from dataclasses import replace
from functools import cache

import pytest

from thinkcap import Token
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Sampled, add_up
from thinkcap.chat.generation import Chunk, TokenPrompt
from thinkcap.chat.request import Request, Thinking
from thinkcap.core.landing import _is_inside_word, continues_word
from thinkcap.formats.load import format_of
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan
from thinkcap.session.session import Session

from support.cases import ANSWER, CLOSE
from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer

LEAD = run_on(20)


@cache
def model():
    return Model.compiled("toy", format_of(toy_tokenizer("pre_opened"), frozenset(), None, None), None)


def ids(text):
    return encode(toy_tokenizer("pre_opened"), text)


def play(wants, max_tokens=400, **options):
    request = Request(None, Thinking(options), prompts=["?"], max_tokens=max_tokens, stream=True, token_ids=True)
    prompt = TokenPrompt(prompt_ids(toy_tokenizer("pre_opened")))
    session = Session(make_plan(model(), BudgetDefaults(), request), prompt)
    while call := session.next_call():
        written = ids(ANSWER) if session.report().closed_by else ids(wants)[len(call.generated) :]
        session.receive(Chunk([*map(Token, written[: call.max_tokens])], "length"))
    events = session.take_events()
    [choice] = add_up(events)
    tokens = choice.finish.tokens
    assert [event.token for event in events if isinstance(event, Sampled)] == tokens
    assert sum(token.thinking for token in tokens) == choice.finish.report.reasoning_tokens
    return choice


@pytest.mark.parametrize(
    "sentence",
    [
        *(" so os.Path we.", " so e.g. Oslo we.", " so Dr. Li we.", " so etc. we add.", " so 3.14 we.", " so 42."),
        *(" so 5! = 120.", ' so "we."', " so (we.)", " so we?!", " so we\u06d4", " so we\u1362", " so (we。)"),
        *(" so we Why?", " so we Yes."),
    ],
)
def test_a_cut_falls_at_the_first_true_sentence_end(sentence):
    choice = play(f"{LEAD}{sentence} A new one.{run_on()}", budget=60, window=40)
    assert (choice.reasoning, choice.finish.report.closed_by) == ((LEAD + sentence).strip(), "budget")


@pytest.mark.parametrize("word", ["13250", "13,250.75", "os.path", "Москва", "ድመት"])
def test_with_no_sentence_end_a_cut_falls_between_words(word):
    whole = len(ids(f"{LEAD} {word}"))
    for budget in range(21, whole):
        assert play(f"{LEAD} {word}{run_on()}", budget=budget).reasoning in (LEAD.strip(), f"{LEAD.strip()} os"), budget
    assert play(f"{LEAD} {word}{run_on()}", budget=whole + 3).reasoning.startswith(f"{LEAD.strip()} {word}")


@pytest.mark.parametrize("run", ["兔" * 7 + "是", "(1200+3400+5600+3050)="])
def test_a_number_stays_whole_where_no_space_is_near(run):
    start = len(ids(f"{LEAD} {run}"))
    for budget in range(start + 1, start + 6):
        thought = play(f"{LEAD} {run}13250兔{run_on()}", budget=budget).reasoning
        assert thought.endswith("13250") or "13" not in thought, budget


@pytest.mark.parametrize(("before", "following"), [("ท", "ี่"), ("👩", "\u200d"), ("👩\u200d", "🔬"), ("❤", "\ufe0f")])
def test_a_character_keeps_its_marks_and_its_joined_parts(before, following):
    assert continues_word(before, following)
    assert _is_inside_word(before, following)


def test_a_window_of_0_cuts_exactly():
    assert play(f"{LEAD} 13250{run_on()}", budget=23, window=0).reasoning.endswith(" 13")


def test_a_cut_for_the_answers_sake_says_so():
    choice = play(f"{LEAD}. A{run_on()}", max_tokens=40, window=10)
    assert (choice.reasoning, choice.finish.report.closed_by) == (f"{LEAD.strip()}.", "answer_reserve")


@pytest.mark.parametrize("message", ["", "so then."])
@pytest.mark.parametrize("ending", [". ", ".\n", ".\n\n", "\n\n", " \n \n"])
def test_the_close_is_spelled_as_it_will_be_when_the_thought_comes_back(ending, message):
    choice = play(f"{LEAD}{ending}A{run_on()}", budget=40, window=20, message=message)
    assert [token.id for token in choice.finish.tokens] == ids(f" {choice.reasoning}{CLOSE}{ANSWER}")


def test_a_recurrent_model_under_a_penalty_runs_only_so_far_past_its_own_close():
    options = {"budget": 2000, "hesitation_penalty": 1, "hesitation_words": "add"}
    plan = make_plan(
        replace(model(), is_recurrent=True), BudgetDefaults(), Request(None, Thinking(options), prompts=["?"])
    )
    assert Session(plan, TokenPrompt(prompt_ids(toy_tokenizer("pre_opened")))).next_call().max_tokens == 512
