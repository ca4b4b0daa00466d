"""What trials cost and when they stop, against an upstream that is a plain function."""

import pytest
from msgspec.structs import replace

from thinkcap import Token
from thinkcap.chat import form
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import add_up
from thinkcap.chat.generation import Chunk, TextPrompt
from thinkcap.chat.request import Request, Thinking
from thinkcap.formats.load import format_of
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan
from thinkcap.session.session import Session

from support.cases import ANSWER, CLOSE
from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer
from support.trials import THOUGHT, TRIALS

TOKENIZER = toy_tokenizer("pre_opened")
MODEL = Model.compiled("toy", format_of(TOKENIZER, frozenset(), None, None), None)
PROMPT = TextPrompt("", prompt_ids(TOKENIZER), tokens=1000)
SUFFIX_TOKENS = len(encode(TOKENIZER, "\n" + TRIALS["trial_text"]))
UNSURE = [Chunk([Token(each, -2)]) for each in encode(TOKENIZER, run_on(20))]


def play(trial, thought=THOUGHT, resumed=lambda call: None, options=None, **fields):
    """`trial(call)` gives a trial's chunks, and `resumed(call)` the cached tokens of any other call."""
    request = Request(None, Thinking(TRIALS | (options or {})), prompts=["?"], max_tokens=900, **fields)
    session, script = (
        Session(make_plan(MODEL, BudgetDefaults(), request), PROMPT),
        encode(TOKENIZER, thought + CLOSE + ANSWER),
    )
    while call := session.next_call():
        done = len(call.generated)
        rest = script[done:] if call.generated == script[:done] else encode(TOKENIZER, ANSWER)
        for chunk in trial(call) if call.greedy else [Chunk([*map(Token, rest)], cached_tokens=resumed(call))]:
            if session.wants_more:
                session.receive(chunk)
        session.end_call()
    [choice] = add_up(session.take_events())
    return choice, choice.finish.report


def warm(call):
    return PROMPT.tokens + len(call.generated) - SUFFIX_TOKENS


@pytest.mark.parametrize(
    ("chunks", "tokens_read"),
    [
        (lambda call: [replace(UNSURE[0], cached_tokens=warm(call)), *UNSURE[1:]], [1] * 5),
        (lambda call: [*UNSURE, Chunk([], "length", cached_tokens=warm(call))], [20] * 5),
        (lambda call: [*UNSURE, Chunk([], "length")], [20, 1, 1, 1, 1]),
    ],
)
def test_an_unsure_trial_is_given_up_unless_its_end_tells_of_the_cache(chunks, tokens_read, caplog):
    choice, report = play(chunks, resumed=warm)
    assert (choice.reasoning, report.closed_by, caplog.messages) == (THOUGHT.strip(), "model", [])
    assert (report.trials, report.trial_tokens) == (5, 5 * SUFFIX_TOKENS + sum(tokens_read))


@pytest.mark.parametrize(
    ("chunks", "resumed", "trials", "why"),
    [
        (lambda call: [*UNSURE, Chunk([], "length", cached_tokens=0)], warm, 1, "tokens again"),
        (lambda call: [replace(UNSURE[0], cached_tokens=warm(call))], lambda call: 0, 1, "tokens again"),
        (lambda call: [Chunk([*map(Token, encode(TOKENIZER, "42" + CLOSE))])], warm, 1, "no log-probabilities"),
        (lambda call: [], warm, 2, "in a row have failed"),
    ],
)
def test_trials_stop_when_they_are_dear_or_of_no_use(chunks, resumed, trials, why, caplog):
    choice, report = play(chunks, resumed=resumed)
    assert (choice.reasoning, choice.content, report.trials) == (THOUGHT.strip(), "42", trials)
    assert [why in message for message in caplog.messages] == [True]


def test_an_eos_ends_a_trial_answer():
    _, report = play(lambda call: [Chunk([Token(*encode(TOKENIZER, "42"), -0.1)], "stop")])
    assert (report.closed_by, report.trials) == ("trial", 1)


def test_the_budget_still_caps_the_thought_and_no_trial_is_made_just_before_it():
    _, report = play(lambda call: UNSURE, options={"budget": 22, "window": 0})
    assert (report.closed_by, report.reasoning_tokens, report.trials) == ("budget", 22, 1)


def test_no_trial_is_made_inside_a_tool_call():
    call = f'<tool_call>\n{{"name": "note", "arguments": {{"text": "{THOUGHT.replace(chr(10), " ")}"}}}}\n</tool_call>'
    choice, report = play(lambda call: UNSURE, f" so\n{call}", tools=[form.tool("note", "", None)])
    assert ([each.name for each in choice.tool_calls], report.trials) == (["note"], 0)
