#!/usr/bin/env bash
# llama-cpp-python compiled for this CPU, and the test model as smollm2.gguf and thinker.gguf.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

VERSION=0.3.38
# The sdist is kept: it is the only package with llama.cpp's GGUF converter.
SOURCE=$ROOT/llama_cpp_python-$VERSION

fetch_source() {
    "$PY" -m pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$1"
    tar xzf "$SOURCE.tar.gz"
    rm "$SOURCE.tar.gz"
}

# A lasting build folder lets an interrupted compile carry on. -O2 compiles faster than -O3.
compile() {
    CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
        "$PY" -m pip install -q --no-compile "$SOURCE" \
        --config-settings=build-dir="$SOURCE/build" \
        --config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" \
        --config-settings=cmake.define.LLAMA_OPENSSL=OFF
}

convert_model() {
    local folder
    folder=$(fetch_model)
    "$PY" "$SOURCE/vendor/llama.cpp/convert_hf_to_gguf.py" "$folder" --outtype q8_0 --outfile smollm2.gguf
}

# The same weights under a template that opens a thought.
make_thinker() {
    "$PY" -m gguf.scripts.gguf_new_metadata --force --chat-template "$1" smollm2.gguf thinker.gguf
}

need c++ "install a C++ compiler"
step make_venv
step fetch_source "$VERSION"
step compile
step install_torch # Only the converter uses it.
step install_packages "${TEST_PACKAGES[@]}" transformers==5.27.1 sentencepiece
step convert_model
step make_thinker "$(PYTHONPATH=$SETUP/../.. "$PY" -c 'from support.toy import PRE_OPENED; print(PRE_OPENED)')"
step check_imports llama_cpp
finish
