"""The gateway and its stand-in upstreams, on loopback, in a thread of this process."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from types import SimpleNamespace

import openai
from aiohttp import web

from thinkcap.gateway.app import Gateway
from thinkcap.gateway.ops.worker import Ports, serving
from thinkcap.gateway.policy.config import Config, Source
from thinkcap.gateway.policy.keys import Key
from thinkcap.gateway.policy.settings import Settings

from .servers import free_port
from .standin import MODEL, StandIn
from .toy import toy_tokenizer

_CLIENT_FLAGS = {"upstream_key": "api_key", "stall_seconds": "timeout", "mode": "mode", "tokenizer": "tokenizer"}
_CLIENT_FLAGS |= {"slots": "slots", "context": "context"}
QUESTION = [{"role": "user", "content": "How many legs?"}]


@cache
def loop():
    running = asyncio.new_event_loop()
    Thread(target=running.run_forever, daemon=True).start()
    return running


@contextmanager
def in_thread(manager):
    value = asyncio.run_coroutine_threadsafe(manager.__aenter__(), loop()).result()
    try:
        yield value
    finally:
        asyncio.run_coroutine_threadsafe(manager.__aexit__(None, None, None), loop()).result()


def config_of(text):
    with TemporaryDirectory() as folder:
        (path := Path(folder, "thinkcap.toml")).write_text(text)
        return Config(path)


def listen():
    listener = socket.create_server(("127.0.0.1", 0))
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


@asynccontextmanager
async def site(app, listener):
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    yield
    await runner.cleanup()


@dataclass
class Running:
    url: str
    gateway: Gateway
    upstream: StandIn | None = None
    model: str = MODEL

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    @property
    def endpoint(self):
        return self.gateway.pool.all[0]

    def open(self, path, body=None, method=None, **headers):
        """The reply, still to be read. The path goes as it is; `body` is bytes or JSON, and X_Y is the header X-Y."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"Connection": "close"}
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
        return connection.getresponse()

    def send(self, *arguments, **keywords):
        with self.open(*arguments, **keywords) as reply:
            return SimpleNamespace(status=reply.status, headers=reply.headers, text=reply.read().decode())

    def chat(self, messages=QUESTION, stream=False, **fields):
        """The fields go into the body as they are, whether OpenAI knows them or not."""
        return self.client.chat.completions.create(
            model=self.model, messages=messages, stream=stream, extra_body=fields
        )


@contextmanager
def gateway(config=None, model_name=MODEL, upstream=None, model=None, own=None, peers=(), **flags):
    """The flags are `thinkcap serve`'s. `upstream` is a URL, or a list of them. `own` and `peers` make a worker."""
    listener, url = listen()
    client = {keyword: flags.pop(flag) for flag, keyword in _CLIENT_FLAGS.items() if flag in flags}
    config, locations = config or Config(), upstream if isinstance(upstream, list) else [upstream or model]
    sources = [Source(str(each), client) for each in locations if each] + config.sources
    keys = [Key(secret=flags.pop("api_key"))] if "api_key" in flags else []
    settings = Settings(config, sources, keys, **{"drain_seconds": 1, **flags})
    with in_thread(serving(settings, Ports(listener, own, peers))) as started:
        asyncio.run_coroutine_threadsafe(started.pool.until_all_were_tried(20), loop()).result()
        running = Running(url, started, model=model_name)
        with running.client:
            yield running


@contextmanager
def stand_in(kind, layout="pre_opened", tokenizer=None, prepare=None):
    upstream = StandIn(kind, tokenizer or toy_tokenizer(layout))
    listener, upstream.url = listen()
    if prepare:
        prepare(upstream)
    with in_thread(site(upstream.application(), listener)):
        yield upstream


@contextmanager
def gateway_before(kind, layout="pre_opened", tokenizer=None, prepare=None, **settings):
    """A gateway in front of a stand-in server. `prepare` sets the stand-in up before the gateway first sees it."""
    with stand_in(kind, layout, tokenizer, prepare) as upstream:
        if kind in ("tensorrt_llm", "text"):
            settings.setdefault("tokenizer", upstream.tokenizer.name_or_path)
        with gateway(upstream=upstream.url, **settings) as running:
            running.upstream = upstream
            yield running


@contextmanager
def process(*flags, **environment):
    """`thinkcap serve` as a process, with its log on a pipe."""
    port = free_port()
    command = [sys.executable, "-m", "thinkcap", "serve", "--port", str(port), *flags]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True) as serving:
        try:
            yield serving, f"http://127.0.0.1:{port}"
        finally:
            serving.terminate()


def add_up(chunks, choice=0):
    """A streamed chat's reasoning, content and finish reason."""
    mine = [each for chunk in chunks for each in chunk.choices if each.index == choice]
    reasoning = "".join(getattr(each.delta, "reasoning_content", "") for each in mine)
    return reasoning, "".join(each.delta.content or "" for each in mine), mine[-1].finish_reason


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
