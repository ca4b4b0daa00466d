"""Steering on text, for servers that take no token ids. Counts can be a little off, since text is spelled again."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt, TextPrompt
from thinkcap.chat.images import Image
from thinkcap.core import BudgetError, Fault, Machine, Phase, Policy, UpstreamError
from thinkcap.models.model import Model

_PROMPT_TAIL = 16384  # Characters in which the current turn is looked for.
_IMAGE_TOKENS = 768  # What Ollama itself assumes of an image that it has not read.
_FORCED = 100  # The strongest bias that OpenAI's API allows.

Probe = Callable[..., Awaitable[Chunk]]  # As `Backend._probe`.


def text_prompt(model: Model, text: str, images: tuple[Image, ...] = ()) -> TextPrompt:
    tail = text[-_PROMPT_TAIL:]
    ids = model.format.files.vocabulary.encode(tail.encode())
    return TextPrompt(text, ids, len(ids) * len(text) // max(len(tail), 1) + _IMAGE_TOKENS * len(images), images)


def decode(model: Model, tokens: Iterable[int]) -> str:
    return b"".join(map(model.format.files.vocabulary.piece, tokens)).decode(errors="replace")


class VisibleMarkers:
    """Some servers give an added token no text. A thought whose markers went unseen would arrive as the answer."""

    def __init__(self, model: Model, probe: Probe) -> None:
        self._model, self._probe = model, probe
        self._markers, self._vocabulary = model.format.table.markers, model.format.files.vocabulary
        self._hidden: set[int] = set()
        self._is_settled = self._vocabulary.special.isdisjoint(self._added(self._markers.start, self._markers.close))

    @property
    def unsteerable_reason(self) -> str | None:
        hidden = self._hidden_text(self._markers.close)
        return hidden and f"the server leaves {hidden} out of the text, and returns no token ids"

    def fitted(self, model: Model) -> Model:
        if not (hidden := self._hidden_text(*self._markers.tool_openers)):
            return model
        return replace(model, calls=None, why_no_calls=f"the server leaves {hidden} out of the text")

    async def learn(self, prompt: Prompt, can_force: bool) -> None:
        """Make the server write each marker if it takes biases, or else see whether a thought opens in plain sight."""
        assert isinstance(prompt, TextPrompt)
        markers = self._markers
        tokens = self._added(markers.start, markers.close, *markers.tool_openers)
        if tokens and can_force and await self._can_force(prompt):
            self._hidden = {token for token in tokens if not (await self._forced(prompt, token)).strip()}
            self._is_settled = True
        elif self._added(markers.start) and await self._opens_unseen(prompt):
            self._hidden, self._is_settled = tokens, True

    async def readied(self, prompt: TextPrompt) -> Prompt:
        """A chat's prompt, after which the thought's start cannot be missed."""
        if not self._is_settled and await self._opens_unseen(prompt):
            raise BudgetError(
                f"the server leaves {self._markers.start} out of the text and returns no token ids, so the thought "
                f"of {self._model.name} cannot be told from its answer; serve it with llama.cpp, vLLM or SGLang"
            )
        if self._hidden_text(self._markers.start):
            machine = Machine(self._model.format.table, Policy())
            phase = machine.phase(machine.start(prompt.last_ids))
            if phase is Phase.BEFORE and self._markers.end not in prompt.text[-64:]:
                return text_prompt(self._model, prompt.text + self._markers.start, prompt.images)
        return prompt

    async def _opens_unseen(self, prompt: TextPrompt) -> bool:
        """The model is left to open its thought, even where the template would."""
        unopened = prompt.text.rstrip().removesuffix(self._markers.start)
        text = unopened if unopened != prompt.text.rstrip() else prompt.text
        first = await self._probe(GenerateRequest(text_prompt(self._model, text), [], 1))
        self._is_settled |= any(token.id in self._vocabulary.special for token in first.tokens)
        return first.end == "length" and not first.text

    async def _can_force(self, prompt: Prompt) -> bool:
        try:
            return (await self._forced(prompt, self._vocabulary.encode(b"7")[0])).strip() == "7"
        except UpstreamError as error:
            if error.kind is not Fault.REFUSED:
                raise
            return False

    async def _forced(self, prompt: Prompt, token: int) -> str:
        return (await self._probe(GenerateRequest(prompt, [], 1), logit_bias={str(token): _FORCED})).text

    def _added(self, *texts: str) -> set[int]:
        added, parts = (
            self._vocabulary.added,
            (part for text in texts for part in self._vocabulary.split(text.encode())),
        )
        return {added[part] for part in parts if part in added} - self._model.format.eos_token_ids

    def _hidden_text(self, *texts: str) -> str | None:
        hidden = self._hidden and self._hidden & self._added(*texts)
        return decode(self._model, [min(hidden)]) if hidden else None
