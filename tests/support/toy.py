"""Tiny tokenizers, one for each way in which models lay out their thought. They compile in a moment."""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

WORDS = ["so", "we", "add", "one", "more", "leg", "to", "each", "head", "and", "then", "count", "them", "all", "again"]
_OTHER_PIECES = [
    "\n\n",
    ".\n",
    "</",
    " </",
    "think",
    ">\n",
    ">\n\n",
    "user",
    "assistant",
    "thought",
    "final",
    "42",
    "。",
]

TOOLS = [{"type": "function", "function": {"name": "ls", "description": "Lists.", "parameters": {"type": "object"}}}]

_HERMES_CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
_CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}" + _HERMES_CALL + "{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% else %}{{ OPENING }}{% endif %}{% endif %}"
)
OPENS_ITSELF = _CHATML.replace("OPENING", "''")
PRE_OPENED = _CHATML.replace("OPENING", "'<think>\\n'")
_XML_CALLS = PRE_OPENED.replace(
    _HERMES_CALL,
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
)
# It shows a call in its instructions, and renders none from the history.
_TAUGHT_CALLS = PRE_OPENED.replace(_HERMES_CALL, "").replace(
    "{{ tools | tojson }}", '{{ tools | tojson }} <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'
)
_PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CHANNELS = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% for c in (m.tool_calls or [])[:1] %}<|start|>assistant to=functions.{{ c.function.name }}"
    "<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if m == messages[-1] else '<|end|>' }}"
    "{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_NAMED_CHANNEL = (
    "{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content }}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}"
)
_QUOTED_CALLS = (
    "{% macro bare(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ bare(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ bare(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% if tools %}<|turn>tools\n{{ tools | tojson }}<turn|>\n{% endif %}"
) + _NAMED_CHANNEL.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}{{ bare(c.function.arguments) }}<tool_call|>{% endfor %}",
)


class Layout(NamedTuple):
    template: str
    eos: list[str]
    special: list[str]
    added: list[str]


_CHATML_EOS = ["<|im_end|>", "<|endoftext|>"]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
LAYOUTS = {
    "tags": Layout(OPENS_ITSELF, _CHATML_EOS, ["<|im_start|>"], _TAGS),
    "pre_opened": Layout(PRE_OPENED, _CHATML_EOS, ["<|im_start|>"], _TAGS),
    "text_markers": Layout(PRE_OPENED, _CHATML_EOS, ["<|im_start|>"], []),
    "channels": Layout(
        _CHANNELS, ["<|return|>", "<|call|>"], ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"], []
    ),
    "named_channel": Layout(_NAMED_CHANNEL, ["<turn|>"], ["<|turn>", "<|channel>", "<channel|>"], []),
    "plain": Layout(_PLAIN, _CHATML_EOS, ["<|im_start|>"], []),
}
# These differ from the layouts above only in how they write tool calls.
CALL_LAYOUTS = {
    "xml_calls": LAYOUTS["pre_opened"]._replace(template=_XML_CALLS),
    "named_calls": LAYOUTS["pre_opened"]._replace(
        template=PRE_OPENED.replace("\n{{ c.function | tojson }}\n", "{{ c.function.name }}{{ c.function.arguments }}")
    ),
    "taught_calls": LAYOUTS["pre_opened"]._replace(template=_TAUGHT_CALLS),
    "quoted_calls": Layout(
        _QUOTED_CALLS, ["<turn|>"], [*LAYOUTS["named_channel"].special, "<|tool_call>", "<tool_call|>", "<|q|>"], []
    ),
}


@cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="thinkcap-tests-")


@cache
def toy_folder(name):
    """A model folder without weights. Each of WORDS is one token, and any other text is spelled in bytes."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

    layout = (LAYOUTS | CALL_LAYOUTS)[name]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = sorted({*WORDS, *(f" {word}" for word in WORDS), *_OTHER_PIECES}, key=lambda piece: (-len(piece), piece))
    tokens = sorted(as_bytes.alphabet()) + [as_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [], ignore_merges=True))
    whole_pieces = Regex("|".join(piece.replace(".", r"\.") for piece in pieces))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(whole_pieces, "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*layout.eos, *layout.special, "<|pad|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in layout.added])

    folder = Path(scratch().name, name)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": layout.eos[0], "pad_token": "<|pad|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, layout.eos)]})
    )
    (folder / "chat_template.jinja").write_text(layout.template)
    return folder


@cache
def toy_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(toy_folder(name))


def encode(tokenizer, text):
    """A list of strings fixes where the tokens split."""
    parts = [text] if isinstance(text, str) else text
    return [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False)]


def prompt_ids(tokenizer, messages="How many legs?", prefill="", **options):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    return encode(tokenizer, [text, prefill])
