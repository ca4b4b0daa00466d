"""Many prompts under the same keywords. No finished reply is lost to another prompt's error, or to an interrupt."""

import logging
from collections.abc import Awaitable, Callable, Iterable

from thinkcap.chat.request import Request
from thinkcap.client.driver import together
from thinkcap.client.keywords import ChatKeywords, Messages, Question
from thinkcap.client.progress import progress_bar
from thinkcap.client.reply import Reply
from thinkcap.core import ThinkcapError, refusal, whole_number

log = logging.getLogger("thinkcap")


class Batch:
    def __init__(self, prompts: Iterable[Messages], concurrency: int, progress: bool, keywords: ChatKeywords) -> None:
        if isinstance(prompts, str):
            raise refusal("prompts", "must be a list; use chat for one prompt")
        self._question, self._prompts, self._progress = Question(keywords), [*prompts], progress
        self._workers = min(whole_number("concurrency", concurrency, least=1) or 1, len(self._prompts))
        self._done: dict[int, Reply | ThinkcapError] = {}

    async def run(self, ask: Callable[[Request], Awaitable[Reply]]) -> None:
        waiting = enumerate(self._prompts)

        async def work() -> None:
            for number, prompt in waiting:
                try:
                    self._done[number] = await ask(self._question.request(prompt))
                except Exception as error:
                    self._done[number] = _as_thinkcap_error(error)
                advance(failed=isinstance(self._done[number], ThinkcapError))

        with progress_bar("prompts", len(self._prompts), shown=self._progress) as advance:
            await together(work() for _ in range(self._workers))

    def results(self) -> list[Reply | ThinkcapError]:
        """Returns a reply or an error for each prompt, even if the run was interrupted."""
        if len(self._done) < len(self._prompts):
            log.warning("the batch was interrupted with %d of %d prompts done", len(self._done), len(self._prompts))
        why = "the batch was interrupted before this prompt had its reply; ask it again"
        return [self._done.get(number) or ThinkcapError(why) for number in range(len(self._prompts))]


def _as_thinkcap_error(error: Exception) -> ThinkcapError:
    """Callers tell a failure from a reply by this one type."""
    if isinstance(error, ThinkcapError):
        return error
    wrapped = ThinkcapError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
