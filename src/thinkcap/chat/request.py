"""The one request type that the Client and every dialect build."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from thinkcap.core import OPTIONS, Feature, refusal, unsupported

Json = dict[str, Any]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
TEXT_PARTS = ("text", "thinking", "refusal")

MOST_CHOICES = 128
MOST_TOOLS = 10_000
LONGEST_OPTION = 4096
MOST_STOPS, LONGEST_STOP = 1024, 256
MOST_TOP_LOGPROBS = 128


@dataclass(frozen=True)
class Thinking:
    """What the client said about reasoning, in whichever spelling. None means that it did not say."""

    options: Mapping[str, Any] = field(default_factory=dict)  # By their names in `Policy`, checked.
    effort: str | None = None
    enabled: bool | None = None
    shown: bool = True
    required: bool = False  # A `max_tokens` too small to think in is an error, even with no budget.
    in_content: bool = False  # The thought is wanted in the answer's text, between its markers.
    variables: Json = field(default_factory=dict)  # For the template, if it reads them.
    after_tool: bool = False  # This turn follows a tool's result. `Request` sets it from its messages.
    as_sent: Json = field(default_factory=dict, compare=False)  # The fields that servers read, for passing through.

    @property
    def budget(self) -> int | None:
        """The one that the request names for this turn."""
        usual: int | None = self.options.get("budget")
        return self.options.get("after_tool_budget", usual) if self.after_tool else usual

    @property
    def has_budget(self) -> bool:
        return (self.budget or 0) > 0

    @property
    def is_off(self) -> bool:
        return self.enabled is False or self.budget == 0

    @property
    def names_a_limit(self) -> bool:
        """Whether the client must hear of it if the budget cannot be kept. No thought at all needs no room."""
        return self.has_budget or "answer_tokens" in self.options


@dataclass(frozen=True)
class Request:
    """It has `messages` or `prompts`. Messages, tools and all fields are in the form of OpenAI's chat API."""

    model: str | None
    thinking: Thinking
    messages: list[Json] = field(default_factory=list)
    prompts: list[str | list[int]] = field(default_factory=list)
    max_tokens: int | None = None
    n: int = 1
    stream: bool = False
    stop: list[str] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: int | None = None  # The candidates wanted at each step; 0 is the chosen token's alone.
    token_ids: bool = False  # Whether the reply must give the model's own ids.
    running_usage: bool = False  # Whether each chunk of a stream must count the tokens so far.
    template_options: Json = field(default_factory=dict)  # The template's own variables.
    prompt_fields: Json = field(default_factory=dict)  # Others that shape the prompt, as continue_final_message.
    constraint: Json = field(default_factory=dict)  # A schema or grammar, for the answer only.
    upstream_fields: Json = field(default_factory=dict)  # Sampling options, and all else that we do not read.

    def __post_init__(self) -> None:
        if self.n * max(len(self.prompts), 1) > MOST_CHOICES:
            raise refusal("n", f"asks for over {MOST_CHOICES} choices in all; split the request")
        if len(self.stop) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in self.stop):
            raise refusal("stop", f"may hold {MOST_STOPS} strings of up to {LONGEST_STOP} characters")
        for name, value in self.thinking.options.items():
            if isinstance(value, str) and len(value) > LONGEST_OPTION:
                raise refusal(OPTIONS[name].field, f"may hold {LONGEST_OPTION} characters")
        if (self.logprobs or 0) > MOST_TOP_LOGPROBS:
            raise refusal("top_logprobs", f"may be {MOST_TOP_LOGPROBS} at most")
        if len(self.tools) > MOST_TOOLS:
            raise refusal("tools", f"may be {MOST_TOOLS:,} at most")
        if not all(self.tool_names):
            raise refusal("tools", "must each have a name")
        if self.must_call and (not self.tools or self.named_tool not in (None, *self.tool_names)):
            raise refusal("tool_choice", "asks for a tool that is not in tools; add it there")
        if self.prompts and (unkept := unsupported(self.thinking.options, ~Feature.HISTORY)):
            raise refusal(unkept, "needs a chat's messages; with a raw prompt, leave it out")
        if self.thinking.options.get("answer_prefix") and (self.constraint or self.offers_tools):
            raise refusal("answer_prefix", "cannot begin a tool call or an answer under a schema; leave it out")
        if _ends_in_result(self.messages):  # It stays set, since fitting the history can change the last roles.
            object.__setattr__(self, "thinking", replace(self.thinking, after_tool=True))

    @property
    def wants_tokens(self) -> bool:
        return self.logprobs is not None or self.token_ids

    @property
    def priority(self) -> int:
        """It is for the server to refuse one that makes no sense."""
        given = self.upstream_fields.get("priority")
        return given if isinstance(given, int) and abs(given) < 1 << 63 else 0

    @property
    def has_media(self) -> bool:
        contents = (message.get("content") for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(part.get("type") not in TEXT_PARTS for part in parts)

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    @property
    def named_tool(self) -> str | None:
        return self.tool_choice["function"]["name"] if isinstance(self.tool_choice, dict) else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


def _ends_in_result(messages: list[Json]) -> bool:
    """A reminder from the system, or the start of the reply, may follow it."""
    earlier = reversed(messages[:-1] if messages and messages[-1].get("role") == "assistant" else messages)
    roles = (message.get("role") for message in earlier)
    return next((role for role in roles if role not in ("system", "developer")), None) in ("tool", "function")
