"""A thinking block's signature. It proves nothing, but brings back a thought that the client asked not to see."""

from base64 import b64decode, b64encode

_PREFIX = b"thinkcap:"


def signature(hidden_thought: str) -> str:
    """Never empty, since clients drop a block that has none."""
    return b64encode(_PREFIX + hidden_thought.encode()).decode()


def thought_in(signed: str) -> str:
    """Nothing, if another server signed it."""
    try:
        data = b64decode(signed)
        return data.removeprefix(_PREFIX).decode() if data.startswith(_PREFIX) else ""
    except ValueError:
        return ""
