"""A server's list of models, and which of them a request's name means."""

from dataclasses import dataclass
from typing import Any

from thinkcap.chat.request import Json
from thinkcap.models.names import ByName, names_on
from thinkcap.upstreams.faults import ShapeError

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
        listed = reply.get("data", ...) if isinstance(reply, dict) else reply  # Together sends a bare list.
        if listed is not None and not isinstance(listed, list):  # An Ollama with no models says null.
            raise ShapeError("the upstream's /v1/models is not a list of models")
        self.cards: list[Json] = [
            card for card in listed or () if isinstance(card, dict) and isinstance(card.get("id"), str)
        ]
        # vLLM lists a model once for each of its served names, all with the same root.
        by_root: dict[str, list[Json]] = {}
        for card in self.cards:
            if not card.get("parent"):
                root = card.get("root") != card.get("owned_by") and card.get("root")  # KoboldCpp's is its own name.
                by_root.setdefault(str(root or card["id"]), []).append(card)
        self.bases = [_entry(*cards) for cards in by_root.values()]
        named = {name: (entry, name) for entry in self.bases for name in (entry.id, *entry.aliases)}
        bases = ByName(named)
        for card in (card for card in self.cards if card.get("parent")):
            base = (bases.get(str(card["parent"])) or (_entry(card),))[0]
            named[card["id"]] = Entry(card["id"], (base.id, *base.aliases), base.card), card["id"]
        self.find = ByName(named).get
        """The model with this name, and that name as the server spells it."""


def is_same_model(card: Json, other: Json) -> bool:
    return all(card.get(field) == other.get(field) for field in _LASTING)


def _entry(*cards: Json) -> Entry:
    first, *aliases = dict.fromkeys(name for card in cards for name in names_on(card))
    return Entry(first, tuple(aliases), cards[0])
