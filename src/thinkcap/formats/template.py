"""A chat template, rendered with sentinels to see what it does."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from thinkcap.core import ContextError, FormatError
from thinkcap.formats.imports import chat_template_utils
from thinkcap.formats.prompt_limit import check_progress
from thinkcap.formats.text import is_about_thought

Message = Mapping[str, Any]
Renderer = Callable[[Sequence[Message], Mapping[str, Any]], str]  # It renders a template that is not Jinja.

QUESTION, FOLLOW_UP, THOUGHT, ANSWER, TOOL, RESULT = (f"zq{name}qz" for name in "ABCDEF")
CALL_ID = "call00001"  # Mistral's templates insist on nine characters.
_USER = {"role": "user", "content": QUESTION}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": TOOL, "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
    }
]
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
# The ways in which templates take an earlier turn's thought and answer.
THOUGHT_SHAPES: dict[str, Callable[[str, str], dict[str, Any]]] = {
    "fields": lambda thought, answer: {"content": answer, **dict.fromkeys(THOUGHT_FIELDS, thought)},
    "parts": lambda thought, answer: {"content": _said({"type": "thinking", "thinking": thought}, "text", answer)},
    "blocks": lambda thought, answer: {
        "content": {"blocks": _said({"type": "thoughts", "text": thought}, "response", answer)}
    },
}
_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "minimal"),
    ("thinking_budget", -1, 0),
)
_OFF_WORDS = ("/no_think", "/nothink")


@dataclass(frozen=True)
class Switch:
    """The template options that turn thinking on and off, or else a word to put in a message."""

    on: Mapping[str, Any] = field(default_factory=dict)
    off: Mapping[str, Any] | None = None
    off_word: str | None = None
    is_off_by_default: bool = False


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], renderer: Renderer | None = None) -> None:
        self.source = source
        self.variables = variables
        self._renderer = renderer

    def render(self, messages: Sequence[Message], /, add_generation_prompt: bool = True, **options: Any) -> str:
        if self._renderer:
            return self._renderer(messages, options)
        utils = chat_template_utils()
        try:
            _add_checks(utils._compile_jinja_template(self.source).environment)
            rendered: Any = utils.render_jinja_template(
                [[dict(message) for message in messages]],
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                **{**self.variables, **options},
            )
        except ContextError:
            raise
        except Exception as error:  # A template is someone else's program, and can raise anything.
            raise FormatError(f"the chat template failed: {error}") from error
        return str(rendered[0][0])

    @cached_property
    def switch(self) -> Switch:
        names = set(re.findall(r"\w+", self.source))
        others = ((name, True, False) for name in sorted(names) if is_about_thought(name) and _says_enable(name))
        for name, on, off in (*_SWITCHES, *others):
            # An effort that the template never mentions would only be pasted into the system prompt.
            if name in names and (not isinstance(off, str) or self.quotes(off)):
                prompts = [self.sample(**{name: value}) for value in (on, off)]
                if all(prompts) and prompts[0] != prompts[1]:
                    return Switch({name: on}, {name: off}, is_off_by_default=self.sample() == prompts[1])
        return Switch(off_word=next((word for word in _OFF_WORDS if word in self.source), None))

    def quotes(self, word: str) -> bool:
        return bool(re.search(rf"[\"']{word}[\"']", self.source))

    def sample(self, **options: Any) -> str:
        """A whole prompt for one question, or "" if the template refuses these options."""
        return self.attempt([_USER], True, **options)

    def prompt(self, thinking: bool = True) -> str:
        """The generation prompt, from the end of the user's words. The probes below begin there too."""
        prompt = self.probe([], True, **({} if thinking else self.switch.off or {}))
        # Some switches work by adding their word to the user's.
        return re.sub(rf"\A\s*(?:{'|'.join(_OFF_WORDS)})", "", prompt)

    def without_prompt(self) -> str:
        return self.probe([], False)

    def answer_turn(self) -> str:
        return self._first_with(ANSWER, [[turn] for turn in _answers()], False)

    def earlier_turn(self) -> str:
        follow_up = {"role": "user", "content": FOLLOW_UP}
        return self._first_with(ANSWER, [[turn, follow_up] for turn in _answers()], True).partition(FOLLOW_UP)[0]

    @cached_property
    def thought_shape(self) -> str | None:
        """This names the entry of THOUGHT_SHAPES that the template renders, if any."""
        for shape in THOUGHT_SHAPES:
            text = self._thought_turn(shape)
            # A template that does not know a shape may print it as a Python or JSON literal.
            if re.search(f"{THOUGHT}.*{ANSWER}", text, re.DOTALL) and not re.search(f"[\"']{THOUGHT}", text):
                return shape
        return None

    def reasoning_turn(self) -> str:
        return self._thought_turn(self.thought_shape) if self.thought_shape else ""

    def tool_turn(self) -> str:
        """A turn that calls a tool, whose name is TOOL."""
        return self._first_with(TOOL, [[turn] for turn in _tool_calls()], False, tools=_TOOLS)

    def after_tool_result(self) -> str:
        result = {"role": "tool", "name": TOOL, "tool_call_id": CALL_ID, "content": RESULT}
        text = self._first_with(RESULT, [[turn, result] for turn in _tool_calls()], True, tools=_TOOLS)
        return text.rpartition(RESULT)[2]

    def _thought_turn(self, shape: str) -> str:
        return self.probe([{"role": "assistant", **THOUGHT_SHAPES[shape](THOUGHT, ANSWER)}], False)

    def _first_with(self, sentinel: str, chats: list[list[Message]], prompt: bool, **options: Any) -> str:
        return next((text for chat in chats if sentinel in (text := self.probe(chat, prompt, **options))), "")

    def probe(self, turns: list[Message], prompt: bool, **options: Any) -> str:
        """Renders a question and then these turns, with thinking on, and returns what follows the question."""
        options = {**self.switch.on, **options}
        return self.attempt([_USER, *turns], prompt, **options).rpartition(QUESTION)[2]

    def attempt(self, messages: list[Message], prompt: bool, **options: Any) -> str:
        """Renders the messages, or returns "" if the template refuses."""
        try:
            return self.render(messages, prompt, **options)
        except FormatError:
            return ""


def _add_checks(environment: Any) -> None:
    """Make the template that transformers has cached heed a prompt's limit, at each lookup, call and output."""
    if environment.concat is not _checked_concat:
        for name in ("getattr", "getitem", "call"):
            setattr(environment, name, partial(_checked, getattr(environment, name)))
        environment.concat = _checked_concat


def _checked(step: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    check_progress()
    return step(*arguments, **options)


def _checked_concat(parts: Iterable[str]) -> str:
    """A template may repeat one variable for each message, so a small request can render to any size."""
    kept, size = [], 0
    for part in parts:
        check_progress(characters=(size := size + len(part)))
        kept.append(part)
    return "".join(kept)


def _said(thought: dict[str, str], kind: str, answer: str) -> list[dict[str, str]]:
    """Returns the content parts for a thought and an answer, and leaves out an empty one."""
    return [part for part in (thought, {"type": kind, "text": answer}) if all(part.values())]


def _says_enable(name: str) -> bool:
    return bool(re.match(r"(?:enable|use|with)_|.*_(?:enabled|on)$", name))


def _answers() -> list[Message]:
    """Some templates refuse an assistant turn without a reasoning field."""
    return [{"role": "assistant", "content": ANSWER, **extra} for extra in ({}, {"reasoning_content": ""})]


def _tool_calls() -> list[Message]:
    """Templates disagree on whether arguments are parsed, and on what an absent content is."""
    functions: list[Message] = [{"name": TOOL, "arguments": {}}, {"name": TOOL, "arguments": "{}"}]
    calls = ({"id": CALL_ID, "type": "function", "function": function} for function in functions)
    return [
        {"role": "assistant", "content": content, "tool_calls": [call], **dict.fromkeys(THOUGHT_FIELDS, THOUGHT)}
        for call in calls
        for content in ("", None)
    ]
