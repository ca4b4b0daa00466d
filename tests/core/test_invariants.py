"""A model that babbles markers, their fragments and loose bytes cannot break the promises, in any layout."""

import random
import re

import pytest

from thinkcap.core.parse_state import IN_BLOCK
from thinkcap.core.reading import read
from thinkcap.core.transcript import Transcript

from support.machines import toy_machine
from support.toy import LAYOUTS, WORDS, encode, prompt_ids, toy_tokenizer

REASONING_LAYOUTS = [layout for layout in LAYOUTS if layout != "plain"]


def babble(chance, tokenizer, markers):
    """Endless wishes, with each marker whole, cut short, or split where the tokenizer would not split it."""
    marked = [markers.start, markers.end, markers.close, markers.turn_end, *markers.headers, *markers.tool_closers]
    marked += [opener + call for opener in markers.tool_openers for call in ("", "\n{")] or [" to="]
    if chance.random() < 0.7:
        yield from encode(tokenizer, markers.start)
    while True:
        roll, marker = chance.random(), chance.choice(marked)
        at = chance.randrange(len(marker))
        if roll < 0.12:
            yield from encode(tokenizer, chance.choice([[marker], [marker[:at]], [marker[:at], marker[at:]]]))
        else:
            yield from encode(tokenizer, chance.choice(["\n", "\n\n", ".", " ", "兔", "🦔"] if roll < 0.35 else WORDS))


def generate(layout, seed):
    chance = random.Random(seed)
    policy = {"message": chance.choice([None, "so then"]), "tools": chance.choice([True, False, None])}
    tokenizer, machine = toy_tokenizer(layout), toy_machine(layout, chance.choice([0, 2, 9, 30, None]), **policy)
    prompt, max_tokens = prompt_ids(tokenizer), chance.choice([60, 120])
    transcript, wishes = (
        Transcript(machine, machine.start(prompt, max_tokens)),
        babble(chance, tokenizer, machine.markers),
    )
    states, tokens, deltas = [transcript.state], [], []
    while len(tokens) < max_tokens and not transcript.finished:
        directive = machine.directive(transcript.state)
        tokens.append(next(filter(directive.permits, wishes)) if directive.force is None else directive.force)
        deltas.append(transcript.append(tokens[-1]))
        states.append(transcript.state)
    deltas.append(transcript.finish())
    return machine, prompt, max_tokens, tokens, states, deltas, transcript.response()


@pytest.mark.parametrize("layout", REASONING_LAYOUTS)
def test_promises_hold(layout):
    cuts = 0
    for seed in range(150):
        machine, _, max_tokens, tokens, states, deltas, response = generate(layout, seed)
        report = response.report
        # A draft is known only once it is whole, so it alone can outrun the budget.
        drafted = any(machine.parse_state(state).call_pending for state in states)
        assert drafted or report.reasoning_tokens <= report.budget, seed
        prefilled = machine.report(states[0]).reasoning_tokens
        assert sum(token.thinking for token in response.tokens) == report.reasoning_tokens - prefilled, seed
        assert "".join(delta.content for delta in deltas) == response.content
        if response.finish_reason == "stop":
            assert response.content.strip(), seed
        if report.closed_by in ("budget", "answer_reserve"):
            cuts += 1
            closed_at = max(at for at, state in enumerate(states) if machine.parse_state(state).phase in IN_BLOCK)
            assert not response.reasoning.endswith("\ufffd"), seed
            afterwards = "".join(map(machine.table.alphabet.spell_token, tokens[closed_at + 1 :]))
            for opener in (*machine.table.patterns.tool_openers, "to="):  # A call's arguments may hold any text.
                afterwards = afterwards.partition(opener)[0]
            marker = "|".join(map(re.escape, (machine.table.patterns.start, machine.table.patterns.end)))
            assert not re.search(marker, re.sub(f" ({marker})+", "quoted", afterwards)), seed
        first_thought = next(
            (at for at, state in enumerate(states) if machine.parse_state(state).phase in IN_BLOCK), None
        )
        if first_thought is not None and first_thought < 10 and not drafted:
            assert all(
                machine.parse_state(state).phase not in IN_BLOCK for state in states[max_tokens * 3 // 4 + 1 :]
            ), seed
    assert cuts > 20


@pytest.mark.parametrize("layout", REASONING_LAYOUTS)
def test_table_equals_the_rule_on_whole_tokens(layout):
    """The table knows only one abridged token of each class."""
    table = toy_machine(layout, 0).table
    chance = random.Random(0)
    for token in range(table.alphabet.size):
        for number in chance.sample(range(len(table.parse_states)), 40):
            reading = read(table.patterns, table.parse_states[number], table.alphabet.token(token))
            place, *charge, _, text_kind, _ = table.stepper.edges[table.stepper.edge(number, token, False)]
            assert (table.parse_states[place], tuple(charge)) == (reading.parse_state, reading.charge)
            assert text_kind == table.alphabet.token(token).text_kind


@pytest.mark.parametrize("layout", REASONING_LAYOUTS)
def test_state_follows_from_tokens(layout):
    for seed in range(30):
        machine, prompt, max_tokens, tokens, states, _, _ = generate(layout, seed)
        assert machine.replay(machine.start(prompt, max_tokens), tokens) == states[-1]
