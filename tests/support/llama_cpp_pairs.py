"""Reads the input and output pairs of llama.cpp's `tests/test-chat.cpp`, with just enough of C++ to do so."""

import ast
import json
import re
from typing import NamedTuple

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|(?P<raw>R"(?P<tag>[^\s()]*)\((?P<inside>.*?)\)(?P=tag)")|(?P<string>"(?:\\.|[^"\\])*")"""
    r"""|'(?:\\.|[^'\\])'|(?P<word>\w+|\S)""",
    re.DOTALL,
)
_CLOSERS = {"(": ")", "{": "}"}


class Text(str):
    """A string literal, as opposed to a token of code."""


class Message(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple = ()


class Pair(NamedTuple):
    template: str
    line: int
    text: str
    settings: dict  # The arguments of each of the builder's methods.
    special_tokens: list

    @property
    def tools(self):
        listed = self.settings.get("tools", [[]])[0]
        return [
            {"type": "function", "function": {"name": name, "description": about, "parameters": json.loads(schema)}}
            for name, about, schema in listed
        ]

    @property
    def expected(self):
        message = self.settings.get("expect", [Message()])[0]
        [content] = self.settings.get("expect_content", [message.content])
        [reasoning] = self.settings.get("expect_reasoning", [message.reasoning])
        [calls] = self.settings.get("expect_tool_calls", [message.calls])
        return Message(content.strip(), reasoning.strip(), [(call[0], json.loads(call[1] or "{}")) for call in calls])


def _message(content, reasoning="", name="", arguments="", call_id=""):
    return Message(content, reasoning, [(name, arguments)] if name else [])


_HELPERS = {
    "simple_assist_msg": _message,
    "message_with_tool_calls": lambda *call: _message("", "", *call),
    "message_with_tool_calls_and_reasoning": lambda name, arguments, thought: _message("", thought, name, arguments),
    "message_with_content_and_tool_call": lambda content, *call: _message(content, "", *call),
    "message_with_reasoning_and_tool_call": lambda thought, *call: _message("", thought, *call),
    "message_with_reasoning_content_and_multiple_tool_calls": lambda thought, *rest: Message(rest[0], thought, rest[1]),
}


class Source:
    def __init__(self, code):
        self._tokens, self._lines, self._at, self._names = [], [], 0, {"true": True, "false": False}
        line, counted = 1, 0
        for match in _TOKEN.finditer(code):
            line, counted = line + code.count("\n", counted, match.start()), match.start()
            if match.lastgroup:
                literal = match["inside"] if match["raw"] else match["string"] and ast.literal_eval(match["string"])
                self._tokens.append(match["word"] or Text(literal))
                self._lines.append(line)

    def pairs(self):
        """Yields None for a pair that is computed by code."""
        template, special_tokens = None, []
        while self._at < len(self._tokens):
            line, start = self._lines[self._at], self._at
            try:
                if self._take("peg_tester", "("):
                    template, special_tokens = None, []
                    template = self._value()
                elif self._take(".", "specials", "("):
                    special_tokens = self._value()
                elif self._take(".", "test", "("):
                    yield template, self._pair(template, line, special_tokens)
                elif self._take("common_chat_tool") or self._take("common_chat_msg") or self._take("string", ">"):
                    name = self._next()
                    self._take("=")
                    self._names[name] = self._value()
                else:
                    self._at += 1
            except ValueError:
                self._at = start + 1

    def _pair(self, template, line, special_tokens):
        try:
            [text], settings = self._values("("), {}
            while self._take("."):
                method = self._next()
                settings[method] = self._values(self._next())
        except ValueError:
            return None
        return Pair(template, line, text, settings, special_tokens)

    def _value(self):
        token = self._next()
        if isinstance(token, Text):
            while isinstance(self._tokens[self._at], Text):
                token += self._next()
            return str(token)
        if token == "{":
            return self._values(token)
        if token in _HELPERS:
            return _HELPERS[token](*self._values(self._next()))
        if not token.isupper() and token not in self._names:
            raise ValueError(token)
        return self._names.get(token, token)

    def _values(self, bracket):
        values = []
        while not self._take(_CLOSERS[bracket]):
            values.append(self._value())
            self._take(",")
        return values

    def _next(self):
        self._at += 1
        return self._tokens[self._at - 1]

    def _take(self, *words):
        ahead = self._tokens[self._at : self._at + len(words)]
        found = ahead == [*words] and not any(isinstance(token, Text) for token in ahead)
        self._at += len(words) * found
        return found
