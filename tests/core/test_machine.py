import pytest

from thinkcap import BudgetError
from thinkcap.core.alphabet import Alphabet, Ending
from thinkcap.core.policy import Policy, fit_context
from thinkcap.core.vocabulary import Vocabulary

from support.cases import CLOSE
from support.machines import after, preview, toy_machine
from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer


def decode(tokens, layout="pre_opened"):
    return toy_tokenizer(layout).decode(tokens)


@pytest.mark.parametrize("budget", [-2, True, False, 1.5, 2.0, "200", float("nan")])
def test_bad_budget_is_refused(budget):
    with pytest.raises(BudgetError, match="budget must be a whole number"):
        Policy(budget)


@pytest.mark.parametrize("option", [{"answer_tokens": 0}, {"window": -1}, {"message": 3}, {"tools": [{"name": "f"}]}])
def test_bad_option_is_named(option):
    with pytest.raises(BudgetError, match=next(iter(option))):
        Policy(10, **option)


@pytest.mark.parametrize("message", ["Time is up.</think>", "Done<|im_end|>", "<tool_call>"])
def test_message_may_not_hold_a_marker(message):
    with pytest.raises(BudgetError, match="holds a marker or an EOS"):
        toy_machine("tags", 100, message=message)


@pytest.mark.parametrize(
    ("budget", "max_tokens", "in_force"),
    [(200, 1024, 200), (None, 1024, 763), (-1, 1024, 763), (99, 100, 70), (None, 32768, 28667), (None, None, None)],
)
def test_the_budget_in_force_leaves_room_for_the_answer(budget, max_tokens, in_force):
    report = after("", budget=budget, max_tokens=max_tokens).response().report
    assert (report.requested_budget, report.budget) == (budget, in_force)


def test_context_bounds_max_tokens():
    assert [fit_context(asked, 900, 1000) for asked in (50, 500, None)] == [50, 100, 100]
    with pytest.raises(BudgetError, match="it has 1000 tokens and the model's context holds 1000"):
        fit_context(50, 1000, 1000)


def test_max_tokens_must_hold_a_close_and_an_answer():
    toy_machine("tags", 0).check(6)
    with pytest.raises(BudgetError, match="raise max_tokens"):
        toy_machine("tags", 0).check(5)


@pytest.mark.parametrize(
    ("ending", "cuts"), [(".", True), ("。", True), ("?", True), ("\n", True), (",", False), ("42.", False)]
)
def test_a_cut_lands_only_on_a_real_sentence_end(ending, cuts):
    transcript = after(run_on(93) + ending)
    assert bool(transcript.machine.forced_run(transcript.state)) == cuts


@pytest.mark.parametrize("sign", [" ", " $", "=", "(", " -", "*"])
def test_a_cut_falls_before_a_number_that_might_not_fit(sign):
    written = encode(toy_tokenizer("pre_opened"), f"{run_on(90)}{sign}13597{run_on(20)}")
    for budget in range(91, 102):
        machine = toy_machine("pre_opened", budget)
        state, kept = machine.start(prompt_ids(toy_tokenizer("pre_opened"))), 0
        while not machine.is_cutting(state):
            state, kept = machine.advance(state, written[kept]), kept + 1
        assert "13597" in decode(written[:kept]) or "1" not in decode(written[:kept]), budget
        assert kept > budget - 6


def test_only_scripts_without_spaces_have_a_gap_after_each_letter():
    words = {"всего": False, "总数是": True, "コンピ": False, "は": True, "คือ": False, "café": False, "\uff0c": True}
    classes, class_of = Alphabet(Vocabulary([each.encode() for each in words], {}), ()).classify(["</think>"], False)
    assert [classes[each].ending is Ending.GAP for each in class_of[:-1]] == [*words.values()]


def test_a_window_of_0_cuts_even_a_number():
    transcript = after(f"{run_on(97)} 13", budget=100, window=0)
    assert transcript.response().report.reasoning_tokens == 100


def test_lagging_view_can_be_caught_up_with_the_forced_run():
    transcript = after(run_on(5), budget=5)
    machine, run = transcript.machine, transcript.machine.forced_run(transcript.state)
    assert decode(run) == CLOSE
    assert machine.forced_run(machine.replay(transcript.state, run[:2])) == run[2:]


def test_drafts_are_judged_by_position_and_leave_no_trace():
    transcript = after(run_on(4), budget=5)
    machine, state, tokenizer = transcript.machine, transcript.state, toy_tokenizer("pre_opened")
    forced = [directive.force for directive in preview(machine, state, encode(tokenizer, " so\n</think>"))]
    assert forced == [None, *encode(tokenizer, ["\n", "</think>", "\n\n"])]
    preview(machine, state, encode(tokenizer, "</think>42"))
    assert machine.report(state).closed_by is None


def test_a_continued_response_stays_closed():
    transcript = after("", budget=5, prefill=run_on(5) + CLOSE)
    [start] = encode(toy_tokenizer("pre_opened"), "<think>")
    assert not transcript.machine.directive(transcript.state).permits(start)


def test_only_the_end_of_a_long_prompt_is_read():
    class Prompt(list):
        def __getitem__(self, where):
            reads.append(len(part := super().__getitem__(where)))
            return part

    reads, tokenizer = [], toy_tokenizer("tags")
    toy_machine("tags", 5, tools=False).start(Prompt(prompt_ids(tokenizer, run_on(32_000))))
    assert 0 < sum(reads) < 100


def test_requested_close_finishes_the_character_first():
    transcript = after(" so")
    machine, (first, *rest) = transcript.machine, encode(toy_tokenizer("pre_opened"), "兔")
    state = machine.request_close(machine.advance(transcript.state, first), "deadline")
    assert machine.directive(state).permits(rest[0])
    assert not machine.directive(state).permits(first)
    state = machine.replay(state, rest)
    assert decode(run := machine.forced_run(state)) == CLOSE
    assert machine.report(machine.replay(state, run)).closed_by == "deadline"


def test_prefill_that_ends_inside_a_character_can_go_on():
    tokenizer, machine = toy_tokenizer("pre_opened"), toy_machine("pre_opened", 2)
    first, second, *_ = encode(tokenizer, "🦔")
    assert machine.directive(machine.start([*prompt_ids(tokenizer), first])).permits(second)
