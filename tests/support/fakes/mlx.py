"""mlx-lm 0.32's two generation loops, with NumPy in the place of MLX."""

from contextlib import contextmanager

import numpy as np

from . import installed, scores_after


@contextmanager
def library():
    with (
        installed(
            "mlx.core", **{name: getattr(np, name) for name in ("array", "int32", "nan_to_num", "where")}
        ) as core,
        installed("mlx", core=core),
    ):
        yield


def _sample(processor, history, scores):
    return int(processor(np.array(history, np.uint32), scores[None]).argmax())


def generate_step(processor, prompt_ids, script):
    """Each step begins before the last one's token is handed out."""
    output = [_sample(processor, prompt_ids, script.scores())]
    while True:
        output.append(_sample(processor, prompt_ids + output, scores_after(script, output)))
        yield output[-2]


def speculative_generate_step(processor, prompt_ids, script, draft_script, drafts=3):
    """One processor serves both models. It sees the prompt's last token only, and a history that shrinks."""
    output = []
    while True:
        draft = []
        for _ in range(drafts):
            ahead = output + draft
            draft.append(_sample(processor, prompt_ids[-1:] + ahead, scores_after(draft_script, ahead)))
        verified = []
        for n in range(drafts + 1):
            verified.append(
                _sample(processor, prompt_ids[-1:] + output + verified, scores_after(script, output + draft[:n]))
            )
        accepted = next((n for n in range(drafts) if draft[n] != verified[n]), drafts)
        output += verified[: accepted + 1]
        yield from verified[: accepted + 1]
