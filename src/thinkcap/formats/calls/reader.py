"""Parts an answer's text into what the user reads and the calls that it makes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thinkcap.core import ThinkcapError, find, unfinished
from thinkcap.formats.calls.schemas import with_plain_types


class MalformedCallError(ThinkcapError):
    """The model began a call, and wrote something that is not one."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    field: Mapping[str, Any]  # One call or one list of them, as a field of a response template.
    openers: tuple[str, ...]  # An answer's calls begin at the first of these.
    lead: str  # All that precedes the first call's name, from the end of the close.
    after_name: str | None = None  # From there to the arguments, if known.
    address: str = ""  # Plain text that opens a call too, but only at the start of the answer.
    wrapping: tuple[str, ...] = ()  # Patterns for the format's own text around and between calls.
    tags: tuple[str, ...] = ()  # Outside a call and its wrapping, any of these is the wreck of one.

    def opening(self, name: str | None) -> str:
        """The text that commits the model to a call. A last space is left to the token that it belongs to."""
        return (self.lead if name is None else f"{self.lead}{name}{self.after_name}").rstrip(" ")

    def starts(self, names: Iterable[str]) -> dict[str, str]:
        """Texts that open a call only at the start of the answer, each with what it lacks."""
        if self.address:
            return {self.address: ""}
        # Models, and small ones after a cut above all, sometimes leave out the opener.
        opener = self.openers[0]
        if not self.after_name or not self.lead.partition(opener)[2].strip():
            return {}
        return {self.opening(name).partition(opener)[2].strip(): opener for name in names}


class CallReader:
    """Text streams until the first opener. From there nothing is let out that could be part of a call."""

    def __init__(self, form: CallFormat, tools: Sequence[Mapping[str, Any]]) -> None:
        self._form, self._tools = form, tools
        self._starts = form.starts(tool["function"]["name"] for tool in tools)
        self._parser: Any = None
        self._held = ""  # What may become an opener, with the whitespace before it.
        self._last_shown = ""
        self._outside: list[str] = []
        self._has_call = False

    @property
    def calling(self) -> bool:
        return self._parser is not None

    def feed(self, text: str) -> list[str | Call]:
        if self._parser:
            return self._parse(text)
        text, starts = self._held + text, {} if self._last_shown else self._starts
        lacking = next((lacks for start, lacks in starts.items() if text.startswith(start)), None)
        if (at := self._first_opener(text) if lacking is None else 0) >= 0:
            self._parser = self._new_parser()
            return self._show(text, at) + self._parse((lacking or "") + text[at:])
        doubtful = text if any(start.startswith(text) for start in starts) else unfinished(text, self._form.openers)
        return self._show(text, len(text) - len(doubtful))

    def finish(self, cut_short: bool) -> list[str | Call]:
        """A call that was cut short is left out, with whatever text may have been its start."""
        if not self._parser:
            return [self._held] if self._held and not (cut_short and self._held.strip()) else []
        if cut_short:
            return self._parse("\n")  # The parser looks one character past a call's end before it commits.
        calls = self._parse(None)
        prose = re.sub("|".join(self._form.wrapping), "", "".join(self._outside)).strip()
        if any(tag in prose for tag in (*self._form.openers, *self._form.tags)) or not (prose or self._has_call):
            raise MalformedCallError("it is not in the model's own format")
        return [*calls, *filter(None, [prose and ("\n\n" if self._last_shown else "") + prose])]

    def _show(self, text: str, end: int) -> list[str | Call]:
        shown = text[:end].rstrip()
        self._held, self._last_shown = text[len(shown) :], shown[-1:] or self._last_shown
        return [shown] if shown else []

    def _first_opener(self, text: str) -> int:
        """One that follows a backtick is only being quoted."""
        start = 0
        while (at := find(text[start:], self._form.openers)[0]) >= 0:
            if (self._last_shown + text)[: len(self._last_shown) + start + at][-1:] != "`":
                return start + at
            start += at + 1
        return -1

    def _new_parser(self) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        fields = {"tool_calls": {**self._form.field, "repeats": True}, "outside": {}}
        tools = [*map(with_plain_types, self._tools)]
        return ResponseParser({"start_anchor_pattern": r"\A", "fields": fields}, prefix="", tools=tools)

    def _parse(self, text: str | None) -> list[str | Call]:
        try:
            events = self._parser.finalize()[1] if text is None else self._parser.feed(text)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise MalformedCallError("its name and arguments cannot be parsed") from error
        calls: list[str | Call] = []
        for event in events:
            if (event["type"], event["field"]) == ("region_chunk", "outside"):
                self._outside.append(event["text"])
            elif (event["type"], event["field"]) == ("region_close", "tool_calls"):
                calls += map(_call, event["value"] if isinstance(event["value"], list) else [event["value"]])
        self._has_call |= bool(calls)
        return calls


def _call(parsed: Any) -> Call:
    try:
        function = parsed.get("function", parsed)
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (AttributeError, KeyError, TypeError, ValueError):
        name = arguments = None
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedCallError("it lacks a name, or its arguments are not an object")
    return Call(name, arguments)
