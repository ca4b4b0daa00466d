"""Stop strings, matched in the answer only and across any split."""

from thinkcap.core import unfinished


class Stops:
    def __init__(self, strings: list[str]) -> None:
        self.matched: str | None = None
        self._strings = [string for string in strings if string]
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._strings or self.matched:
            return "" if self.matched else text
        text = self._held + text
        # The first to be complete wins, as it would if the text came a character at a time.
        found = [(at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0]
        if found:
            _, at, self.matched = min(found)
            self._held = ""
            return text[:at]
        self._held = unfinished(text, self._strings)
        return text[: len(text) - len(self._held)]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
