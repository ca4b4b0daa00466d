"""Turns the core's step into Triton, so that the kernel has no copy of the rule.

The step has no branch. Running it once on variables that record each operation therefore gives all of it, as
straight-line code:

    v31 = tl.minimum(argument, 128256)
    v32 = tl.load(tables + 0 + tl.where(v31 < 0, 128256, v31) * 1).to(tl.int64)
    v33 = v4 * 57

Every variable is a 64-bit integer, flags included, so the arithmetic is that of the other backends.
"""

import linecache
from collections.abc import Callable
from functools import cache, partialmethod
from hashlib import sha256
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from thinkcap.core import Machine
from thinkcap.engines._shared.batch.cell import CELL_SIZE, Cell, RowStep

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class TracedStep:
    """`RowStep`'s methods as Triton functions of `(tables, source, target, argument)`.

    Each reads the cell at `source`, and either writes one at `target` or returns a number.
    """

    def __init__(self, machine: Machine) -> None:
        self._lines: list[str] = []
        self._tables: list[NDArray[np.int32]] = []
        step = RowStep.of(
            machine,
            self._add_table,
            at_most=lambda a, b: self.assign(f"tl.minimum({a}, {b})"),
            at_least=lambda a, b: self.assign(f"tl.maximum({a}, {b})"),
            where=lambda flag, a, b: self.assign(f"tl.where({flag} != 0, {a}, {b}).to(tl.int64)"),
        )
        self.follow, self.may_exit, self.exit = map(self._trace, (step.follow, step.may_exit, step.exit))
        self.tables = np.concatenate(self._tables, axis=None)

    def assign(self, expression: str) -> "_Variable":
        variable = _Variable(self, f"v{len(self._lines)}")
        self._lines.append(f"{variable} = {expression}")
        return variable

    def _add_table(self, rows: list[Any]) -> "_Table":
        offset = sum(table.size for table in self._tables)
        self._tables.append(np.array(rows, dtype=np.int32))
        return _Table(self, offset, self._tables[-1].shape)

    def _trace(self, method: Callable[[Cell, Any], Any]) -> Any:
        self._lines = []
        cell = Cell.of([self.assign(f"tl.load(source + {field})") for field in range(CELL_SIZE)])
        result = method(cell, _Variable(self, "argument"))
        if isinstance(result, Cell):
            # Every thread loads the cell and one stores it, perhaps over the same memory.
            self._lines.append("tl.debug_barrier()")
            self._lines += [f"tl.store(target + {field}, {number})" for field, number in enumerate(result.numbers())]
        else:
            self._lines.append(f"return {result}")
        return _jit(method.__name__, "".join(f"    {line}\n" for line in self._lines))


class _Variable:
    def __init__(self, trace: TracedStep, name: str) -> None:
        self._trace, self._name = trace, name

    def __str__(self) -> str:
        return self._name

    def __bool__(self) -> bool:
        raise TypeError("the step branched on a sequence's state; multiply by the flag, or use `where`")

    def apply(self, template: str, other: object) -> "_Variable":
        return self._trace.assign(template.format(self, other))


for _name, _operator in _ARITHMETIC.items():
    setattr(_Variable, f"__{_name}__", partialmethod(_Variable.apply, f"{{0}} {_operator} {{1}}"))
    setattr(_Variable, f"__r{_name}__", partialmethod(_Variable.apply, f"{{1}} {_operator} {{0}}"))
for _name, _operator in _COMPARISONS.items():
    setattr(_Variable, f"__{_name}__", partialmethod(_Variable.apply, f"({{0}} {_operator} {{1}}).to(tl.int64)"))


class _Table:
    def __init__(self, trace: TracedStep, offset: int, shape: tuple[int, ...]) -> None:
        self._trace, self._offset, self._shape = trace, offset, shape

    def __getitem__(self, index: _Variable) -> _Variable | list[_Variable]:
        length, *fields = self._shape
        # A padded draft is token -1, which is the last entry to a list and to an array.
        row = self._trace.assign(f"tl.where({index} < 0, {length - 1}, {index})")
        entry = self._trace.assign(f"tables + {self._offset} + {row} * {fields[0] if fields else 1}")
        if not fields:
            return self._trace.assign(f"tl.load({entry}).to(tl.int64)")
        return [self._trace.assign(f"tl.load({entry} + {field}).to(tl.int64)") for field in range(fields[0])]


@cache
def _jit(name: str, body: str) -> Any:
    # The digest keeps two models' steps apart in Triton's cache.
    name = f"{name}_{sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}(tables, source, target, argument):\n{body}", f"<thinkcap {name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads the source.
    namespace = {"__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace[name])
