"""The two Triton kernels of a decode step. The rule comes in as FOLLOW, MAY_EXIT and EXIT, traced from the core.

No two programs of a launch share memory that either writes: `step_rows` only reads the logits, and one program takes
all of a request's rows; `mask_rows` only reads the cells, and one program takes one row. Within a program every thread
loads a scalar and only one stores it, so a barrier stands between a store and any load of the same address.
"""

import triton
import triton.language as tl

from thinkcap.core import UNLIMITED
from thinkcap.engines._shared.batch import cell, columns

_BAN_AND_REDIRECT, _ALLOW, _FORCE = map(tl.constexpr, (columns.BAN_AND_REDIRECT, columns.ALLOW, columns.FORCE))
_START_LENGTH, _MARGIN, _CONSTRAINED, _PREFERS_EOS, _DIRECTIVE = map(
    tl.constexpr, (cell.START_LENGTH, cell.MARGIN, cell.CONSTRAINED, cell.PREFERS_EOS, cell.DIRECTIVE)
)
_CELL_SIZE, _CELL_BLOCK = tl.constexpr(cell.CELL_SIZE), tl.constexpr(triton.next_power_of_2(cell.CELL_SIZE))
_IDLE_LENGTH = tl.constexpr(UNLIMITED)
_NO_SCORE = tl.constexpr(float("-inf"))

# These change from step to step, and must not cause another compilation in the middle of serving.
_VARYING = ["row_count", "slots", "tokens", "positions", "sources", "targets"]


@triton.jit(do_not_specialize=_VARYING)
def step_rows(
    logits,
    row_stride,
    column_stride,
    slots,
    positions,
    targets,
    cells,
    rivals,
    RING: tl.constexpr,
    RIVALS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    row_count,
    tokens,
    sources,
    tables,
    FOLLOW: tl.constexpr,
    MAY_EXIT: tl.constexpr,
    EXIT: tl.constexpr,
):
    """Write each row's cell. The program of a request's first row goes through its drafts too."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if (slot < 0) | (slot == tl.load(slots + row - 1, mask=row > 0, other=-1)):
        return
    start_length = tl.load(_cell(cells, sources, row, slot, tl.load(positions + row), RING) + _START_LENGTH)

    goes_on = start_length != _IDLE_LENGTH
    while goes_on:
        position = tl.load(positions + row).to(tl.int64)
        source = _cell(cells, sources, row, slot, position, RING)
        target = _cell(cells, targets, row, slot, position + 1, RING)
        if position >= tl.load(source + _START_LENGTH):
            FOLLOW(tables, source, target, tl.load(tokens + row).to(tl.int64))
        else:
            fields = tl.arange(0, _CELL_BLOCK)
            tl.store(target + fields, tl.load(source + fields, mask=fields < _CELL_SIZE), mask=fields < _CELL_SIZE)
        tl.debug_barrier()

        scores = logits + row * row_stride
        end_score, best_rival = _rival_scores(scores, column_stride, rivals, RIVALS)
        if tl.load(source + _MARGIN) > 0:  # noqa: SIM102 (Triton evaluates both sides of an `and`.)
            if MAY_EXIT(tables, target, target, position) != 0:
                EXIT(tables, target, target, _best_score(scores, column_stride, WIDTH, BLOCK) - end_score)
        tl.store(target + _PREFERS_EOS, (best_rival > end_score).to(tl.int64))
        tl.debug_barrier()

        row += 1
        goes_on = tl.load(slots + row, mask=row < row_count, other=-1) == slot


@triton.jit(do_not_specialize=["slots", "positions", "targets"])
def mask_rows(
    logits,
    row_stride,
    column_stride,
    slots,
    positions,
    targets,
    cells,
    rivals,
    RING: tl.constexpr,
    RIVALS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    plans,
    barred,
):
    """Apply each row's directive. Its entry in `plans` is its kind, and the span of the ids that it names."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    target = _cell(cells, targets, row, slot, tl.load(positions + row) + 1, RING)
    directive = tl.load(target + _DIRECTIVE)
    if directive == 0:
        return
    plan, barred = plans + directive * 3, barred + directive * WIDTH
    kind, first, stop = tl.load(plan), tl.load(plan + 1), tl.load(plan + 2)
    constrained = tl.load(target + _CONSTRAINED) != 0
    scores, end = logits + row * row_stride, tl.load(rivals)
    end_score, best_rival = _rival_scores(scores, column_stride, rivals, RIVALS)
    if constrained & (end_score == _NO_SCORE):
        return

    # Does a permitted token have a score? In a thought the end marker answers that, and the row is not read.
    bars_the_rest = kind >= _ALLOW
    redirects = (kind == _BAN_AND_REDIRECT) & (best_rival > end_score)
    has_score = redirects | ((end_score > _NO_SCORE) & (tl.load(barred + end) == 0))
    start, limit = tl.where(bars_the_rest, first, 0), tl.where(bars_the_rest, stop, WIDTH)
    while (has_score == 0) & (start < limit):
        ids = start + tl.arange(0, BLOCK)
        permitted = tl.load(barred + ids, mask=ids < limit, other=1) == 0
        found = tl.where(permitted, _load_scores(scores, column_stride, ids, limit), _NO_SCORE) > _NO_SCORE
        has_score = tl.max(found.to(tl.int32), 0) > 0
        start += BLOCK
    if (has_score == 0) & (constrained | (bars_the_rest == 0)):
        return
    tl.debug_barrier()

    if redirects:
        tl.store(scores + end * column_stride, best_rival)
    resets = tl.where((kind == _FORCE) | (has_score == 0), 1, 0)  # Then the permitted tokens score 0.
    start, limit = tl.where(bars_the_rest, 0, first), tl.where(bars_the_rest, WIDTH, stop)
    while start < limit:
        ids = start + tl.arange(0, BLOCK)
        is_barred = tl.load(barred + ids, mask=ids < limit, other=0) != 0
        written = (ids < limit) & (tl.where(is_barred, 1, resets) != 0)
        tl.store(scores + ids.to(tl.int64) * column_stride, tl.where(is_barred, _NO_SCORE, 0.0), mask=written)
        start += BLOCK


@triton.jit
def _cell(cells, named, row, slot, length, RING: tl.constexpr):
    """The cell that a tree names for the row, or the ring's cell for a request of this length."""
    if named is None:  # noqa: SIM108
        index = slot.to(tl.int64) * RING + length % RING
    else:
        index = tl.load(named + row).to(tl.int64)
    return cells + index * _CELL_SIZE


@triton.jit
def _rival_scores(scores, column_stride, rivals, RIVALS: tl.constexpr):
    """The end marker's score, and the best of it and the EOS tokens'."""
    end_score = tl.load(scores + tl.load(rivals) * column_stride).to(tl.float32)
    all_scores = tl.load(scores + tl.load(rivals + tl.arange(0, RIVALS)) * column_stride).to(tl.float32)
    return end_score, tl.max(all_scores, 0)


@triton.jit
def _best_score(scores, column_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    best = tl.full([BLOCK], _NO_SCORE, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        best = tl.maximum(best, _load_scores(scores, column_stride, start + tl.arange(0, BLOCK), WIDTH))
    return tl.max(best, 0)


@triton.jit
def _load_scores(scores, column_stride, ids, limit):
    loaded = tl.load(scores + ids.to(tl.int64) * column_stride, mask=ids < limit).to(tl.float32)
    return tl.where(ids < limit, loaded, _NO_SCORE)
