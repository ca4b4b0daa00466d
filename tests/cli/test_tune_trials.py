"""`thinkcap tune` with trial answers, and with no gold answers."""

import json
import shlex
from pathlib import Path

import pytest

from support.trials import TRIAL_TEXT, sure_after


@pytest.fixture
def server(_server, tmp_path, monkeypatch):
    """A model that thinks six sentences, and knows its answer after three."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinkcap.tuning.chart.draw", lambda *_: None)
    _server.calls, _server.writes = [], sure_after(_server, 3)
    _server.asking = ["--upstream", _server.url, "--max-tokens", 120, "--json"]
    _server.tune = ["tune", "quiz.csv", *_server.asking, "--budgets", 16, "--message", ""]
    _server.trials = ["--trial-every", 8, "--trial-text", TRIAL_TEXT]
    return _server


def trials_made(server):
    return sum(server.tokenizer.decode(body["prompt"]).endswith(TRIAL_TEXT) for _, body, _ in server.calls)


def test_trials_are_recorded_once_and_a_replay_is_what_run_gives(thinkcap, server):
    Path("quiz.csv").write_text("question,answer\nHow many?,42\n")
    summary = json.loads(thinkcap(*server.tune, *server.trials, "--thresholds", "0.99,0.7").out)
    assert (summary["recommended"], trials_made(server)) == ("trials 0.7", 6)

    calls = len(server.calls)
    wider = json.loads(thinkcap(*server.tune, *server.trials).out)
    # Some close on three trials that agree, which is a new point and so takes one more answer.
    assert (len(wider["scores"]), trials_made(server), len(server.calls)) == (16, 6, calls + 1)

    flags = shlex.split(summary["command"])[4:]
    ran = json.loads(thinkcap("run", "How many?", *server.asking, *flags).out)
    records = map(json.loads, Path("quiz-tune/results.jsonl").read_text().splitlines())
    [replayed] = [record for record in records if record.get("setting", {}).get("threshold") == 0.7]
    fields = "reasoning_tokens", "closed_by"
    assert [replayed["content"], *map(replayed.get, fields)] == [ran["content"], *map(ran["report"].get, fields)]
    assert 0 < replayed["trial_tokens"] <= ran["report"]["trial_tokens"]  # A live trial may be read further.


def test_prompts_alone_certify_a_threshold_once_there_are_enough(thinkcap, server):
    command = [*server.tune, *server.trials, "--thresholds", "0.7", "--tolerance", 50]
    Path("quiz.csv").write_text("prompt\nOne?\nTwo?\nTwo?\n")
    _, out, err = thinkcap(*command)
    summary = json.loads(out)
    assert (summary["recommended"], summary["more_prompts"], "no setting can be certified" in err) == (None, 2, True)

    Path("quiz.csv").write_text("prompt\nOne?\nTwo?\nThree?\nFour?\n")
    summary = json.loads(thinkcap(*command).out)
    same = {row["setting"]: row["same"] for row in summary["scores"]}
    assert (summary["recommended"], same["trials 0.7"], same["budget 16"]) == ("trials 0.7", 4, 0)


def test_results_of_version_1_gain_trials_and_lose_nothing(thinkcap, server):
    Path("quiz.csv").write_text("question,answer\nShort?,42\nLong?,42\nEndless?,7\n")
    Path("results.jsonl").write_text(stored := Path(__file__).with_name("tune_results_v1.jsonl").read_text())
    flags = ["--out", ".", "--max-tokens", 100, "--thresholds", 0.99]
    summary = json.loads(thinkcap(*server.tune, *server.trials, *flags).out)
    assert {row["setting"]: row["right"] for row in summary["scores"]}["trials 0.99"] == 2
    assert len(server.calls) == trials_made(server) > 0
    assert Path("results.jsonl").read_text().startswith(stored)


@pytest.mark.parametrize(
    ("rows", "arguments", "cause"),
    [
        ('{"prompt": "a"}', ["--thresholds", "99"], "--thresholds must be a number from 0 to 1"),
        ('{"prompt": "a"}', ["--thresholds", "", "--trial-every", 8], "do nothing without"),
        ('{"prompt": "a"}', ["--answer-column", "gold"], "line 1: there is no answer"),
        ('{"prompt": "a"}\n{"prompt": "b", "answer": 1}', [], "line 1: there is no answer"),
    ],
)
def test_bad_input_is_refused_before_any_generation(thinkcap, server, rows, arguments, cause):
    Path("quiz.csv").write_text(rows)
    assert (cause in thinkcap(*server.tune, *arguments).err, server.calls) == (True, [])
