"""Accuracy on GSM8K under a tight max tokens: no budget, llama.cpp's own cap, thinkcap's settings and thinking off.

    llama-server -m smollm3.gguf -c 16384 -np 16
    python benchmarks/tight_limit.py GSM8K/test.jsonl http://127.0.0.1:8080 FOLDER

It is `thinkcap tune` with two additions: the server's own cap, and a margin that is chosen on other questions than
those it is scored on. It resumes from FOLDER, and writes the table and the chart there.
"""

import argparse
import asyncio
import re
from dataclasses import replace
from pathlib import Path

from thinkcap import AsyncClient
from thinkcap.tuning import chart, table
from thinkcap.tuning.grading import by_number
from thinkcap.tuning.questions import read_questions
from thinkcap.tuning.results import Outcome, Results, Setup
from thinkcap.tuning.scores import Score
from thinkcap.tuning.settings import MESSAGE, Setting
from thinkcap.tuning.sweep import Sweep, has_stray_marker
from thinkcap.tuning.verdict import by_accuracy

# SmolLM3's default system prompt is long, and it skips its thought under one that does not ask for any.
SYSTEM = (
    "Think thoroughly in a <think> section before you answer. Then give a brief solution, with the result in \\boxed{}."
)
MAX_TOKENS, BUDGET, SLOTS = 384, 128, 16
SCORED, HELD_OUT = slice(0, 40), slice(40, 56)
MARGINS = (2.0, 6.0, 12.0)
MADE_UP_TURN = re.compile(r"^(assistant|user)$", re.MULTILINE)  # The server hides the special token before the role.


async def native_cap(sweep: Sweep, results: Results, questions: list) -> list[Outcome]:
    """The server's chat route, with a budget and nothing else set."""
    slots, setting, found = asyncio.Semaphore(SLOTS), Setting(BUDGET), sweep.model.format

    async def ask(question) -> Outcome:
        if (question.key, setting) not in results.outcomes:
            request = sweep.request(question, setting)
            body = {"messages": request.messages, "max_tokens": MAX_TOKENS, "thinking_budget_tokens": BUDGET}
            async with slots:
                reply = await sweep.upstream.http.json("/v1/chat/completions", body | request.upstream_fields)
            message, tokens = reply["choices"][0]["message"], reply["usage"]["completion_tokens"]
            content, thought = message.get("content") or "", message.get("reasoning_content") or ""
            stray = has_stray_marker(found.markers, content) or bool(MADE_UP_TURN.search(content))
            thought_tokens = len(found.files.vocabulary.encode(thought.encode()))
            results.add(Outcome(question.key, setting, content, tokens, thought_tokens, None, stray))
        return results.outcomes[question.key, setting]

    return await asyncio.gather(*map(ask, questions))


async def scores_of(sweep: Sweep, settings: list[Setting], questions: list) -> list[Score]:
    await replace(sweep, settings=settings).run(questions, SLOTS)
    return [Score.of(each.name, questions, sweep.outcomes(questions, each), by_number) for each in settings]


def report(scores: list[Score], path: Path) -> None:
    print(f"\n{table.as_text(scores)}")
    path.write_bytes(table.as_csv(scores))


async def main(file: Path, url: str, folder: Path) -> None:
    questions = read_questions(file)
    async with AsyncClient(url, timeout=1800) as client:
        upstream = await client.connect()
        model = await upstream.model(None)
        setup = Setup(Path(model.name).name, MAX_TOKENS, SYSTEM, temperature=0)
        sweep = Sweep(upstream, model, setup, [], Results(folder / "results.jsonl", setup))

        candidates = [Setting(-1), *(Setting(-1, margin=margin) for margin in MARGINS)]
        trial = await scores_of(sweep, candidates, questions[HELD_OUT])
        report(trial, folder / "margins.csv")
        confident = (by_accuracy(trial[1:], tolerance=0.02).chosen or trial[1]).setting

        capped = [Setting(BUDGET), Setting(BUDGET, MESSAGE)]
        scores = await scores_of(sweep, [Setting(), Setting(-1), confident, *capped, Setting(0)], questions[SCORED])
        native = await native_cap(sweep, Results(folder / "native.jsonl", setup), questions[SCORED])
        scores.append(Score.of(f"llama.cpp's cap {BUDGET}", questions[SCORED], native, by_number))

    report(scores, folder / "table.csv")
    for score in scores[1:]:
        low, high = score.lead_over(scores[0])
        print(f"{score.name} against no budget: {low * 100:+.0f} to {high * 100:+.0f} points")
    title = f"SmolLM3-3B Q4_0 on {len(native)} GSM8K questions, max tokens {MAX_TOKENS}"
    chart.draw(scores, None, title, folder / "chart.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, kind in (("file", Path), ("url", str), ("folder", Path)):
        parser.add_argument(name, type=kind)
    asyncio.run(main(**vars(parser.parse_args())))
