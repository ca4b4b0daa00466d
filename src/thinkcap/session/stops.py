"""Stop strings, matched in the answer only and across any split."""

from bisect import bisect_left


class Stops:
    def __init__(self, strings: list[str]) -> None:
        self.matched: str | None = None
        self._strings = sorted(filter(None, strings))
        self._longest = max(map(len, strings), default=0)
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._strings or self.matched:
            return "" if self.matched else text
        text = self._held + text
        # The first to be complete wins, as it would if the text came a character at a time.
        found = [((at := text.find(string)) + len(string), at, string) for string in self._strings if string in text]
        if found:
            _, at, self.matched = min(found)
            self._held = ""
            return text[:at]
        self._held = self._unfinished(text)
        return text[: len(text) - len(self._held)]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _unfinished(self, text: str) -> str:
        """The longest end of `text` that begins a stop string. Each place that fails is let out, so it fails once."""
        for start in range(max(len(text) - self._longest, 0), len(text)):
            at = bisect_left(self._strings, end := text[start:])
            if at < len(self._strings) and self._strings[at].startswith(end):
                return end
        return ""
