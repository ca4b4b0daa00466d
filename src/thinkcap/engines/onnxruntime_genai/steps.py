"""One steered step of an `og.Generator`. Each returns every row's token and hint."""

from collections.abc import Callable, Sequence
from typing import Any

from thinkcap.core import LEAVE_ALONE, NO_HINT, WANTED_EOS, Directive
from thinkcap.engines._shared.numpy_rows import steer

Sampled = list[tuple[int, int]]


def step_for(generator: Any) -> Callable[[Any, Sequence[Directive]], Sampled]:
    return _speculative_step if _speculates(generator) else _masked_step


def prepare_to_append(generator: Any) -> None:
    """An append skips the last sampled token unless that has been put through the model first."""
    if _speculates(generator):
        _go_back(generator, generator.token_count())
    elif not generator.is_done():
        generator.get_logits()


def _speculates(generator: Any) -> bool:
    return bool(generator.get_speculative_stats()["effective_k"] > 0)


def _masked_step(generator: Any, directives: Sequence[Directive]) -> Sampled:
    hints = [NO_HINT] * len(directives)
    if any(directive is not LEAVE_ALONE for directive in directives):
        logits = generator.get_logits()  # This is a copy.
        hints = [int(steer(row[-1], directive)) for row, directive in zip(logits, directives, strict=True)]
        generator.set_logits(logits)
    generator.generate_next_token()
    return list(zip(generator.get_next_tokens().tolist(), hints, strict=True))


def _speculative_step(generator: Any, directives: Sequence[Directive]) -> Sampled:
    """Setting logits would discard the round's drafts, so the token is judged afterwards, and rarely taken back."""
    (directive,) = directives
    length, hint = generator.token_count(), NO_HINT
    if directive.force is None and directive.exit is None and directive.penalty is None:
        [(token, _)] = _masked_step(generator, [LEAVE_ALONE])
        if directive.permits(token):
            return [(token, NO_HINT)]
        if token in directive.eos:
            directive, hint = Directive(force=directive.eos_redirect), WANTED_EOS
    _go_back(generator, length)
    [(token, seen)] = _masked_step(generator, [directive])
    return [(token, hint or seen)]


def _go_back(generator: Any, length: int) -> None:
    """A rewind is exact only if an append follows it, so the last token to be kept is fed again."""
    last = generator.get_sequence(0)[length - 1]
    generator.rewind_to(length - 1)
    generator.append_tokens([last])
