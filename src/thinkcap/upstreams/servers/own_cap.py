"""What a server's own chat route does with a thought, learnt from a few short chats."""

from thinkcap.chat.request import Json
from thinkcap.core import Fault, UpstreamError
from thinkcap.models.model import Model
from thinkcap.upstreams.base import PROBE_HEADERS, PROBE_QUESTION
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.shapes import ChatChoice, ChatReply

TINY_BUDGET = 2
_LONGEST_CUT = 8  # In tokens, under the tiny budget.
_MAX_TOKENS = 16


class ChatRoute:
    """Each question is asked once, unless the server was busy or failing."""

    def __init__(self, http: Http, model: Model) -> None:
        self._http, self._model = http, model
        self._outcomes: dict[str, ChatChoice | UpstreamError] = {}

    async def ask(self, fields: Json) -> ChatChoice | UpstreamError:
        """The reply to a short chat with these fields, or its refusal."""
        if (key := repr(fields)) not in self._outcomes:
            template = self._model.format.template
            body = {"model": self._model.name, "messages": PROBE_QUESTION, "temperature": 0, "max_tokens": _MAX_TOKENS}
            body |= {"skip_special_tokens": False, "chat_template_kwargs": template.switch.on if template else {}}
            try:
                reply = await self._http.json("/v1/chat/completions", body | fields, ChatReply, PROBE_HEADERS)
                self._outcomes[key] = reply["choices"][0]
            except UpstreamError as error:
                if error.kind is not Fault.REFUSED:
                    raise
                self._outcomes[key] = error
        return self._outcomes[key]

    async def parses_reasoning(self) -> bool:
        """Whether it takes the thought out of the content."""
        reply, markers = await self.ask({}), self._model.format.table.markers
        if isinstance(reply, UpstreamError) or _reasoning(reply):
            return True
        content = reply.get("message", {}).get("content") or ""
        template = self._model.format.template
        opened = template is not None and template.prompt().rstrip().endswith(markers.start)
        return not (markers.start in content or markers.end in content or (opened and content.strip()))

    async def why_not_capped(self, fields: Json) -> str | None:
        """`fields` ask for the tiny budget. Servers accept fields that they do not know, so a 200 proves nothing."""
        reply = await self.ask(fields)
        if isinstance(reply, UpstreamError):
            return f"it refuses {min(fields)} ({reply})"
        thought = _reasoning(reply)
        if not await self.parses_reasoning():
            markers, content = self._model.format.table.markers, reply.get("message", {}).get("content") or ""
            thought = content.partition(markers.end)[0].rpartition(markers.start)[2]
        too_long = len(self._model.format.files.vocabulary.encode(thought.strip().encode())) > _LONGEST_CUT
        return f"it ignores {min(fields)}" if too_long else None


def _reasoning(reply: ChatChoice) -> str:
    message = reply.get("message", {})
    return message.get("reasoning_content") or message.get("reasoning") or ""
