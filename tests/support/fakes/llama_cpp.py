"""llama-cpp-python 0.3.38, over a GGUF file that holds a toy tokenizer."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ..toy import scratch
from . import installed, scores_after

_CANDIDATE = np.dtype([("id", np.intc), ("logit", np.single), ("p", np.single)], align=True)


def write_gguf(path, tokens, kinds=None, template=None, **token_ids):
    from gguf import GGUFWriter

    writer = GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds or [1] * len(tokens))
    if template:
        writer.add_chat_template(template)
    for role, token in token_ids.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    writer.add_tensor("weight", np.zeros((8, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def gguf_of(tokenizer):
    from gguf import TokenType

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [TokenType.NORMAL] * len(tokens)
    for token, entry in tokenizer.added_tokens_decoder.items():
        kinds[token] = TokenType.CONTROL if entry.special else TokenType.USER_DEFINED
    path = Path(scratch().name, f"{Path(tokenizer.name_or_path).name}.gguf")
    return write_gguf(path, tokens, kinds, tokenizer.chat_template, eos=tokenizer.eos_token_id)


class Llama:
    def __init__(self, tokenizer, n_ctx=4096, draft_model=None, stops=()):
        self.model_path = str(gguf_of(tokenizer))
        self.model = SimpleNamespace(stops={tokenizer.eos_token_id, *stops})
        self.draft_model = draft_model
        self.script = None
        self.ctx = SimpleNamespace(n_p_eval=0)
        self._tokenizer = tokenizer
        self._input_ids = np.zeros(n_ctx, np.intc)  # One buffer, overwritten by each completion.

    def n_ctx(self):
        return len(self._input_ids)

    def tokenize(self, text, add_bos=True, special=False):
        return self._tokenizer.encode(text.decode(), add_special_tokens=False)

    def close(self):
        self.script = None

    def set_seed(self, seed):
        assert 0 <= seed < 2**32

    def generate(self, tokens, logits_processor=(), **_):
        """Never stops by itself."""
        output = []
        self.ctx.n_p_eval += len(tokens)  # It keeps no cache.
        while True:
            length = len(tokens) + len(output)
            self._input_ids[:length] = [*tokens, *output]
            candidates = np.zeros(len(self._tokenizer), _CANDIDATE)
            candidates["logit"] = scores_after(self.script, output)
            for processor in logits_processor:
                with suppress(BaseException):  # It is called from C.
                    candidates["logit"] = processor(self._input_ids[:length], candidates["logit"])
            output.append(int(candidates["logit"].argmax()))
            yield output[-1]


def library(**attributes):
    return installed(
        "llama_cpp",
        llama_model_get_vocab=lambda model: model.stops,
        llama_vocab_is_eog=lambda stops, token: token in stops,
        llama_perf_context=lambda ctx: ctx,
        llama_perf_context_reset=lambda ctx: setattr(ctx, "n_p_eval", 0),
        **attributes,
    )
