"""`thinkcap tune`: the search among brevity, penalties and prefixes, the form of an answer, and the spill."""

import json
import re
import shlex
from pathlib import Path

import pytest

from thinkcap.core import DEFAULT_BREVITY
from thinkcap.tuning.questions import Question
from thinkcap.tuning.search import split
from thinkcap.tuning.settings import REMINDER

from support.cases import CLOSE
from support.script import Script
from support.trials import TRIAL_TEXT, sure_after

PROMPTS = [f"Sum {number}?" for number in range(16)]
CHOOSING, HELD_OUT = (
    [each.prompt for each in part] for part in split([Question(p, "42", 0) for p in PROMPTS], 24, 0)[:2]
)
SENTENCE = " so we again count them again to each leg"  # Seven tokens without its hesitation.


@pytest.fixture
def server(_server, tmp_path, monkeypatch):
    """A model that is right only after its whole thought, which is shorter if it is asked to be brief."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinkcap.tuning.chart.draw", lambda *_: None)
    Path("quiz.csv").write_text("question,answer\n" + "".join(f"{prompt},42\n" for prompt in PROMPTS))

    def writes(prompt, _):
        is_brief = DEFAULT_BREVITY in prompt
        if prompt.endswith("</think>\n\n"):
            return Script(_server.tokenizer, "0<|im_end|>")
        result = 0 if is_brief and any(each in prompt for each in _server.wrong_if_brief) else 42
        thought = SENTENCE * (3 if is_brief else 5)
        return Script(_server.tokenizer, f"{thought}{CLOSE}{result}<|im_end|>", "so we count them all 0<|im_end|>")

    _server.calls, _server.writes, _server.wrong_if_brief = [], writes, []
    _server.asking = ["--upstream", _server.url, "--max-tokens", 400, "--json"]
    _server.tune = ["tune", "quiz.csv", *_server.asking, "--budgets", 8, "--message", "", "--thresholds", ""]
    _server.lower = ["--penalties", 6, "--hesitation-words", "again"]
    return _server


def by_name(rows):
    return {row["setting"]: row for row in rows}


def thoughts_begun(server, prompts):
    sent = [server.tokenizer.decode(body["prompt"]) for _, body, _ in server.calls]
    return {sum(prompt in text and text.endswith("<think>\n") for text in sent) for prompt in prompts}


def test_the_search_tries_them_alone_and_together_at_its_stated_cost(thinkcap, server):
    _, out, err = thinkcap(*server.tune, *server.lower, "--answer-prefix", "all")
    summary = json.loads(out)
    searched = by_name(summary["searched"])
    thoughts = {name: searched[name]["mean_reasoning_tokens"] for name in searched if "budget 8" not in name}
    assert thoughts == {
        "no budget": 45,
        "answer reserve": 45,
        "thinking off": 0,
        "penalty 6": 35,
        "brevity": 27,
        "brevity + penalty 6": 21,
    }
    assert {'budget 8 + prefix, "all"', 'budget 8 + brevity + penalty 6 + prefix, "all"'} <= searched.keys()
    assert {row["questions"] for row in searched.values()} == {8}
    assert "tries 10 more settings on 8 questions. That takes 24 more thoughts" in err
    assert (thoughts_begun(server, CHOOSING), thoughts_begun(server, HELD_OUT)) == ({4}, {2})
    assert (summary["recommended"], summary["scores"][-1]["right"]) == ("brevity + penalty 6", 16)

    calls = len(server.calls)
    assert thinkcap(*server.tune, *server.lower, "--answer-prefix", "all").out == out
    assert len(server.calls) == calls
    ran = json.loads(thinkcap("run", PROMPTS[0], *server.asking, *shlex.split(summary["command"])[4:]).out)
    assert (ran["content"], ran["report"]["reasoning_tokens"]) == ("42", 21)


def test_what_wins_only_where_it_was_chosen_is_not_recommended(thinkcap, server):
    server.wrong_if_brief = HELD_OUT[:1]
    summary = json.loads(thinkcap(*server.tune, "--tolerance", 10).out)
    assert (summary["scores"][-1]["setting"], summary["scores"][-1]["right"]) == ("brevity", 15)  # Within 10 points.
    assert (summary["recommended"], "did not win" in summary["notes"][-1]) == ("answer reserve", True)


def test_what_loses_where_it_is_chosen_meets_no_other_question(thinkcap, server):
    server.wrong_if_brief = CHOOSING[:1]
    summary = json.loads(thinkcap(*server.tune).out)
    assert (summary["recommended"], thoughts_begun(server, HELD_OUT)) == ("answer reserve", {1})


@pytest.mark.parametrize(("tolerance", "recommended"), [(30, "brevity"), (20, "answer reserve")])
def test_with_no_gold_answers_the_held_out_prompts_alone_certify_it(thinkcap, server, tolerance, recommended):
    """With no change, 8 prompts certify 30%, and 16 would certify 20%."""
    Path("quiz.csv").write_text("\n".join(["prompt", *PROMPTS]))
    summary = json.loads(thinkcap(*server.tune, "--tolerance", tolerance).out)
    assert (summary["recommended"], bool(summary["searched"])) == (recommended, recommended == "brevity")


def test_a_dearer_candidate_wins_if_it_is_more_accurate(thinkcap, server):
    def writes(prompt, body):
        if prompt.endswith("</think>\n\n"):
            return Script(server.tokenizer, f"{42 if any(each in prompt for each in PROMPTS[:4]) else 0}<|im_end|>")
        is_led = server.tokenizer.decode(body["prompt"]).endswith("all")
        return Script(server.tokenizer, f"{SENTENCE * 5}{CLOSE}0<|im_end|>", f" {42 if is_led else 0}<|im_end|>")

    server.writes = writes
    summary = json.loads(thinkcap(*server.tune, "--answer-prefix", "all", "--brevity", "false").out)
    assert summary["recommended"] == 'budget 8 + prefix, "all"'


def test_a_forced_close_in_a_recorded_thought_is_not_taken_for_the_models(thinkcap, server):
    def writes(prompt, _):
        return Script(
            server.tokenizer, "0<|im_end|>" if prompt.endswith("\n\n") else " so we<|im_end|>", " 42<|im_end|>"
        )

    server.writes = writes
    thinkcap(*server.tune, "--answer-prefix", "all")
    records = map(json.loads, Path("quiz-tune/results.jsonl").read_text().splitlines())
    led = [each for each in records if each.get("setting", {}).keys() >= {"brevity", "prefix"}]
    assert {(each["closed_by"], each["content"]) for each in led} == {("eos", "all 42")}


def test_trials_are_searched_with_them(thinkcap, server):
    server.writes = sure_after(server, 3)
    trials = ["--thresholds", 0.7, "--trial-every", 24, "--trial-text", TRIAL_TEXT]
    searched = by_name(json.loads(thinkcap(*server.tune, *trials).out)["searched"])
    assert searched["trials 0.7 + brevity"]["right"] == 8
    assert searched["trials 0.7 + brevity"]["mean_reasoning_tokens"] < searched["brevity"]["mean_reasoning_tokens"]


@pytest.mark.parametrize("arguments", [["--search", 0], ["--limit", 15], ["--brevity", ""]])
def test_there_may_be_no_search(thinkcap, server, arguments):
    assert json.loads(thinkcap(*server.tune, *arguments).out)["searched"] == []


def test_a_form_that_no_answer_has_is_named_as_the_cause(thinkcap, server):
    assert "No answer has the form" in thinkcap(*server.tune, "--form", "x+").err


def test_the_form_is_named_beside_the_wrong_answers(thinkcap, server):
    text = thinkcap(*(each for each in server.tune if each != "--json"), "--form", "x+", "--limit", 1).out
    assert "1 of 1 answers are wrong or do not match --form" in text


def test_no_prefix_follows_a_close_that_the_model_makes_just_at_the_budget(thinkcap, server):
    budget = len(server.tokenizer.encode(f"{SENTENCE * 5}\n"))
    asked = "--budgets", budget, "--answer-prefix", "all", "--brevity", " ", "--form", "42"
    searched = json.loads(thinkcap(*server.tune, *asked).out)["searched"]
    assert [row["accuracy"] for row in searched if "prefix" in row["setting"]] == [1]
    assert not any("brevity" in row["setting"] for row in searched)


def test_the_table_shows_the_spill_and_the_form(thinkcap, server):
    Path("quiz.csv").write_text("question,answer\nSum?,0\n")
    loose, strict = (
        by_name(json.loads(thinkcap(*server.tune, *form).out)["scores"]) for form in ([], ["--form", r"\d+"])
    )
    assert (loose["budget 8"]["right"], strict["budget 8"]["right"], strict["budget 8"]["in_form"]) == (1, 0, 0)
    assert (strict["thinking off"]["right"], strict["no budget"]["right"], strict["no budget"]["in_form"]) == (1, 0, 1)
    spill = "mean_answer_tokens_after_cut", "mean_answer_tokens_after_own_close"
    assert [[loose[name][each] for each in spill] for name in ("budget 8", "no budget")] == [[11, None], [None, 5]]
    text = thinkcap(*(each for each in server.tune if each != "--json"), "--form", r"\d+").out
    assert re.search(r"in form .* after cut +after own\n(.*\n)*budget 8 .* 11 +-\n", text)


def test_a_reminder_of_the_form_is_among_the_messages(thinkcap, server):
    summary = json.loads(thinkcap("tune", "quiz.csv", *server.asking, "--budgets", 200, "--limit", 1).out)
    assert f'budget 200, "{REMINDER}"' in by_name(summary["scores"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--form", "("], "no regular expression"),
        (["--brevity", "--json"], "--brevity needs a value"),
        (["--penalties", 500], "from 0 to 100"),
        (["--penalties", 5], "finds none of its words"),
        (["--answer-prefix", "</think>"], "holds a marker"),
        (["--answer-prefix", "so we add them all " * 20], "half of the answer's reserve"),
        (["--hesitation-words", "so," * 64 + "we"], "may hold 64 words"),
        (["--answer-prefix", "so", "--schema", '{"type": "object"}'], "cannot begin"),
        (["--brevity", "Be quick.", "--limit", 15], "needs 16 different questions"),
        (["--penalties", 5, "--search", 0], "--search is 0"),
        (["--answer-prefix", "so", "--budgets", ""], "does nothing without"),
    ],
)
def test_bad_input_is_refused_before_any_generation(thinkcap, server, arguments, cause):
    assert (cause in thinkcap(*server.tune, *arguments).err, server.calls) == (True, [])
