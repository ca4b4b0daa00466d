"""Reads one call to a chat route as thought and answer, whether or not the upstream has told them apart."""

from thinkcap.chat.generation import CallPiece, ChatRequest, ChatWay, Chunk
from thinkcap.chat.request import Request
from thinkcap.core import Delta, Machine, Policy, Transcript
from thinkcap.models.model import Model

Read = tuple[str, list[str | CallPiece]]  # New thought, and new parts of the answer.


class ChatReader:
    def __init__(self, model: Model, request: Request, call: ChatRequest, way: ChatWay) -> None:
        self._vocabulary, self._thinks = model.format.files.vocabulary, call.thinks
        needs_splitter = model.reasons and not (call.thinks and call.budget.parses_reasoning)
        self._splitter = _splitter(model, request, call.thinks, way.opens_thought) if needs_splitter else None
        self._said, self._held = call.answer, ""

    def read(self, chunk: Chunk) -> Read:
        assert chunk.parsed
        thought, text = chunk.parsed.reasoning, chunk.text
        if thought and self._thinks:
            self._splitter = None  # It parses after all.
        if self._splitter:
            deltas = [*map(self._splitter.append, self._vocabulary.encode(text.encode()))]
            thought += "".join(delta.reasoning for delta in deltas)
            text = "".join(delta.content for delta in deltas)
        return thought, [*filter(None, [self._new(text)]), *chunk.parsed.calls]

    def finish(self) -> Read:
        last = self._splitter.finish() if self._splitter else Delta("", "")
        return last.reasoning, [*filter(None, [self._new(last.content)])]

    def _new(self, text: str) -> str:
        """Asked for the rest of an answer, some servers and models first repeat its start."""
        if not self._said:
            return text
        self._held += text
        if self._said.startswith(self._held):
            return ""
        text, self._said = self._held.removeprefix(self._said), ""
        return text


def _splitter(model: Model, request: Request, thinks: bool, opened: bool) -> Transcript:
    """After a close, a stray marker is dropped, and a new block is no part of the answer."""
    machine = Machine(model.format.table, Policy(budget=None if thinks else 0, tools=bool(request.tools)))
    state = machine.start(machine.vocabulary.encode(machine.markers.start.encode()) if opened or not thinks else [])
    return Transcript(machine, machine.replay(state, machine.forced_run(state)))
