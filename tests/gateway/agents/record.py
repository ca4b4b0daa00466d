"""Has a real coding agent make a tool call through the gateway, and keeps its requests without their text.

    PYTHONPATH=tests unshare --net --map-root-user python tests/gateway/agents/record.py codex PATH/TO/codex

The agent gets an empty home folder and a network of loopback only. The model is a script that thinks without end.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from unittest.mock import patch

from thinkcap.gateway.limits.body import Bodies
from thinkcap.gateway.limits.json_size import decode
from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.gateway import gateway_before
from support.script import Script
from support.tool_loop import hermes

BUDGET, ANSWER, SUM = 20, "The sum is done.", "424242"
COMMAND = "expr 424200 + 42"
CALLS = {"codex": hermes("exec_command", cmd=COMMAND), "claude": hermes("Bash", command=COMMAND)}
CODEX_CONFIG = """
model = "toy"
model_provider = "thinkcap"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
model_providers.thinkcap = {{ name = "thinkcap", base_url = "{url}/v1", wire_api = "responses" }}
"""
_WORDS = {"text", "content", "output", "instructions", "system", "description", "title", "thinking", "default"}
_LABELS = {"metadata", "client_metadata"}


def prepare(agent, url, home):
    """The agent's arguments and environment."""
    if agent == "codex":
        (home / ".codex").mkdir()
        (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=url))
        return ["exec", "--skip-git-repo-check", "Add."], {}
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none", "ANTHROPIC_MODEL": "toy"}
    environment |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    return ["--print", "Add.", "--allowed-tools", "Bash(expr:*)"], environment | {"CLAUDE_CODE_ATTRIBUTION_HEADER": "0"}


def without_text(value, numbers, name=None):
    """Each text becomes a numbered stand-in, so that a test can look for it in the prompt."""
    if isinstance(value, list):
        return [without_text(each, numbers, name) for each in value]
    if isinstance(value, dict):
        return {key: "-" if name in _LABELS else without_text(each, numbers, key) for key, each in value.items()}
    if isinstance(value, str) and name in _WORDS:
        return "-" if name in ("description", "title", "default") else f"Text{next(numbers)}."
    return value


def main(agent, program):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this in a network namespace of its own; see --help.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    requests, read = [], Bodies.read

    async def record(bodies, http):
        if data := await read(bodies, http):
            requests.append({"path": http.path_qs, "body": decode(data)})
        return data

    config = Config(max_budget=BUDGET)
    with (
        gateway_before("vllm", config=config, prepare=lambda up: setattr(up, "context_tokens", 1 << 20)) as running,
        patch.object(Bodies, "read", record),
        tempfile.TemporaryDirectory() as home,
    ):
        running.upstream.writes = lambda prompt, body: Script(
            running.upstream.tokenizer, ENDLESS, f"{ANSWER if SUM in prompt else CALLS[agent]}<|im_end|>"
        )
        arguments, environment = prepare(agent, running.url, Path(home))
        environment |= {"PATH": os.environ["PATH"], "HOME": home}
        options = {"env": environment, "cwd": home, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        version = subprocess.run([program, "--version"], text=True, check=True, **options).stdout.strip()
        said = subprocess.run([program, *arguments], text=True, timeout=120, **options).stdout
    if ANSWER not in said:
        sys.exit(f"{agent} did not finish its turn: {said}")
    kept = {"version": version, "requests": [without_text(each, count()) for each in requests]}
    Path(__file__).with_name(f"{agent}.json").write_text(json.dumps(kept, separators=(",", ":")) + "\n")
    print(f"{version} finished its turn in {len(requests)} requests.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agent", choices=CALLS)
    parser.add_argument("program", type=Path)
    options = parser.parse_args()
    main(options.agent, options.program.absolute())
