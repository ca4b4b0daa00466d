#!/usr/bin/env bash
# SGLang's unmodified Python on a CPU, without its compiled kernels: serve with
# `--device cpu --attention-backend torch_native` and no speculation.
# SGLang pins a newer torch and does not support this mix: it is for tests.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# What the server imports on a CPU. SGLang's declared requirements add gigabytes of CUDA.
REQUIREMENTS=(
    torch==2.13.0 triton==3.9.0 transformers==5.19.0 tokenizers==0.23.2
    apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 xgrammar==0.2.9
    openai==2.8.0 openai-harmony==0.0.4 soundfile==0.13.1 'meteorjson>=3.13,<4' 'pillow<13'
    aiohttp blake3 dill einops fastapi interegular ipython jsonschema partial-json-parser
    prometheus-client protobuf psutil pybase64 python-dateutil python-multipart pyzmq requests
    scipy sentencepiece setproctitle tiktoken uvicorn uvloop watchfiles xxhash zstandard
)

# Both are imported at start-up and never called for a text model.
stub_compiled_modules() {
    local site
    site=$(site_packages)
    # This registers operators from an extension that cannot load beside this torch.
    # Unlinked first, because uv hard-links files to its cache.
    rm -f "$site/torchvision/_meta_registrations.py"
    touch "$site/torchvision/_meta_registrations.py"
    mkdir -p "$site/sgl_kernel"
    cat >"$site/sgl_kernel/__init__.py" <<'PYTHON'
"""Stands in for SGLang's compiled kernels: any name imports, and none can be called."""

from functools import partial


def _refuse(name, /, *args, **kwargs):
    raise NotImplementedError(f"this test environment has no sgl_kernel.{name}")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return partial(_refuse, name)
PYTHON
}

fetch_vision_model() { MODEL=$1 fetch_model; }

need ip "install iproute2; the server runs in its own network namespace"
need unshare "install util-linux; the server runs in its own network namespace"
step make_venv
step install_torch
step install_packages "${TEST_PACKAGES[@]}" "${REQUIREMENTS[@]}"
step install_packages --no-deps sglang==1.0.1 torchvision==0.29.1
step stub_compiled_modules
step fetch_model >/dev/null
step check_imports sglang.srt.entrypoints.http_server
step install_packages sglang-router==0.3.2
step install_packages numba==0.65.1 torch==2.13.0 # SGLang's own pin. The plug-in's CPU step uses it.
step fetch_vision_model HuggingFaceTB/SmolVLM-256M-Instruct >/dev/null # Its tests have no network.
finish
