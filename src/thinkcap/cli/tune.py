"""`thinkcap tune`: accuracy against budget, on the user's own questions."""

import json
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, BadParameter, Option

from thinkcap.cli import flags
from thinkcap.cli.source import client_arguments
from thinkcap.core import FormatError, amount

if TYPE_CHECKING:
    from thinkcap.tuning.questions import Question
    from thinkcap.tuning.scores import Advice, Score
    from thinkcap.tuning.sweep import Sweep

_STALL_SECONDS = 1800

Number = TypeVar("Number", int, float)


def tune(
    file: Annotated[Path, Argument(help="Questions and answers, as JSONL, JSON or CSV.", show_default=False)],
    upstream: Annotated[str | None, Option(help="The URL of the server to ask.")] = None,
    model: Annotated[str | None, Option(help="The model to run here, or its name on the server.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The same for every setting.")] = 2048,
    budgets: Annotated[str | None, Option(help="Such as 128,256.  [default: 1/16 to 1/2 of max tokens]")] = None,
    message: Annotated[
        list[str] | None, Option(help="A wrap-up message to try at each budget. Repeat it, or give '' for none.")
    ] = None,
    margins: Annotated[str, Option(help="Confidence margins to try, or '' for none.")] = "2,6",
    grade: Annotated[str, Option(help="auto, number, math, choice, json, text, or FILE.py:FUNCTION.")] = "auto",
    tolerance: Annotated[float, Option(help="The points of accuracy to give up for fewer tokens.")] = 2,
    question_column: Annotated[str | None, Option(help="If it is not recognised.")] = None,
    answer_column: Annotated[str | None, Option(help="If it is not recognised.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many questions, from the top.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.  [default: the model's own]")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**31 - 1, help="Makes sampling repeatable.")] = None,
    parallel: Annotated[int, Option(min=1, max=1024, help="Questions that a server is asked at once.")] = 4,
    out: Annotated[Path | None, Option(help="The folder for the results.  [default: NAME-tune]")] = None,
    as_json: flags.Json = False,
    upstream_key: flags.UpstreamKey = None,
    tokenizer: flags.Tokenizer = None,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
) -> None:
    """Measure accuracy against tokens on your own questions, and recommend a setting.

    Run the same command again to resume it.
    """
    import asyncio

    from thinkcap.client.async_client import AsyncClient
    from thinkcap.core import Machine, Policy
    from thinkcap.tuning.grading import choose_grader
    from thinkcap.tuning.questions import read_questions
    from thinkcap.tuning.results import Results, Setup
    from thinkcap.tuning.scores import Score, advise
    from thinkcap.tuning.settings import MESSAGE, default_budgets, ladder
    from thinkcap.tuning.sweep import Sweep
    from thinkcap.upstreams.http import base_url

    amount("--tolerance", tolerance)
    amount("--temperature", temperature)
    messages = [MESSAGE] if message is None else [each for each in message if each]
    rungs = default_budgets(max_tokens) if budgets is None else _numbers("--budgets", budgets, int)
    settings = ladder(rungs, messages, _numbers("--margins", margins, float))
    questions = read_questions(file, question_column, answer_column)[:limit]
    grader, folder = choose_grader(grade, questions), out or Path(f"{file.stem}-tune")
    source, keywords = client_arguments(upstream, model, upstream_key, tokenizer)
    keywords |= {"start": start, "end": end, "close": close, "timeout": _STALL_SECONDS}

    async def swept() -> Sweep:
        async with AsyncClient(source, **keywords) as client:
            driver = await client.connect()
            found = await driver.upstream.model(model)
            if not found.reasons:
                raise FormatError(f"{found.name} shows no reasoning markers; if it does reason, give --start and --end")
            for each in (None, *messages):
                Machine(found.format.table, Policy(message=each)).check(max_tokens)
            setup = Setup(found.name, max_tokens, system, temperature, seed)
            sweep = Sweep(driver.upstream, found, setup, settings, Results(folder / "results.jsonl", setup))
            await _run_with_progress(sweep, questions, parallel if upstream else 1)
            return sweep

    sweep = asyncio.run(swept())
    scores = [Score.of(each.name, questions, sweep.outcomes(questions, each), grader) for each in settings]
    advice = advise(scores, tolerance / 100)
    where = ["--upstream", str(base_url(upstream).with_user(None))] if upstream else ["--model", source]
    given = {"--tokenizer": tokenizer, "--start": start, "--end": end, "--close": close}
    kept = [word for flag, value in given.items() if value is not None for word in (flag, value)]
    command = shlex.join(["thinkcap", "serve", *where, *kept, *advice.chosen.setting.flags]) if advice else None
    title = f"{Path(sweep.model.name).name} on {len(questions)} questions of {file.name}, max tokens {max_tokens}"
    _conclude(scores, advice, command, title, folder, as_json)


def _numbers(flag: str, text: str, kind: Callable[[str], Number]) -> list[Number]:
    try:
        numbers = [kind(word) for word in text.replace(",", " ").split()]
    except ValueError:
        numbers = [kind("0")]
    if not all(0 < number < 1e9 for number in numbers):
        raise BadParameter(f"give numbers above 0 with commas between; got {text!r}", param_hint=flag)
    return numbers


async def _run_with_progress(sweep: "Sweep", questions: Sequence["Question"], parallel: int) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    different = {question.key: question for question in questions}.values()
    total, left = len(different) * len(sweep.settings), sum(len(sweep.missing(each)) for each in different)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, speed_estimate_period=1800, disable=not console.is_terminal) as progress:
        task = progress.add_task("answers", total=total, completed=total - left)

        def advance() -> None:
            progress.advance(task)
            if not console.is_terminal and (done := progress.tasks[0].completed) % len(sweep.settings) == 0:
                print(f"{done:g} of {total} answers", file=sys.stderr, flush=True)

        await sweep.run(questions, parallel, advance)


def _conclude(
    scores: list["Score"], advice: "Advice | None", command: str | None, title: str, folder: Path, as_json: bool
) -> None:
    from thinkcap.tuning import chart, table
    from thinkcap.tuning.errors import TuneError

    chosen = advice.chosen if advice else None
    try:
        table.write_csv(scores, folder / "table.csv")
        chart.draw(scores, chosen, title, folder / "chart.png")
    except OSError as error:
        raise TuneError(f"cannot write {error.filename}: {error.strerror}; the answers are saved") from None
    if advice is None:
        print(
            "No setting that thinkcap can serve got an answer right, so none is recommended. Grading may be at fault: "
            f"compare the answers in {folder / 'results.jsonl'} with yours, and try another --grade.",
            file=sys.stderr,
        )
    if as_json:
        settled = bool(advice and advice.is_settled)
        verdict = {"recommended": chosen and chosen.name, "command": command, "settled": settled}
        print(json.dumps({"scores": [*map(table.figures, scores)], **verdict}, ensure_ascii=False))
        return
    print(f"{table.as_text(scores)}\n")
    if advice:
        print(f"The cheapest setting within {advice.tolerance * 100:g} points of the best is {advice.chosen.name}:")
        print(f"\n    {command}\n")
    if advice and not advice.is_settled:
        print(
            f"The sample of {len(advice.chosen.right)} is too small to tell: another setting may be up to "
            f"{advice.worst_loss * 100:.0f} points more accurate. Add questions and run this again."
        )
    print(f"The answers, the table and the chart are in {folder}.")
