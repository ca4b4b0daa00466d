"""No command lets another party's control codes reach the terminal."""

import io
import json
import logging
import re
import sys

import pytest

from support.cases import CLOSE, ENDLESS
from support.gateway import stand_in
from support.standin import refusal

CODES = "\x1b]0;title\x07\x9b2J\x7f"
ESCAPED = r"\x1b]0;title\x07\x9b2J\x7f"


@pytest.fixture
def server():
    with stand_in("llamacpp") as server:
        yield server


def has_codes(text):
    return bool(re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", text))


@pytest.mark.parametrize("command", [["run", "Hi", "--upstream"], ["check"], ["inspect"]])
def test_a_servers_error(thinkcap, server, command):
    server.intercept = lambda path, body: refusal(CODES, 500)
    err = thinkcap(*command, server.url).err
    assert (ESCAPED in err, has_codes(err)) == (True, False)


def test_an_error_in_a_conversation(thinkcap, server, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("First?\nSecond?\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    server.say(ENDLESS)
    server.intercept = lambda path, body: refusal(CODES, 500) if "Second?" in str(body) else None
    status, _, err = thinkcap("run", "--upstream", server.url, "--budget", 3)
    assert (status, ESCAPED in err, has_codes(err)) == (0, True, False)


def test_a_warning(thinkcap, capsys):
    thinkcap("--version")
    logging.Logger("with no handler").warning("a trial failed: %s", CODES)
    assert capsys.readouterr().err == f"thinkcap: a trial failed: {ESCAPED}\n"


@pytest.mark.parametrize("command", [["run", "Hi", "--model"], ["inspect"]])
def test_a_path(thinkcap, tmp_path, monkeypatch, command):
    (folder := tmp_path / CODES).mkdir()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")  # So that the "loading" line has no colour.
    err = thinkcap(*command, folder).err
    assert (ESCAPED in err, has_codes(err)) == (True, False)


def test_json_escapes_every_code_and_keeps_the_text(thinkcap, server):
    server.say(f" so{CLOSE}é{CODES}<|im_end|>")
    server.card = {"id": CODES}
    out = thinkcap("run", "Hi", "--upstream", server.url, "--json").out
    assert (json.loads(out)["content"], "é" in out, has_codes(out)) == (f"é{CODES}", True, False)
    out = thinkcap("inspect", server.url, "--json").out
    assert (json.loads(out)["model"], has_codes(out)) == (CODES, False)
    assert not has_codes(thinkcap("inspect", server.url).out)
