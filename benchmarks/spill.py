"""What a live model writes after a cut when it was asked for only a number, and what cures that.

    python benchmarks/spill.py GSM8K/test.jsonl http://127.0.0.1:8080

Every setting closes the same thought, and sampling is greedy.
"""

import argparse
import asyncio
import re
from pathlib import Path
from statistics import fmean

import tasks

from thinkcap import AsyncClient
from thinkcap.tuning.grading import by_number
from thinkcap.tuning.settings import REMINDER

FIRST_LINE, QUESTIONS, BUDGET = 901, 24, 128
CURES = {
    "none": {},
    "reminder": {"message": REMINDER},
    "prefix": {"answer_prefix": "The answer is"},
    "schema": {"schema": {"type": "integer"}},
}
BARE_NUMBER = re.compile(r"(The answer is)?[^a-zA-Z\d]*(boxed\{)?\$?[\d,.]+[^a-zA-Z\d]*")


async def ask(client: AsyncClient, row: dict) -> dict[str, tuple[bool, bool, int]]:
    """For each cure: whether the answer is a bare number, whether it is right, and the tokens after the cut."""
    prompt, usual = f"{row['question']}\n\nReply with only the number.", {"system": tasks.SYSTEM, "temperature": 0}
    thought = await client.chat(prompt, budget=BUDGET, max_tokens=BUDGET + 8, answer_tokens=1, **usual)
    begun = [{"role": "user", "content": prompt}, {"role": "assistant", "content": f"<think>\n{thought.reasoning}"}]
    results = {}
    for name, cure in CURES.items():
        reply = await client.chat(begun, answer_within=0, max_tokens=512, **usual, **cure)
        right = by_number(reply.content, row["answer"].rpartition("#### ")[2])
        results[name] = bool(BARE_NUMBER.fullmatch(reply.content)), right, reply.completion_tokens
    return results


async def main(file: Path, url: str) -> None:
    async with AsyncClient(url, timeout=7200) as client:
        results = await asyncio.gather(*(ask(client, row) for _, row in tasks.rows(file, FIRST_LINE)[:QUESTIONS]))
    for name in CURES:
        bare, right, tokens = zip(*(each[name] for each in results), strict=True)
        print(f"{name}: {sum(bare)} bare numbers and {sum(right)} right of {QUESTIONS}, {fmean(tokens):.0f} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("url")
    asyncio.run(main(**vars(parser.parse_args())))
