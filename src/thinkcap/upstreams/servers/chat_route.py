"""A server's own chat route, and what it does with a thought, as learnt from a few short chats.

Servers accept fields that they do not know, so a 200 proves nothing. Each fact is read from what the model wrote.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from cachetools import TTLCache

from thinkcap.chat.continuation import Prefill
from thinkcap.chat.form import CONTINUE, merged
from thinkcap.chat.generation import ChatRequest
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.core import Fault, UpstreamError
from thinkcap.models.model import Model
from thinkcap.upstreams.base import PROBE_HEADERS, Cutting, log
from thinkcap.upstreams.servers.chat_spelling import Spelling
from thinkcap.upstreams.servers.chat_stream import read_chat_event, thought_name

ReceiveEvents = Callable[[list[Json]], Awaitable[bool]]
Send = Callable[[Json, Mapping[str, str], ReceiveEvents], Awaitable[bool]]

TINY_BUDGET = 2
_LONGEST_CUT = 8  # In tokens, under the tiny budget.
_MAX_TOKENS = 16
_FAILURE_SECONDS = 10  # A 500 may be how a server refuses a field, or a fault that passes.
_VARIABLES = ("enable_thinking", "thinking")
# Each is how some servers turn thinking on, and off.
_SWITCHES: Sequence[tuple[Json, Json]] = (
    ({"thinking": {"type": "enabled"}}, {"thinking": {"type": "disabled"}}),
    ({"reasoning": {"enabled": True}}, {"reasoning": {"enabled": False}}),
    (
        {"chat_template_kwargs": dict.fromkeys(_VARIABLES, True)},
        {"chat_template_kwargs": dict.fromkeys(_VARIABLES, False)},
    ),
    ({"enable_thinking": True}, {"enable_thinking": False}),
    ({"reasoning_effort": "medium"}, {"reasoning_effort": "none"}),
)
# Some models think only about a question that seems to need it.
_QUESTION = [
    {"role": "user", "content": "How many whole numbers from 1 to 999 are divisible by 3 or by 5, but not by 15?"}
]
_SAMPLE_THOUGHT = (
    "There are 333 multiples of 3, and 199 multiples of 5. The 66 multiples of 15 are in both of those sets, so "
    "I take them away twice. That leaves 400 of them. That is all there is to it, so I will give the number."
)


@dataclass
class Sample:
    """The reply to a short chat."""

    thought: str = ""
    answer: str = ""
    thought_name: str | None = None  # The field in which the thought came.
    prompt_tokens: int = 0
    reasoning_tokens: int = 0


class ChatRoute:
    """Each question is asked once, unless the server was busy or failing."""

    def __init__(self, send: Send, model: Model, is_billed: bool) -> None:
        self._send, self._model, self._is_billed = send, model, is_billed
        self._outcomes: dict[str, Sample | UpstreamError] = {}
        self._failures: TTLCache[str, UpstreamError] = TTLCache(64, _FAILURE_SECONDS)
        self._asking = asyncio.Lock()
        template = model.format.template
        self._spelling = Spelling(
            {"chat_template_kwargs": template.switch.on} if template and template.switch.on else {}
        )
        self._cutting: Cutting | None = None

    async def fields(self, request: Request, call: ChatRequest, messages: list[Json]) -> Json:
        """Those of a call that hold its messages and its limit, and that turn thinking on or off.

        `messages` are the request's, as this server takes them where the call does not go on from a turn.
        """
        if not call.thinks:
            await self.cutting()  # The call before it may have gone to another server.
        fields = self._spelling.stream(call.max_tokens)
        fields |= {} if call.budget.parses_reasoning or self._is_billed else {"skip_special_tokens": False}
        fields |= await self._wish(request.thinking, call.budget.holds) if call.thinks else {}
        return fields | self._spelling.turn(request.messages if call.goes_on else messages, call)

    async def _wish(self, thinking: Thinking, is_capped: bool) -> Json:
        """A request's wish for a thought. Where the template is known, its template options hold that."""
        if self._model.format.template or not (thinking.enabled or thinking.effort or thinking.has_budget):
            return {}
        effort = {"reasoning_effort": thinking.effort}
        takes_effort = thinking.effort and not is_capped and self._thinks(await self.ask(effort))
        return self._spelling.on | (effort if takes_effort else {})

    # Learning.

    async def ask(self, fields: Json, thinks: bool = True) -> Sample | UpstreamError:
        body = {"model": self._model.name, "messages": _QUESTION, **self._spelling.stream(_MAX_TOKENS)}
        body |= {} if self._is_billed else {"temperature": 0, "skip_special_tokens": False}  # A host may refuse these.
        key = repr(body := merged(body, self._spelling.on if thinks else {}, fields))
        async with self._asking:
            if known := self._outcomes.get(key) or self._failures.get(key):
                return known
            if self._is_billed:
                asked = ", ".join(fields) or "a plain chat"
                log.info("probing %s with %s, for %d tokens at most", self._model.name, asked, _MAX_TOKENS)
            outcome = await self._sample(body)
            if isinstance(outcome, UpstreamError) and outcome.kind is Fault.FAILED:
                self._failures[key] = outcome
            else:
                self._outcomes[key] = outcome
            return outcome

    async def _sample(self, body: Json) -> Sample | UpstreamError:
        sample = Sample()

        async def collect(events: list[Json]) -> bool:
            for event in events:
                chunk = read_chat_event(self._model.format.files.vocabulary, event)
                assert chunk.parsed
                sample.thought, sample.answer = sample.thought + chunk.parsed.reasoning, sample.answer + chunk.text
                sample.thought_name = sample.thought_name or thought_name(event)
                sample.prompt_tokens = chunk.prompt_tokens or sample.prompt_tokens
                sample.reasoning_tokens = chunk.parsed.reasoning_tokens or sample.reasoning_tokens
            return len(sample.thought + sample.answer) < 64 * _MAX_TOKENS  # Some hosts do not limit a thought.

        try:
            await self._send(body, PROBE_HEADERS, collect)
        except UpstreamError as error:
            if error.kind not in (Fault.REFUSED, Fault.MISSING, Fault.FAILED):
                raise
            return error
        return sample

    async def finds_thought(self) -> bool:
        """For a model whose markers are unknown: whether it thinks, if need be when it is told to."""
        spelling = self._spelling
        if "stream_options" in _refusal_of(await self.ask({})):
            spelling.asks_for_usage = False
        if "max_completion_tokens" in _refusal_of(await self.ask({})):
            spelling.limit_name = "max_completion_tokens"
        if isinstance(plain := await self.ask({}), Sample) and not self._thinks(plain):
            spelling.on = await self.first_that_works([on for on, _ in _SWITCHES], self._thinks) or {}
            plain = await self.ask({})
        if self._is_billed:
            if isinstance(plain, UpstreamError):
                raise plain  # It may be for want of credit, so nothing is concluded.
            spelling.keep_only(plain.thought_name)
        return self._thinks(plain)

    async def first_that_works(self, choices: list[Json], works: Callable[[Sample], bool]) -> Json | None:
        """Mostly none does. One chat with all of them shows that, unless the server refuses unknown fields."""
        if isinstance(reply := await self.ask(merged(*choices)), UpstreamError) or works(reply):
            for fields in choices:
                if isinstance(reply := await self.ask(fields), Sample) and works(reply):
                    return fields
        return None

    async def parses_reasoning(self) -> bool:
        """Whether it takes the thought out of the content."""
        reply, markers = await self.ask(await self._insisting()), self._model.format.table.markers
        if isinstance(reply, UpstreamError) or reply.thought:
            return True
        shows_marker = markers.start in reply.answer or markers.end in reply.answer
        return not (shows_marker or (reply.answer.strip() and await self._opens_thought(self._spelling.on)))

    async def _insisting(self) -> Json:
        """The fields that make the model think, if it would close its thought at once. That would show nothing."""
        if self._model.has_vocabulary and isinstance(plain := await self.ask({}), Sample) and not self._thinks(plain):
            end = self._model.format.files.vocabulary.encode(self._model.format.table.markers.end.encode())[0]
            if self._thinks(await self.ask(ban := {"logit_bias": {str(end): -100}})):
                return ban
        return {}

    async def _opens_thought(self, fields: Json) -> bool:
        return await asyncio.to_thread(self._model.opens_thought, fields.get("chat_template_kwargs", {}))

    async def why_not_capped(self, fields: Json) -> str | None:
        """`fields` ask for the tiny budget."""
        if isinstance(reply := await self.ask(fields | await self._insisting()), UpstreamError):
            return f"it refuses {min(fields)} ({reply})"
        if not await self.parses_reasoning():
            markers = self._model.format.table.markers
            reply = Sample(reply.answer.partition(markers.end)[0].rpartition(markers.start)[2])
        return None if self.is_cut(reply) else f"it ignores {min(fields)}"

    def is_cut(self, reply: Sample) -> bool:
        return max(self._model.count(self._thought_in(reply)), reply.reasoning_tokens) <= _LONGEST_CUT

    def is_short(self, reply: Sample) -> bool:
        """A host that takes a tiny budget for "off" would take another for an effort, and keep neither."""
        return bool(self._thought_in(reply) or reply.reasoning_tokens) and self.is_cut(reply)

    async def cutting(self) -> Cutting:
        """A "no" is worked out again, since it may rest on a failure that has passed."""
        if self._cutting is None or self._cutting.why_not:
            self._cutting = await self._find_cutting()
        return self._cutting

    async def _find_cutting(self) -> Cutting:
        plain, spelling = await self.ask({}), self._spelling
        if isinstance(plain, UpstreamError):
            return Cutting(why_not=f"it refuses a plain chat ({plain})")
        spelling.off = await self._find_off(plain)
        if plain.reasoning_tokens and not self._thought_in(plain):
            return Cutting(turns_off=spelling.off is not None, why_not="it does not show its thought")
        spelling.prefill = await self._find_prefill(plain)
        if spelling.off is None and spelling.prefill is None:
            return Cutting(why_not="it continues no thought, and thinking cannot be turned off")
        return Cutting(prefills=spelling.prefill is not None, turns_off=spelling.off is not None)

    async def _find_off(self, plain: Sample) -> Json | None:
        template = self._model.format.template
        own = [{"chat_template_kwargs": template.switch.off}] if template and template.switch.off else []
        unasked: list[Json] = [{}] if self._spelling.on and not template else []
        for fields in (*own, *unasked, *(off for _, off in _SWITCHES)):
            # A server with no parser would send the thought of a prompt that opens one as the answer.
            can_tell = await self.parses_reasoning() or not await self._opens_thought(fields)
            if can_tell and isinstance(reply := await self.ask(fields, thinks=False), Sample):
                # A field that leaves a known template's prompt as it is has turned off only the parser.
                is_same_prompt = template and fields not in own and 0 < reply.prompt_tokens == plain.prompt_tokens
                if self._answers_at_once(reply) and not is_same_prompt:
                    return fields
        return None

    async def _find_prefill(self, plain: Sample) -> Prefill | None:
        """A server may begin afresh, or its template may drop the thought. Then the prompt does not grow by it."""
        for prefill in await self._prefills():
            messages = [*_QUESTION, prefill.message(_SAMPLE_THOUGHT, "")]
            reply = await self.ask({"messages": messages, **prefill.fields})
            if isinstance(reply, Sample) and reply.prompt_tokens - plain.prompt_tokens >= len(_SAMPLE_THOUGHT.split()):
                # Only the text is read, since SGLang counts all that follows a prefill as thought.
                thought = "" if reply.thought.strip() == _SAMPLE_THOUGHT else reply.thought
                if self._answers_at_once(Sample(thought, reply.answer)):
                    return prefill
        return None

    async def _prefills(self) -> list[Prefill]:
        markers = self._model.format.table.markers
        start = "" if await self._opens_thought(self._spelling.on) else markers.opening
        hosts = Prefill(markers, {}, marks={"prefix": True, "partial": True})  # DeepSeek's and Moonshot's.
        servers = [Prefill(markers, CONTINUE), Prefill(markers, {"continue_final_message": True}, start=start)]
        return [hosts, *servers] if self._is_billed else servers

    def _answers_at_once(self, reply: Sample | UpstreamError) -> bool:
        return isinstance(reply, Sample) and bool(reply.answer.strip()) and not self._thinks(reply)

    def _thinks(self, reply: Sample | UpstreamError) -> bool:
        return isinstance(reply, Sample) and bool(self._thought_in(reply) or reply.reasoning_tokens > TINY_BUDGET)

    def _thought_in(self, reply: Sample) -> str:
        markers = self._model.format.table.markers
        inline = reply.answer.partition(markers.start)[2].partition(markers.end)[0]
        return (reply.thought or inline).strip()


def _refusal_of(reply: Sample | UpstreamError) -> str:
    return str(reply) if isinstance(reply, UpstreamError) else ""
