import json
import random

import msgspec
import pytest

from thinkcap.session import packed_ids
from thinkcap.session.packed_ids import PackedIds


def test_they_act_as_the_list_does_wherever_they_are_sliced(monkeypatch):
    chance = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(packed_ids, "_SLICE", chance.randint(1, 30))
        first, more = (
            [chance.randrange(10 ** chance.randint(1, 10)) for _ in range(chance.randrange(n))] for n in (30, 3)
        )
        packed, ids = PackedIds.read(json.dumps(first, indent=chance.choice([None, 1])).encode()) + more, first + more
        assert (len(packed), [*packed], json.loads(msgspec.json.encode(packed, enc_hook=PackedIds.as_json))) == (
            len(ids),
            ids,
            ids,
        )
        for index in (slice(-chance.randint(1, 40), None), slice(2, -1), slice(None)):
            assert packed[index] == ids[index]


@pytest.mark.parametrize("text", ["null", '"12"', "12", "[-1]", "[1.5]", "[1e3]", '["1"]', "[[1]]", "[1,12345678901]"])
def test_only_a_list_of_ids_is_taken(monkeypatch, text):
    monkeypatch.setattr(packed_ids, "_SLICE", 4)
    with pytest.raises(ValueError, match="not a list"):
        PackedIds.read(text.encode())
