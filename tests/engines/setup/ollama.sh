#!/usr/bin/env bash
# Ollama's CPU build from conda-forge. Its tests import the GGUF file that llama_cpp.sh makes.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

install_ollama() {
    rm -rf conda
    micromamba create -y -q -p "$ROOT/conda" --override-channels -c conda-forge "ollama=$1=cpu*" >/dev/null
}

need micromamba "install it from conda-forge"
step make_venv
step install_ollama 0.24.0
step install_packages "${TEST_PACKAGES[@]}" transformers==5.27.1
bash "$SETUP/llama_cpp.sh"
finish
