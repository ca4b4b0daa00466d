"""A call while it is being read."""

from collections.abc import Mapping

from thinkcap.tools.literals import quoted
from thinkcap.tools.scanner import UnreadableError
from thinkcap.tools.schemas import Parameters


class OpenCall:
    """Its arguments grow as pieces of compact JSON, and no piece is ever taken back."""

    def __init__(self, schemas: Mapping[str, Parameters], mark: int) -> None:
        self.mark = mark  # The scanner's, at the call's head.
        self.name: str | None = None
        self.parameters = Parameters()
        self.keys: set[str] = set()
        self.pieces = ["{"]
        self.write = self.pieces.append
        self.schemas = schemas  # Of the tools on offer, by name.

    def set_name(self, name: str) -> None:
        self.name, self.parameters = name, self.schemas.get(name, Parameters())

    def lacks(self, key: str) -> bool:
        """Whether the tool has such a parameter, and the call has not yet given it."""
        return key not in self.keys and self.parameters.declares(key)

    def add_key(self, key: str) -> None:
        if key in self.keys:
            raise UnreadableError(f"it gives {key!r:.80} twice")
        self.write(f"{',' if self.keys else ''}{quoted(key)}:")
        self.keys.add(key)
