# shellcheck shell=bash
# Sourced by each <engine>.sh, which then lists its steps and calls `finish`.
# Sourcing ends the script at once if that engine is already built.

set -euo pipefail

SETUP=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
ENGINE=$(basename "$0" .sh)
CACHE=${THINKCAP_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/thinkcap-tests}
mkdir -p "$CACHE/$ENGINE"
ROOT=$(cd "$CACHE/$ENGINE" && pwd)
VENV=$ROOT/venv
PY=$VENV/bin/python
STAMPS=$VENV/.stamps # Inside the venv, so that deleting the venv starts afresh.

MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
# transformers is not here because each engine pins its own.
# shellcheck disable=SC2034
TEST_PACKAGES=(
    pytest==9.2.0 hypothesis==6.177.3 gguf==0.19.0 jinja2==3.1.6 msgspec==0.23.0
    huggingface_hub numpy rich typer
)

say() { echo "[$ENGINE] $*" >&2; }
die() { say "error: $*"; exit 1; }
digest() { sha256sum | cut -d' ' -f1; }
stamped() { [[ -f $STAMPS/$1 && $(<"$STAMPS/$1") == "$2" ]]; }

# need COMMAND HINT
need() { command -v "$1" >/dev/null || die "\`$1\` is not on PATH: $2"; }

# step FUNCTION [ARG...]: run it unless it has already succeeded as written.
# Each key includes the one before, so a change reruns that step and all later ones.
# `declare -f` drops comments, so rewording one rebuilds nothing.
step() {
    STEP_KEY=$({ echo "${STEP_KEY:-}" "$@"; declare -f "$1"; } | digest)
    STEP_NUMBER=$((${STEP_NUMBER:-0} + 1))
    stamped "$STEP_NUMBER" "$STEP_KEY" && return
    say "$1"
    rm -f "$STAMPS/ready" "$STAMPS/$STEP_NUMBER"
    "$@"
    mkdir -p "$STAMPS"
    echo "$STEP_KEY" >"$STAMPS/$STEP_NUMBER"
}

finish() {
    echo "$SCRIPT_KEY" >"$STAMPS/ready"
    say "ready: $VENV"
}

make_venv() {
    "${PYTHON:-python3}" -m venv --clear "$VENV"
    "$PY" -m pip install -q uv==0.13.15
}

# Through pip, whose configuration can point at a CPU build; uv does not read it.
install_torch() { "$PY" -m pip install -q --no-compile torch==2.13.0; }

# The date pins everything that has no version of its own in these scripts.
install_packages() {
    "$VENV/bin/uv" pip install -q --python "$PY" --exclude-newer 2026-12-25T00:00:00Z "$@"
}

site_packages() { "$PY" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Downloads the test model if need be, and prints its folder.
fetch_model() {
    "$PY" - "$MODEL" <<'PYTHON'
import sys
from huggingface_hub import snapshot_download

print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"]))
PYTHON
}

# check_imports MODULE...: also writes their bytecode, which the installers skip.
check_imports() {
    (
        # shellcheck source=/dev/null
        source "$SETUP/$ENGINE.env"
        for module in "$@"; do echo "import $module"; done | "$PY" -
    )
}

SCRIPT_KEY=$(cat "$SETUP/common.sh" "$SETUP/$ENGINE.sh" | digest)
if stamped ready "$SCRIPT_KEY" && [[ -x $PY ]]; then
    exit 0
fi

# A second run waits for the first, then finds its steps done.
exec 9>"$ROOT/lock"
flock 9
cd "$ROOT"
export HF_HUB_DISABLE_TELEMETRY=1
