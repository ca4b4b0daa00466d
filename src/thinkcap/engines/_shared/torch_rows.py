"""Directives applied to rows of a torch tensor, touching only the columns that they name."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import inf

import torch

from thinkcap.core.directive import LEAVE_ALONE, Directive


def steer(scores: torch.Tensor, directives: Sequence[Directive]) -> list[bool]:
    """Edit `scores[rows, vocabulary]` in place. Returns whether each row's heir took over an EOS's score."""
    rows_of = defaultdict(list)
    for row, directive in enumerate(directives):
        if directive is not LEAVE_ALONE:
            rows_of[directive].append(row)
    wanted_eos = [False] * len(directives)
    for directive, rows in rows_of.items():
        index = torch.tensor(rows, device=scores.device)[:, None]
        allow, ban, eos = _columns(directive, scores.shape[-1], scores.device)
        if len(allow):
            # Another processor may have ruled these out, and the row must still have a token to sample.
            kept = 0.0 if len(allow) == 1 else scores[index, allow].nan_to_num(nan=-1e4, neginf=-1e4)
            scores.index_fill_(0, index[:, 0], -inf)
            scores[index, allow] = kept
            continue
        if len(eos):
            own, best = scores[index, directive.heir], scores[index, eos].amax(-1, keepdim=True)
            scores[index, directive.heir] = torch.where(inherits := best > own, best, own)
            for row, wanted in zip(rows, inherits[:, 0].tolist(), strict=True):
                wanted_eos[row] = wanted
        scores[index, ban] = -inf
    return wanted_eos


@lru_cache(maxsize=1024)
def _columns(directive: Directive, width: int, device: torch.device) -> list[torch.Tensor]:
    return [torch.tensor(ids, dtype=torch.long, device=device) for ids in directive.columns(width)]
