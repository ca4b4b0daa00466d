"""The session's states, driven by hand."""

from functools import cache

import pytest

from thinkcap import Token, UpstreamError
from thinkcap.chat import form
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import add_up
from thinkcap.chat.generation import Chunk, TokenPrompt
from thinkcap.chat.request import Request, Thinking
from thinkcap.formats.load import format_of
from thinkcap.models.model import Model
from thinkcap.session.bans import MOST_RETRIES
from thinkcap.session.closes.early import AnswerNow, EarlyClose, SideCall
from thinkcap.session.plan import make_plan
from thinkcap.session.session import Session
from thinkcap.session.states import Stage, Status

from support.cases import ANSWER, CLOSE
from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer


@cache
def model():
    return Model.compiled("toy", format_of(toy_tokenizer("tags"), frozenset(), None, None), None)


class Played:
    """A session whose first call is under way."""

    def __init__(self, closes=(), options=None, **fields):
        self.tokenizer = toy_tokenizer("tags")
        request = Request(None, Thinking(options or {}), prompts=["?"], max_tokens=200, **fields)
        self.session = Session(
            make_plan(model(), BudgetDefaults(), request), TokenPrompt(prompt_ids(self.tokenizer)), 0, closes
        )
        self.next_call()

    def next_call(self):
        """The text that the call goes on from."""
        self.call = self.session.next_call()
        return self.call and self.tokenizer.decode(self.call.generated)

    def send(self, text, end=None, now=0, less=0):
        ids = encode(self.tokenizer, text)
        self.session.receive(Chunk([Token(each, -0.5) for each in ids[: len(ids) - less]], end), now)
        return self.session.status, self.session._judge.stage

    def result(self):
        assert (self.session.status, self.session.next_call()) == (Status.DONE, None)
        [choice] = add_up(self.session.take_events())
        return choice


def test_a_cut_takes_two_calls_and_each_token_says_what_it_was():
    played = Played(options={"budget": 3})
    assert played.send("<think>\n so we add", "length") == (Status.READY, Stage.STEER)
    assert played.next_call() == "<think>\n so we add" + CLOSE
    played.send(ANSWER)
    choice = played.result()
    rows = [(played.tokenizer.decode(t.id), t.logprob, t.forced, t.thinking) for t in choice.finish.tokens]
    assert rows == [
        *((text, -0.5, False, False) for text in ("<think>", "\n")),
        *((text, -0.5, False, True) for text in (" so", " we", " add")),
        *((text, None, True, False) for text in ("\n", "</think>", "\n\n")),
        *((text, -0.5, False, False) for text in ("42", "<|im_end|>")),
    ]
    assert (choice.finish.report.reasoning_tokens, choice.finish.report.forced_tokens) == (3, 3)


def test_an_early_eos_is_retried_under_a_ban_for_one_token():
    played = Played()
    assert played.send(f"<think>\n so{CLOSE}<|im_end|>") == (Status.READY, Stage.RETRY)
    played.next_call()
    assert played.tokenizer.eos_token_id in played.call.ban
    assert played.send("42 so") == (Status.READY, Stage.STEER)
    assert played.next_call().endswith("42")
    assert played.call.ban == ()


def test_a_model_that_insists_on_ending_is_let_go():
    played = Played()
    played.send(f"<think>\n so{CLOSE}")
    for _ in range(MOST_RETRIES):
        assert played.send("<|im_end|>") == (Status.READY, Stage.RETRY)
        played.next_call()
    played.send("<|im_end|>")
    assert played.result().finish.reason == "length"


def test_a_schema_begins_where_the_answer_does():
    played = Played(constraint=form.schema_constraint({"type": "integer"}))
    assert not played.call.constrained
    assert played.send(f"<think>\n so{CLOSE}we") == (Status.READY, Stage.CONSTRAINED)
    assert (played.next_call(), played.call.constrained) == (f"<think>\n so{CLOSE}", True)
    played.send(ANSWER)
    assert played.result().content == "42"


@pytest.mark.parametrize(
    ("written", "mode"), [("42", Stage.OPEN_TOOL_CALL), ("<think>\n so</think>", Stage.AWAIT_TOOL_CALL)]
)
def test_a_demanded_call_is_opened_for_the_model(written, mode):
    played = Played(tools=[form.tool("clock", "", None)], tool_choice="required")
    assert played.send(written) == (Status.READY, mode)
    text = played.next_call()
    assert ("<tool_call>" in text, "42" in text) == (True, False)


def test_a_call_that_breaks_off_is_an_error():
    played = Played()
    played.send("<think>\n so")
    with pytest.raises(UpstreamError, match="broke off"):
        played.session.end_call()


def test_the_clock_starts_with_the_thought_and_the_close_waits_for_no_half_character():
    played = Played(options={"think_seconds": 2})
    played.send("<think>\n so", now=100)
    assert played.send(" we兔", now=101.9, less=1)[0] is Status.RECEIVING
    assert played.send(" add", now=102)[0] is Status.READY
    assert played.next_call() == "<think>\n so we" + CLOSE
    played.send(ANSWER, now=500)
    choice = played.result()
    assert (choice.content, choice.finish.report.closed_by) == ("42", "deadline")


def test_a_deadline_leaves_alone_a_model_that_is_closing_and_its_answer():
    played = Played(options={"think_seconds": 2})
    played.send("<think>\n so", now=0)
    played.send("</think>\n\nso", now=5)
    played.send(" we<|im_end|>", now=9)
    choice = played.result()
    assert (choice.content, choice.finish.report.closed_by) == ("so we", "model")


def test_a_request_made_before_the_thought_closes_it_when_it_opens():
    close = AnswerNow()
    played, close.requested = Played([close]), True
    played.send("<think>" + run_on(5))
    assert played.next_call() == "<think>" + CLOSE


class AsksOnce(EarlyClose, SideCall):
    """Before the thought's third word, it asks the model for two tokens, and closes if the second is 42."""

    cause, max_tokens = "confidence", 2

    def __init__(self):
        self.suffix, self.judged, self.heard = encode(toy_tokenizer("tags"), " all"), 0, []

    def judge(self, state, token, now):
        self.judged += 1
        return self.judged == 4 and self

    def receive(self, chunk):
        self.heard += [toy_tokenizer("tags").decode(token.id) for token in chunk.tokens]
        return self.heard[1] == "42" if len(self.heard) == 2 else None


@pytest.mark.parametrize(("reply", "then"), [([" to", "42"], CLOSE), ([" to", " one"], ""), ([" to"], ""), ([], "")])
def test_a_side_call_leaves_no_trace_but_its_verdict(reply, then):
    played = Played([AsksOnce()])
    assert played.send("<think>\n so we add")[0] is Status.READY
    assert played.next_call() == "<think>\n so we all"
    assert (played.session.status, played.call.greedy, played.call.max_tokens) == (Status.SIDE_CALL, True, 2)
    for text in reply:
        played.send(text)
    played.session.end_call()
    assert played.next_call() == "<think>\n so we" + (then or " add")
    played.send(("" if then else CLOSE) + ANSWER)
    choice = played.result()
    closed = ("so we", "confidence") if then else ("so we add", "model")
    assert (choice.reasoning, choice.finish.report.closed_by) == closed
