"""A batch's state: a table of cells beside the logits.

A row of logits reads the cell from before its token and writes the one after it. A rejected draft's cell is never
read, and a repeated call writes the same values again, so nothing is ever undone.

Where drafts form a chain, each slot has a ring of cells, and a row's position picks its two. Where they form a tree,
siblings share a position, so each slot is one cell and the rows name their own.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thinkcap.core import Cursor
from thinkcap.engines._shared.batch.cell import IDLE, Cell

Array = Any  # A numpy array or a torch tensor.


class Rows(NamedTuple):
    """For each row of logits: whose it is, and the token that the model was fed there, with its position.

    A request's rows are adjacent, and a draft comes after the token that it follows. Padding rows have slot -1.
    """

    slots: Array
    tokens: Array
    positions: Array
    depth: int  # No request has a longer chain of drafts.
    sources: Array = None  # For a tree, the cell that each row reads,
    targets: Array = None  # and the one that it writes.


class Batch(ABC):
    """A row that is `constrained` has been masked by a grammar, and the server fails the request if a masked token
    comes out. It is left alone where the grammar rules out the end marker, or all that the directive permits.
    """

    def __init__(self, device: torch.device, slots: int, ring: int) -> None:
        """For a chain, `ring` is the most drafts plus 2, so that no row overwrites the cell that the first reads."""
        self._device, self._ring = device, ring
        self._cells = self._idle_cells(slots + 1)  # The last slot is -1, and stays idle.
        self._engaged: set[int] = set()
        self._has_margins = False

    def add_request(
        self, slot: int, cursor: Cursor, length: int, constrained: bool = False, margin: float | None = None
    ) -> None:
        """Take on a request whose first `length` tokens have led to `cursor`."""
        self._fill(slot, Cell.first(cursor, length, constrained, margin))
        self._engaged.add(slot)
        self._has_margins |= bool(margin)

    def remove_request(self, slot: int) -> None:
        if slot in self._engaged:
            self._fill(slot, IDLE)
            self._engaged.remove(slot)

    def has_any(self, slots: Sequence[int]) -> bool:
        """Whether there is anything to steer. The device is not asked."""
        return not self._engaged.isdisjoint(slots)

    def grow(self) -> range:
        """Double the slots, and return the new ones."""
        count = len(self._cells) // self._ring
        self._cells = torch.cat([self._cells, self._idle_cells(count)])
        return range(count - 1, 2 * count - 1)

    def upload(self, values: Sequence[Sequence[int]]) -> Array:
        """The host's integers in the form that `Rows` takes. A copy from pinned memory does not wait for the device."""
        pinned = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=self._device.type == "cuda")
        return pinned.to(self._device, non_blocking=True)

    @abstractmethod
    def steer(self, logits: torch.Tensor, rows: Rows) -> None:
        """Edit `logits` in place."""

    def _idle_cells(self, slots: int) -> torch.Tensor:
        return torch.as_tensor(self.upload([IDLE.numbers()])).repeat(slots * self._ring, 1)

    def _fill(self, slot: int, cell: Cell) -> None:
        self._cells[slot * self._ring : (slot + 1) * self._ring] = torch.as_tensor(self.upload([cell.numbers()]))
