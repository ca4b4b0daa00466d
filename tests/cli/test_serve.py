"""`thinkcap serve` as a process."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from thinkcap.gateway.ops import supervisor

from support.cases import ENDLESS
from support.faults import Pause
from support.full import full_server
from support.gateway import QUESTION, Running, add_up, eventually, in_thread, listen, process, site, stand_in
from support.servers import fetch, free_port
from support.standin import StandIn
from support.toy import prompt_ids, toy_tokenizer


def health(url):
    try:
        return fetch(f"{url}/health")[0]
    except OSError:
        return None


def workers_of(serving):
    return [child for child in psutil.Process(serving.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def test_workers_wait_for_their_upstream_work_as_one_are_replaced_and_drain():
    upstream, port, said = StandIn("llamacpp", toy_tokenizer("pre_opened")), free_port(), []
    upstream.say(ENDLESS)

    def read_until(words):
        while not said or words not in said[-1].get("message", ""):
            said.append(json.loads(serving.stderr.readline()))
        said.append({})

    flags = ("--upstream", f"127.0.0.1:{port}/v1/", "--workers", "2", "--max-budget", "99", "--pass-through", "all")
    with process(*flags, THINKCAP_BUDGET="4", THINKCAP_API_KEY="key\r") as (serving, url):
        read_until("--max-budget does not reach")
        eventually(lambda: health(url) == 503, seconds=120)
        with in_thread(site(upstream.application(), socket.create_server(("127.0.0.1", port)))):
            read_until("listening on")
            read_until("listening on")
            for _ in range(6):
                assert Running(url, None).chat().thinkcap["reasoning_tokens"] == 4
            assert 'reasoning_tokens_sum{model="toy"} 24.0' in Running(url, None).send("/metrics", X_Api_Key="key").text

            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
                connection.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer sesame\r\r\n\r\n")
                assert b" 400 " in connection.recv(100)

            # Only a running worker accepts, so the stream goes to the first and the command to the second.
            upstream.interfere, (first, second) = (pause := Pause(2)), workers_of(serving)
            second.suspend()
            stream = Running(url, None).chat(stream=True, thinking_budget=50)
            command = json.dumps({"id": next(stream).id, "action": "reasoning_end"})
            first.suspend()
            second.resume()
            with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
                connection.request("GET", "/health")
                connection.getresponse().read()
                first.resume()
                connection.request("POST", "/v1/chat/completions/control", command, {"X-Api-Key": "key"})
                assert json.load(connection.getresponse()) == {"success": True}
            pause.end()
            assert list(stream)[-1].thinkcap["closed_by"] == "request"

            first.kill()
            read_until(f"worker {first.pid} ended with status -9")
            assert Running(url, None).chat().choices[0].message.content == "42"
            read_until("listening on")
            assert len(workers_of(serving)) == 2

            upstream.interfere = pause = Pause(2)
            stream = Running(url, None).chat(stream=True)
            serving.send_signal(signal.SIGTERM)
            eventually(lambda: health(url) is None)
            pause.end()
            assert add_up(list(stream))[1:] == ("42", "stop")
            assert serving.wait() == 0
        assert "sesame" not in str([*said, *map(json.loads, serving.stderr)])


def test_workers_share_the_slots_and_one_that_dies_gives_its_own_back():
    def state():
        [upstream] = json.loads(fetch(f"{url}/ready")[1])["upstreams"]
        return upstream["running"], upstream["waiting"]

    def ask(name, **fields):
        body = {"messages": QUESTION, "thinking_budget": 8} | fields
        return threads.submit(Running(url, None).send, "/v1/chat/completions", body, X_Session_Id=name)

    with full_server("vllm", 9) as server, ThreadPoolExecutor() as threads:
        server.prompts = [prompt_ids(server.tokenizer)]
        with process("--upstream", server.url, "--workers", "2", "--slots", "1") as (serving, url):
            for _ in range(2):
                while "listening on" not in serving.stderr.readline():
                    pass
            server.interfere, (first, second) = (pause := Pause(1)), workers_of(serving)
            second.suspend()  # Only a running worker accepts.
            ask("a")
            eventually(lambda: server.order == ["a"])
            first.suspend()
            second.resume()
            waiting = ask("b")
            eventually(lambda: state() == (1, 1))
            first.kill()
            eventually(lambda: server.order == ["a", "b"])
            last = ask("c")
            eventually(lambda: state() == (1, 1))
            pause.end()
            assert (waiting.result().status, last.result().status, server.order) == (200, 200, [*"abbcc"])


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_reloads_the_file_in_every_worker_and_drops_no_stream(tmp_path, workers):
    def read_until(words):
        while words not in (message := json.loads(serving.stderr.readline()).get("message", "")):
            pass
        return message

    def reload(text, words):
        path.write_text(text)
        for each in (*workers_of(serving), serving):  # As if it were sent to the group.
            each.send_signal(signal.SIGHUP)
        return read_until(words)

    def budgets(key):
        """One for each worker, since only a running worker accepts."""
        found, everyone = [], workers_of(serving)
        for worker in everyone or [None]:
            others = [each for each in everyone if each is not worker]
            [each.suspend() for each in others]
            reply = Running(url, None).send("/v1/chat/completions", {"messages": QUESTION}, X_Api_Key=key)
            found.append(json.loads(reply.text)["thinkcap"]["budget"] if reply.status == 200 else reply.status)
            [each.resume() for each in others]
        return found

    (path := tmp_path / "thinkcap.toml").write_text('budget = 9\n[keys.a]\nkey = "key"')
    with stand_in("llamacpp") as upstream:
        upstream.say(ENDLESS)
        with process("--upstream", upstream.url, "--config", path, "--workers", str(workers)) as (serving, url):
            [read_until("listening on") for _ in range(workers)]
            upstream.interfere = pause = Pause(2)
            stream = Running(url, None).chat(stream=True)
            reload('budget = 5\n[keys.b]\nkey = "new"\n[[upstreams]]\nurl = "127.0.0.1:1"', "takes a restart")
            pause.end()
            assert list(stream)[-1].thinkcap["reasoning_tokens"] == 9
            eventually(lambda: budgets("new") == [5] * workers)
            assert budgets("key") == [401] * workers

            assert "has no keys now" in reload("", "nothing was reloaded")
            assert "line 2: there is no option 'budgte'" in reload("\nbudgte = 3", "nothing was reloaded")
            if workers > 1:
                workers_of(serving)[0].kill()
                read_until("listening on")
            assert budgets("new") == [5] * workers


def test_a_terminal_that_closes_ends_the_gateway():
    port, (ours, theirs) = free_port(), os.openpty()
    command = [sys.executable, "-m", "thinkcap", "serve", "--port", str(port), "--upstream", f"127.0.0.1:{free_port()}"]
    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.PIPE, text=True) as serving:
        try:
            eventually(lambda: health(f"http://127.0.0.1:{port}") == 503, seconds=120)
            serving.send_signal(signal.SIGHUP)
            assert any("there is no --config file" in line for line in serving.stderr)
            os.close(ours), os.close(theirs)
            serving.send_signal(signal.SIGHUP)
            serving.wait(60)
        finally:
            serving.kill()


def test_check_reads_the_file_and_serves_nothing(thinkcap, tmp_path):
    (path := tmp_path / "thinkcap.toml").write_text("[aliases.quick]\nmodel = 'm'")
    assert thinkcap("serve", "--check", "--config", path) == (0, f"No fault was found in {path}.\n", "")
    assert "must look like" in thinkcap("serve", "--check", "--upstream", "ftp://127.0.0.1").err
    path.write_text("[aliases.quick]\nmodel = 5")
    status, _, err = thinkcap("serve", "--check", "--config", path)
    assert (status, "line 2" in err) == (1, True)


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ([], [("", "two words", None)]),
        (["--api-key", "a", "--api-key", "b"], [("key-1", "a", None), ("key-2", "b", None)]),
        (["--metrics-key", "b"], [("", "two words", None), ("metrics", "b", ())]),
    ],
)
def test_keys_from_flags_and_the_environment(thinkcap, monkeypatch, flags, keys):
    served = []
    monkeypatch.setattr(supervisor, "serve", lambda settings, *_: served.append(settings) or 0)
    monkeypatch.setenv("THINKCAP_API_KEY", "two words")
    thinkcap("serve", "--model", "m", *flags)
    assert [(key.name, key.secret, key.models) for key in served[0].keys] == keys


def test_workers_leave_when_their_supervisor_is_killed():
    with process("--upstream", f"127.0.0.1:{free_port()}", "--workers", "2") as (serving, url):
        eventually(lambda: health(url) == 503, seconds=120)
        workers = workers_of(serving)
        serving.kill()
        assert len(workers) == 2
        serving.stderr.read()  # It ends when the last process that shares it does.
        assert health(url) is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--upstream or --model"),
        (["--upstream", "ftp://127.0.0.1"], "must look like"),
        (["--model", "./missing"], "no file or folder"),
        (["--model", "m", "--workers", "2"], "need a server"),
        (["--model", "m", "--budget", "-2"], "--budget"),
        (["--model", "m", "--config", "missing.toml"], "missing.toml"),
        (["--model", "m", "--api-key", ""], "is empty"),
        (["--upstream", "127.0.0.1:1", "--upstream", "127.0.0.1:2", "--tokenizer", "t"], "give each its own"),
        (["--upstream", "127.0.0.1:1", "--pass-through", "some"], "all, none or a route"),
        (["--upstream", "127.0.0.1:1", "--upstream-key", "se\rsame"], "no header can carry"),
    ],
)
def test_bad_flags_get_one_line(thinkcap, flags, cause):
    status, _, err = thinkcap("serve", "--port", 0, *flags)
    assert (status != 0, err.count("\n")) == (True, 1)
    assert cause in err


@pytest.mark.parametrize(("flag", "variable"), [(16, 500), (500, 16), (-1, 16), (16, -1), (16, "")])
def test_neither_the_flag_nor_its_variable_raises_the_others_ceiling(thinkcap, monkeypatch, flag, variable):
    served = []
    monkeypatch.setattr(supervisor, "serve", lambda settings, *_: served.append(settings) or 0)
    monkeypatch.setenv("THINKCAP_MAX_BUDGET", str(variable))
    thinkcap("serve", "--model", "m", "--max-budget", flag)
    assert served[0].config.rules("m").max_budget == 16


def test_a_blank_key_in_the_environment_does_not_open_the_gateway(thinkcap, monkeypatch):
    monkeypatch.setenv("THINKCAP_API_KEY", " ")
    assert "is empty" in thinkcap("serve", "--check", "--model", "m").err


def test_flags_reach_the_settings(thinkcap, monkeypatch):
    served = []
    monkeypatch.setattr(supervisor, "serve", lambda settings, *_: served.append(settings) or 0)
    thinkcap("serve", "--upstream", "127.0.0.1:1", "--context", 200, "--reasoning-field", "reasoning")
    assert (served[0].sources[0].keywords["context"], served[0].reasoning_field) == (200, "reasoning")


def test_a_port_in_use(thinkcap):
    listener, url = listen()
    with listener:
        assert "cannot listen on" in thinkcap("serve", "--model", "m", "--port", url.rpartition(":")[2]).err
