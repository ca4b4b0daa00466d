"""The cost of the core for each token, and of the transformers processor as the prompt grows.

python benchmarks/core.py [MODEL]
"""

import random
import sys
import time
from collections.abc import Callable

import torch

from thinkcap.core import Machine, Policy
from thinkcap.engines.transformers import ThinkingBudget
from thinkcap.formats.hub import load_tokenizer
from thinkcap.formats.load import format_of

STEPS, ROUNDS = 500, 15
PROSE = "We add the heads and the legs, so 35 + 94 = 129.\nThen 兔子 have four legs each."

Round = Callable[[], float]


def main(model: str = "HuggingFaceTB/SmolLM3-3B") -> None:
    torch.set_num_threads(1)
    tokenizer = load_tokenizer(model)
    table = format_of(tokenizer, frozenset(), None, None).table
    words = tokenizer.encode(PROSE, add_special_tokens=False)
    opening = table.alphabet.vocabulary.encode((table.markers.headers[0] + table.markers.start).encode())
    thought = (words * STEPS)[:STEPS]

    def history(prompt_length: int) -> list[int]:
        return [*random.Random(0).choices(words, k=prompt_length - len(opening)), *opening, *thought]

    def core() -> float:
        machine = Machine(table, Policy(10 * STEPS))
        state, began = machine.start(opening), time.process_time()
        for token in thought:
            machine.directive(state)
            state = machine.advance(state, token)
        return (time.process_time() - began) / STEPS

    def processor(prompt_length: int) -> Round:
        ids, scores = torch.tensor([history(prompt_length)]), torch.randn(1, len(tokenizer))
        cap = ThinkingBudget(tokenizer, 10 * STEPS)

        def steps() -> float:
            cap(ids[:, :prompt_length], scores)
            began = time.process_time()
            for length in range(prompt_length + 1, prompt_length + STEPS + 1):
                cap(ids[:, :length], scores)
            return (time.process_time() - began) / STEPS

        return steps

    def rescan(prompt_length: int) -> Round:
        """The usual way: find the last start marker in the whole history, at every step."""
        ids = torch.tensor(history(prompt_length))

        def step() -> float:
            began = time.process_time()
            max(at for at, token in enumerate(ids.tolist()) if token == opening[-1])
            return time.process_time() - began

        return step

    sizes = {"1k": 1024, "128k": 128 * 1024}
    rounds = {"core": core} | {
        f"{way.__name__} {name}": way(size) for way in (processor, rescan) for name, size in sizes.items()
    }
    # Taking turns spreads any noise evenly, and the best round has the least of it.
    timings = [[measure() for measure in rounds.values()] for _ in range(ROUNDS)]
    best = dict(zip(rounds, map(min, zip(*timings, strict=True)), strict=True))
    for name, seconds in best.items():
        print(f"{name:<16}{seconds * 1e6:>10.1f} µs a token")
    for way in ("processor", "rescan"):
        print(f"{way} at 128k / at 1k: {best[f'{way} 128k'] / best[f'{way} 1k']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
