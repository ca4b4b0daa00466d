"""The scheduler's half: a custom logit processor for the requests that carry a ticket.

SGLang hands over each row's tokens on the host, so the cursors are stepped there. A row's history is the request's
`output_ids`, then what the overlap scheduler has yet to append, then a path through a tree of drafts. Rows and
steps share most of that, so each request keeps a tree of cursors, and each token is stepped once.
"""

from functools import cache
from typing import Any

import torch

from thinkcap.core import Cursor, Machine, Policy, is_confident
from thinkcap.engines._shared.batch import HOST, Backend, on_device
from thinkcap.engines._shared.batch_masks import Array, DeviceMasks, HostMasks
from thinkcap.engines._shared.plugin import request_machine
from thinkcap.engines.sglang.admission import TICKET

_REQUEST, _UNCOMMITTED = "__req__", "__uncommitted_output_ids__"  # SGLang's keys in a row's parameters.


class _Node:
    """A request after some tokens, and what has been seen to follow."""

    __slots__ = ("children", "cursor", "length", "prefers_eos", "row")

    def __init__(self, cursor: Cursor, length: int) -> None:
        self.cursor = cursor
        self.length = length
        self.children: dict[int, _Node] = {}
        self.prefers_eos: Array = (False,)  # Of the whole batch in which this node was `row`.
        self.row = 0


class Processor:
    supports_uncommitted_output_ids = True

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._stepper = machine.table.stepper
        self._eos_redirects = [directive.eos_redirect for directive in machine.directives]
        self._masks = cache(self._build_masks)

    def __call__(self, logits: torch.Tensor, custom_param_list: list[dict[str, Any]]) -> torch.Tensor:
        backend, masks = self._masks(logits.device, logits.dtype, logits.shape[1])
        scores = backend.view(logits)
        prefers_eos = masks.prefers_eos(scores)
        directives, constrained = [], []
        for row, params in enumerate(custom_param_list):
            request = params[_REQUEST]
            node = self._committed(request, params)
            for token in params.get(_UNCOMMITTED, ()):
                node = node.children.get(token) or self._grow(node, token)
            if node.prefers_eos is not prefers_eos:  # A tree's padding rows repeat the root's history.
                node.prefers_eos, node.row = prefers_eos, row
                if self._stepper.at_boundary[node.cursor.parse_state] and (
                    margin := params[TICKET].get("confidence_margin")
                ):
                    gap = float(logits[row].max() - logits[row, self._machine.end_first_id])
                    node.cursor = self._stepper.exit(node.cursor, is_confident(gap, margin))
            directives.append(node.cursor.directive)
            constrained.append(request.grammar is not None)
        masks.apply(
            scores, backend.array(directives), prefers_eos, backend.array(constrained) if any(constrained) else None
        )
        return logits

    def _committed(self, request: Any, params: dict[str, Any]) -> _Node:
        """The root of the request's tree, which lives and dies with the request."""
        output = request.output_ids
        node: _Node | None = getattr(request, "thinkcap_root", None)
        if node is None or node.length > len(output):  # A retraction may throw the output away.
            node = self._start(request, params[TICKET])
        for token in output[node.length :]:
            node = node.children.get(token) or self._grow(node, token)
        request.thinkcap_root = node
        return node

    def _start(self, request: Any, ticket: dict[str, Any]) -> _Node:
        options = dict(ticket)
        admitted, granted = options.pop("max_tokens"), request.sampling_params.max_new_tokens
        # The scheduler may grant less than was admitted. A prefill server grants one token, and hands the rest on.
        max_tokens = min(admitted, granted) if granted > 1 else admitted
        machine = request_machine(self._machine, Policy(**options), constrained=request.grammar is not None)
        return _Node(machine.start(request.origin_input_ids, max_tokens).cursor, 0)

    def _grow(self, node: _Node, token: int) -> _Node:
        cursor, stepper = node.cursor, self._stepper
        # The device is asked only when the end marker turns up in a thought.
        wanted_eos = token == self._eos_redirects[cursor.directive] and bool(node.prefers_eos[node.row])
        child = _Node(
            stepper.follow(cursor, stepper.edge(cursor.parse_state, token, wanted_eos), token), node.length + 1
        )
        node.children[token] = child
        return child

    def _build_masks(
        self, device: torch.device, dtype: torch.dtype, width: int
    ) -> tuple[Backend, HostMasks | DeviceMasks]:
        backend = HOST if device.type == "cpu" and dtype != torch.bfloat16 else on_device(device)  # numpy lacks it.
        return backend, backend.masks(self._machine, width)
