"""The list of budget options, how they are resolved, and the arithmetic that leaves room for the answer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypedDict

from thinkcap.core.errors import BudgetError, ContextError, refusal
from thinkcap.core.hesitation import DEFAULT_WORDS
from thinkcap.core.options import Feature, Option
from thinkcap.core.trials import DEFAULT_TRIAL_EVERY
from thinkcap.core.values import UNLIMITED, hint

MOST_RESERVED = 4096
WIDEST_WINDOW = 64
DEFAULT_BREVITY = (
    "Think in terse notes, with only a few words for each step. Do not restate the question or double-check. "
    "Stop thinking as soon as you have the answer."
)


@dataclass(frozen=True)
class Policy:
    """One request's options, checked on construction. The fields that carry an `Option` are the ones that users set."""

    budget: Annotated[
        int | None, Option("thinking_budget", int, "The most tokens of thought.  [default: -1, no ceiling]", least=-1)
    ] = None
    after_tool_budget: Annotated[
        int | None,
        Option("after_tool_budget", int, "The budget for the turn after a tool's result.", Feature.HISTORY, least=-1),
    ] = None
    answer_tokens: Annotated[
        int | None,
        Option(
            "answer_tokens",
            int,
            "Tokens kept for the answer.  [default: a quarter of max tokens, at most 4096]",
            least=1,
        ),
    ] = None
    message: Annotated[
        str | None,
        Option("thinking_message", str, "Words to put at the end of a thought that is cut.", Feature.MESSAGE, off=""),
    ] = None
    answer_prefix: Annotated[
        str | None,
        Option("answer_prefix", str, "Words that begin the answer after a forced close.", Feature.PREFIX, off=""),
    ] = None
    brevity: Annotated[
        str | None,
        Option(
            "brevity",
            str,
            "Words that ask for a short thought, or true for thinkcap's own.",
            Feature.HISTORY,
            off="",
            on=DEFAULT_BREVITY,
        ),
    ] = None
    hesitation_penalty: Annotated[
        float | None,
        Option(
            "hesitation_penalty",
            float,
            'Lower the logits of "Wait" and words like it by this much, in the thought alone.',
            Feature.BIAS,
            off=0,
            most=100,
        ),
    ] = None
    hesitation_words: Annotated[
        str | None,
        Option(
            "hesitation_words",
            str,
            f"The words that the penalty lowers.  [default: {DEFAULT_WORDS}]",
            Feature.BIAS,
            off="",
            most_items=64,  # Each has up to four tokens, and servers limit the number of biases.
            requires="hesitation_penalty",
        ),
    ] = None
    window: Annotated[
        int | None,
        Option(
            "thinking_window",
            int,
            "How early a cut may come at a sentence end; 0 is exact.  [default: a tenth of the budget, at most 64]",
            Feature.RULE,
            off=0,
        ),
    ] = None
    tools: bool | None = None  # Whether the prompt offers any. With None, that is read from the prompt.
    loop_rescue: Annotated[
        bool,
        Option("loop_rescue", bool, "Close a thought that repeats itself.  [default: on]", Feature.RULE, off=False),
    ] = True
    confidence_margin: Annotated[
        float | None,
        Option(
            "confidence_margin",
            float,
            "Close at a sentence end if the end marker's log-probability is this near the best token's.",
            Feature.SCORES,
            off=0,
        ),
    ] = None
    think_seconds: Annotated[
        float | None, Option("think_seconds", float, "Close a thought this long after it began.", Feature.CLOCK)
    ] = None
    answer_within: Annotated[
        float | None,
        Option("answer_within", float, "Begin the answer this many seconds after the request arrived.", Feature.CLOCK),
    ] = None
    trial_threshold: Annotated[
        float | None,
        Option(
            "trial_threshold",
            float,
            "Close a thought once each token of a trial answer is this likely. `thinkcap tune` finds the value.",
            Feature.FORK | Feature.SCORES,
            off=0,
            most=1,
        ),
    ] = None
    trial_every: Annotated[
        int | None,
        Option(
            "trial_every",
            int,
            f"Tokens of thought between trial answers.  [default: {DEFAULT_TRIAL_EVERY}]",
            Feature.FORK,
            least=1,
            requires="trial_threshold",
        ),
    ] = None
    trial_text: Annotated[
        str | None,
        Option(
            "trial_text",
            str,
            "Words that lead into a trial answer.  [default: a boxed one]",
            Feature.FORK,
            off="",
            requires="trial_threshold",
        ),
    ] = None
    max_budget: int | None = None  # An operator's ceiling on `budget`.

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            object.__setattr__(self, name, option.checked(name, getattr(self, name)))
        if self.answer_prefix:  # No answer is shown with whitespace before it.
            object.__setattr__(self, "answer_prefix", self.answer_prefix.lstrip())
        if not isinstance(self.tools, bool | None):
            raise BudgetError(f"tools must be True or False, whether the prompt offers any; got {self.tools!r}")

    @property
    def ceiling(self) -> int:
        limits = (limit for limit in (self.budget, self.max_budget) if limit is not None and limit >= 0)
        return min(limits, default=UNLIMITED)

    @property
    def idle_options(self) -> dict[str, str]:
        """Those that are set but do nothing, each with the option that it lacks."""
        return {
            name: option.requires
            for name, option in OPTIONS.items()
            if option.requires and option.is_asked(getattr(self, name)) and getattr(self, option.requires) is None
        }

    def refuse_idle(self, named: Collection[str]) -> None:
        for name, lacked in self.idle_options.items():
            if name in named:
                raise refusal(name, f"does nothing without {lacked}; give that too, or leave it out")

    def reserve(self, max_tokens: int) -> int:
        """The tokens kept back for the answer."""
        return self.answer_tokens or max(1, min(max_tokens // 4, MOST_RESERVED))

    def call_bound(self, thought_tokens: int) -> int | None:
        """A `max_tokens` that stops a runaway thought, yet seldom an answer that the model begins by itself."""
        return None if thought_tokens > UNLIMITED // 2 else thought_tokens + (self.answer_tokens or MOST_RESERVED)

    @staticmethod
    def message_fits(budget: int, words: int, thought: int) -> bool:
        """Whether a wrap-up message of `words` tokens is written, if the thought then has at least `thought`."""
        return 2 * words <= budget and thought <= budget

    def writes_prefix(self, words: int, max_tokens: int | None, tools: bool | None) -> bool:
        """Whether a prefix of `words` tokens follows a cut. With tools, it would stand where a call may begin."""
        fits = max_tokens is None or 2 * words <= self.reserve(max_tokens)
        return bool(words) and fits and not tools and self.ceiling > 0

    def landing_window(self, budget: int) -> int:
        """How many of the budget's last tokens may end the thought at a line or sentence end."""
        return min(budget // 10, WIDEST_WINDOW) if self.window is None else self.window


OPTIONS: dict[str, Option] = {
    each.name: option for each in fields(Policy) for option in getattr(each.type, "__metadata__", ())
}


class Keywords(TypedDict, total=False):
    """The options as keywords, for type checkers. Adapters take `budget` by position, so it is not here."""

    after_tool_budget: int | None
    answer_tokens: int | None
    message: str | None
    answer_prefix: str | None
    brevity: str | bool | None
    hesitation_penalty: float | None
    hesitation_words: str | Sequence[str] | None
    window: int | None
    loop_rescue: bool
    confidence_margin: float | None
    think_seconds: float | None
    answer_within: float | None
    trial_threshold: float | None
    trial_every: int | None
    trial_text: str | None


def pick_options(given: Mapping[str, Any], others: Collection[str] = ()) -> dict[str, Any]:
    """The options among `given` that have a value, checked. A name that is not one of `others` either is refused."""
    if unknown := given.keys() - OPTIONS.keys() - set(others):
        name = min(unknown)
        raise BudgetError(f"there is no option {name!r}; {hint(name, (*OPTIONS, *others))}")
    return {name: option.checked(name, given[name]) for name, option in OPTIONS.items() if given.get(name) is not None}


def resolve(*layers: Mapping[str, Any], **facts: Any) -> Policy:
    """The first layer that gives an option decides it. `facts` are the policy's fields that are not options."""
    return Policy(
        **{name: value for layer in reversed(layers) for name, value in layer.items() if value is not None}, **facts
    )


def unsupported(options: Mapping[str, Any], features: Feature) -> str | None:
    """The first of these options that needs more than `features`."""
    asked = (name for name, value in options.items() if OPTIONS[name].is_asked(value))
    return next((name for name in asked if OPTIONS[name].needs not in features), None)


def fit_context(max_tokens: int | None, prompt_tokens: int, context_tokens: int | None) -> int | None:
    """Bound `max_tokens` by the room that the prompt leaves in the context window."""
    if context_tokens is None:
        return max_tokens
    room = context_tokens - prompt_tokens
    if room <= 0:
        raise ContextError(  # Agents compact their history when they read these first words.
            f"prompt is too long: it has {prompt_tokens} tokens and the model's context holds {context_tokens}; "
            "shorten the prompt"
        )
    return room if max_tokens is None else min(max_tokens, room)


def fit_declared_context(max_tokens: int | None, prompt_tokens: int, context_tokens: int | None) -> int | None:
    """The same, but a longer prompt is not refused: the model may run with more context than its files declare."""
    return fit_context(max_tokens, prompt_tokens, context_tokens if prompt_tokens < (context_tokens or 0) else None)
