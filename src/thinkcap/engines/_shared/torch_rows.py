"""Directives applied to rows of a torch tensor, touching only the columns that they name."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import inf

import torch

from thinkcap.core import CONFIDENT, LEAVE_ALONE, NO_HINT, WANTED_EOS, Directive, is_confident


def steer(scores: torch.Tensor, directives: Sequence[Directive]) -> list[int]:
    """Edit `scores[rows, vocabulary]` in place, and return each row's hint."""
    rows_of, hints = defaultdict(list), [NO_HINT] * len(directives)
    for row, directive in enumerate(directives):
        if (exit := directive.exit) and is_confident(float(scores[row].max() - scores[row, exit.marker]), exit.margin):
            scores[row] = -inf
            scores[row, exit.force], hints[row] = 0.0, CONFIDENT
        elif directive is not LEAVE_ALONE:
            rows_of[directive].append(row)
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
            own, best = scores[index, directive.eos_redirect], scores[index, eos].amax(-1, keepdim=True)
            scores[index, directive.eos_redirect] = torch.where(inherits := best > own, best, own)
            for row, wanted in zip(rows, inherits[:, 0].tolist(), strict=True):
                hints[row] = WANTED_EOS if wanted else NO_HINT
        scores[index, ban] = -inf
    return hints


@lru_cache(maxsize=1024)
def _columns(directive: Directive, width: int, device: torch.device) -> list[torch.Tensor]:
    return [torch.tensor(ids, dtype=torch.long, device=device) for ids in directive.columns(width)]
