#!/usr/bin/env bash
# Runs one engine's live tests in that engine's own cached environment.
# usage: run.sh ENGINE [PYTEST_ARG...]
#        run.sh ENGINE --python [PYTHON_ARG...]   runs something else there

set -euo pipefail

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cd "$HERE/../.."

ENGINE=${1:-}
if [[ ! -f $HERE/setup/$ENGINE.env ]]; then
    engines=$(basename -s .env "$HERE"/setup/*.env | paste -sd '|')
    echo "usage: $0 $engines [PYTEST_ARG...]" >&2
    exit 2
fi
shift

export THINKCAP_TEST_CACHE=${THINKCAP_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/thinkcap-tests}
VENV=$THINKCAP_TEST_CACHE/$ENGINE/venv

# What is there already is a constraint, so thinkcap cannot move one of the engine's pins.
install_thinkcap() {
    local stamp=$VENV/.stamps/thinkcap key
    key=$({ pwd; cat pyproject.toml "$HERE/run.sh" "$VENV/.stamps/ready"; } | sha256sum)
    [[ -f $stamp && $(<"$stamp") == "$key" ]] && return
    "$VENV/bin/uv" pip list -q --python "$VENV/bin/python" --exclude-editable --format freeze >"$VENV/pins.txt"
    "$VENV/bin/uv" pip install -q --python "$VENV/bin/python" --constraint "$VENV/pins.txt" --editable . openai ollama
    echo "$key" >"$stamp"
}

bash "$HERE/setup/$ENGINE.sh"
install_thinkcap

# shellcheck source=/dev/null
source "$HERE/setup/$ENGINE.env"
export PATH=$VENV/bin:$PATH
if [[ ${1:-} == --python ]]; then
    command=(python "${@:2}")
else
    command=(python -m pytest "tests/engines/live/test_$ENGINE"*.py "$@")
fi

if [[ $ENGINE == sglang || $ENGINE == ollama ]]; then # Their .env files say why.
    as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    command=(unshare --net "${as_root[@]}" sh -c 'ip link set lo up && exec "$@"' sh "${command[@]}")
fi
exec "${command[@]}"
