"""A stand-in for each kind of server, with that server's routes and quirks, over a scripted model."""

import asyncio
import codecs
import json
from collections import defaultdict
from itertools import chain

from aiohttp import web

from thinkcap.formats.hub import from_tokenizer
from thinkcap.upstreams.base import PROBE_AFFINITY

from .script import Script, run_on
from .toy import encode

KINDS = ["llamacpp", "vllm", "sglang", "tensorrt_llm", "ollama"]
MODEL = "toy"
_OWNERS = {"ollama": "library", "text": None}  # "text" is a bare Completions route, as mlx_lm.server has.
_STARTS = ("<think>", "<|channel>thought\n", "<|channel|>analysis<|message|>")


class _Sampled(int):
    """A token, with the log-probabilities of the step's best few."""

    def __new__(cls, token, scores):
        sampled = super().__new__(cls, token)
        sampled.top = {int(each): float(scores[each] - scores.max() - 0.25) for each in (-scores).argsort()[:3]}
        sampled.logprob = float(scores[token] - scores.max() - 0.25)
        return sampled


class StandIn:
    """`writes(prompt_text, body)` gives the Script for a call.

    `interfere(request, sent)` is awaited before each streamed event, and may return an event or a response instead.
    The gateway's own probes meet neither, and are not among the `calls`.
    """

    def __init__(self, kind, tokenizer, context_tokens=4096):
        self.kind, self.context_tokens = kind, context_tokens
        self.card = {}  # Fields to change in the model's card.
        self.intercept = None  # Given any request's path and body, a reply to send instead, or None.
        self.own_routes = []  # More paths, for `intercept` to answer.
        self.hidden = []  # Tokens that a text route gives no text.
        self.counts_cached = None  # Given a call's prompt, how much of it was cached.
        self.requests = []  # The path and body of every request.
        self.writes = self.interfere = None
        self.chat_chunks = []  # What the chat route streams.
        self.chat_message = {"reasoning": "so", "content": "42"}  # What it says when it does not stream.
        self.can_stop_thinking = False  # Whether Ollama's own chat route heeds `think: false`.
        self.chat_refusal = None  # Given a chat body, a reason for HTTP 400 or None.
        self.server_info = {}
        self.calls = []  # The path, body and headers of each request that generates.
        self.generating = 0
        self.prompts = []  # Needed only where even the first call has more than the prompt.
        self.load(tokenizer)

    def load(self, tokenizer):
        self.tokenizer, self._files = tokenizer, from_tokenizer(tokenizer)
        self._pieces = self._files.vocabulary.pieces
        self._prompts = defaultdict(lambda: list(self.prompts))

    def say(self, wants, after_close="42<|im_end|>", end="</think>"):
        self.writes = lambda prompt, body: Script(self.tokenizer, wants, after_close, end)

    def application(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:.*}", self.handle)
        return app

    async def handle(self, request, path=None):
        path = path or request.path
        body = await request.json() if request.body_exists else {}
        self.requests.append((path, body))
        if path not in (*self._routes(), *self.own_routes):
            raise web.HTTPNotFound
        reply = self.intercept(path, body) if self.intercept else None
        reply = await self._routes()[path](request, body) if reply is None else reply
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)

    def _routes(self):
        own = {
            "llamacpp": {
                "/props": self._props,
                "/apply-template": self._apply_template,
                "/completion": self._completion,
            }
            | {"/tokenize": self._tokenize, "/detokenize": self._detokenize},
            "vllm": {"/tokenize": self._tokenize, "/v1/completions": self._completions},
            "sglang": {
                "/v1/tokenize": self._tokenize,
                "/v1/completions": self._completions,
                "/server_info": self._info,
            },
            "tensorrt_llm": {"/v1/completions": self._completions},
            "text": {"/v1/completions": self._text_completions},
            "ollama": {"/api/version": self._version, "/api/show": self._show}
            | {"/api/chat": self._ollama_chat, "/api/generate": self._generate},
        }[self.kind]
        return {"/v1/models": self._models, "/v1/chat/completions": self._chat, **own}

    async def _models(self, request, body):
        card = {"id": MODEL, "object": "model", "created": 0, "owned_by": _OWNERS.get(self.kind, self.kind)}
        if self.kind in ("vllm", "sglang"):
            card |= {"root": self.tokenizer.name_or_path, "max_model_len": self.context_tokens}
        return {"object": "list", "data": [card | self.card]}

    async def _info(self, request, body):
        return {"tokenizer_path": self.tokenizer.name_or_path, **self.server_info}

    async def _version(self, request, body):
        return {"version": "0.24.0"}

    async def _props(self, request, body):
        return {
            "chat_template": self.tokenizer.chat_template,
            "eos_token": self.tokenizer.eos_token,
            "default_generation_settings": {"n_ctx": self.context_tokens},
        }

    async def _show(self, request, body):
        if body["model"] != MODEL:
            return web.json_response({"error": f"model '{body['model']}' not found"}, status=404)
        vocabulary = self._files.vocabulary
        added, ids = set(vocabulary.added.values()), range(len(self._pieces))
        info = {
            "tokenizer.ggml.tokens": self.tokenizer.convert_ids_to_tokens(list(ids)),
            "tokenizer.ggml.token_type": [3 if n in vocabulary.special else 4 if n in added else 1 for n in ids],
            "tokenizer.ggml.eos_token_id": self.tokenizer.eos_token_id,
        }
        return {"template": "{{ .Prompt }}", "capabilities": ["completion", "thinking"], "model_info": info}

    def _render(self, body, **options):
        goes_on = body.get("continue_final_message", False)
        messages = json.loads(json.dumps(body["messages"]))
        for function in (call["function"] for message in messages for call in message.get("tool_calls") or []):
            if isinstance(function["arguments"], str):
                function["arguments"] = json.loads(function["arguments"])
        return self.tokenizer.apply_chat_template(
            messages,
            tools=body.get("tools"),
            tokenize=False,
            add_generation_prompt=not goes_on,
            continue_final_message=goes_on,
            **body.get("chat_template_kwargs", {}),
            **options,
        )

    async def _apply_template(self, request, body):
        return {"prompt": self._render(body)}

    async def _ollama_chat(self, request, body):
        if body.get("_debug_render_only") or "X-Session-Id" not in request.headers:
            return await self._render_only(request, body)
        deltas = [choice["delta"] for chunk in self.chat_chunks for choice in chunk["choices"]]
        deltas = [self._probed(body)] if is_probe(request) else deltas
        thinks = body["think"] is not False or not self.can_stop_thinking
        messages = (
            {"thinking": each.get("reasoning", "") * thinks, "content": each.get("content", "")}
            | {"tool_calls": each.get("tool_calls")}
            for each in deltas
        )
        ending = {"done": True, "done_reason": "stop", "prompt_eval_count": 300, "eval_count": 80}
        return await self._stream(request, body, chain(({"message": each} for each in messages), [ending]), "{}\n")

    async def _render_only(self, request, body):
        for message in body["messages"]:
            message["reasoning_content"] = message["thinking"]
        return {"_debug_info": {"rendered_template": self._render(body, enable_thinking=body["think"] is not False)}}

    async def _tokenize(self, request, body):
        if self.kind == "sglang" and body.get("continue_final_message") and body.get("add_generation_prompt") is False:
            return web.json_response({"message": "continue_final_message needs add_generation_prompt"}, status=400)
        text = self._render(body) if "messages" in body else body.get("content") or body["prompt"]
        return {"tokens": encode(self.tokenizer, text)}

    async def _detokenize(self, request, body):
        return {"content": self.tokenizer.decode(body["tokens"])}

    def _tokens(self, request, body, ids, limit):
        """Calls keep no state, so the script is played again from the first prompt that this request sent."""
        known = [] if is_probe(request) else self._prompts[request.headers.get("X-Session-Id")]
        prompt = next((prompt for prompt in known if ids[: len(prompt)] == prompt), None)
        if prompt is None:
            known.append(prompt := ids)
        script = (self._idle if is_probe(request) else self.writes)(self.tokenizer.decode(prompt), body)
        for token in ids[len(prompt) :]:
            script.accept(token)
        limit += len(script.output)
        biases = biases.items() if isinstance(biases := body.get("logit_bias", ()), dict) else biases
        while script.goes_on(limit):
            scores = script.scores()
            for token, bias in biases:
                scores[int(token)] += -200 if bias is False else min(bias, 0)
            script.choose(scores)
            yield _Sampled(script.output[-1], scores)

    def _idle(self, prompt, body):
        """It opens a thought unless the template has, and heeds a schema and a bias that forces a token."""
        forced = [self.tokenizer.decode(int(n)) for n, bias in dict(body.get("logit_bias", {})).items() if bias == 100]
        added = [text.decode() for text in self._files.vocabulary.added]
        start = next((text for text in _STARTS if text.startswith(tuple(added))), "")
        opening = "" if start in prompt[-16:] else start
        return Script(self.tokenizer, [*forced, "{}" if "response_format" in body else opening, run_on(20)])

    def _texts(self, tokens, hidden):
        """Each token's text. An open character's comes with its last byte."""
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        return [decode(b"" if token in hidden or self._is_eos(token) else self._pieces[token]) for token in tokens]

    def _ids_of(self, request, text):
        known = self._prompts[request.headers.get("X-Session-Id")]
        first = next((each for each in map(self.tokenizer.decode, known) if text.startswith(each)), "")
        return encode(self.tokenizer, [first, text[len(first) :]])

    def _usage(self, ids):
        details = self.counts_cached and {"cached_tokens": self.counts_cached(ids)}
        return {"choices": [], "usage": {"prompt_tokens": len(ids), "prompt_tokens_details": details}}

    def _top_by_name(self, token, body):
        name = "token_id:{}".format if body.get("return_tokens_as_token_ids") else self.tokenizer.decode
        return {name(each): logprob for each, logprob in token.top.items()}

    def _is_eos(self, token):
        return token in self._files.eos_token_ids

    async def _completion(self, request, body):
        """Control tokens have no text, and the ids inside a character are never sent."""
        shown = [b"" if n in self._files.vocabulary.special else piece for n, piece in enumerate(self._pieces)]
        if body.get("n_probs") and not body.get("stream"):
            top = [{"id": n, "bytes": list(piece)} for n, piece in enumerate(shown)]
            biases = [{"token": token, "bias": None} for token in self._files.eos_token_ids if body["ignore_eos"]]
            return {"completion_probabilities": [{"top_logprobs": top}], "generation_settings": {"logit_bias": biases}}

        def events():
            ids = encode(self.tokenizer, body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
            decode, token = codecs.getincrementaldecoder("utf-8")().decode, None
            for count, token in enumerate(self._tokens(request, body, ids, body.get("n_predict", 1)), 1):
                if (text := decode(shown[token])) or not shown[token]:
                    event = {"content": text, "tokens": [token], "stop": False, "tokens_predicted": count}
                    timings = {"cache_n": len(body["prompt"]) - 3, "prompt_n": 3, "prompt_ms": 6.0}
                    event["timings"] = timings | {"predicted_n": count, "predicted_ms": 10.0 * count}
                    top = [{"id": each, "logprob": logprob} for each, logprob in token.top.items()]
                    step = {"id": token, "logprob": token.logprob, "top_logprobs": top}
                    yield event | ({"completion_probabilities": [step]} if "n_probs" in body else {})
            yield {"content": "", "tokens": [], "stop": True, "stop_type": "eos" if self._is_eos(token) else "limit"}

        return await self._stream(request, body, events())

    async def _completions(self, request, body):
        """vLLM sends three tokens at a time, as under speculation. trtllm-serve leaves the EOS out."""
        if self.kind == "tensorrt_llm" and (unknown := body.keys() & {"return_token_ids", "store", "metadata"}):
            return web.json_response({"object": "error", "message": f"extra fields: {unknown}"}, status=400)
        ids = self._ids_of(request, body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        tokens = list(self._tokens(request, body, ids, body["max_tokens"]))
        ending = {"finish_reason": "stop" if tokens and self._is_eos(tokens[-1]) else "length"}
        if ending["finish_reason"] == "stop" and self.kind != "vllm":
            ending["matched_stop" if self.kind == "sglang" else "stop_reason"] = tokens[-1]
            tokens = tokens[:-1] if self.kind == "tensorrt_llm" else tokens
        size = 3 if self.kind == "vllm" else 1
        texts = self._texts(tokens, tokens if self.kind == "tensorrt_llm" else self._files.vocabulary.special)
        places = (slice(at, at + size) for at in range(0, len(tokens) or 1, size))
        choices = [{"text": "".join(texts[place]), "token_ids": tokens[place]} for place in places]
        for choice in choices if "logprobs" in body else []:
            choice["logprobs"] = {
                "token_logprobs": [token.logprob for token in choice["token_ids"]],
                "top_logprobs": [self._top_by_name(token, body) for token in choice["token_ids"]],
            }
        choices[-1] |= ending
        events = [*({"choices": [choice]} for choice in choices), self._usage(ids), "[DONE]"]
        return await self._stream(request, body, events)

    async def _text_completions(self, request, body):
        if not isinstance(body["prompt"], str) or not isinstance(body.get("logprobs", False), bool):
            return web.json_response({"error": "prompt must be text, and logprobs true or false"}, status=400)
        if not body.get("stream"):
            return {"choices": [{"text": " so", "finish_reason": "length"}]}
        ids = self._ids_of(request, body["prompt"])
        tokens = list(self._tokens(request, body, ids, body["max_tokens"]))
        choices = [{"text": text} for text in self._texts(tokens, encode(self.tokenizer, self.hidden)) if text]
        choices.append({"text": "", "finish_reason": "stop" if tokens and self._is_eos(tokens[-1]) else "length"})
        return await self._stream(request, body, [*({"choices": [each]} for each in choices), self._usage(ids)])

    async def _generate(self, request, body):
        """Text only: no ids, no EOS and no bans."""
        ids, hidden = self._ids_of(request, body["prompt"]), encode(self.tokenizer, self.hidden)

        def events():
            decode, token = codecs.getincrementaldecoder("utf-8")().decode, None
            for token in self._tokens(request, body, ids, body["options"]["num_predict"]):
                if not self._is_eos(token) and token not in hidden and (text := decode(self._pieces[token])):
                    top = [
                        {"token": each, "logprob": logprob} for each, logprob in self._top_by_name(token, {}).items()
                    ]
                    step = {"token": text, "logprob": token.logprob, "top_logprobs": top}
                    logprobs = {"logprobs": [step]} if body.get("logprobs") else {}
                    yield {"response": text, "done": False, **logprobs}
            reason = "stop" if self._is_eos(token) else "length"
            yield {"response": "", "done": True, "done_reason": reason, "prompt_eval_count": len(ids)}

        return await self._stream(request, body, events(), framing="{}\n")

    async def _chat(self, request, body):
        if reason := self.chat_refusal and self.chat_refusal(body):
            return web.json_response({"error": {"message": reason}}, status=400)
        if not body.get("stream"):
            return {"echo": body, "choices": [{"message": self.chat_message}]}
        chunks = [{"choices": [{"delta": self._probed(body), "finish_reason": "length"}]}]
        return await self._stream(request, body, chain(chunks if is_probe(request) else self.chat_chunks, ["[DONE]"]))

    def _probed(self, body):
        """A model with no markers has no thought, and SGLang's cap needs a flag."""
        if not any(text.startswith(tuple(map(bytes.decode, self._files.vocabulary.added))) for text in _STARTS):
            return {"content": "42"}
        ignores_cap = "custom_params" in body and not self.server_info.get("enable_strict_thinking")
        return {"reasoning": run_on(16)} if ignores_cap else self.chat_message

    async def _stream(self, request, body, events, framing="data: {}\n\n"):
        interfere = None if is_probe(request) else self.interfere
        if not is_probe(request):
            self.calls.append((request.path, body, request.headers))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.generating += 1
        try:
            for sent, event in enumerate(events):
                if interfere and (instead := await interfere(request, sent)) is not None:
                    if not isinstance(instead, dict):
                        return instead
                    event = instead
                if not response.prepared:
                    await response.prepare(request)
                await response.write(framing.format(event if event == "[DONE]" else json.dumps(event)).encode())
                await asyncio.sleep(0)
            return response
        except ConnectionError:
            return response
        finally:
            self.generating -= 1


def is_probe(request):
    return request.headers.get("X-Session-Id") == PROBE_AFFINITY


def refusal(message, status=400):
    """For `intercept`."""
    return web.json_response({"error": {"message": message}}, status=status)
