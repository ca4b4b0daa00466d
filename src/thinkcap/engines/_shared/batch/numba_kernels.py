"""A decode step on a CPU, in the part of Python that Numba compiles."""

from functools import cache
from math import inf

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from thinkcap.core import UNLIMITED
from thinkcap.engines._shared.batch.cell import CONSTRAINED, DIRECTIVE, PREFERS_EOS, START_LENGTH
from thinkcap.engines._shared.batch.columns import ALLOW, BAN_AND_REDIRECT, FORCE

_LINE_BYTES, _LINE_SCORES = 64, 16  # A cache line.
_CACHED_BYTES = 8 << 20  # Logits larger than this are taken to have left the cache.


@cache
def kernel_for(follow, may_exit, exit):
    """The rule comes in as these three functions, traced from the core."""

    @njit
    def steer(logits, slots, tokens, positions, sources, targets, cells, ring, tables, masks):
        kinds, starts, named, barred, rivals = masks
        end, is_cached = rivals[0], logits.nbytes <= _CACHED_BYTES
        for row in range(len(logits)):
            position = positions[row]
            if sources is None:
                source = cells[slots[row] * ring + position % ring]
                target = cells[slots[row] * ring + (position + 1) % ring]
            else:
                source, target = cells[sources[row]], cells[targets[row]]
            if source[START_LENGTH] == UNLIMITED:
                continue  # It has no budget.
            if position >= source[START_LENGTH]:
                follow(tables, source, target, np.int64(tokens[row]))
            else:
                for field in range(len(source)):
                    target[field] = source[field]

            scores = logits[row]
            end_score = best_rival = scores[end]
            for token in rivals:
                best_rival = max(best_rival, scores[token])
            if may_exit(tables, target, target, position):
                exit(tables, target, target, _best_score(scores) - end_score)
            target[PREFERS_EOS] = best_rival > end_score

            number, constrained = target[DIRECTIVE], target[CONSTRAINED] != 0
            if number == 0 or (constrained and end_score == -inf):
                continue
            kind, ids = kinds[number], named[starts[number] : starts[number + 1]]
            if kind == BAN_AND_REDIRECT:
                scores[end] = best_rival
            if kind >= ALLOW:
                _allow(scores, ids, kind == FORCE, constrained, is_cached)
            elif _has_score(scores, barred[number], end):
                for token in ids:
                    scores[token] = -inf

    return steer


@njit
def _has_score(scores, barred, likely):
    """Whether some permitted token has a score. In a thought the end marker does, and the row is not read."""
    if scores[likely] > -inf and not barred[likely]:
        return True
    for token in range(len(scores)):  # noqa: SIM110 (Numba has no generator expressions.)
        if scores[token] > -inf and not barred[token]:
            return True
    return False


@njit
def _allow(scores, ids, is_forced, constrained, is_cached):
    has_score = False
    for token in ids:
        has_score |= scores[token] > -inf
    if constrained and not has_score:
        return
    start = 0
    for token in ids:  # They are in order.
        _bar(scores[start:token], is_cached)
        if is_forced or not has_score:
            scores[token] = 0
        start = token + 1
    _bar(scores[start:], is_cached)


@njit
def _bar(scores, is_cached):
    """This is all the cost of a forcing step. An ordinary store first fetches the line that it is about to replace."""
    head = -np.int64(scores.ctypes.data) % _LINE_BYTES // scores.itemsize
    lines = 0 if is_cached else max(len(scores) - head, 0) // _LINE_SCORES
    for line in range(lines):
        _stream_line(np.int64(scores.ctypes.data) + head * scores.itemsize + line * _LINE_BYTES)
    if lines:
        _fence()
    scores[:head] = -inf
    scores[head + lines * _LINE_SCORES :] = -inf


@intrinsic
def _stream_line(_, address):
    """Write a whole line of -inf with a non-temporal store, which fetches nothing."""

    def generate(context, builder, signature, arguments):
        line = ir.VectorType(ir.FloatType(), _LINE_SCORES)
        store = builder.store(line([-inf] * _LINE_SCORES), builder.inttoptr(*arguments, line.as_pointer()), _LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(address), generate


@intrinsic
def _fence(_):
    """Until this, the sampler's threads might not see a non-temporal store."""

    def generate(context, builder, signature, arguments):
        builder.fence("seq_cst")

    return types.void(), generate


@njit
def _best_score(scores):
    best = np.full(1024, -inf, np.float32)  # Many running maxima compile to vector instructions, and one does not.
    for start in range(0, len(scores), len(best)):
        block = scores[start : start + len(best)]
        for lane in range(len(block)):
            best[lane] = max(best[lane], block[lane])
    return best.max()
