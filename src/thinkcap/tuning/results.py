"""The results file: JSON lines that are only ever appended, so that an interruption loses nothing finished."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from thinkcap.tuning.calibration import Trial
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.settings import Setting

VERSION = 1


class Setup(Struct, frozen=True):
    """What must stay the same for outcomes to be compared."""

    model: str
    max_tokens: int
    system: str | None = None
    temperature: float | None = None
    seed: int | None = None


class Header(Struct, tag="thinkcap-tune"):
    version: int
    setup: Setup


class Identity(Struct, tag="model"):
    """What tells the model from another of the same name. A file from an earlier release gains one when it resumes."""

    facts: dict[str, str]


class Thought(Struct, tag="thought"):
    """All that the model wrote for a question when left alone, or under options that change its thought."""

    question: str  # Its key, and then any such options.
    tokens: list[int]
    end: Literal["stop", "length"]
    eos: int | None
    gaps: list[float | None] | None  # How far the end marker was behind each token, if that was asked and told.


class Recording(Struct, tag="trials"):
    """A trial at every point of a question's thought."""

    question: str
    every: int | None
    text: str | None
    suffix_tokens: int  # This is the length of `text`, as it is appended.
    trials: list[Trial]


class Outcome(Struct, tag="outcome"):
    """A question's answer under one setting. It is graded when read, so that another grader needs no new answers."""

    question: str
    setting: Setting
    content: str
    tokens: int  # This includes the tokens of its trials.
    reasoning_tokens: int
    closed_by: str | None
    stray_marker: bool
    trial_tokens: int = 0
    broken_call: bool = False  # The model wrote a tool call that cannot be read, so there is no content.


Record = Identity | Thought | Recording | Outcome


class _Version(Struct):
    version: int


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock ends with its process, so a crash leaves none behind."""
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise TuneError(f"another run is using {folder}; wait for it, or name another folder with --out") from None
        except OSError as error:
            raise TuneError(f"cannot use {folder}: {error.strerror}; name another folder with --out") from None
        yield


class Results:
    def __init__(self, path: Path, setup: Setup) -> None:
        self.thoughts: dict[str, Thought] = {}
        self.recordings: dict[tuple[str, int | None, str | None], Recording] = {}
        self.outcomes: dict[tuple[str, Setting], Outcome] = {}
        self._path = path
        self._facts: dict[str, str] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            data = path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise TuneError(f"cannot use {path}: {error.strerror}; name another folder with --out") from None
        if data.strip():
            self._read(data, setup)
        else:
            self._append(msgspec.json.encode(Header(VERSION, setup)))

    def add(self, record: Record) -> None:
        self._append(msgspec.json.encode(record))
        self._file(record)

    def claim_for(self, facts: dict[str, str]) -> None:
        """Refuses the results of another model. A fact that is known on one side alone tells nothing."""
        for name, now in facts.items():
            if (was := self._facts.get(name, now)) != now:
                raise TuneError(
                    f"{self._path} was made with another model of this name: its {name} was {was!r}, not {now!r}; "
                    'name another --out folder, or if the model has only moved, delete the lines of type "model"'
                )
        if facts.keys() - self._facts.keys():
            self.add(Identity(facts))

    def _file(self, record: Record) -> None:
        if isinstance(record, Identity):
            self._facts |= record.facts
        elif isinstance(record, Thought):
            self.thoughts[record.question] = record
        elif isinstance(record, Recording):
            self.recordings[record.question, record.every, record.text] = record
        else:
            self.outcomes[record.question, record.setting] = record

    def _append(self, line: bytes) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(line + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise TuneError(f"cannot write {self._path}: {error.strerror}") from None

    def _read(self, data: bytes, setup: Setup) -> None:
        header, *lines = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
        self._check(header, setup)
        for number, line in enumerate(lines, 2):
            try:
                if line.strip():
                    self._file(msgspec.json.decode(line, type=Record))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if number <= len(lines):
                    raise TuneError(f"{self._path}, line {number}: {error}; delete that line to redo it") from None
                os.truncate(self._path, len(data) - len(line))  # A crash cut the last write short.
                return
        if not data.endswith(b"\n"):
            self._append(b"")

    def _check(self, header: bytes, setup: Setup) -> None:
        try:
            if (version := msgspec.json.decode(header, type=_Version).version) > VERSION:
                raise TuneError(f"{self._path} is in format {version}, which needs a newer thinkcap")
            theirs = msgspec.json.decode(header, type=Header).setup
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise TuneError(f"{self._path} is not a results file; name another folder with --out") from None
        for name in Setup.__struct_fields__:
            if (was := getattr(theirs, name)) != (now := getattr(setup, name)):
                raise TuneError(
                    f"{self._path} was made with {name} {was!r}, not {now!r}; match it, or name another --out folder"
                )
