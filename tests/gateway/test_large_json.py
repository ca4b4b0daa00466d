"""JSON that is decoded and encoded in steps is what msgspec makes of it in one."""

import json
import random
from unittest import mock

import msgspec
import pytest

from thinkcap.gateway import json_limits, json_outline
from thinkcap.gateway.errors import HttpError
from thinkcap.session import large_json

from support.gateway import QUESTION


def text(chance):
    return "".join(chance.choices('[]{}:,"\\\n a兔😀', k=chance.choice([0, 1, 3, 40])))


def value(chance, depth=3):
    kind = chance.randrange(5 if depth else 3)
    if kind < 3:
        return [text(chance), chance.choice([None, True, 0, -1.5e-7, 10**18]), text(chance)][kind]
    members = [value(chance, depth - 1) for _ in range(chance.randrange(5))]
    return members if kind == 3 else {text(chance): each for each in members}


def document(chance):
    """With the blanks and the escapes of any client."""
    blanks = " " * chance.choice([0, 1, 30])
    style = {"ensure_ascii": chance.random() < 0.5, "separators": (f"{blanks},", f"{blanks}:{blanks}")}
    written = json.dumps({text(chance): value(chance), "a": value(chance)}, indent=chance.choice([None, 1]), **style)
    return (blanks + written.replace("[]", f"[{blanks}]") + blanks).encode()


def outcome(decode, data):
    try:
        return repr(decode(data))
    except (HttpError, msgspec.DecodeError, UnicodeDecodeError):
        return None


@pytest.mark.parametrize("damage", [0, 1, 3])
def test_a_body_is_decoded_or_refused_as_msgspec_would_wherever_it_is_cut(monkeypatch, damage):
    chance = random.Random(damage)
    monkeypatch.setattr(json_limits, "_ONE_STEP", 0)
    for _ in range(500):
        data = document(chance)
        for _ in range(damage):
            at = chance.randrange(len(data))
            data = data[:at] + chance.choice([b"", *map(str.encode, '[]{}:,"\\1')]) + data[at + chance.randrange(2) :]
        monkeypatch.setattr(json_outline, "_SLICE", chance.choice([1, 2, 5, 17, 64]))
        assert outcome(json_limits.decode, data) == outcome(msgspec.json.Decoder(dict).decode, data), data


def test_a_value_is_encoded_as_msgspec_would_wherever_it_is_cut(monkeypatch):
    chance = random.Random(0)
    monkeypatch.setattr(large_json, "_VALUE", 2)
    for _ in range(500):
        monkeypatch.setattr(large_json, "_STEP", chance.choice([1, 5, 17, 64]))
        monkeypatch.setattr(large_json, "_RUN", chance.randint(1, 3))
        given = value(chance)
        assert large_json.encode(given) == msgspec.json.encode(given)


@pytest.mark.parametrize(
    "large",
    [
        lambda: "兔\n" * 1_000_000,
        lambda: [1.5] * 1_000_000,
        lambda: dict.fromkeys(map(str, range(250_000))),
        lambda: [[{"why " * 1_000_000: ["why " * 10_000] * 100}]],
    ],
)
def test_no_step_is_long(large):
    given = {"metadata": large()}
    with mock.patch.object(large_json, "_encode", wraps=large_json._encode) as encode:
        data = large_json.encode(given)
    with mock.patch("msgspec.json.decode", wraps=msgspec.json.decode) as decode:
        assert json_limits.decode(data) == given
    assert max(len(msgspec.json.encode(*call.args)) for call in encode.mock_calls) < len(data) * 0.6
    assert max(len(*call.args) for call in decode.mock_calls) < 1 << 18


def test_a_large_field_reaches_the_upstream_whole(before):
    running, metadata = before(), {"notes": ["兔 " * 1000] * 600}
    body = {"model": "toy", "messages": QUESTION, "thinking_budget": 3, "metadata": metadata}
    assert running.send("/v1/chat/completions", body).status == 200
    assert running.upstream.requests[-1][1]["metadata"] == metadata
