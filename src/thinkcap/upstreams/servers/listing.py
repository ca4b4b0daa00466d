"""A server's list of models, and which of them a request's name means."""

from dataclasses import dataclass
from typing import Any

from thinkcap.chat.request import Json
from thinkcap.upstreams.http import ShapeError

# What a card says of the model itself. Its other fields, such as `created`, change with each listing on some servers.
_LASTING = ("owned_by", "root", "max_model_len")


@dataclass(frozen=True)
class Entry:
    """One model. An adapter has the `card` of its base, whose vocabulary it shares."""

    id: str
    aliases: tuple[str, ...]
    card: Json


class Listing:
    def __init__(self, reply: Any) -> None:
        listed = reply.get("data", ...) if isinstance(reply, dict) else ...
        if listed is not None and not isinstance(listed, list):  # An Ollama with no models says null.
            raise ShapeError("the upstream's /v1/models is not a list of models")
        self.cards: list[Json] = [
            card for card in listed or () if isinstance(card, dict) and isinstance(card.get("id"), str)
        ]
        # vLLM lists a model once for each of its served names, all with the same root.
        by_root: dict[str, list[Json]] = {}
        for card in self.cards:
            if not card.get("parent"):
                by_root.setdefault(str(card.get("root") or card["id"]), []).append(card)
        self.bases = [_entry(cards[0], [name for card in cards for name in _names(card)]) for cards in by_root.values()]
        self._entries: dict[str, tuple[Entry, str]] = {}
        for entry in self.bases:
            self._add(entry, entry.id, *entry.aliases)
        for card in (card for card in self.cards if card.get("parent")):
            base = (self.find(str(card["parent"])) or (_entry(card, []),))[0]
            self._add(Entry(card["id"], (base.id, *base.aliases), base.card), card["id"])

    def find(self, name: str) -> tuple[Entry, str] | None:
        """The model, and that name of it as the server spells it."""
        return self._entries.get(name) or self._entries.get(name.casefold().removesuffix(":latest"))

    def _add(self, entry: Entry, *names: str) -> None:
        for name in names:
            self._entries[name] = entry, name
            self._entries.setdefault(name.casefold(), (entry, name))


def is_same_model(card: Json, other: Json) -> bool:
    return all(card.get(field) == other.get(field) for field in _LASTING)


def _entry(card: Json, names: list[str]) -> Entry:
    return Entry(card["id"], tuple(name for name in dict.fromkeys(names) if name != card["id"]), card)


def _names(card: Json) -> list[str]:
    aliases = card.get("aliases")
    return [card["id"], card["id"].removesuffix(":latest"), *map(str, aliases if isinstance(aliases, list) else ())]
