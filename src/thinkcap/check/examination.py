"""The questions put to a server, one at a time, and the result."""

import shlex
from dataclasses import dataclass
from typing import Literal

from thinkcap.chat.request import Json
from thinkcap.check import verdicts
from thinkcap.check.replies import MARKER, ChatReply, leave_markers_in
from thinkcap.check.verdicts import TINY_BUDGET, TURN_START, FieldVerdict, Finding
from thinkcap.client.async_client import AsyncClient
from thinkcap.client.modes import COSTS
from thinkcap.core import Fault, ModelError, ThinkcapError, UpstreamError
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.completions import Completions
from thinkcap.upstreams.servers.listing import Listing
from thinkcap.upstreams.servers.probe import Kind, recognise

# Each is what some server documents. The gateway takes more, but every one here costs a request.
FIELDS = (
    *("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
    *("max_thinking_tokens", "thinking.budget_tokens", "reasoning.max_tokens", "nvext.max_thinking_tokens"),
    *("chat_template_kwargs.thinking_budget", "custom_params.thinking_budget", "vllm_xargs.thinking_budget"),
)
PROMISES = ("answer_room", "no_stray_marker", "no_second_turn", "stop_in_answer_only")

_QUESTION = "A farm has 35 heads and 94 legs, all of hens and rabbits. How many rabbits are there?"
_FURTHER_QUESTIONS = ("Is 221 a prime number?", "What is 17 times 23?")
_MAX_TOKENS, _CRAMPED_TOKENS = 40, 24
_MID_SENTENCE_BUDGET, _FURTHER_TOKENS = 16, 64
_STALL_SECONDS = 600
_MODELS_NAMED = 8


@dataclass(frozen=True)
class Result:
    url: str
    server: str | None
    model: str
    verdict: Literal["pass", "fail", "unknown"]
    fields: dict[str, FieldVerdict]
    promises: dict[str, Finding]
    cure: str | None
    no_cure: str | None  # Why the gateway could not make a cut on this server.
    mode: str | None  # The one in which the gateway would serve it.
    cost: str | None


async def examine(url: str, model: str | None = None, key: str | None = None, tokenizer: str | None = None) -> Result:
    http = Http(url, key, _STALL_SECONDS)
    try:
        kind, listing = await _recognise(http)
        examination = _Examination(http, model or _only_model(http.url, listing))
        uncapped, fields = await examination.try_fields()
        promises = await examination.try_promises(uncapped, fields)
    except UpstreamError as error:
        if error.kind is Fault.UNAUTHORISED:
            raise ModelError(f"{http.url} wants {'another' if key else 'a'} key; give it with --api-key") from None
        raise ModelError(f"{http.url}: {str(error).replace('the upstream', 'the server', 1)}") from None
    finally:
        await http.close()

    verdict = _overall(fields, promises)
    server = "thinkcap" if uncapped.from_gateway else None if kind.name == Completions.name else kind.name
    mode = cure = no_cure = None
    if not uncapped.from_gateway:
        mode, no_cure = await _try_cut(url, examination.model, key, tokenizer)
    if verdict == "fail" and not uncapped.from_gateway:
        command = ["thinkcap", "serve", "--upstream", http.url, *(("--tokenizer", tokenizer) if tokenizer else ())]
        cure = None if no_cure else shlex.join(command)
    return Result(
        http.url, server, examination.model, verdict, fields, promises, cure, no_cure, mode, mode and COSTS[mode]
    )


async def _recognise(http: Http) -> tuple[Kind, Listing]:
    """A server that lists no models can still be asked about one by name."""
    try:
        return await recognise(http)
    except ModelError:
        return Kind(Completions.name), Listing({"data": []})


async def _try_cut(url: str, model: str, key: str | None, tokenizer: str | None) -> tuple[str | None, str | None]:
    """Tries a cut as the gateway would make it. Returns its mode, and why it failed if it did."""
    source = url if "://" in url else f"http://{url}"
    try:
        async with AsyncClient(source, model=model, api_key=key, tokenizer=tokenizer) as client:
            reply = await client.chat(_QUESTION, budget=TINY_BUDGET, max_tokens=_MAX_TOKENS, temperature=0)
    except ThinkcapError as error:
        return None, f"{error} (see --tokenizer)" if "tokenizer" in error.settings else str(error)
    if reply.report.closed_by != "budget":
        return reply.report.mode, "the model ended its thought before there was anything to cut"
    return reply.report.mode, None if reply.content.strip() else "no answer followed the cut"


class _Examination:
    def __init__(self, http: Http, model: str) -> None:
        self.model = model
        self._http = http
        self._markers_left_in = False
        self._cuts: list[ChatReply] = []

    async def try_fields(self) -> tuple[ChatReply, dict[str, FieldVerdict]]:
        uncapped = await self._ask({})
        capped = {field: await self._try(_spelled(field, TINY_BUDGET)) for field in FIELDS}
        # Where the template opens the thought, only a capped reply gets as far as a marker.
        self._markers_left_in = leave_markers_in([uncapped, *filter(None, capped.values())])
        uncapped = self._read(uncapped)
        capped = {field: reply and self._read(reply) for field, reply in capped.items()}
        fields = {field: verdicts.judge_field(uncapped, reply) for field, reply in capped.items()}
        # Every field that is honoured makes the same cut, so one of them stands for all.
        self._cuts = [reply for field, reply in capped.items() if reply and fields[field] == "honoured"][:1]
        return uncapped, fields

    async def try_promises(self, uncapped: ChatReply, fields: dict[str, FieldVerdict]) -> dict[str, Finding]:
        if reason := verdicts.why_untestable(uncapped):
            return dict.fromkeys(PROMISES, Finding("unknown", reason))
        ample: Json = {}  # A plug-in acts only on requests that name a budget.
        if field := next((field for field, verdict in fields.items() if verdict == "honoured"), None):
            ample = _spelled(field, _MAX_TOKENS)
            for question in _FURTHER_QUESTIONS:
                cut = await self._ask(_spelled(field, _MID_SENTENCE_BUDGET), question, _FURTHER_TOKENS)
                self._cuts.append(self._read(cut))
        cramped = await self._try(ample, _CRAMPED_TOKENS)
        stop = verdicts.stop_string(uncapped)
        stopped = await self._try({"stop": [stop]})
        findings = (
            verdicts.judge_room(uncapped, cramped and self._read(cramped), self._cuts),
            verdicts.judge_answers(self._cuts, MARKER),
            verdicts.judge_answers(self._cuts, TURN_START),
            verdicts.judge_stop(stop, stopped and self._read(stopped)),
        )
        return dict(zip(PROMISES, findings, strict=True))

    async def _try(self, fields: Json, max_tokens: int = _MAX_TOKENS) -> ChatReply | None:
        """Asks the usual question with these fields, and returns None if the server refuses."""
        try:
            return await self._ask(fields, _QUESTION, max_tokens)
        except UpstreamError as error:
            if error.kind not in (Fault.REFUSED, Fault.OVERFLOW):
                raise
            return None

    async def _ask(self, fields: Json, question: str = _QUESTION, max_tokens: int = _MAX_TOKENS) -> ChatReply:
        messages = [{"role": "user", "content": question}]
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}
        return ChatReply.read(await self._http.json("/v1/chat/completions", body))

    def _read(self, reply: ChatReply) -> ChatReply:
        return reply.split_at_markers() if self._markers_left_in or reply.begins_unparsed else reply


def _spelled(field: str, budget: int) -> Json:
    section, _, name = field.rpartition(".")
    beside = {"type": "enabled"} if section == "thinking" else {}  # Anthropic's budget is not valid alone.
    return {section: {name: budget, **beside}} if section else {name: budget}


def _only_model(url: str, listing: Listing) -> str:
    names = [entry.id for entry in listing.bases]
    if not names:
        raise ModelError(f"{url} lists no models at /v1/models; check the URL, or name one with --model")
    if len(names) > 1:
        shown = ", ".join(names[:_MODELS_NAMED]) + (", ..." if names[_MODELS_NAMED:] else "")
        raise ModelError(f"{url} serves {len(names)} models; choose one with --model: {shown}")
    return names[0]


def _overall(fields: dict[str, FieldVerdict], promises: dict[str, Finding]) -> Literal["pass", "fail", "unknown"]:
    seen = {*fields.values(), *(finding.verdict for finding in promises.values())}
    if seen & {"ignored", "broken"} or set(fields.values()) == {"refused"}:
        return "fail"
    return "unknown" if "unknown" in seen else "pass"
