"""What a model is, apart from its name and its server's address."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from thinkcap.models.model import Model
from thinkcap.upstreams.base import Upstream
from thinkcap.upstreams.servers.server import Server
from thinkcap.upstreams.servers.weights import describe_weights

_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".onnx", ".data")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


async def identify(upstream: Upstream, model: Model) -> dict[str, str]:
    files, markers = model.format.files, model.format.table.markers
    facts = {
        "vocabulary": _digest(files.vocabulary.pieces),
        "chat template": _digest([(files.chat_template or "").encode()]),
        "thought format": f"{markers.start}...{markers.close}",
    }
    if isinstance(upstream, Server):
        return facts | await describe_weights(upstream, model.id)
    path = Path(model.name).expanduser()
    weights = [path] if path.is_file() else sorted(each for each in path.glob("*") if each.suffix in _WEIGHT_SUFFIXES)
    return facts | ({"checksum": _digest(part for each in weights for part in _samples(each))} if weights else {})


def _samples(path: Path) -> Iterator[bytes]:
    """Reads evenly spaced blocks, since training changes weights throughout, and to read them all takes minutes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for at in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(at)
            yield file.read(_SAMPLE_BYTES)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
