"""Reads one call to a chat route as thought and answer, whether or not the upstream has told them apart."""

from thinkcap.chat.generation import CallPiece, ChatRequest, ChatWay, Chunk
from thinkcap.chat.request import Request
from thinkcap.core import Delta, Machine, Policy, Transcript, unfinished
from thinkcap.models.model import Model

Read = tuple[str, list[str | CallPiece]]  # New thought, and new parts of the answer.


class ChatReader:
    def __init__(self, model: Model, request: Request, call: ChatRequest, way: ChatWay) -> None:
        may_hold_markers = not (call.thinks and call.budget.parses_reasoning) or way.is_billed
        self._splitter: Transcript | None = None
        if model.reasons and may_hold_markers and not call.answer:
            self._splitter = _splitter(model, request, call.thinks, way.opens_thought)
        self._thinks, self._marker_start = call.thinks, ""
        self._prefill = call.thought.strip() if call.prefills else ""
        self._said, self._held, self._has_begun = call.answer, "", bool(call.answer)

    def read(self, chunk: Chunk) -> Read:
        assert chunk.parsed
        thought, text = chunk.parsed.reasoning, chunk.text
        if thought and self._thinks:  # It parses after all, and any blank that came first was no answer.
            self._splitter, self._held = None, ""
        elif thought and self._prefill.startswith(thought.strip()):  # Some servers repeat it.
            thought, self._prefill = "", self._prefill.removeprefix(thought.strip()).lstrip()
        if self._splitter:
            markers, text = self._splitter.machine.markers, self._marker_start + text
            self._marker_start = unfinished(text, (markers.start, markers.end))
            inline, text = _split(self._splitter, text.removesuffix(self._marker_start))
            thought += inline
        return thought, [*filter(None, [self._new(text)]), *chunk.parsed.calls]

    def finish(self) -> Read:
        deltas = [_split(self._splitter, self._marker_start), self._splitter.finish()] if self._splitter else []
        thought, text = _joined(deltas)
        return thought, [*filter(None, [self._new(text)])]

    def _new(self, text: str) -> str:
        """A blank may yet be followed by a thought. Asked for the rest of an answer, some first repeat its start."""
        self._held += text
        if self._said.startswith(self._held) or (self._held.isspace() and not self._has_begun):
            return ""
        text = self._held.removeprefix(self._said)
        self._said, self._held, self._has_begun = "", "", True
        return text


def _splitter(model: Model, request: Request, thinks: bool, opened: bool) -> Transcript:
    """After a close, a stray marker is dropped, and a new block is no part of the answer."""
    machine = Machine(model.format.table, Policy(budget=None if thinks else 0, tools=bool(request.tools)))
    state = machine.start(machine.vocabulary.encode(machine.markers.start.encode()) if opened or not thinks else [])
    return Transcript(machine, machine.replay(state, machine.forced_run(state)))


def _split(splitter: Transcript, text: str) -> Delta:
    return _joined([*map(splitter.append, splitter.machine.vocabulary.encode(text.encode()))])


def _joined(deltas: list[Delta]) -> Delta:
    return Delta("".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas))
