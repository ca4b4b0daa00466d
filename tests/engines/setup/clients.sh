#!/usr/bin/env bash
# The agent frameworks that `make test-clients` runs. It is no engine, and so has no .env file.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# As for Python, the date pins everything that has no version here.
install_node_packages() {
    rm -rf node_modules package.json
    npm install --silent --prefix . --no-package-lock --no-audit --no-fund --no-update-notifier --ignore-scripts \
        --before 2026-12-25 "$@"
}

need npm "install Node.js 20 or later"
step make_venv
step install_packages openai-agents==0.28.0 "pydantic-ai-slim[openai]==2.82.0" langchain==1.7.1 langchain-openai==1.8.11
step install_node_packages ai@6.0.347 @ai-sdk/openai@3.0.141 zod@4.6.7
finish
