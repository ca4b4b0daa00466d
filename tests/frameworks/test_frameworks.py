"""Real agent frameworks, each through a tool loop, whole and then streamed. `make test-clients` installs them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.gateway import gateway_before
from support.script import Script
from support.servers import engine_folder
from support.tool_loop import hermes

OPERATORS_BUDGET, CLIENTS_BUDGET = 9, 6
ANSWER = "It is warm."
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module")
def running():
    with gateway_before("llamacpp", config=Config(budget=OPERATORS_BUDGET)) as running:
        running.upstream.writes = lambda prompt, body: Script(
            running.upstream.tokenizer,
            ENDLESS,
            f"{ANSWER if 'warm in Oslo' in prompt else hermes('weather', city='Oslo')}<|im_end|>",
        )
        yield running


def run(program, folder, *arguments):
    """In an empty folder, with none of this environment's keys or addresses."""
    installed = engine_folder("clients")
    (folder / "node_modules").symlink_to(installed / "node_modules")
    script = shutil.copy(Path(__file__).with_name("programs") / program, folder)
    command = ["node" if program.endswith(".mjs") else installed / "venv" / "bin" / "python", script, *arguments]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **NO_TELEMETRY}
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("program", "api", "budget", "returns_thought"),
    [
        ("agents_sdk.py", "responses", CLIENTS_BUDGET, True),
        ("pydantic_agent.py", "chat", CLIENTS_BUDGET, True),
        ("pydantic_agent.py", "responses", CLIENTS_BUDGET, True),
        ("langchain_agent.py", "chat", CLIENTS_BUDGET, False),
        ("langchain_agent.py", "responses", CLIENTS_BUDGET, True),
        ("vercel.mjs", "chat", OPERATORS_BUDGET, False),  # It has no way to add a field.
        ("vercel.mjs", "responses", OPERATORS_BUDGET, True),
    ],
)
def test_a_tool_loop_keeps_the_budget(running, tmp_path, program, api, budget, returns_thought):
    running.upstream.calls = []
    assert run(program, tmp_path, f"{running.url}/v1", api, str(budget)) == [ANSWER] * 2
    prompts = [running.upstream.tokenizer.decode(body["prompt"]) for _, body, _ in running.upstream.calls]
    last_prompts = [prompt for prompt in prompts if "warm in Oslo" in prompt and prompt.endswith("</think>\n\n")]
    thought = " ".join(ENDLESS.split()[:budget])
    assert [prompt.count(f"{thought}\n</think>") for prompt in last_prompts] == [1 + returns_thought] * 2
