"""The cost of one decode step in thinkcap's plug-ins, beside vLLM's and SGLang's own thinking budgets.

    python benchmarks/engines.py [--device cuda] [--peer vllm] [--rounds 15] [--drafts 3]
    python benchmarks/engines.py --launches

A peer that is not installed here runs in its test environment, which is for CPUs. Each is timed in one process
with thinkcap, in turns, on the same tokens and on freshly written logits. The figures are medians: of CPU time on
one thread, or on an accelerator of the time until the device is done.

`--launches` needs no GPU. It counts what one step on a GPU would launch and allocate, beside vLLM's own kernels.
"""

import argparse
import json
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median

import torch
from engines_launches import count_launches
from engines_peers import ARENAS, Scene
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM3-3B"  # No weights are fetched.
BATCHES, CONTEXTS = (1, 32, 256), (1024, 131072)
WARM_UP_ROUNDS = 3
RUN_IN_TEST_ENVIRONMENT = Path(__file__).resolve().parents[1] / "tests" / "engines" / "run.sh"


def seconds(call, logits):
    if logits.is_cpu:
        began = time.thread_time()
        call(logits)
        return time.thread_time() - began
    torch.accelerator.synchronize()
    began = time.perf_counter()
    call(logits)
    torch.accelerator.synchronize()
    return time.perf_counter() - began


def race(arena, scene, rounds):
    """The median seconds of the peer and of thinkcap."""
    fresh = torch.randn(scene.rows, scene.width, device=scene.device)
    logits, times = torch.empty_like(fresh), {"peer": [], "thinkcap": []}
    for number in range(WARM_UP_ROUNDS + rounds):
        arena.decode(scene.next_tokens())
        for name in sorted(times, reverse=bool(number % 2)):
            times[name].append(seconds(getattr(arena, name), logits.copy_(fresh)))
            scene.check(logits, fresh, bans_eos=name == "thinkcap")
    return [median(each[WARM_UP_ROUNDS:]) for each in times.values()]


def measure(peer, tokenizer, width, device, rounds, drafts):
    print(f"\n{peer} {version(peer)}, torch {torch.__version__}, {device}, {width:,} logits a row, {drafts} drafts\n")
    print("| Step | Context | Batch | Peer, µs | thinkcap, µs | Peer / thinkcap |\n|---|--:|--:|--:|--:|--:|")
    for forcing, context, batch in product((False, True), CONTEXTS, BATCHES):
        scene = Scene(tokenizer, width, torch.device(device), batch, context, forcing, drafts)
        theirs, ours = race(ARENAS[peer](scene), scene, rounds)
        step = "forcing" if forcing else "mid-thought"
        figures = f"{theirs * 1e6:,.0f} | {ours * 1e6:,.0f} | {theirs / ours:.2f}"
        print(f"| {step} | {context // 1024}k | {batch} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", choices=ARENAS, help="only this one")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--launches", action="store_true")
    parser.add_argument("--model", default=MODEL, help="the Hub id or folder of a ChatML model with <think> tokens")
    args = parser.parse_args()
    folder = (
        args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=["*.json", "*.jinja"])
    )
    folder = str(Path(folder).resolve())

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    width = json.loads(Path(folder, "config.json").read_text())["vocab_size"]

    for peer in ["vllm"] if args.launches else [args.peer] if args.peer else ARENAS:
        if find_spec(peer) and args.launches:
            count_launches(tokenizer, width, torch.device(args.device))
        elif find_spec(peer):
            measure(peer, tokenizer, width, args.device, args.rounds, args.drafts)
        elif args.device == "cpu":
            options = [*sys.argv[1:], "--peer", peer, "--model", folder]
            subprocess.run([RUN_IN_TEST_ENVIRONMENT, peer, "--python", __file__, *options], check=True)
        else:
            sys.exit(f"{peer} is not installed here; run this where it is, with --peer {peer}")


if __name__ == "__main__":
    main()
