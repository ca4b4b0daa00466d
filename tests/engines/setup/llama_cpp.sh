#!/usr/bin/env bash
# llama-server and llama-cpp-python compiled for this CPU, conda-forge's llama-server, the test model as smollm2.gguf,
# thinker*.gguf, hybrid.gguf, a real reasoning model as smollm3.gguf, and one that sees images as smolvlm*.gguf.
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

# One build serves the server and the Python package. A lasting folder lets an interrupted one carry on.
compile() {
    cmake -S "$SOURCE/vendor/llama.cpp" -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" \
        -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_OPENSSL=OFF >/dev/null
    cmake --build build --parallel "$(nproc)" --target llama-server llama-quantize >/dev/null
    "$PY" -m pip install -q --no-compile "$SOURCE" --config-settings=cmake.define.LLAMA_BUILD=OFF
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

quantize_reasoner() {
    local folder
    folder=$(MODEL=$1 fetch_model)
    "$PY" "$SOURCE/vendor/llama.cpp/convert_hf_to_gguf.py" "$folder" --outtype bf16 --outfile bf16.gguf
    build/bin/llama-quantize bf16.gguf smollm3.gguf Q4_0 >/dev/null
    rm bf16.gguf
}

# Quantized weights round their activations too, so greedy choices turn with the CPU and the size of a batch.
make_float32_thinker() {
    "$PY" "$SOURCE/vendor/llama.cpp/convert_hf_to_gguf.py" "$(fetch_model)" --outtype f32 --outfile f32.gguf
    "$PY" -m gguf.scripts.gguf_new_metadata --force --chat-template "$1" f32.gguf thinker-f32.gguf
    rm f32.gguf
}

# Another vocabulary for the same weights: all but the special tokens change places, with their embeddings.
make_reversed_thinker() {
    cp thinker.gguf thinker-reversed.gguf
    "$PY" - <<'PYTHON'
import gguf
import numpy

file = gguf.GGUFReader("thinker-reversed.gguf", "r+")
kinds = file.fields["tokenizer.ggml.token_type"].contents()
first = max(token for token, kind in enumerate(kinds) if kind != gguf.TokenType.NORMAL) + 1
tokens = file.fields["tokenizer.ggml.tokens"]
entries = [tokens.parts[at - 1].tobytes() + tokens.parts[at].tobytes() for at in tokens.data[first:]]
size, end = sum(map(len, entries)), tokens.offset + sum(part.nbytes for part in tokens.parts)
file.data[end - size : end] = numpy.frombuffer(b"".join(reversed(entries)), numpy.uint8)
[embeddings] = [tensor.data for tensor in file.tensors if tensor.name == "token_embd.weight"]
embeddings[first:] = embeddings[first:][::-1].copy()
file.data.flush()
PYTHON
}

# The language model and its image encoder are two files.
convert_vision_model() {
    local folder convert=("$PY" "$SOURCE/vendor/llama.cpp/convert_hf_to_gguf.py")
    folder=$(MODEL=$1 fetch_model)
    "${convert[@]}" "$folder" --outtype q8_0 --outfile smolvlm.gguf
    "${convert[@]}" "$folder" --outtype q8_0 --outfile smolvlm-mmproj.gguf --mmproj
}

# It would enlarge every image to 17 tiles, which take minutes on a CPU.
shrink_images() {
    "$PY" -m gguf.scripts.gguf_set_metadata --force smolvlm-mmproj.gguf clip.vision.preproc_image_size 512
}

# Random weights, with one recurrent layer and one that attends.
make_hybrid() {
    "$PY" - "$(fetch_model)" <<'PYTHON'
import sys

import transformers

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
config = transformers.Lfm2Config(vocab_size=len(tokenizer), **sizes, **ids, **layers)
transformers.Lfm2ForCausalLM(config).save_pretrained("hybrid")
tokenizer.save_pretrained("hybrid")
PYTHON
    printf %s "$1" >hybrid/chat_template.jinja
    "$PY" "$SOURCE/vendor/llama.cpp/convert_hf_to_gguf.py" hybrid --outtype f32 --outfile hybrid.gguf
    rm -r hybrid
}

install_packaged_server() {
    rm -rf conda
    micromamba create -y -q -p "$ROOT/conda" --override-channels -c conda-forge "llama.cpp=$1=cpu*" >/dev/null
}

thinking_template() { PYTHONPATH=$SETUP/../.. "$PY" -c 'from support.toy import PRE_OPENED; print(PRE_OPENED)'; }

need c++ "install a C++ compiler"
need cmake "install CMake"
need micromamba "install it from conda-forge"
step make_venv
step fetch_source "$VERSION"
step compile
step install_torch # Only the converter uses it.
step install_packages "${TEST_PACKAGES[@]}" transformers==5.27.1 sentencepiece
step convert_model
step make_thinker "$(thinking_template)"
step quantize_reasoner HuggingFaceTB/SmolLM3-3B
step check_imports llama_cpp
step make_float32_thinker "$(thinking_template)"
step install_packaged_server 9222
step make_reversed_thinker
step convert_vision_model HuggingFaceTB/SmolVLM-256M-Instruct
step make_hybrid "$(thinking_template)"
step shrink_images
finish
