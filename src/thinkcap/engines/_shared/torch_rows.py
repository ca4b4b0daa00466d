"""Directives applied to rows of a torch tensor, touching only the columns that they name."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import inf

import torch

from thinkcap.core import CONFIDENT, LEAVE_ALONE, NO_HINT, WANTED_EOS, Directive, is_confident


def steer(scores: torch.Tensor, directives: Sequence[Directive]) -> list[int]:
    """Edit `scores[rows, vocabulary]` in place, and return each row's hint."""
    rows_of, hints, bans = defaultdict(list), [NO_HINT] * len(directives), []
    for row, directive in enumerate(directives):
        exit = directive.exit
        if exit and is_confident(float(scores[row].max().float() - scores[row, exit.marker]), exit.margin):
            scores[row] = -inf
            scores[row, exit.force], hints[row] = 0.0, CONFIDENT
        elif directive is not LEAVE_ALONE:
            rows_of[directive].append(row)
    for directive, rows in rows_of.items():
        index = torch.tensor(rows, device=scores.device)[:, None]
        allow, ban, eos, penalised = _columns(directive, scores.shape[-1], scores.device)
        if directive.penalty:
            scores[index, penalised] -= directive.penalty.amount
        if len(allow):
            kept = scores[index, allow]
            scores.index_fill_(0, index[:, 0], -inf)
            scores[index, allow] = 0.0 if directive.force is not None else kept.where((kept > -inf).any(1, True), 0.0)
            continue
        if len(eos):
            own, best = scores[index, directive.eos_redirect], scores[index, eos].amax(-1, keepdim=True)
            scores[index, directive.eos_redirect] = torch.where(wants_eos := best > own, best, own)
            for row, wanted in zip(rows, wants_eos[:, 0].tolist(), strict=True):
                hints[row] = WANTED_EOS if wanted else NO_HINT
        bans.append((index, ban, scores[index, ban]))
        scores[index, ban] = -inf
    if bans and (emptied := scores.amax(-1) == -inf).any():
        for index, ban, banned in bans:
            scores[index, ban] = banned.where(emptied[index], -inf)
    return hints


@lru_cache(maxsize=1024)
def _columns(directive: Directive, width: int, device: torch.device) -> list[torch.Tensor]:
    columns = (*directive.columns(width), directive.penalised(width))
    return [torch.tensor(ids, dtype=torch.long, device=device) for ids in columns]
