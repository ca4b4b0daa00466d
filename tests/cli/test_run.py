import io
import itertools
import json
import re
import signal
import sys

import pytest

from thinkcap.core import Transcript

from support.thinker import thinker_folder
from support.toy import toy_folder

SHORT = ["--budget", 6, "--max-tokens", 20, "--temperature", 0]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_json_pipe_and_terminal_agree(thinkcap, monkeypatch):
    ask = ["run", "Why is the café shut?", "--model", thinker_folder(), *SHORT]
    response = json.loads(thinkcap(*ask, "--json").out)
    assert list(response) == ["reasoning", "content", "finish_reason", "report"]
    assert (response["report"]["reasoning_tokens"], response["report"]["closed_by"]) == (6, "budget")
    assert response["content"].strip()

    pipe_in(monkeypatch, "Why is the café shut?\r\n".encode("utf-8-sig"))
    assert thinkcap("run", *ask[2:])[:2] == (0, response["content"] + "\n")

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    screen = thinkcap(*ask).out
    assert f"\x1b[2m{response['reasoning']}" in re.sub(r"\x1b\[0m\x1b\[2m", "", screen)
    assert "thought 3/6" in screen
    assert "thought 6/6 tokens, closed by budget" in screen.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--budget", "-2"], "budget must be a whole number"),
        (["--budget", "True"], "'--budget'"),
        (["--budget", "1.5"], "'--budget'"),
        (["--budgte", "5"], "--budget"),
        (["--max-tokens", "0"], "--max-tokens must be"),
        (["--max-tokens", "4"], "raise max_tokens"),
        (["--temperature", "nan"], "--temperature"),
        (["--model", "./no/such/folder"], "no file or folder './no/such/folder'"),
        (["--model", toy_folder("plain")], "no reasoning markers"),
        ([], "cannot load the weights"),
    ],
)
def test_bad_input_gets_one_line(thinkcap, arguments, cause):
    status, out, err = thinkcap("run", "Hi", "--model", toy_folder("tags"), *arguments)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


@pytest.mark.parametrize(("prompt", "cause"), [(b"why " * 9000, "context holds 8192"), (b" \n", "is empty")])
def test_bad_prompt(thinkcap, monkeypatch, prompt, cause):
    pipe_in(monkeypatch, prompt)
    status, _, err = thinkcap("run", "--model", thinker_folder())
    assert status != 0
    assert cause in err


def test_missing_extra_names_the_install_command(thinkcap, monkeypatch):
    from thinkcap.engines._shared import extras

    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    status, _, err = thinkcap("run", "Hi", "--model", toy_folder("tags"))
    assert status == 1
    assert "pip install '.[transformers]'" in err


def interrupt_after(monkeypatch, *token_counts):
    append, counter = Transcript.append, itertools.count(1)

    def interrupted(*arguments):
        if next(counter) in token_counts:
            signal.raise_signal(signal.SIGINT)
        return append(*arguments)

    monkeypatch.setattr(Transcript, "append", interrupted)


def test_the_first_ctrl_c_closes_the_thought_and_the_second_quits(thinkcap, monkeypatch):
    ask = ["run", "Why is the sky blue?", "--model", thinker_folder(), *SHORT, "--json"]
    interrupt_after(monkeypatch, 2)
    response = json.loads(thinkcap(*ask).out)
    assert (response["report"]["reasoning_tokens"], response["report"]["closed_by"]) == (2, "request")
    assert response["content"].strip()
    interrupt_after(monkeypatch, 2, 3)
    assert thinkcap(*ask).status == 130


def test_think_seconds(thinkcap):
    ask = ["run", "Why is the sky blue?", "--model", thinker_folder(), *SHORT, "--json", "--think-seconds"]
    assert json.loads(thinkcap(*ask, 0).out)["report"]["closed_by"] == "deadline"
    assert json.loads(thinkcap(*ask, 3600).out)["report"]["closed_by"] == "budget"
