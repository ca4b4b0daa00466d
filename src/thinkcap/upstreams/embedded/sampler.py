"""The request options that a server's sampler would handle, for the engine in this process."""

from collections import Counter
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy
from msgspec import Meta, Struct

from thinkcap.chat.generation import GenerateRequest
from thinkcap.chat.request import Json
from thinkcap.core import RequestError, refusal
from thinkcap.engines._shared.extras import require
from thinkcap.formats.detect import Format
from thinkcap.models.tool_choice import banned_openers
from thinkcap.upstreams.base import LABELS, Job, refuse_unknown
from thinkcap.upstreams.embedded.runner import Sampling

_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class _Options(Struct, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=1 << 30)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    seed: int | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=-100, le=100)]] = {}


class Sampler:
    """Turns biases, penalties and a schema into one vector to add to each step's scores."""

    def __init__(self, job: Job, call: GenerateRequest) -> None:
        # Upstreams' switches that are off ask for nothing.
        given = {
            name: value
            for name, value in job.upstream_fields(call.greedy).items()
            if name not in LABELS and value is not False
        }
        try:
            self._options = options = msgspec.convert(given, _Options, str_keys=True)
        except msgspec.ValidationError as error:
            raise RequestError(f"the embedded engine cannot take this request: {error}") from None
        refuse_unknown(
            job.request.constraint, {"response_format"}, "is unknown to the embedded engine; use response_format"
        )
        schema = job.schema()
        grammar = None if schema is None else _matcher(job.model.format, schema)  # Checked before any thought.
        self._grammar = grammar if call.constrained else None
        self._counts = Counter(call.generated)
        self._banned = [*banned_openers(job.model, job.request)]
        penalises = options.presence_penalty or options.frequency_penalty
        shapes = self._grammar or self._banned or options.logit_bias or penalises
        self.sampling = Sampling(
            temperature=options.temperature,
            top_p=options.top_p,
            top_k=options.top_k and max(options.top_k, 0),
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            seed=options.seed,
            bias=self._bias if shapes else None,
        )

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        if self._grammar and not self._grammar.consume_token(token):
            raise refusal("response_format", f"could not be kept: {self._grammar.get_error()}")

    def _bias(self, width: int) -> Any:
        bias, options = numpy.zeros(width, numpy.float32), self._options
        for token, count in self._counts.items():
            bias[token] -= options.presence_penalty + options.frequency_penalty * count
        for token, amount in options.logit_bias.items():
            if token >= width:
                raise refusal("logit_bias", f"names token {token}, but the model has only {width}")
            bias[token] += amount
        bias[self._banned] = -numpy.inf
        if self._grammar:
            bits = numpy.frombuffer(self._grammar.compute_bitmask(), numpy.uint8)
            bias[numpy.unpackbits(bits, count=width, bitorder="little") == 0] = -numpy.inf
        return bias


def _matcher(detected: Format, schema: Json) -> Any:
    require("transformers", "llguidance")
    from llguidance import LLMatcher

    # With free whitespace, a small model can pad for ever.
    grammar = LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})
    matcher = LLMatcher(_grammar_tokenizer(detected.table), grammar, log_level=0)
    if matcher.is_error():
        raise refusal("response_format", f"holds a schema that cannot be enforced: {matcher.get_error()}")
    return matcher


@lru_cache(maxsize=1)
def _grammar_tokenizer(table: Any) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    vocabulary, eos_token_ids = table.alphabet.vocabulary, sorted(table.alphabet.eos_token_ids)

    class Source:
        tokens, special_token_ids = list(vocabulary.pieces), list(vocabulary.added.values())
        eos_token_id, bos_token_id = eos_token_ids[0], None
        __call__ = staticmethod(vocabulary.encode)

    return LLTokenizer(TokenizerWrapper(Source()), eos_token=eos_token_ids)
