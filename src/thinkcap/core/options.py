"""What is known of a budget option, from which its keyword, request field, flag and config key are all made."""

import re
from dataclasses import dataclass
from enum import Flag, auto
from math import inf
from typing import Any

from thinkcap.core.errors import BudgetError
from thinkcap.core.values import amount, whole_number

_ON, _OFF = ("true", "on", "yes", "1"), ("false", "off", "no", "0")


def items_of(listed: str) -> list[str]:
    return [*filter(None, map(str.strip, re.split("[,，、\n]", listed)))]


class Feature(Flag):
    """What an option needs of whatever enforces the budget. A server's own cap may have none of these."""

    NONE = 0
    MESSAGE = auto()  # It writes a request's own words before the close.
    RULE = auto()  # It follows each token with thinkcap's rule.
    SCORES = auto()  # It sees each step's most likely tokens.
    CLOCK = auto()  # It times the thought.
    FORK = auto()  # It generates from the thought so far, and throws that away.
    HISTORY = auto()  # It sees the chat's messages.
    BIAS = auto()  # It changes some tokens' scores, in the thought alone.
    PREFIX = auto()  # It writes the answer's first words.


@dataclass(frozen=True)
class Option:
    field: str  # Its name in a request. The keyword, the flag and the config key are its name in `Policy`.
    kind: type
    help: str
    needs: Feature = Feature.NONE
    least: int = 0  # For a whole number.
    off: object = None  # A value that asks for nothing, and so needs nothing.
    most: float = inf  # For a measure.
    on: str = ""  # For text: what `true` stands for, if it may be a switch too.
    most_items: int = 0  # For text that has commas between its items. A list of them will do too.
    requires: str | None = None  # The option without which it does nothing.

    def checked(self, name: str, value: object) -> Any:
        """`name` is what the user called it."""
        if self.kind is int:
            return whole_number(name, value, self.least)
        if self.kind is float:
            return amount(name, value, self.most)
        if self.on and isinstance(value, bool | str):
            if (text := str(value).strip()).startswith("--"):  # It was taken for a switch, and took the next flag.
                raise BudgetError(f"{name} needs a value, true or your own words; got {value!r:.100}")
            return (dict.fromkeys(_ON, self.on) | dict.fromkeys(_OFF, "")).get(text.lower(), text)
        if self.most_items and isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
            value = ", ".join(value)
        if self.most_items and isinstance(value, str) and len(items_of(value)) > self.most_items:
            raise BudgetError(f"{name} may hold {self.most_items} words; got {len(items_of(value))}")
        if value is not None and not isinstance(value, self.kind):
            raise BudgetError(f"{name} must be {'text' if self.kind is str else 'true or false'}; got {value!r}")
        return value

    def is_asked(self, value: object) -> bool:
        return value is not None and value != self.off
