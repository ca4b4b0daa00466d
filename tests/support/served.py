"""Prompts for the model that the test servers run, and a reading of its token ids that does not use thinkcap."""

from functools import cache
from typing import NamedTuple

from transformers import AutoTokenizer

from .thinker import thinker_folder

STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper and his cat."}]


class Reply(NamedTuple):
    thought: list[int]
    answer: str | None  # None if the thought was not closed.


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(thinker_folder())


def prompt(messages=STORY, prefill=""):
    text = tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer().encode(text, add_special_tokens=False) + tokenizer().encode(prefill, add_special_tokens=False)


def split(tokens):
    """The thought's tokens, without the newline that begins the close, and the answer's text."""
    decode = tokenizer().decode
    end = next((n for n in range(len(tokens)) if decode(tokens[n:]).startswith("</think>")), len(tokens))
    thought = tokens[:end]
    if thought and not decode(thought[-1]).strip():
        thought = thought[:-1]
    answer = decode(tokens[end:], skip_special_tokens=True).removeprefix("</think>").strip()
    return Reply(thought, answer if end < len(tokens) else None)
