"""A thought in a field that clients send back unread: Anthropic's `signature` and OpenAI's `encrypted_content`.

It is only base64, so it is neither secret nor signed.
"""

from base64 import b64decode, b64encode

_PREFIX = b"thinkcap:"


def encode_thought(thought: str) -> str:
    """The result is never empty, since clients drop a thought whose field is empty."""
    return b64encode(_PREFIX + thought.encode()).decode()


def decode_thought(encoded: str) -> str:
    """Returns "" if another server wrote the field."""
    try:
        data = b64decode(encoded)
        return data.removeprefix(_PREFIX).decode() if data.startswith(_PREFIX) else ""
    except ValueError:
        return ""
