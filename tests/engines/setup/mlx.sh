#!/usr/bin/env bash
# mlx-lm on MLX's CPU backend. It reads the test model as it is on the Hub.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

step make_venv
step install_packages "${TEST_PACKAGES[@]}" transformers==5.27.1 mlx-lm==0.32.2 'mlx[cpu]==0.32.5'
step fetch_model >/dev/null
step check_imports mlx_lm
finish
