"""The short cuts that make a table quick to build change nothing that it says."""

import random

import pytest

from thinkcap.core import Machine, Policy, Table, Vocabulary
from thinkcap.core.alphabet import Alphabet

from support.machines import toy_machine
from support.toy import LAYOUTS


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "plain"])
def test_a_lazy_table_steers_as_a_whole_one(layout):
    whole = toy_machine(layout, 0).table
    alphabet, chance = whole.alphabet, random.Random(0)
    lazy = Table(whole.markers, alphabet.vocabulary, alphabet.eos_token_ids, lazy=True)
    assert len(lazy.parse_states) <= 3

    for _ in range(40):
        policy = Policy(chance.randrange(30), message=chance.choice([None, "so then"]), tools=chance.random() < 0.5)
        machines = [Machine(table, policy) for table in (whole, lazy)]
        states = [each.start(alphabet.encode(whole.patterns.start)) for each in machines]
        for _ in range(50):
            expected, found = (
                (repr(each.directive(state)), each.parse_state(state), each.report(state), each.at_boundary(state))
                for each, state in zip(machines, states, strict=True)
            )
            assert found == expected
            token = machines[0].directive(states[0]).force
            if token is None:
                token = chance.choice(chance.choice([range(alphabet.size), [*alphabet.vocabulary.added.values()]]))
            states = [each.advance(state, token) for each, state in zip(machines, states, strict=True)]


@pytest.mark.parametrize("keep_words", [False, True])
def test_words_share_a_class_only_if_each_alone_would_get_it(keep_words):
    words = ["so", "So", "x", "aa", "None", "é", "éa", "aé", "İ", "Ka", "兔", "ink", "nkx", "th", "final", "a1", "a."]
    pieces = [(sign + word).encode() for sign in ["", *' \n."1/<_*。'] for word in words]

    def classes(pieces, special=(), eos=()):
        alphabet = Alphabet(Vocabulary(pieces, {}, special), eos)
        found, class_of = alphabet.classify(["</think", "final"], keep_words)
        return [found[each] for each in class_of[: len(pieces)]]

    assert classes(pieces) == [classes([piece])[0] for piece in pieces]
    marked = classes([b"so", b"to", b"go"], special=[1], eos=[2])
    assert [(each.visible, each.eos) for each in marked] == [(True, False), (False, False), (True, True)]
