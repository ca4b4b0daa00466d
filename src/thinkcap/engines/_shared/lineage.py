"""Finds each row's state for engines that show whole histories and say nothing of what changed.

Between two calls, rows may be reordered (beams), cut back (rejected drafts) or replaced (a new prompt). Comparing
histories would cost time in proportion to their length, so only a few columns are compared: the latest, the end of
the prompt, and just enough others to tell any two different rows apart.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thinkcap.core import CONFIDENT, NO_HINT, Machine, Response, State, Transcript

Ids = Any  # A two-dimensional torch tensor or numpy array.
Key = tuple[int, ...]

_WATCHED = 16
_DEEPEST_ROLLBACK = 256


@dataclass(slots=True)
class Row:
    machine: Machine
    state: State
    hint: int = NO_HINT  # The adapter sets this once it has seen the row's scores.


@dataclass(slots=True)
class _Step:
    length: int
    telling: list[int]  # Any two different rows differ in one of these columns.
    columns: list[int]
    rows: dict[Key, Row]


class Lineage:
    """The rows are shared out evenly among `machines`, in order. `start` gives the state after a row's prompt."""

    def __init__(self, machines: Sequence[Machine], start: Callable[[Machine, Ids], State]) -> None:
        self.prompt_length: int | None = None
        self._machines = machines
        self._start = start
        self._steps: deque[_Step] = deque(maxlen=_DEEPEST_ROLLBACK)
        self._hints: list[tuple[int, int, list[int], Key]] = []  # Only hints that closed a block are kept.

    def rows(self, ids: Ids) -> list[Row]:
        """Each row as it stands before its next token. Equal rows share one object."""
        length = ids.shape[1]
        while self._steps and self._steps[-1].length >= length:
            self._steps.pop()
        while self._hints and self._hints[-1][0] >= length - 1:
            self._hints.pop()
        continued = self._steps and self._steps[-1].length == length - 1 and self._advance(ids, self._steps[-1])
        return continued or self._begin(ids)

    def responses(self, sequences: Ids, prompt_length: int) -> list[Response]:
        """Read finished sequences, which need not be among the latest rows."""
        responses = []
        for group, sequence in zip(self._groups(sequences), sequences, strict=True):
            machine, tokens = self._machines[group], sequence.tolist()
            transcript = Transcript(machine, self._start(machine, sequence[:prompt_length]))
            hints = {
                at: hint
                for at, hint, columns, key in self._hints
                if at < len(tokens) and key == (group, *(tokens[column] for column in columns))
            }
            for at in range(prompt_length, len(tokens)):
                if not transcript.finished:
                    transcript.append(tokens[at], hints.get(at, NO_HINT))
            transcript.finish()
            responses.append(transcript.response())
        return responses

    def _begin(self, ids: Ids) -> list[Row]:
        machines = [self._machines[group] for group in self._groups(ids)]
        rows = [Row(machine, self._start(machine, prompt)) for machine, prompt in zip(machines, ids, strict=True)]
        self._steps.clear()
        self._hints.clear()
        self.prompt_length = ids.shape[1]
        return self._remember(ids, _telling_columns(ids), rows)

    def _advance(self, ids: Ids, last: _Step) -> list[Row] | None:
        """Advances each row by its last token. Returns None if some row continues none of the last step's."""
        seen = self._keys(ids, [*last.columns, last.length])
        rows = []
        for key in seen:
            parent = last.rows.get(key[:-1])
            if parent is None:
                return None
            state = parent.machine.advance(parent.state, key[-1], parent.hint)
            if parent.hint == CONFIDENT or state.closed_by == "eos" != parent.state.closed_by:
                self._hints.append((last.length, parent.hint, last.columns, key[:-1]))
            rows.append(Row(parent.machine, state))
        return self._remember(ids, _fewest_columns(ids, [last.length, *last.telling]), rows)

    def _remember(self, ids: Ids, telling: list[int], rows: list[Row]) -> list[Row]:
        length = ids.shape[1]
        columns = [*telling, *_columns_before(self.prompt_length or 0), *_columns_before(length)]
        step = _Step(length, telling, columns, {})
        self._steps.append(step)
        return [step.rows.setdefault(key, row) for key, row in zip(self._keys(ids, columns), rows, strict=True)]

    def _keys(self, ids: Ids, columns: list[int]) -> list[Key]:
        return [(group, *tokens) for group, tokens in zip(self._groups(ids), ids[:, columns].tolist(), strict=True)]

    def _groups(self, ids: Ids) -> list[int]:
        return [row * len(self._machines) // len(ids) for row in range(len(ids))]


def _columns_before(length: int) -> range:
    return range(max(length - _WATCHED, 0), length)


def _telling_columns(ids: Ids) -> list[int]:
    """Columns that tell all different prompts apart. This reads whole rows, but only once."""
    columns = []
    alike = [list(range(len(ids)))]
    while alike:
        first, *others = rows = alike.pop()
        other = next((row for row in others if (ids[row] != ids[first]).any()), None)
        if other is not None:
            columns.append(int(((ids[other] != ids[first]) * 1).argmax()))
            parts = defaultdict(list)
            for row, token in zip(rows, ids[rows, columns[-1]].tolist(), strict=True):
                parts[token].append(row)
            alike += parts.values()
    return columns


def _fewest_columns(ids: Ids, columns: list[int]) -> list[int]:
    """Drop the columns that tell no more rows apart than those before them."""
    if len(ids) == 1:
        return []
    kept, labels, kinds = [], [0] * len(ids), 1
    for column, tokens in zip(columns, ids[:, columns].T.tolist(), strict=True):
        numbers: dict[tuple[int, int], int] = {}
        labels = [numbers.setdefault(pair, len(numbers)) for pair in zip(labels, tokens, strict=True)]
        if len(numbers) > kinds:
            kept.append(column)
            kinds = len(numbers)
    return kept
