"""A batch's checkpoint: a header, then a JSON line for each reply, appended as soon as it is whole."""

import hashlib
import json
import logging
import os
import sqlite3
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from thinkcap.chat.request import Json
from thinkcap.client.reply import Reply, ToolCall
from thinkcap.core import FinishReason, Report, Token, refusal

log = logging.getLogger("thinkcap")

VERSION = 1
_LOCK_SECONDS = 1  # A batch that has just been stopped may still be closing the file.
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, zlib.error)


class _Header(Struct):
    type: Literal["thinkcap-batch"]
    version: int
    setup: Json = {}


class _Line(Struct):
    id: object
    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: FinishReason
    report: Report
    prompt_tokens: int
    completion_tokens: int
    key: str
    packed: bytes  # The prompt's ids and the tokens. As JSON they would be many times as long as the text.


_REPLY_FIELDS = [name for name in _Line.__struct_fields__ if name not in ("id", "key", "packed")]


class Checkpoint:
    """A reply is found by all that its row asked, so rows may be added, dropped, changed or reordered between runs.

    `setup` is what the whole batch shares. A file that was made with another is refused.
    """

    def __init__(self, path: str | os.PathLike[str], setup: Json) -> None:
        self._path = Path(path).expanduser()
        with self._explained(), ExitStack() as held:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = held.enter_context(self._path.open("ab"))
            # The lock ends with its process, so a kill leaves none behind.
            held.enter_context(FileLock(f"{self._path.resolve()}.lock", _LOCK_SECONDS, thread_local=False))
            self._reader = held.enter_context(self._path.open("rb"))
            # A database with no name is a temporary file, so the index takes no more memory as it grows.
            self._index = held.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
            self._index.execute("CREATE TABLE saved (key TEXT PRIMARY KEY, offset INTEGER) WITHOUT ROWID")
            self._index.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")
            self._open(_Header("thinkcap-batch", VERSION, json.loads(_canonical(setup))))
            self._held = held.pop_all()

    def next_key(self, asked: Json) -> str:
        """Equal rows are numbered, since each is to have a reply of its own."""
        digest = hashlib.sha256(_canonical(asked).encode()).hexdigest()[:32]
        [times] = self._index.execute("SELECT times FROM seen WHERE digest = ?", [digest]).fetchone() or [0]
        self._index.execute("REPLACE INTO seen VALUES (?, ?)", [digest, times + 1])
        return f"{digest}-{times}"

    def find(self, key: str) -> Reply | None:
        if found := self._index.execute("SELECT offset FROM saved WHERE key = ?", [key]).fetchone():
            self._reader.seek(found[0])
            line = msgspec.json.decode(self._reader.readline(), type=_Line)
            ids, tokens = msgspec.msgpack.decode(zlib.decompress(line.packed), type=tuple[list[int], list[Token]])
            return Reply(**{name: getattr(line, name) for name in _REPLY_FIELDS}, prompt_ids=ids, tokens=tokens)
        return None

    def save(self, key: str, row_id: object, reply: Reply) -> None:
        packed = zlib.compress(msgspec.msgpack.encode((reply.prompt_ids, reply.tokens)))
        fields = {name: getattr(reply, name) for name in _REPLY_FIELDS}
        # The id is only for readers. A file's name may hold a lone surrogate, which has no UTF-8.
        shown = json.dumps(json.loads(_canonical(row_id)), ensure_ascii=False).encode(errors="replace")
        with self._explained():
            self._append(msgspec.json.encode(_Line(json.loads(shown), **fields, key=key, packed=packed)))

    def close(self) -> None:
        with self._explained():
            self._held.close()

    def _append(self, line: bytes) -> None:
        self._writer.write(line + b"\n")
        self._writer.flush()

    def _open(self, ours: _Header) -> None:
        header, first = msgspec.json.encode(ours), self._reader.readline().removeprefix(BOM_UTF8)
        # A kill may have cut the header itself short.
        setup = ours.setup if header.startswith(first) else self._setup_in(first)
        if not self._reader.peek(1):  # With no reply to keep, any setup will do.
            self._writer.truncate(0)
            self._append(header)
            return
        for name in sorted(setup.keys() | ours.setup.keys()):
            if (was := setup.get(name)) != (now := ours.setup.get(name)):
                why = f"was made with {name} {was!r:.200}, not {now!r:.200}; match it, or name another file"
                raise refusal("checkpoint", f"{self._path} {why}. A row's own keywords may change")
        self._read_lines()

    def _setup_in(self, line: bytes) -> Json:
        try:
            header = msgspec.json.decode(line, type=_Header)
        except _UNREADABLE:
            raise refusal("checkpoint", f"{self._path} is some other file; name a new one") from None
        if header.version > VERSION:
            raise refusal("checkpoint", f"{self._path} is in format {header.version}, which needs a newer thinkcap")
        return header.setup

    def _read_lines(self) -> None:
        offset = self._reader.tell()
        for number, text in enumerate(self._reader, 2):
            try:
                line = msgspec.json.decode(text, type=_Line)
                zlib.decompress(line.packed)
            except _UNREADABLE as error:
                if not text.endswith(b"\n"):
                    self._writer.truncate(offset)  # A kill cut the last write short.
                    return
                if text.strip():
                    log.warning("%s, line %d, is damaged and is passed over: %s", self._path, number, error)
            else:
                self._index.execute("REPLACE INTO saved VALUES (?, ?)", [line.key, offset])
            offset += len(text)
        if not text.endswith(b"\n"):
            self._append(b"")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise refusal(
                "checkpoint", f"{self._path} is in use by another batch; wait, or name another file"
            ) from None
        except OSError as error:
            raise refusal("checkpoint", f"{self._path} cannot be written: {error.strerror}") from None


def _canonical(value: object) -> str:
    """Stored keys are digests of this text, so to change it is to change the format."""
    return json.dumps(value, sort_keys=True, default=lambda odd: dict(odd) if isinstance(odd, Mapping) else str(odd))
