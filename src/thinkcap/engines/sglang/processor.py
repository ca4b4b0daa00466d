"""The scheduler's half: a custom logit processor for the requests that carry a ticket.

A row's history is the request's `output_ids`, then what the overlap scheduler has yet to append, then a path through a
tree of drafts. Rows and steps share most of that, so each request keeps a tree of the histories that it has seen. The
host only knows which of the batch's cells belongs to which node. The cells are stepped where the logits are.
"""

from typing import Any

import torch

from thinkcap.core import Machine, Policy
from thinkcap.engines._shared.batch import Batch, Rows, make_batch
from thinkcap.engines._shared.plugin import request_machine
from thinkcap.engines.sglang.admission import TICKET

_REQUEST, _UNCOMMITTED = "__req__", "__uncommitted_output_ids__"  # SGLang's keys in a row's parameters.


class _Lease:
    """One of the batch's cells. No request is reported finished, so it is freed when nothing refers to it."""

    __slots__ = ("_free", "index")

    def __init__(self, free: list[int]) -> None:
        self._free, self.index = free, free.pop()

    def __del__(self) -> None:
        self._free.append(self.index)


class _Node:
    """A request after `length` tokens of output, and what has been seen to follow."""

    __slots__ = ("cell", "children", "length", "source", "token")

    def __init__(self, length: int = 0, token: int = 0, source: _Lease | None = None) -> None:
        self.length, self.token = length, token
        self.source = source  # The parent's cell.
        self.cell: _Lease | None = None  # It has one once a row of logits has had this history.
        self.children: dict[int, _Node] = {}

    def child(self, token: int) -> "_Node":
        if (child := self.children.get(token)) is None:
            child = self.children[token] = _Node(self.length + 1, token, self.cell)
        return child


class Processor:
    supports_uncommitted_output_ids = True

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._batch: Batch | None = None  # The first logits show the device.
        self._free: list[int] = []

    def __call__(self, logits: torch.Tensor, custom_param_list: list[dict[str, Any]]) -> torch.Tensor:
        if self._batch is None:
            self._batch = make_batch(self._machine, logits.device, slots=0)
        batch = self._batch
        while len(self._free) < 2 * len(custom_param_list):
            self._free += batch.grow()

        rows, spares = [], []
        depths: dict[_Lease | None, int] = {}  # Of this call's cells: how many of its rows lead up to each.
        root, slot = None, -1
        for params in custom_param_list:
            node = _committed(params[_REQUEST])
            if node is not root:
                root, slot = node, slot + 1
            for token in params.get(_UNCOMMITTED, ()):
                node = node.child(token)
            source = node.source = node.source or self._start(batch, params)
            target = node.cell = node.cell or _Lease(self._free)
            if target in depths:  # A tree's padding rows repeat the root's history, and must not overwrite its cell.
                spares.append(target := _Lease(self._free))
            depths[target] = depths.get(source, -1) + 1
            rows.append((slot, node.token, node.length - 1, source.index, target.index))

        slots, tokens, positions, sources, targets = batch.upload(list(zip(*rows, strict=True)))
        batch.steer(logits, Rows(slots, tokens, positions, max(depths.values()), sources, targets))
        return logits

    def _start(self, batch: Batch, params: dict[str, Any]) -> _Lease:
        """Read a row's state from its tokens, when no row came before it: the request is new, or new to this server."""
        request, options = params[_REQUEST], dict(params[TICKET])
        admitted, granted = options.pop("max_tokens"), request.sampling_params.max_new_tokens
        # The scheduler may grant less than was admitted. A prefill server grants one token, and hands the rest on.
        max_tokens = min(admitted, granted) if granted > 1 else admitted
        constrained = request.grammar is not None
        machine = request_machine(self._machine, Policy(**options), constrained)
        output = [*request.output_ids, *params.get(_UNCOMMITTED, ())]
        state = machine.replay(machine.start(request.origin_input_ids, max_tokens), output)
        lease = _Lease(self._free)
        batch.add_request(lease.index, state.cursor, len(output), constrained, machine.policy.confidence_margin)
        return lease


def _committed(request: Any) -> _Node:
    """The root of the request's tree, which lives and dies with the request."""
    output = request.output_ids
    node: _Node | None = getattr(request, "thinkcap_root", None)
    if node is None or node.length > len(output):  # A retraction may throw the output away.
        node = _Node(len(output))
    for token in output[node.length :]:
        node = node.child(token)
    request.thinkcap_root = node
    return node
