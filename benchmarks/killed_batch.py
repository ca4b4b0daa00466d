"""Kills a batch twice with SIGKILL, and checks that its third run ends with each row once, in flat memory.

The server is the tests' stand-in for vLLM, which answers each question with the number in it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from thinkcap import Client

CONCURRENCY = 16


def work(url: str, checkpoint: Path, rows: int) -> None:
    """The program that is killed. It prints each row's id, its answer and the process's resident bytes."""
    process = psutil.Process()
    questions = ({"id": number, "prompt": f"#{number}# {'How many legs? ' * 20}"} for number in range(rows))
    with Client(url, budget=16) as client:
        for row_id, reply in client.as_completed(
            questions, checkpoint=checkpoint, concurrency=CONCURRENCY, progress=False
        ):
            print(row_id, reply.content, process.memory_info().rss, flush=True)


def saved_ids(checkpoint: Path) -> list[int]:
    whole_lines = checkpoint.read_bytes().split(b"\n")[1:-1] if checkpoint.exists() else []
    return [json.loads(line)["id"] for line in whole_lines]


def measure(rows: int, checkpoint: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.gateway import stand_in
    from support.script import Script, run_on

    def writes(prompt: str, body: dict) -> Script:
        number = prompt.split("#")[1]
        if server.tokenizer.decode(body["prompt"]) == prompt:  # The second call of a row has its thought too.
            asked[int(number)] += 1
        return Script(server.tokenizer, run_on(40), f"{number}<|im_end|>")

    asked: Counter[int] = Counter()
    with stand_in("vllm") as server:
        server.writes = writes
        print("| Run | Rows it gave | From the file | Saved rows asked again | MB after a tenth | MB at its end |")
        print("|---|---|---|---|---|---|")
        for name, kill_at in (("Killed", rows // 3), ("Killed again", 2 * rows // 3), ("To the end", None)):
            saved, asked_before, given = set(saved_ids(checkpoint)), asked.copy(), []
            command = [sys.executable, __file__, "--rows", str(rows), "--work", server.url, str(checkpoint)]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                for line in child.stdout:
                    given.append([*map(int, line.split())])
                    if len(given) == kill_at:
                        child.kill()
                        break
            assert child.returncode == (-9 if kill_at else 0), child.returncode
            assert all(row_id == answer for row_id, answer, _ in given), "a row has another's answer"
            again = len(saved & (asked - asked_before).keys())
            early, late = given[len(given) // 10][2] / 1e6, given[-1][2] / 1e6
            print(f"| {name} | {len(given):,} | {len(saved):,} | {again} | {early:.1f} | {late:.1f} |", flush=True)
            assert not again
    assert sorted(row_id for row_id, _, _ in given) == sorted(saved_ids(checkpoint)) == [*range(rows)]
    in_flight = asked.total() - rows
    assert in_flight <= 2 * CONCURRENCY
    print(f"\nEach of {rows:,} rows is in the output once, and in the file once ({checkpoint.stat().st_size:,} bytes).")
    print(f"{in_flight} rows were in flight at a kill, and were begun again.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.modules["torch"] = None  # As in a plain install. Its memory would hide any growth.
    if options.work:
        work(options.work[0], Path(options.work[1]), options.rows)
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure(options.rows, Path(folder, "replies.jsonl"))
