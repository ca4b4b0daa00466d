"""Directives, given by number for each row, applied in place to a batch of logits."""

from math import inf

import numpy as np
import torch

from thinkcap.engines._shared.batch.base import Array
from thinkcap.engines._shared.batch.columns import Columns

_FEW_IDS = 4  # Up to this many, writing them one by one is quicker than indexing with an array.


class NumpyMasks:
    """Reading is free on a CPU, so only the rows and columns that a directive names are touched."""

    def __init__(self, columns: Columns) -> None:
        self._directives, self._end, self._eos = columns.directives, columns.end, columns.eos
        self._named = [np.array(ids, dtype=np.intp) for ids in columns.named]
        self._ban_indices: list[list[Array]] = [
            list(ids) if len(ids) <= _FEW_IDS else [np.array(ids)] for ids in columns.named
        ]
        self._excludes_others = columns.excludes_others()
        self._is_ban = np.array([bool(directive.ban) for directive in columns.directives])
        # If a token that is never banned has a score, no ban can empty the row. One near the end marker is in cache.
        never_banned = np.flatnonzero(~columns.barred()[self._is_ban].any(0))
        self._witness = int(never_banned[abs(never_banned - self._end).argmin()])
        self._probed = np.array([self._witness, self._end, *self._eos])

    def prefers_eos(self, scores: Array) -> bool:
        """Whether one row scores an EOS above the end marker."""
        return bool(self._eos) and bool(max(map(scores.item, self._eos)) > scores.item(self._end))

    def gap(self, scores: Array) -> float:
        return float(scores.max()) - float(scores[self._end])

    def apply_row(self, scores: Array, number: int, prefers_eos: bool, constrained: bool) -> None:
        if not number or (constrained and scores.item(self._end) == -inf):
            return
        directive, named = self._directives[number], self._named[number]
        if self._excludes_others[number]:
            kept = scores[named] if constrained or directive.force is None else None
            has_score = kept is not None and (kept > -inf).any()
            if has_score or not constrained:
                scores.fill(-inf)
                scores[named] = kept if has_score and directive.force is None else 0
            return
        if prefers_eos and directive.eos_redirect is not None:
            scores[self._end] = max(map(scores.item, self._eos))
        elif scores.item(self._witness) == -inf and (scores > -inf).sum() == (scores[named] > -inf).sum():
            return
        for index in self._ban_indices[number]:
            scores[index] = -inf

    def probe(self, logits: Array) -> tuple[Array, Array]:
        """Whether each row prefers an EOS, and whether it is ordinary: it does not, and nothing has masked it."""
        probed = logits.T[self._probed]
        prefers_eos = probed[1:].max(0) > probed[1]
        return prefers_eos, (probed[:2].min(0) > -inf) > prefers_eos

    def apply(self, logits: Array, directives: Array, prefers_eos: Array, ordinary: Array, constrained: Array) -> None:
        """Most rows only need a few ids banned, which is done for all of them at once."""
        plain_bans = directives * (ordinary & self._is_ban[directives])
        for number in set(plain_bans.tolist()) - {0}:
            logits[(plain_bans == number).nonzero()[0][:, None], self._named[number]] = -inf
        for row in (directives - plain_bans).nonzero()[0].tolist():
            self.apply_row(logits[row], directives.item(row), prefers_eos.item(row), constrained.item(row))


class TorchMasks:
    """Every row goes through the same operations, so nothing has to be read back.

    Directives tell apart only the few thousand ids that they name. Those columns are worked on in a copy, and the rest
    of a row is kept or barred as a whole, so there is no temporary the size of the logits.
    """

    def __init__(self, columns: Columns, device: torch.device) -> None:
        rivals = [columns.end, *columns.eos]
        ids = list(dict.fromkeys([*rivals, *(token for named in columns.named for token in named)]))
        flags = [(each.force is not None, each.eos_redirect is not None) for each in columns.directives]
        self._end = columns.end
        self._rivals, self._ids = torch.tensor(rivals, device=device), torch.tensor(ids, device=device)
        self._barred = torch.tensor(columns.barred()[:, ids], device=device)
        self._excludes_others = torch.tensor(columns.excludes_others(), device=device)
        self._forces, self._redirects_eos = torch.tensor(flags, device=device).T

    def prefers_eos(self, logits: Array) -> Array:
        return logits[:, self._rivals].argmax(1) > 0

    def gaps(self, logits: Array) -> Array:
        return logits.amax(1).float() - logits[:, self._end]

    def apply(self, logits: Array, directives: Array, constrained: Array) -> None:
        named, best_rival = logits[:, self._ids], logits[:, self._rivals].amax(1)
        end_scores = named[:, 0]
        directives = directives.masked_fill(constrained & (end_scores == -inf), 0)
        end_scores.copy_(best_rival.where(self._redirects_eos[directives], end_scores))

        excludes_others, barred = self._excludes_others[directives], self._barred[directives]
        others_have_score = logits.index_fill_(1, self._ids, -inf).amax(1) != -inf
        has_score = ((named > -inf) & ~barred).any(1) | (others_have_score & ~excludes_others)
        obeys = has_score | (excludes_others & ~constrained)
        resets = obeys & (self._forces[directives] | ~has_score)

        logits.masked_fill_((obeys & excludes_others)[:, None], -inf)
        named.masked_fill_(resets[:, None], 0).masked_fill_(barred & obeys[:, None], -inf)
        logits.index_copy_(1, self._ids, named)
