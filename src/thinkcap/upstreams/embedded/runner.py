"""What the embedded upstream needs of an engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, Protocol

from thinkcap.core import Directive

NextDirective = Callable[[], Directive]  # It says what the next token may be.
Accept = Callable[[int, int], bool]  # It takes a sampled token and its hint, and says whether to go on.


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model's own default. A temperature of 0 is greedy."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    bias: Callable[[int], Any] | None = None  # It takes the scores' width, and returns a NumPy vector to add to them.
    observe: Callable[[Any], object] | None = (
        None  # It gets a NumPy copy of each step's scores before they are steered.
    )
    resume: bool = False  # The prompt goes on from an earlier call, whose cache may serve it.


class Runner(Protocol):
    cached_tokens: int  # How much of the latest prompt was not computed again. It is known by the first token.

    def encode(self, prompt: str) -> list[int]:
        """Returns the ids of a rendered prompt, with special tokens recognised and none added."""

    def generate(
        self, prompt_ids: Sequence[int], max_tokens: int, sampling: Sampling, directive: NextDirective, accept: Accept
    ) -> None:
        """Sample each token under `directive()`, and go on while `accept(token, hint)` returns True."""


def reusable(held: Sequence[int], prompt_ids: Sequence[int]) -> int:
    """How many cached tokens serve this prompt. Its last token is always computed, for the scores."""
    return sum(takewhile(bool, map(eq, held, prompt_ids[:-1])))


def load_runner(model: str) -> Runner:
    """Load a model in the engine that its files call for."""
    path = Path(model).expanduser()
    if path.is_file():
        from thinkcap.upstreams.embedded.llama_cpp import LlamaCppRunner

        return LlamaCppRunner(path)
    if (path / "genai_config.json").is_file():
        from thinkcap.upstreams.embedded.onnxruntime_genai import OnnxRunner

        return OnnxRunner(path)
    from thinkcap.upstreams.embedded.transformers import TransformersRunner

    return TransformersRunner(model)
