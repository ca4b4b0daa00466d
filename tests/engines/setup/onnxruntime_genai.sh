#!/usr/bin/env bash
# onnxruntime-genai, and the test model in fp32 in the folders smollm2 and thinker.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
source "$SETUP/onnxruntime_genai.env"

build_model() {
    local folder
    folder=$(fetch_model)
    rm -rf smollm2
    "$PY" -m onnxruntime_genai.models.builder --input "$folder" --output smollm2 \
        --precision fp32 --execution_provider cpu --cache_dir scratch --extra_options hf_token=false
    rm -rf scratch
}

# The same weights under a template that opens a thought.
make_thinker() {
    rm -rf thinker
    cp -al smollm2 thinker
    rm thinker/chat_template.jinja
    printf %s "$1" >thinker/chat_template.jinja
}

step make_venv
step install_torch # Only the model builder uses it.
step install_packages "${TEST_PACKAGES[@]}" transformers==5.27.1 onnxruntime-genai==0.18.0 onnx onnx-ir
step build_model
step make_thinker "$(PYTHONPATH=$SETUP/../.. "$PY" -c 'from support.toy import PRE_OPENED; print(PRE_OPENED)')"
step check_imports onnxruntime_genai
finish
