"""All that probes have shown of one model on one server."""

from dataclasses import dataclass

from thinkcap.upstreams.base import Capabilities


@dataclass(frozen=True)
class Learned(Capabilities):
    """The defaults are what is assumed until a probe shows otherwise."""

    context_tokens: int | None = None
    output_tokens: int | None = None  # The operator's cap on a response.
    takes_bans: bool = True  # And other biases.
    has_tried_bans: bool = False
    checks_text: bool = True  # Its stream has both ids and their text.
    # These are of OpenAI's Completions route.
    returns_ids: bool = True
    adds_bos: bool = False  # To a prompt that is text.
    takes_extras: bool = True  # Fields beyond the oldest form of the route.
    applies_schemas: bool | None = None  # Where no thought has been closed. It is probed at the first need.

    def summary(self) -> str:
        if self.unsteerable_reason:
            return f"it is served on the chat route, and not steered, since {self.unsteerable_reason}"
        facts = (
            "steered on token ids" if self.token_ids else "steered on text, so counts can be a little off",
            not self.takes_bans and "no bans, so a model that insists can end with no answer",
            not self.logprobs and "no log-probabilities, so no close on confidence",
            not self.schemas and "no schemas",
            f"context of {self.context_tokens or 'unknown'} tokens",
            self.output_tokens and f"at most {self.output_tokens} in a response",
            self.slots and f"runs {self.slots} at once",
        )
        return "; ".join(fact for fact in facts if isinstance(fact, str))
