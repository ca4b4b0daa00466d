"""Asking a server imports little, and prints nothing but the answer."""

import json
import subprocess
import sys

import pytest

from thinkcap.formats import imports

from support.gateway import in_thread, listen, site
from support.script import run_on
from support.standin import StandIn
from support.toy import toy_tokenizer

HEAVY = {"torch", "matplotlib", "math_verify", "sympy", "chardet", "gguf", "prometheus_client", "jsonschema_rs"}
RUN = """
import json, sys
from thinkcap.cli import main
main(["run", "Why?", "--upstream", sys.argv[1], "--budget", "8"])
print(json.dumps([name for name, module in sys.modules.items() if module]))
"""
CLIENT = """
import sys
sys.modules["torch"] = None
from thinkcap import Client
with Client(sys.argv[1]) as client:
    assert client.chat("Why?", budget=8).content == "42"
"""


@pytest.fixture
def python(request, monkeypatch):
    """Runs a program before this kind of server."""
    for name in ("TRANSFORMERS_VERBOSITY", "TRANSFORMERS_NO_ADVISORY_WARNINGS"):
        monkeypatch.delenv(name, raising=False)
    upstream, (listener, url) = StandIn(request.param, toy_tokenizer("pre_opened")), listen()
    upstream.say(run_on(40))
    with in_thread(site(upstream.application(), listener)):
        yield lambda code: subprocess.run([sys.executable, "-c", code, url], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("python", "needless"), [("llamacpp", {"transformers", "tokenizers"}), ("vllm", set())], indirect=["python"]
)
def test_run_imports_nothing_heavy(python, needless):
    done = python(RUN)

    assert done.stderr == ""
    answer, modules = done.stdout.splitlines()
    assert (answer, (HEAVY | needless) & {*json.loads(modules)}) == ("42", set())


@pytest.mark.parametrize("python", ["vllm"], indirect=True)
def test_a_client_without_torch_prints_nothing(python):
    done = python(CLIENT)

    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_templates_are_rendered_by_transformers_own_file():
    from transformers.utils import chat_template_utils

    assert imports.chat_template_utils().__file__ == chat_template_utils.__file__
