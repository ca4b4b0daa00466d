"""Makes a trial at every point of a finished thought, so that any threshold can be replayed from them."""

from collections.abc import Iterator

from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt
from thinkcap.core import TRIAL_TOKENS, Machine, State, TrialToken, UpstreamError
from thinkcap.session.closes.trials import Forks, trial_tokens
from thinkcap.tuning.calibration import Trial
from thinkcap.tuning.results import Recording, Thought
from thinkcap.upstreams.base import Job, Upstream

_CURE = "to tune without trials, give --thresholds ''"


async def record_trials(
    upstream: Upstream, job: Job, machine: Machine, start: State, prompt: Prompt, thought: Thought
) -> Recording:
    forks, trials = Forks(machine), []
    # Last first, so that each finds its prefix still in the server's cache.
    for length, at in reversed([*_points(machine, start, forks, thought.tokens)]):
        call = GenerateRequest(prompt, thought.tokens[:length] + forks.suffix, TRIAL_TOKENS, logprobs=0, greedy=True)
        trials.append(Trial(at, await _ask(upstream, job, machine, call)))
    policy = machine.policy
    return Recording(thought.question, policy.trial_every, policy.trial_text, len(forks.suffix), trials[::-1])


def _points(machine: Machine, state: State, forks: Forks, tokens: list[int]) -> Iterator[tuple[int, int]]:
    """Yields how many tokens in all, and how many of thought, precede each point. There is no point after a cut."""
    for length, token in enumerate(tokens):
        if not machine.directive(state).permits(token) or machine.close_forced(state):
            return
        if machine.in_block(state) and forks.reached(state, token):
            yield length, machine.report(state).reasoning_tokens
        state = machine.advance(state, token)


async def read_to_end(upstream: Upstream, job: Job, call: GenerateRequest) -> list[Chunk]:
    """Returns all the chunks of a call. The last one says how it ended."""
    chunks: list[Chunk] = []

    async def receive(chunk: Chunk) -> bool:
        chunks.append(chunk)
        return True

    await upstream.generate(job, call, receive)
    if not chunks or not chunks[-1].end:
        raise UpstreamError("the upstream's reply broke off")
    return chunks


async def _ask(upstream: Upstream, job: Job, machine: Machine, call: GenerateRequest) -> list[TrialToken]:
    try:
        chunks = await read_to_end(upstream, job, call)
    except UpstreamError as error:
        raise UpstreamError(f"a trial failed: {error}; {_CURE}") from None
    logprobs = {token.logprob for chunk in chunks for token in chunk.tokens}
    if logprobs == {None}:
        raise UpstreamError(f"the upstream gave no log-probabilities; {_CURE}")
    return [token for chunk in chunks for token in trial_tokens(machine, chunk)]
