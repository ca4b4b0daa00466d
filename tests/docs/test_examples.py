"""Each page's examples, run in order in an empty folder, before stand-ins at the addresses that the docs use."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import metadata
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from thinkcap.cli import main

from support.docs import PAGES, blocks
from support.gateway import config_of, eventually, gateway, stand_in
from support.hosts import DeepSeek, Groq, OpenRouter, hosted
from support.script import run_on
from support.servers import free_port, is_healthy

SERVER, GATEWAY = "http://127.0.0.1:8080", "http://127.0.0.1:8484"
HOSTS = {
    "https://api.deepseek.com": (DeepSeek, DeepSeek.model),
    "https://openrouter.ai": (OpenRouter, "qwen/qwen3-32b"),
    "https://api.groq.com": (Groq, Groq.model),
}
PARSERS = {
    "bash": lambda text: subprocess.run(["bash", "-n"], input=text, text=True, check=True),
    "jsonl": lambda text: [*map(json.loads, text.splitlines())],
    "python": ast.parse,
    "text": str,
    "toml": msgspec.toml.decode,
    "yaml": msgspec.yaml.decode,
}


class Reader:
    """Does as a page says. Commands run in this process where they can, which saves each one's imports."""

    def __init__(self, stack, page):
        self.stack, self.variables = stack, {}
        server = stack.enter_context(stand_in("llamacpp"))
        server.card = {"id": "Qwen/Qwen3-8B"}
        server.say(run_on(300) + "\n</think>\n\n42<|im_end|>")
        self.addresses = {SERVER: server.url}
        for address, (kind, model) in HOSTS.items():
            host = kind(token_seconds=0)
            host.model = model
            self.addresses[address] = stack.enter_context(hosted(host)).removesuffix(host.root)
        if any("thinkcap serve" in block.text for block in blocks(page)):
            os.environ["THINKCAP_PORT"] = str(port := free_port())
            self.addresses[GATEWAY] = f"http://127.0.0.1:{port}"
        else:
            self.addresses[GATEWAY] = stack.enter_context(gateway(upstream=server.url)).url

    def follow(self, block):
        text = re.sub(r"https?://[\w.:-]+", lambda found: self.addresses[found[0]], block.text)
        if block.file:
            Path(block.file).write_text(text)
        elif block.language == "python":
            exec(text, self.variables)
        elif block.language == "toml":
            config_of(text)
        elif block.language == "bash":
            for line in text.replace("\\\n", "").splitlines():
                self.run(line)
        else:
            assert block.language == "text", "it should be saved as a file, or say what it needs"

    def run(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "pip":
            extras = re.findall(r"\[(.*?)\]", line)
            assert set(extras) <= set(metadata("thinkcap").get_all("Provides-Extra"))
        elif program == "export":
            os.environ.update(each.split("=", 1) for each in shell(f"{line}\nenv -0").split("\0") if each)
        elif program == "curl":
            assert "error" not in json.loads(shell(line))
            assert is_healthy(f"{self.addresses[GATEWAY]}/health")  # By its reply, the request has been logged.
        elif arguments[0] == "serve" and "--check" not in arguments:
            self.serve(line.removesuffix("&"))
        else:
            assert program == "thinkcap"
            assert main(arguments) == 0

    def serve(self, line):
        process = self.stack.enter_context(
            subprocess.Popen(["bash", "-c", f"exec {shlex.quote(sys.executable)} -m {line}"])
        )
        self.stack.callback(process.terminate)
        eventually(lambda: process.poll() is not None or is_healthy(f"{self.addresses[GATEWAY]}/health"), 120)
        assert process.poll() is None


def shell(script):
    return subprocess.run(["bash", "-ec", script], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("page", PAGES)
def test_every_example_parses_and_names_only_what_exists(page):
    for block in blocks(page):
        PARSERS[block.language](block.text)
        for module, name in re.findall(r"^from (thinkcap\S*) import (\w+)", block.text, re.MULTILINE):
            assert name in Path(find_spec(module).origin).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if any(not block.needs for block in blocks(page))])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {name: value for name, value in os.environ.items() if not name.startswith("THINKCAP_")}
    with mock.patch.dict(os.environ, own | {"SERVER_KEY": "key", "no_proxy": "*"}, clear=True), ExitStack() as stack:
        reader = Reader(stack, page)
        for block in blocks(page):
            if not block.needs:
                print(f"{page}:{block.line}")  # pytest shows it if the block fails.
                reader.follow(block)
