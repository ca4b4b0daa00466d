"""Turns the core's step into source code for a compiler, so that no kernel has a copy of the rule.

The step has no branch. Running it once on variables that record each operation therefore gives all of it:

    v41 = tl.minimum(argument, v39)
    v42 = (v41 < 0).to(tl.int64)
    ...

Every variable is a 64-bit integer, flags included. A model's tables and sizes are read from one array, so all models
get the same code, and it is compiled once.
"""

import linecache
from collections.abc import Callable
from functools import cache, partial, partialmethod
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from thinkcap.core import Machine
from thinkcap.engines._shared.batch.cell import CELL_SIZE, Cell, RowStep

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_HEADER_SIZE = 32  # The array begins with the model's sizes, and the places of its tables.


class Dialect(NamedTuple):
    """How a compiler spells the few things that are not Python's operators, as format strings."""

    load: str  # array, index
    store: str  # array, index, value
    widen: str  # value -> a 64-bit integer
    at_most: str
    at_least: str
    where: str  # flag, if set, otherwise
    barrier: str  # It stands between a cell's loads and its stores, which may be to the same memory.
    imports: str
    jit: Callable[[Any], Any]


class TracedStep:
    """`RowStep`'s methods as compiled functions of `(tables, source, target, argument)`.

    Each reads the cell `source`, and either writes the cell `target` or returns a number.
    """

    def __init__(self, machine: Machine, dialect: Dialect) -> None:
        self.dialect = dialect
        self._lines: list[str] = []
        self._header: list[int] = []
        self._tables = [np.zeros(_HEADER_SIZE, dtype=np.int32)]
        step = RowStep.of(
            machine,
            table=self._add_table,
            number=self._add_number,
            at_most=partial(self.assign, dialect.at_most),
            at_least=partial(self.assign, dialect.at_least),
            where=self.where,
        )
        self._tables[0][: len(self._header)] = self._header
        self.tables = np.concatenate(self._tables, axis=None)
        self.follow, self.may_exit, self.exit = map(self._trace, (step.follow, step.may_exit, step.exit))

    def assign(self, template: str, *operands: object) -> "_Variable":
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {template.format(*operands)}")
        return _Variable(self, name)

    def widened(self, template: str, *operands: object) -> "_Variable":
        return self.assign(self.dialect.widen.format(template), *operands)

    def where(self, *operands: object) -> Any:
        return self.widened(self.dialect.where, *operands)

    def _add_number(self, number: int) -> "_Variable":
        """It is loaded wherever it is used, and the compiler merges the loads."""
        self._header.append(number)
        return _Variable(self, self.dialect.widen.format(self.dialect.load.format("tables", len(self._header) - 1)))

    def _add_table(self, rows: list[Any]) -> "_Table":
        start, last = self._add_number(sum(table.size for table in self._tables)), self._add_number(len(rows) - 1)
        self._tables.append(np.array(rows, dtype=np.int32))
        return _Table(self, start, last, len(rows[0]) if isinstance(rows[0], tuple) else None)

    def _trace(self, method: Callable[[Cell, Any], Any]) -> Any:
        self._lines = []
        cell = Cell.of([self.assign(self.dialect.load, "source", field) for field in range(CELL_SIZE)])
        result = method(cell, _Variable(self, "argument"))
        if isinstance(result, Cell):
            stores = (self.dialect.store.format("target", *each) for each in enumerate(result.numbers()))
            self._lines += [self.dialect.barrier, *stores]
        else:
            self._lines.append(f"return {result}")
        return _compile(method.__name__, tuple(self._lines), self.dialect)


class _Variable:
    def __init__(self, trace: TracedStep, expression: str) -> None:
        self._trace, self._expression = trace, expression

    def __str__(self) -> str:
        return self._expression

    def __bool__(self) -> bool:
        raise TypeError("the step branched on a sequence's state; multiply by the flag, or use `where`")

    def calculate(self, template: str, other: object) -> "_Variable":
        return self._trace.assign(template, self, other)

    def compare(self, template: str, other: object) -> "_Variable":
        return self._trace.widened(template, self, other)


for _name, _operator in _ARITHMETIC.items():
    setattr(_Variable, f"__{_name}__", partialmethod(_Variable.calculate, f"{{0}} {_operator} {{1}}"))
    setattr(_Variable, f"__r{_name}__", partialmethod(_Variable.calculate, f"{{1}} {_operator} {{0}}"))
for _name, _operator in _COMPARISONS.items():
    setattr(_Variable, f"__{_name}__", partialmethod(_Variable.compare, f"{{0}} {_operator} {{1}}"))


class _Table:
    """A table of numbers, or of tuples with this many `fields`."""

    def __init__(self, trace: TracedStep, start: Any, last: Any, fields: int | None) -> None:
        self._trace, self._start, self._last, self._fields = trace, start, last, fields

    def __getitem__(self, index: Any) -> Any:
        trace, size = self._trace, self._fields or 1
        # A padded draft is token -1, which to a list or a tensor is the last entry.
        entry = self._start + trace.where(index < 0, self._last, index) * size
        loaded = [trace.widened(trace.dialect.load, "tables", f"{entry} + {field}") for field in range(size)]
        return loaded if self._fields else loaded[0]


@cache
def _compile(name: str, lines: tuple[str, ...], dialect: Dialect) -> Any:
    body = "".join(f"    {line}\n" for line in lines)
    name += f"_{sha256(body.encode()).hexdigest()[:16]}"  # So a compiler's cache never serves an older rule.
    source, file = f"{dialect.imports}\ndef {name}(tables, source, target, argument):\n{body}", f"<traced {name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads the source.
    namespace = {"__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    return dialect.jit(namespace[name])
