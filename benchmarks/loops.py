"""What loop rescue catches in real thoughts, its false alarms, and how soon it finds a cycle.

    python benchmarks/loops.py [--thoughts loops.jsonl.gz] [--model MODEL]

`--thoughts` is gzipped JSON Lines with a `text` and whether it is `looping`. Python's own library is read too: a
megabyte of code, and a megabyte of its tables of characters, colours and opcodes, each file as one thought.
"""

import argparse
import gzip
import json
import random
import sysconfig
from pathlib import Path
from statistics import median

from thinkcap.core import Machine, Policy
from thinkcap.formats.hub import load_tokenizer
from thinkcap.formats.load import format_of

MEGABYTE = 1 << 20
LIBRARY = Path(sysconfig.get_path("stdlib"))
TABLES = ("html/entities.py", "opcode.py", "stringprep.py", "locale.py", "mimetypes.py", "encodings/*.py")
PERIODS, CYCLE_TOKENS = (2, 10, 50, 150, 500), 5000


class Rescue:
    def __init__(self, model):
        self._machine = Machine(format_of(load_tokenizer(model), frozenset(), None, None).table, Policy())
        markers = self._machine.markers
        self._opened = self._machine.start(self.encode(markers.headers[0] + markers.start))

    def encode(self, text):
        return self._machine.vocabulary.encode(text.encode())

    def closes_at(self, thought):
        """How many of the thought's tokens come before it is closed as a loop, or None."""
        state = self._opened
        for count, token in enumerate(thought, 1):
            if (state := self._machine.advance(state, token)).cause == "loop":
                return count
        return None


def first_megabyte(patterns):
    texts, size = [], 0
    for path in (path for pattern in patterns for path in sorted(LIBRARY.glob(pattern))):
        if size < MEGABYTE:
            texts.append(path.read_text(encoding="utf-8"))
            size += path.stat().st_size
    return texts


def show_closes(rescue, groups):
    print("| Texts | Count | Tokens | Closed | Tokens saved |\n|---|--:|--:|--:|--:|")
    for name, texts in groups.items():
        thoughts = [rescue.encode(text) for text in texts]
        saved = [len(thought) - at for thought in thoughts if (at := rescue.closes_at(thought))]
        total = sum(map(len, thoughts))
        print(f"| {name} | {len(thoughts)} | {total:,} | {len(saved)} | {sum(saved) / total:.0%} |")


def show_delays(rescue):
    print("\n| Cycle | Closed, of 100 | Median tokens after it began | At most |\n|--:|--:|--:|--:|")
    chance, code = random.Random(0), rescue.encode((LIBRARY / "argparse.py").read_text(encoding="utf-8"))
    for period in PERIODS:
        delays = []
        for _ in range(100):
            lead, at = chance.randrange(1000), chance.randrange(len(code) - period)
            if found := rescue.closes_at(code[:lead] + code[at : at + period] * (CYCLE_TOKENS // period)):
                delays.append(found - lead)
        print(f"| {period} | {len(delays)} | {median(delays):,.0f} | {max(delays):,} |")


def main(model, thoughts):
    groups = {}
    if thoughts:
        with gzip.open(thoughts) as lines:
            for record in map(json.loads, lines):
                groups.setdefault("Looping" if record["looping"] else "Sound", []).append(record["text"])
    rescue = Rescue(model)
    show_closes(rescue, groups | {"Code": first_megabyte(["*.py"]), "Tables": first_megabyte(TABLES)})
    show_delays(rescue)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="No weights are fetched.")
    parser.add_argument("--thoughts", type=Path)
    main(**vars(parser.parse_args()))
