"""A recommended setting with all that it was measured under, for the gateway and for `Client`."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from thinkcap.chat.request import Json
from thinkcap.tuning.questions import Question
from thinkcap.tuning.results import Setup
from thinkcap.tuning.settings import Setting

ALIAS = "tuned"


@dataclass(frozen=True)
class Place:
    """Where the model was asked. It holds no secret."""

    url: str | None  # None if the model ran here.
    hints: dict[str, str]  # The tokenizer and the markers that the user named.
    has_key: bool


@dataclass(frozen=True)
class Deployment:
    place: Place
    setup: Setup
    setting: Setting
    questions: Sequence[Question]

    @property
    def keywords(self) -> Json:
        """An alias and `Client.chat` spell these alike."""
        measured = {
            "thinking": self.setting.budget != 0 or None,
            "max_tokens": self.setup.max_tokens,
            "temperature": self.setup.temperature,
            "seed": self.setup.seed,
            "system": _shared(self._systems) or self.setup.system or None,
            "schema": _shared([each.schema for each in self.questions]),
        }
        return self.setting.options | {name: value for name, value in measured.items() if value is not None}

    def config(self) -> bytes:
        alias = {"model": self.setup.model, **self.keywords}
        if "schema" in alias:  # TOML has no null, and would move tables after other keys.
            alias["schema"] = json.dumps(alias["schema"], ensure_ascii=False)
        parts = [b"version = 1\n", msgspec.toml.encode({"aliases": {ALIAS: alias}})]
        if self._lists_upstream:  # The encoder would write an inline array, to which no table can be added.
            parts.append(b"[[upstreams]]\n" + msgspec.toml.encode({"url": self.place.url, **self.place.hints}))
        return b"\n".join(parts)

    def command(self, config: Path) -> str:
        """Its flags give the budget also to requests that name the model, and not the alias."""
        where = {"upstream": self.place.url} if self.place.url else {"model": self.setup.model}
        named = {} if self._lists_upstream else where | self.place.hints
        flags = [word for name, value in named.items() for word in (f"--{name}", value)]
        return shlex.join(["thinkcap", "serve", *flags, "--config", str(config), *self.setting.flags])

    def client_line(self) -> str:
        source = f"{self.place.url!r}, model={self.setup.model!r}" if self.place.url else repr(self.setup.model)
        key = ", api_key=api_key" if self.place.has_key else ""
        return f"Client({source}{_as_keywords(self.place.hints)}{key}).chat(prompt{_as_keywords(self.keywords)})"

    def notes(self) -> Iterator[str]:
        """What a request must bring by itself."""
        keywords = self.keywords
        own = {
            "system prompts": any(each != keywords.get("system") for each in self._systems),
            "schemas": any(each.schema != keywords.get("schema") for each in self.questions),
            "tools": any(each.tools for each in self.questions),
        }
        if kinds := [kind for kind, differs in own.items() if differs]:
            yield f"The rows have their own {' and '.join(kinds)}, so send those with each request."
        if joined := next((each for each in self.questions if each.is_joined), None):
            prompt = joined.messages()[-1]["content"]
            yield f"Columns were joined into one prompt, so write yours alike. Line {joined.line} was {prompt!r:.400}"

    @property
    def _lists_upstream(self) -> bool:
        """`serve` gives the key in its environment only to a server that a flag names."""
        return bool(self.place.url) and not self.place.has_key

    @property
    def _systems(self) -> list[Any]:
        first = (each.messages(self.setup.system)[0] for each in self.questions)
        return [None if each["role"] == "user" else _as_system(each) for each in first]


def _as_system(message: Json) -> str | bool:
    """False for a first message that the `system` keyword cannot stand for."""
    return message["role"] == "system" and isinstance(message.get("content"), str) and message["content"]


def _shared(values: Sequence[Any]) -> Any:
    return values[0] if all(each == values[0] for each in values) else None


def _as_keywords(values: Json) -> str:
    return "".join(f", {name}={value!r}" for name, value in values.items())
