"""llama.cpp's server."""

import asyncio
from collections.abc import Sequence

from thinkcap.core import Feature, ModelError, Token, UpstreamError, Vocabulary, refusal
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.load import read_model
from thinkcap.formats.text import Splitter
from thinkcap.session.call import Call, Chunk, Prompt
from thinkcap.session.logprobs import read_step
from thinkcap.session.model import Model
from thinkcap.session.plan import Plan
from thinkcap.session.request import Json, Request
from thinkcap.upstreams.base import Cap, Job, Receive, combine, compile_model, refuse_unknown
from thinkcap.upstreams.server import Server, chat_fields

_LONGEST_WAIT = 1.0


class LlamaCpp(Server):
    name = "llama.cpp"

    async def load(self) -> None:
        props = await self.http.json("/props")
        if "chat_template" not in props or props.get("role") == "router":
            raise ModelError("this llama.cpp server is a router for several models; give the URL of one model's server")
        name = self._listing[0]["id"]
        if self._hints.tokenizer:
            files = await asyncio.to_thread(read_model, self._hints.tokenizer)
        else:
            files = await self._read_files(name, props)
        # The last position of a slot is never generated into.
        context_tokens = props["default_generation_settings"]["n_ctx"] - 1
        self._model = await compile_model(name, files, self._hints.markers, context_tokens)

    async def model(self, name: str | None) -> Model:
        return self._model  # As the server itself does, whatever the name.

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        rendered = await self.http.json("/apply-template", chat_fields(model.name, request))
        return await self.encode(model, rendered["prompt"])

    async def encode(self, model: Model, text: str) -> Prompt:
        ids = (await self.http.json("/tokenize", {"content": text, "add_special": True}))["tokens"]
        return Prompt(ids, len(ids))

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        passed = job.passed(call.greedy)
        if "repetition_penalty" in passed:
            passed["repeat_penalty"] = passed.pop("repetition_penalty")
        biases = passed.pop("logit_bias", [])
        if not isinstance(biases, dict | list):
            raise refusal("logit_bias", "must map token ids to numbers")
        if isinstance(biases, dict):
            biases = [[int(token) if token.isdecimal() else token, bias] for token, bias in biases.items()]
        own = {
            "prompt": call.prompt.ids + call.generated,
            "n_predict": call.max_tokens,
            "logit_bias": biases + [[token, False] for token in call.ban],
            "stream": True,
            "return_tokens": True,
            "timings_per_token": True,  # A call that is cancelled never sees the last event.
        }
        passed.pop("timings_per_token", None)
        if (constraint := _constraint(job)) and call.constrained:
            own |= constraint
        if call.logprobs is not None:
            own["n_probs"] = max(call.logprobs, 1)
        reader = _Reader(job.model.format.files.vocabulary)
        return await self._generate(job, "/completion", combine(own, passed), reader.read, receive)

    async def wait_after_cancel(self, seconds_per_token: float) -> None:
        """The server notices a closed connection a token or two later. Till then the slot with our cache is busy."""
        await asyncio.sleep(min(3 * seconds_per_token, _LONGEST_WAIT))

    async def cap(self, plan: Plan) -> Cap:
        budget, markers = plan.delegated_budget, plan.machine.table.markers
        if budget is None:
            return Cap(features=Feature.MESSAGE)
        # Its cap writes the bare end marker, after which models tend to make up a turn.
        message = (plan.machine.policy.message or "") + markers.close.partition(markers.end)[0]
        fields = {"reasoning_budget_tokens": budget, "thinking_budget_tokens": budget}
        return Cap(fields | {"reasoning_budget_message": message}, Feature.MESSAGE)

    async def _read_files(self, name: str, props: Json) -> ModelFiles:
        """No route lists the vocabulary, but one token's probabilities do, each with its bytes."""
        everything = {"prompt": ".", "n_predict": 1, "n_probs": 1 << 24, "temperature": 0, "ignore_eos": True}
        reply = await self.http.json("/completion", everything)
        steps = reply.get("completion_probabilities") or [{}]
        piece_of = {entry["id"]: bytes(entry["bytes"]) for entry in steps[0].get("top_logprobs", [])}
        if not piece_of or len(piece_of) <= max(piece_of):
            raise ModelError(
                "this llama.cpp server does not show its vocabulary; name its GGUF file", settings=("tokenizer",)
            )
        special = [token for token, piece in piece_of.items() if not piece]
        piece_of |= await self._control_pieces(special, newline=next(n for n, p in piece_of.items() if p == b"\n"))

        pieces, is_tag = [piece_of[token] for token in range(len(piece_of))], Splitter([]).is_tag
        texts = {token: piece.decode(errors="replace") for token, piece in piece_of.items()}
        # Added tokens that show their text cannot be told from others, except that they look like tags.
        added = {text: token for token, text in texts.items() if is_tag(text)} | {texts[n]: n for n in special}
        # To ignore the EOS, it gives every id that it would stop at a bias of minus infinity, which is null in JSON.
        biases = reply.get("generation_settings", {}).get("logit_bias", [])
        stops_at = {each["token"] for each in biases if each["bias"] is None}.intersection(special)
        return ModelFiles(
            name,
            Vocabulary(pieces, added, special),
            props["chat_template"],
            special_tokens={role: props.get(role, "") for role in ("bos_token", "eos_token")},
            eos_token_ids=frozenset(
                stops_at | {token for text, token in added.items() if text == props.get("eos_token")}
            ),
        )

    async def _control_pieces(self, tokens: list[int], newline: int) -> dict[int, bytes]:
        """Control tokens show their text only when detokenised."""
        apart = [each for token in tokens for each in (token, newline)]
        texts = (await self.http.json("/detokenize", {"tokens": apart}))["content"].split("\n")[:-1]
        if len(texts) != len(tokens):  # One of them holds a newline itself.
            texts = [(await self.http.json("/detokenize", {"tokens": [token]}))["content"] for token in tokens]
        return {token: text.encode() for token, text in zip(tokens, texts, strict=True)}


def _constraint(job: Job) -> Json:
    known = {"response_format", "json_schema", "grammar"}
    refuse_unknown(job.request.constraint, known, "is unknown to llama.cpp; use response_format or grammar")
    fields = {name: value for name, value in job.request.constraint.items() if name != "response_format"}
    return fields if (schema := job.schema()) is None else fields | {"json_schema": schema}


class _Reader:
    """The stream leaves out the ids inside a character, and says only afterwards that a token was the EOS."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._count = 0
        self._silent: list[Token] = []

    def read(self, event: Json) -> Chunk:
        timings = event.get("timings") or {}
        return self._tokens_of(event)._replace(timings=timings, cached_tokens=timings.get("cache_n"))

    def _tokens_of(self, event: Json) -> Chunk:
        earlier, self._silent = self._silent, []
        if event.get("stop"):
            if event.get("stop_type") == "limit":
                return Chunk(earlier, "length")
            return Chunk([], "stop", earlier[0] if earlier else None)
        ids, count = event.get("tokens") or [], event.get("tokens_predicted", self._count)
        if ids and count - self._count > len(ids):
            ids = self._restored(event["content"].encode(), count - self._count, ids[-1])
        self._count, tokens = count, [*map(Token, ids)]
        if tokens and (steps := event.get("completion_probabilities")):
            tokens[-1:] = read_step(steps[-1] | {"id": ids[-1]}, self._vocabulary)
        if len(tokens) == 1 and not event.get("content"):
            self._silent, tokens = tokens, []
        return Chunk(earlier + tokens)

    def _restored(self, text: bytes, count: int, last: int) -> list[int]:
        pieces = self._vocabulary.pieces
        if last >= len(pieces):
            raise UpstreamError("the upstream's tokens are not in the tokenizer's vocabulary", settings=("tokenizer",))
        head = text.removesuffix(pieces[last])
        # Bytes that were not UTF-8 arrive as U+FFFD, and no spelling has the right count.
        return [*(self._spelled(head, count - 1) or self._vocabulary.encode(head)), last]

    def _spelled(self, text: bytes, count: int) -> Sequence[int] | None:
        """`text` in exactly `count` tokens. Each state is kept once, since a run of characters has many spellings."""
        ways: dict[int, tuple[int, ...]] = {0: ()}
        for _ in range(count):
            ways = {
                at + size: (*tokens, token)
                for at, tokens in ways.items()
                for size, token in self._vocabulary.prefixes(text[at:])
            }
        return ways.get(len(text))
