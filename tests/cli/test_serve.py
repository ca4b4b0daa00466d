"""`thinkcap serve` as a process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from threading import Event

import pytest

from support.cases import ENDLESS
from support.gateway import Running, add_up, eventually, in_thread, listen, site
from support.servers import fetch, free_port
from support.standin import StandIn
from support.toy import toy_tokenizer


@contextmanager
def process(*flags, **environment):
    port = free_port()
    command = [sys.executable, "-m", "thinkcap", "serve", "--port", str(port), *flags]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True) as serving:
        try:
            yield serving, f"http://127.0.0.1:{port}"
        finally:
            serving.terminate()


def health(url):
    try:
        return fetch(f"{url}/health")[0]
    except OSError:
        return None


def test_waits_for_its_upstream_shares_metrics_among_workers_and_drains():
    upstream, port, may_go_on = StandIn("llamacpp", toy_tokenizer("pre_opened")), free_port(), Event()
    upstream.say(ENDLESS)

    async def hold(request, sent):
        if sent == 2:
            await asyncio.to_thread(may_go_on.wait)

    with process("--upstream", f"127.0.0.1:{port}/v1/", "--workers", "2", THINKCAP_BUDGET="4") as (serving, url):
        eventually(lambda: health(url) == 503, seconds=120)
        with in_thread(site(upstream.application(), socket.create_server(("127.0.0.1", port)))):
            ready = (line for line in serving.stderr if "listening on" in line)
            assert next(ready) and next(ready)
            for _ in range(6):
                assert Running(url, None).chat().thinkcap["reasoning_tokens"] == 4
            assert 'thinkcap_reasoning_tokens_sum{model="toy"} 24.0' in fetch(f"{url}/metrics")[1]

            upstream.interfere = hold
            stream = Running(url, None).chat(stream=True)
            serving.send_signal(signal.SIGTERM)
            eventually(lambda: health(url) is None)
            may_go_on.set()
            assert add_up(list(stream))[1:] == ("42", "stop")
            assert serving.wait() == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--upstream or --model"),
        (["--upstream", "ftp://127.0.0.1"], "must look like"),
        (["--model", "./missing"], "no file or folder"),
        (["--model", "m", "--workers", "2"], "need --upstream"),
        (["--model", "m", "--budget", "-2"], "--budget"),
        (["--model", "m", "--config", "missing.toml"], "missing.toml"),
        (["--model", "m", "--api-key", ""], "is empty"),
    ],
)
def test_bad_flags_get_one_line(thinkcap, flags, cause):
    status, _, err = thinkcap("serve", "--port", 0, *flags)
    assert (status != 0, err.count("\n")) == (True, 1)
    assert cause in err


def test_a_port_in_use(thinkcap):
    listener, url = listen()
    with listener:
        assert "cannot listen on" in thinkcap("serve", "--model", "m", "--port", url.rpartition(":")[2]).err
