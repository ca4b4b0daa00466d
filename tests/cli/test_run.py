import io
import itertools
import json
import re
import signal
import sys

import pytest

from thinkcap.client.sync_client import Client, Stream

from support.cases import ENDLESS
from support.gateway import QUESTION, gateway_before, stand_in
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
        (["--image", "cat.png"], "needs --upstream"),
        (["--image", "no/cat.png", "--upstream", "127.0.0.1:1"], "'no/cat.png': No such file"),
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


def interrupt_after(monkeypatch, *delta_counts):
    read, counter = Stream.__next__, itertools.count(1)

    def interrupted(stream):
        delta = read(stream)
        if next(counter) in delta_counts:
            signal.raise_signal(signal.SIGINT)
        return delta

    monkeypatch.setattr(Stream, "__next__", interrupted)


def test_the_first_ctrl_c_closes_the_thought_and_the_second_quits(thinkcap, monkeypatch):
    ask = ["run", "Why is the sky blue?", "--model", thinker_folder(), *SHORT]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    interrupt_after(monkeypatch, 2)
    assert "closed by request" in thinkcap(*ask).out
    interrupt_after(monkeypatch, 2, 3)
    assert thinkcap(*ask).status == 130


@pytest.mark.parametrize("budget", [0, 5])
def test_run_and_serve_send_the_same_prompts(thinkcap, budget):
    with gateway_before("vllm") as running:
        server = running.upstream
        server.say(ENDLESS if budget else "42<|im_end|>")
        running.chat(thinking_budget=budget, max_tokens=4096)
        served, server.calls = [body for _, body, _ in server.calls], []
        assert thinkcap("run", QUESTION[0]["content"], "--upstream", server.url, "--budget", budget)[:2] == (0, "42\n")
    assert [body for _, body, _ in server.calls] == served


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize(("answer", "warnings"), [("42<|im_end|>", 0), (ENDLESS, 1)], ids=["whole", "cut short"])
def test_a_pipe_is_told_when_the_answer_ran_out_of_tokens(thinkcap, flags, answer, warnings):
    with stand_in("llamacpp") as server:
        server.say(ENDLESS, answer)
        status, out, err = thinkcap("run", "Hi", "--upstream", server.url, *SHORT, *flags)
    assert (status, err.count("ran out of tokens"), "ran out" in out) == (0, warnings, False)


def test_with_no_prompt_a_terminal_holds_a_conversation(thinkcap, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("First?\n\n" + "so " * 5000 + "\nSecond?\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with stand_in("llamacpp") as server:
        server.say(ENDLESS)
        status, out, err = thinkcap("run", "--upstream", server.url, "--budget", 3)
    assert (status, out.count("42"), err.count("loading"), err.count("prompt is too long")) == (0, 2, 1, 1)
    assert re.search(r"First\?.*42.*Second\?", server.tokenizer.decode(server.calls[-1][1]["prompt"]), re.DOTALL)


def test_think_seconds(thinkcap):
    ask = ["run", "Why is the sky blue?", "--model", thinker_folder(), *SHORT, "--json", "--think-seconds"]
    assert json.loads(thinkcap(*ask, 0).out)["report"]["closed_by"] == "deadline"
    assert json.loads(thinkcap(*ask, 3600).out)["report"]["closed_by"] == "budget"


@pytest.mark.parametrize("variable", ["{}", " {} http://127.0.0.1:1"], ids=["one", "the first of several"])
def test_the_environment_names_the_server(thinkcap, monkeypatch, variable):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with stand_in("llamacpp") as server:
        server.say(ENDLESS)
        monkeypatch.setenv("THINKCAP_UPSTREAM", variable.format(server.url))
        assert thinkcap("run", "Hi", "--budget", 3)[:2] == (0, "42\n")
    assert "no reasoning markers" in thinkcap("run", "Hi", "--model", toy_folder("plain")).err
    assert "no file or folder" in thinkcap("run", "Hi", "--upstream", "", "--model", "./no/such/folder").err


def test_images_stay_with_the_first_question_of_a_conversation(thinkcap, monkeypatch, tmp_path):
    sent, stream = [], Client.stream
    monkeypatch.setattr(Client, "stream", lambda self, given, **more: sent.append(given) or stream(self, "Hi", **more))
    monkeypatch.setattr(sys, "stdin", io.StringIO("First?\nSecond?\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    (tmp_path / "a").write_bytes(b"GIF89a")
    with stand_in("llamacpp") as server:
        server.say(ENDLESS)
        thinkcap("run", "--upstream", server.url, "--budget", 3, "--image", tmp_path / "a", "--image", "data:,b")
    images = [{"type": "image_url", "image_url": {"url": url}} for url in ("data:image/gif;base64,R0lGODlh", "data:,b")]
    assert [each["content"] for each in sent[1]] == [[*images, {"type": "text", "text": "First?"}], "42", "Second?"]
