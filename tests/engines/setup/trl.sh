#!/usr/bin/env bash
# TRL's trainers on a CPU. They read the test model as it is on the Hub.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

step make_venv
step install_torch
step install_packages "${TEST_PACKAGES[@]}" torch==2.13.0 transformers==5.27.1 trl==1.20.0 pillow
step fetch_model >/dev/null
step check_imports trl.trainer.grpo_trainer
finish
