"""Looks things up by a model's name, however it is spelled."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ByName(Generic[Value]):
    """The exact name wins. Failing that, case does not count, nor Ollama's default tag."""

    def __init__(self, exact: Mapping[str, Value]) -> None:
        self._exact = exact
        self._loose = {_loose(name): value for name, value in reversed([*exact.items()])}

    def get(self, name: str) -> Value | None:
        return self._exact.get(name) or self._loose.get(_loose(name))


def names_on(card: Mapping[str, Any]) -> list[str]:
    """Those that a server's card gives its model."""
    aliases = card.get("aliases")
    return [card["id"], *map(str, aliases if isinstance(aliases, list) else ())]


def _loose(name: str) -> str:
    return name.casefold().removesuffix(":latest")
