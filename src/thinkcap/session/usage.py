"""What an upstream says of a choice's cost, put together from its calls."""

from thinkcap.chat.generation import Chunk, GenerateRequest, Timings

_SUMMED = ("prompt_n", "prompt_ms", "predicted_n", "predicted_ms", "draft_n", "draft_n_accepted")


class Usage:
    """Each count is None if the upstream did not give it."""

    def __init__(self) -> None:
        self.prompt_tokens: int | None = None
        self._cached_tokens: int | None = None
        self._timings: list[Timings] = []  # The latest of each call.
        self._resumed_after = 0

    def begin(self, call: GenerateRequest) -> None:
        self._timings.append({})
        self._resumed_after = len(call.generated)

    def add(self, chunk: Chunk) -> None:
        if chunk.prompt_tokens and self.prompt_tokens is None:
            self.prompt_tokens = chunk.prompt_tokens - self._resumed_after
        # A later call finds the prompt cached by the first, which says nothing of what the request was spared.
        if chunk.cached_tokens is not None and len(self._timings) == 1:
            self._cached_tokens = chunk.cached_tokens
        if chunk.timings:
            self._timings[-1] = chunk.timings

    def cached_within(self, prompt_tokens: int) -> int | None:
        """The first call's prompt is longer than the request's where it begins with a forced close."""
        return self._cached_tokens and min(self._cached_tokens, self.prompt_tokens or prompt_tokens)

    def timings(self) -> Timings | None:
        calls = [each for each in self._timings if each]
        if not calls:
            return None
        total = dict(calls[0])
        for name in _SUMMED:
            if counts := [each[name] for each in calls if name in each]:
                total[name] = sum(counts)
        for stage in ("prompt", "predicted"):
            tokens, milliseconds = total.get(f"{stage}_n"), total.get(f"{stage}_ms")
            if len(calls) > 1 and tokens and milliseconds:
                total[f"{stage}_per_token_ms"] = milliseconds / tokens
                total[f"{stage}_per_second"] = 1000 * tokens / milliseconds
        return total
