"""The core's own stepper, run over a server's whole batch at once.

Each slot keeps a cursor for each of its latest few lengths, in a ring. A row of logits reads the cursor before its
token and writes the one after it. A rejected draft's cursor is simply overwritten later, and a repeated call
writes the same values again, so nothing is ever undone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from thinkcap.core import UNLIMITED, Cursor, LoopDetector, Machine, is_confident
from thinkcap.engines._shared.batch_masks import Array, DeviceMasks, HostMasks

_IDLE = Cursor._make([0] * (len(Cursor._fields) - 1) + [LoopDetector(UNLIMITED)])  # Directive 0 leaves a row alone.


class Backend(NamedTuple):
    """The little that numpy and torch spell differently."""

    view: Callable[[torch.Tensor], Array]
    array: Callable[[Any], Array]
    stack: Callable[[Any], Array]
    where: Callable[[Array, Array, Array], Array]
    at_most: Callable[[Array, Any], Array]
    at_least: Callable[[Array, Any], Array]
    masks: Callable[[Machine, int], HostMasks | DeviceMasks]
    few_rows: int = 0  # Up to this many, stepping plain ints is quicker than the calls on arrays.


HOST = Backend(torch.Tensor.numpy, np.array, np.array, np.where, np.minimum, np.maximum, HostMasks, few_rows=16)


def on_device(device: torch.device) -> Backend:
    return Backend(
        view=lambda tensor: tensor,
        array=lambda values: torch.as_tensor(values).to(device, non_blocking=True),
        stack=torch.stack,
        where=torch.where,
        at_most=torch.clamp_max,
        at_least=torch.clamp_min,
        masks=partial(DeviceMasks, device=device),
    )


class Rows(NamedTuple):
    """For each row of logits: whose it is, and the token that the model was fed there, with its position.

    A request's rows are adjacent: its latest committed token comes first, and then its drafts.
    """

    slots: torch.Tensor
    tokens: torch.Tensor
    positions: torch.Tensor


@dataclass(frozen=True, slots=True)
class _Fields:
    """A table of tuples, stored so that an array of indices gives one array for each field."""

    columns: Array

    def __getitem__(self, index: Array) -> Array:
        return self.columns[:, index]


class Batch:
    """Requests in numbered slots. `machine` gives the directives: a request's wrap-up message is its one, or none."""

    def __init__(self, machine: Machine, slots: int, most_drafts: int, backend: Backend) -> None:
        self._backend = backend
        self._masks = cache(partial(backend.masks, machine))
        self._scalar = scalar = machine.table.stepper
        self._stepper = replace(
            scalar,
            class_of=backend.array(scalar.class_of),
            edges=_Fields(backend.array(np.array(scalar.edges).T.copy())),
            settled=_Fields(backend.array(np.array(scalar.settled).T.copy())),
            at_boundary=backend.array(scalar.at_boundary),
            at_most=backend.at_most,
            at_least=backend.at_least,
            where=backend.where,
        )
        self._redirects_eos = backend.array([directive.eos_redirect is not None for directive in machine.directives])

        self._most_drafts = most_drafts
        self._ring = most_drafts + 2  # A step's rows must not overwrite the cursor that the first of them reads.
        slots += 1  # Padding rows have slot -1, which is then one that stays idle.
        self._cursors = backend.array(np.zeros((len(_IDLE.numbers()), slots * self._ring), dtype=np.int64))
        self._prefers_eos = backend.array(np.zeros(slots * self._ring, dtype=bool))
        self._start_length = backend.array(np.full(slots, UNLIMITED))
        self._constrained = backend.array(np.zeros(slots, dtype=bool))
        self._margins = backend.array(np.zeros(slots, dtype=np.float32))
        # The host's own record, to skip work without asking the device.
        self._is_engaged, self._is_constrained, self._has_margin = np.zeros((3, slots), dtype=bool)

    def add_request(
        self, slot: int, cursor: Cursor, length: int, constrained: bool = False, margin: float | None = None
    ) -> None:
        """Take on a request whose first `length` tokens have led to `cursor`."""
        self._cursors[:, self._cell(slot, length)] = self._backend.array(cursor.numbers())
        self._margins[slot], self._has_margin[slot] = margin or 0, bool(margin)
        self._start_length[slot] = length
        self._constrained[slot] = self._is_constrained[slot] = constrained
        self._is_engaged[slot] = cursor is not _IDLE

    def remove_request(self, slot: int) -> None:
        if self._is_engaged[slot]:
            self.add_request(slot, _IDLE, UNLIMITED)

    def steer(self, logits: torch.Tensor, rows: Rows, request_slots: Array) -> None:
        """Edit `logits` in place. `request_slots` is on the host, and names each request once."""
        if not np.count_nonzero(self._is_engaged[request_slots]):
            return
        # The loop detector's hash needs 64 bits.
        scores, slots, tokens, positions = map(self._backend.view, (logits, *rows._replace(tokens=rows.tokens.long())))
        masks = self._masks(scores.shape[1])
        prefers_eos = masks.prefers_eos(scores)
        confident = None
        if np.count_nonzero(self._has_margin[request_slots]):
            margins = self._margins[slots]
            confident = is_confident(masks.gaps(scores, margins > 0), margins)
        if len(slots) <= self._backend.few_rows:
            directives = self._step_each(slots, tokens, positions, prefers_eos, confident)
        else:
            drafts = min(len(slots) - len(request_slots), self._most_drafts)
            directives = self._step_all(slots, tokens, positions, prefers_eos, confident, drafts)
        any_constrained = np.count_nonzero(self._is_constrained[request_slots])
        masks.apply(scores, directives, prefers_eos, self._constrained[slots] if any_constrained else None)

    def _cell(self, slot: Any, length: Any) -> Any:
        return slot * self._ring + length % self._ring

    def _step_all(
        self, slots: Array, tokens: Array, positions: Array, prefers_eos: Array, confident: Array | None, drafts: int
    ) -> Array:
        backend, stepper = self._backend, self._stepper
        start_length = self._start_length[slots]
        is_new = positions >= start_length  # Prompt tokens were read by `Machine.start`, and an idle slot reads none.
        before, after = self._cell(slots, positions), self._cell(slots, backend.at_least(positions + 1, start_length))
        self._prefers_eos[after] = prefers_eos
        preferred_eos, unmoved = self._prefers_eos[before], self._cursors[:, after]
        for _ in range(drafts + 1):  # Each pass puts one more of each request's rows right.
            cursor = Cursor.of(self._cursors[:, before])
            edge = stepper.edge(cursor.parse_state, tokens, preferred_eos & self._redirects_eos[cursor.directive])
            moved = backend.where(is_new, backend.stack(stepper.follow(cursor, edge, tokens).numbers()), unmoved)
            if confident is not None:
                moved = backend.stack(stepper.exit(Cursor.of(moved), confident).numbers())
            self._cursors[:, after] = moved
        return moved[Cursor._fields.index("directive")]

    def _step_each(
        self, slots: Array, tokens: Array, positions: Array, prefers_eos: Array, confident: Array | None
    ) -> Array:
        """The same step, a row at a time."""
        stepper, directives = self._scalar, []
        for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
            start_length = self._start_length.item(slot)
            before, after = (
                self._cell(slot, max(position, start_length)),
                self._cell(slot, max(position + 1, start_length)),
            )
            cursor = Cursor.of(self._cursors[:, before].tolist())
            if position >= start_length:
                wanted_eos = self._prefers_eos.item(before) and self._redirects_eos.item(cursor.directive)
                token = tokens.item(row)
                cursor = stepper.follow(cursor, stepper.edge(cursor.parse_state, token, wanted_eos), token)
            if confident is not None:
                cursor = stepper.exit(cursor, confident.item(row))
            self._cursors[:, after] = cursor.numbers()
            self._prefers_eos[after] = prefers_eos[row]
            directives.append(cursor.directive)
        return np.array(directives)
