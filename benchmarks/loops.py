"""False alarms of loop rescue on real text, and how soon it finds cycles cut from the same text.

    python benchmarks/loops.py [--traces results.jsonl]

The text is Python's own library: a megabyte of code, and a megabyte of its tables of characters, colours and opcodes.
Each file is read as one thought. `--traces` adds the thoughts of a `thinkcap tune` run on the same model.
"""

import argparse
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


def first_megabyte(patterns: tuple[str, ...]) -> dict[str, str]:
    texts, size = {}, 0
    for path in (path for pattern in patterns for path in sorted(LIBRARY.glob(pattern))):
        if size < MEGABYTE:
            texts[path.name] = path.read_text(encoding="utf-8")
            size += path.stat().st_size
    return texts


def main(model: str, traces: Path | None) -> None:
    tokenizer = load_tokenizer(model)
    table = format_of(tokenizer, frozenset(), None, None).table
    machine, encode = Machine(table, Policy()), table.alphabet.vocabulary.encode
    header = encode(table.markers.headers[0].encode())
    opened = machine.start(header + encode(table.markers.start.encode()))

    def alarm(tokens: list[int], state=opened) -> int | None:
        for count, token in enumerate(tokens, 1):
            if (state := machine.advance(state, token)).cause == "loop":
                return count
        return None

    def show(name: str, thoughts: dict[str, list[int]], state=opened) -> None:
        alarms = {key: at for key, tokens in thoughts.items() if (at := alarm(tokens, state))}
        print(f"{name}: {len(thoughts)} texts, {sum(map(len, thoughts.values())):,} tokens, {len(alarms)} alarms")
        for key, at in alarms.items():
            print(f"  {key}: {tokenizer.decode(thoughts[key][at - 60 : at])!r}")

    code, tables = (
        {name: encode(text.encode()) for name, text in first_megabyte(patterns).items()}
        for patterns in (("*.py",), TABLES)
    )
    show("code", code)
    show("tables", tables)
    if traces:
        records = map(json.loads, traces.read_text(encoding="utf-8").splitlines())
        thoughts = {each["question"]: each["tokens"] for each in records if each["type"] == "thought"}
        show("traces", thoughts, machine.start(header))

    chance, prose = random.Random(0), code["argparse.py"]
    for period in (2, 10, 50, 150, 500):
        delays = []
        for _ in range(100):
            lead, at = chance.randrange(1000), chance.randrange(len(prose) - period)
            if found := alarm(prose[:lead] + prose[at : at + period] * (4000 // period)):
                delays.append(found - lead)
        print(
            f"cycle of {period}: {len(delays)} of 100 closed, after {median(delays):.0f} tokens, at most {max(delays)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="No weights are fetched.")
    parser.add_argument("--traces", type=Path)
    main(**vars(parser.parse_args()))
