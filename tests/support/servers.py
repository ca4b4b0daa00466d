"""Real servers on loopback, for the live tests. Each runs in its engine's own environment."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from .thinker import thinker_folder

MODEL_NAME = "smollm2"
FLOAT32_THINKER = "thinker-f32.gguf"  # Tests that compare two runs need it; see `thinker.py`.
REVERSED_THINKER = "thinker-reversed.gguf"  # It writes the same words with other ids.
LLAMA_SERVERS = {"compiled": "build/bin/llama-server", "conda-forge": "conda/bin/llama-server"}
CONTEXT_TOKENS = 1024
START_SECONDS, STOP_SECONDS, REPLY_SECONDS = 600, 10, 600
# As in Ollama's own templates, a last message from the assistant is left open.
MODELFILE = '''
TEMPLATE """{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>
{{ .Thinking }}
</think>

{{ end }}{{ .Content }}{{ if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
<think>
{{ if and $.IsThinkSet (not $.Think) }}
</think>

{{ end }}{{ end }}{{ end }}{{ end }}"""
PARAMETER stop <|im_start|>
PARAMETER repeat_penalty 1
'''

_FLOAT32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
_SETUP = Path(__file__).resolve().parents[1] / "engines" / "setup"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_PROCESSES = {}  # By URL.


class ServerError(RuntimeError):
    """The server did not come up. The message ends with its log."""


def engine_folder(engine):
    """Where `tests/engines/setup/<engine>.sh` builds."""
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    return Path(os.environ.get("THINKCAP_TEST_CACHE", caches / "thinkcap-tests"), engine)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch(url, body=None):
    """GET, or POST `body` as JSON. Returns the status and the text, for errors too."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=REPLY_SECONDS) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as reply:
        return reply.code, reply.read().decode()


@contextmanager
def serve(command, port, env=None, health="/health"):
    """Run `command` until the block ends, and yield its URL once `health` answers."""
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile(prefix="thinkcap-server-", suffix=".log") as log:
        process = _PROCESSES[url] = subprocess.Popen(
            [*map(str, command)],
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(url + health):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ServerError(f"the server did not start:\n{_tail(log)}")
                time.sleep(0.5)
            yield url
        finally:
            print(_tail(log))  # pytest shows it if a test has failed.
            _stop(process)


def kill(url):
    """End a server that `serve` started as a crash would, with no time to finish its replies."""
    _PROCESSES[url].kill()
    _PROCESSES[url].wait()


def llama_server(*flags, model=FLOAT32_THINKER, build="compiled", port=None):
    """`model` is a path, or a file that the setup script builds. A flag given again overrides the one here."""
    folder, port, threads = engine_folder("llama_cpp"), port or free_port(), os.environ.get("OMP_NUM_THREADS", "1")
    options = (
        f"--alias {MODEL_NAME} --host 127.0.0.1 --port {port} --threads {threads} --parallel 2 "
        f"--ctx-size {2 * CONTEXT_TOKENS} --metrics --offline --no-warmup --fit off"
    ).split()
    if model == FLOAT32_THINKER:
        options += _FLOAT32
    return serve([folder / LLAMA_SERVERS[build], "--model", folder / model, *options, *flags], port)


@contextmanager
def llama_router(*flags, build="compiled", **models):
    """It loads each of these files, under its keyword, when a request first names it."""
    folder, port = engine_folder("llama_cpp"), free_port()
    with tempfile.TemporaryDirectory(prefix="thinkcap-router-") as home:
        for name, file in models.items():
            Path(home, f"{name}.gguf").symlink_to(folder / file)
        options = (
            f"--host 127.0.0.1 --port {port} --threads 1 --ctx-size {CONTEXT_TOKENS} --offline --no-warmup --fit off"
        )
        command = [folder / LLAMA_SERVERS[build], "--models-dir", home, *options.split(), *_FLOAT32, *flags]
        with serve(command, port, {"LLAMA_CACHE": home + "/cache", "HF_HUB_CACHE": home + "/cache"}) as url:
            yield url


@contextmanager
def mlx_server(model):
    """It lists every model in the Hub's cache, so it is given an empty one."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="thinkcap-mlx-") as cache:
        command = _in_environment("mlx", "mlx_lm", "server", "--model", model, "--host", "127.0.0.1", "--port", port)
        with serve(command, port, {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "1"}) as url:
            yield url


@contextmanager
def ollama_server(modelfile, model=FLOAT32_THINKER):
    """It serves one of llama.cpp's models under the rest of this `modelfile`, and keeps nothing afterwards."""
    ollama, port = engine_folder("ollama") / "conda" / "bin" / "ollama", free_port()
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory(prefix="thinkcap-ollama-") as home:
        env = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        env["OLLAMA_CONTEXT_LENGTH"] = str(CONTEXT_TOKENS)
        path = Path(home, "Modelfile")
        path.write_text(f"FROM {engine_folder('llama_cpp') / model}\nPARAMETER num_thread {threads}\n{modelfile}")
        with serve([ollama, "serve"], port, env, health="/api/version") as url:
            subprocess.run([ollama, "create", MODEL_NAME, "--file", path], env=os.environ | env, check=True)
            yield url


def vllm_server(*flags, env=None, model=None, engine="vllm"):
    """Sampling with `top_k` or `top_p` ends this server: Triton's interpreter cannot run that kernel."""
    port = free_port()
    command = (
        f"vllm.entrypoints.cli.main serve --served-model-name {MODEL_NAME} --host 127.0.0.1 --port {port} "
        f"--dtype float32 --enforce-eager --max-model-len {CONTEXT_TOKENS} --max-num-seqs 4"
    ).split()
    command.insert(2, model or thinker_folder())
    return serve(_in_environment(engine, *command, *flags), port, env)


def sglang_server(*flags, env=None, model=None):
    if [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
        raise ServerError("SGLang listens on every interface, so start its tests with tests/engines/run.sh sglang")
    port = free_port()
    command = (
        f"sglang.launch_server --served-model-name {MODEL_NAME} --host 127.0.0.1 --port {port} "
        f"--nccl-port {free_port()} --device cpu --attention-backend torch_native --dtype float32 "
        f"--context-length {CONTEXT_TOKENS} --max-total-tokens 4096 --max-running-requests 4"
    ).split()
    return serve(_in_environment("sglang", *command, "--model-path", model or thinker_folder(), *flags), port, env)


def sglang_router(*workers):
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}".split()
    command = _in_environment("sglang", "sglang_router.launch_router", *options, "--policy", "round_robin")
    return serve([*command, "--worker-urls", *workers], port, health="/readiness")


def _in_environment(engine, module, *arguments):
    python = engine_folder(engine) / "venv" / "bin" / "python"
    return ["bash", "-c", 'source "$0" && exec "$@"', _SETUP / f"{engine}.env", python, "-m", module, *arguments]


def _is_up(interface):
    return bool(subprocess.run(["ip", "link", "show", interface, "up"], capture_output=True, check=True).stdout)


def is_healthy(url):
    try:
        return fetch(url)[0] == 200
    except OSError:
        return False


def _tail(log):
    return Path(log.name).read_text(errors="replace")[-20000:]


def _stop(process):
    """The whole process group, since workers can outlive their parent and some ignore SIGTERM."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
