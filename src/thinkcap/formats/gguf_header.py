"""A GGUF file's metadata. The gguf package's reader makes several arrays for each token, which takes many seconds."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any

from thinkcap.core import ModelError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_DEFAULT_ALIGNMENT = 32


def read_metadata(path: Path) -> dict[str, Any]:
    """Reads the metadata, and checks that the file is long enough to hold its tensors."""
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ModelError(f"{path} is not a GGUF file; name a model's folder, a GGUF file or a Hub id")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(data).metadata()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (EOFError, struct.error) as error:
        raise ModelError(f"{path} is not a whole GGUF file: it is cut short; download it again") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is not a whole GGUF file: {error}; download or convert it again") from error


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = len(_MAGIC)
        self._order = "<" if data[self._at : self._at + 1] != b"\0" else ">"  # The version is a small number.
        self._length = struct.Struct(f"{self._order}Q")

    def metadata(self) -> dict[str, Any]:
        version, tensor_count, entry_count = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}")
        metadata = {self._string(): self._values(self._unpack("I")[0], 1)[0] for _ in range(entry_count)}
        ends = [self._tensor_end() for _ in range(tensor_count)]
        padding = -self._at % (metadata.get("general.alignment") or _DEFAULT_ALIGNMENT)
        if ends and self._at + padding + max(ends) > len(self._data):
            raise EOFError
        return metadata

    def _tensor_end(self) -> int:
        from gguf import GGML_QUANT_SIZES

        self._string()
        shape = self._unpack(f"{self._unpack('I')[0]}Q")
        kind, offset = self._unpack("IQ")
        block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))  # A newer kind of tensor is not for us to refuse.
        return int(offset + math.prod(shape) // block * block_bytes)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind == _ARRAY:
            return [self._values(*self._unpack("IQ")) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"it holds a value of the unknown type {kind}")
        return list(self._unpack(f"{count}{_NUMBERS[kind]}"))

    def _string(self) -> str:
        start = self._at + self._length.size
        self._at = start + self._length.unpack_from(self._data, self._at)[0]
        if self._at > len(self._data):
            raise EOFError
        return self._data[start : self._at].decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(self._order + layout, self._data, self._at)
        self._at += struct.calcsize(self._order + layout)
        return values
