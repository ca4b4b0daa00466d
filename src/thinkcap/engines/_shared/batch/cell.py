"""What one row of logits does to its request's state. Like the stepper, it has no branch, so every backend runs it."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from math import ceil
from typing import Any, NamedTuple

from thinkcap.core import UNLIMITED, Cursor, LoopDetector, Machine, Stepper, is_confident

Number = Any  # An int, a tensor with one for each row, or a variable of a kernel that is being traced.

_MARGIN_SCALE = 1 << 20  # A cell holds only integers.


class Cell(NamedTuple):
    """A request after some number of tokens."""

    start_length: Number  # The tokens before this position were read when the request was added.
    margin: Number  # The confidence exit's, times `_MARGIN_SCALE`.
    constrained: Number  # A grammar masks its rows.
    prefers_eos: Number  # The row that wrote this cell scored an EOS above the end marker.
    cursor: Cursor

    @classmethod
    def first(cls, cursor: Cursor, length: int, constrained: bool, margin: float | None) -> "Cell":
        return cls(length, min(ceil((margin or 0) * _MARGIN_SCALE), UNLIMITED), constrained, 0, cursor)

    def numbers(self) -> tuple[Number, ...]:
        return (*self[:-1], *self.cursor.numbers())

    @classmethod
    def of(cls, numbers: Any) -> "Cell":
        return cls._make((*numbers[:_CURSOR], Cursor.of(numbers[_CURSOR:])))


# Offsets into `Cell.numbers()`.
START_LENGTH, MARGIN, CONSTRAINED, PREFERS_EOS, _CURSOR = range(len(Cell._fields))
DIRECTIVE = _CURSOR + Cursor._fields.index("directive")

# A request with no budget. It never reads a token, and directive 0 leaves its rows alone.
IDLE = Cell(UNLIMITED, 0, 0, 0, Cursor._make([0] * (len(Cursor._fields) - 1) + [LoopDetector(UNLIMITED)]))
CELL_SIZE = len(IDLE.numbers())


@dataclass(frozen=True, slots=True)
class RowStep:
    stepper: Stepper
    redirects_eos: Any  # directive -> whether the end marker takes over the score of an EOS

    @classmethod
    def of(
        cls, machine: Machine, table: Callable[[list[Any]], Any], number: Callable[[int], Any], **operations: Any
    ) -> "RowStep":
        """A backend gives its own forms of a table and of a number, and its `at_most`, `at_least` and `where`."""
        stepper = machine.table.stepper
        values = {field.name: getattr(stepper, field.name) for field in fields(stepper) if field.name not in operations}
        converted = {name: table(value) if isinstance(value, list) else number(value) for name, value in values.items()}
        redirects_eos = table([directive.eos_redirect is not None for directive in machine.directives])
        return cls(replace(stepper, **converted, **operations), redirects_eos)

    def follow(self, cell: Cell, token: Number) -> Cell:
        start_length, margin, constrained, prefers_eos, cursor = cell
        edge = self.stepper.edge(cursor.parse_state, token, prefers_eos & self.redirects_eos[cursor.directive])
        return Cell(start_length, margin, constrained, prefers_eos, self.stepper.follow(cursor, edge, token))

    def may_exit(self, cell: Cell, position: Number) -> Number:
        """Whether to look for the row's best score, which takes a pass over it."""
        is_sampled = position + 1 >= cell.start_length  # The rows of a prefill's early chunks are discarded.
        return (cell.margin > 0) & is_sampled & self.stepper.at_boundary[cell.cursor.parse_state]

    def exit(self, cell: Cell, gap: Number) -> Cell:
        """`gap` is the row's best score less the end marker's."""
        return cell._replace(cursor=self.stepper.exit(cell.cursor, is_confident(gap * _MARGIN_SCALE, cell.margin)))
