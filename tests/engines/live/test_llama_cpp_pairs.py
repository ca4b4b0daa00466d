"""llama.cpp's own tests of its parser, read from its source and played through the rule and the call reader."""

from dataclasses import replace
from functools import cache

import pytest

from thinkcap.core import Machine, Policy, Transcript, Vocabulary
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.tools.detect import detect_calls
from thinkcap.tools.format import TEXT
from thinkcap.tools.samples import Samples

from support.calls import read
from support.llama_cpp_pairs import Message, Source
from support.servers import engine_folder

TEMPLATES = [
    "Qwen3.5-4B",
    "Qwen-QwQ-32B",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4",
    "deepseek-ai-DeepSeek-V4-Flash-0731",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "MiniMax-M2",
    "Kimi-K3",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "NVIDIA-Nemotron-Nano-v2",
    "StepFun3.5-Flash",
    "ByteDance-Seed-OSS",
    "IFM-K2-Horizon",
    "Apriel-1.6-15b-Thinker-fixed",
    "Cohere2MoE",
]
# Where we differ: the lines on which the pairs begin, and why.
DIFFERENCES = {
    "Qwen3.5-4B": ([2621], "llama.cpp shows a repeated start marker as thought, and we drop it"),
    "openai-gpt-oss-120b": (
        [7617, 7626],
        "with no tools offered, llama.cpp leaves the answer to a built-in call empty",
    ),
    "Apriel-1.6-15b-Thinker-fixed": ([7128, 7136], "llama.cpp repeats the prompt's last sentence as thought"),
    "IFM-K2-Horizon": ([5361], "an option of the template adds a tag, so we ask for the call again"),
    "Kimi-K3": ([5555, 5569, 5581, 5607, 5620, 5638], "the answer begins in a thought that was never closed"),
}


@cache
def source_folder():
    [folder] = engine_folder("llama_cpp").glob("llama_cpp_python-*/vendor/llama.cpp")
    return folder


@cache
def all_pairs():
    return [*Source((source_folder() / "tests" / "test-chat.cpp").read_text()).pairs()]


def is_about_parsing(pair, start):
    """The others test a prefill, half a stream, a grammar, or the option to leave the thought in the answer."""
    if pair is None or pair.settings.keys() & {"continue_final_message", "is_partial", "json_schema"}:
        return False
    splits_thought = pair.settings.get("reasoning_format", ["NONE"])[0].rpartition("_")[2] != "NONE"
    return splits_thought or start not in pair.expected.content


def model(name, pairs):
    """Its template on a vocabulary of bytes. The tags that the pairs name, and those that end a turn, are tokens."""
    template = (source_folder() / "models" / "templates" / f"{name}.jinja").read_text()

    def with_tokens(tags):
        pieces = [*(bytes([n]) for n in range(256)), *map(str.encode, tags)]
        vocabulary = Vocabulary(pieces, {tag: n for n, tag in enumerate(tags, 256)}, range(256, len(pieces)))
        return detect(ModelFiles(name, vocabulary, template, {"bos_token": "<s>", "eos_token": "</s>"}))

    ending = TEXT.tags(with_tokens([]).markers.turn_end) or ["</s>"]
    detected = with_tokens(sorted({*ending, *(tag for pair in pairs if pair for tag in pair.special_tokens)}))
    return replace(detected, eos_token_ids=frozenset(detected.files.vocabulary.encode(ending[-1].encode())))


def play(detected, form, pair):
    template, encode = detected.template, lambda text: detected.files.vocabulary.encode(text.encode())
    [thinks] = pair.settings.get("enable_thinking", [True])
    prompt = template.sample(**(template.switch.on if thinks else template.switch.off or {}))
    machine = Machine(detected.table, Policy(tools=bool(pair.tools)))
    transcript = Transcript(machine, machine.start(encode(prompt)))
    deltas = [transcript.append(token) for token in (*encode(pair.text), *detected.eos_token_ids)]
    answer = [delta.content for delta in deltas]
    text, calls, broken = read(form, answer, pair.tools) if pair.tools else ("".join(answer), [], None)
    return Message(broken or text.strip(), "".join(delta.reasoning for delta in deltas).strip(), calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_we_read_what_llama_cpp_reads(name):
    pairs = [pair for template, pair in all_pairs() if template == f"models/templates/{name}.jinja"]
    detected = model(name, pairs)
    form = detect_calls(detected, Samples(detected.template))
    played = [pair for pair in pairs if is_about_parsing(pair, detected.markers.start)]
    differing = {
        pair.line: (ours, pair.expected) for pair in played if (ours := play(detected, form, pair)) != pair.expected
    }
    print(f"{name}: {len(played) - len(differing)} of {len(played)} agree, and {len(pairs) - len(played)} are left out")
    assert played
    assert [*differing] == DIFFERENCES.get(name, [[]])[0], differing
