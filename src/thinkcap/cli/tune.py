"""`thinkcap tune`: accuracy against budget, on the user's own questions."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, BadParameter, Option

from thinkcap.cli import flags
from thinkcap.cli.flags import client_arguments
from thinkcap.cli.terminal import printable, printable_json
from thinkcap.core import OPTIONS, FormatError, Machine, Policy, amount

if TYPE_CHECKING:
    from thinkcap.tuning.deployment import Deployment
    from thinkcap.tuning.scores import Score
    from thinkcap.tuning.settings import Setting
    from thinkcap.tuning.verdict import Verdict

_STALL_SECONDS = 1800

Number = TypeVar("Number", int, float)


def tune(
    file: Annotated[
        Path, Argument(help="Prompts, with or without answers, as JSONL, JSON, CSV or text.", show_default=False)
    ],
    upstream: flags.Upstream = None,
    model: Annotated[str | None, Option(help="The model to run here, or its name on the server.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The same for every setting.")] = 2048,
    budgets: Annotated[str | None, Option(help="Such as 128,256.  [default: 1/16 to 1/2 of max tokens]")] = None,
    message: Annotated[
        list[str] | None, Option(help="A wrap-up message to try at each budget. Repeat it, or give '' for none.")
    ] = None,
    thresholds: Annotated[
        str | None, Option(help="Trial thresholds to try, or '' for none.  [default: 0.9999 to 0.6]")
    ] = None,
    trial_every: Annotated[int | None, Option(min=1, help=OPTIONS["trial_every"].help, show_default=False)] = None,
    trial_text: Annotated[str | None, Option(help=OPTIONS["trial_text"].help, show_default=False)] = None,
    margins: Annotated[str, Option(help="Confidence margins to try, such as 2,6.", show_default=False)] = "",
    grade: Annotated[str, Option(help="auto, number, math, choice, json, text, or FILE.py:FUNCTION.")] = "auto",
    tolerance: Annotated[
        float | None,
        Option(
            help="The points of accuracy to give up for fewer tokens, or with no gold answers the percentage of "
            "answers that may change.  [default: 2, or 5]"
        ),
    ] = None,
    question_column: Annotated[str | None, Option(help="If it is not recognised.")] = None,
    answer_column: Annotated[str | None, Option(help="If it is not recognised.")] = None,
    encoding: Annotated[str | None, Option(help="The file's, such as shift_jis.  [default: detected]")] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many questions, from the top.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    schema: Annotated[
        str | None, Option(help="A JSON Schema, or its file, for every row that has none of its own.")
    ] = None,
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
    from thinkcap.tuning.deployment import Deployment, Place
    from thinkcap.tuning.grading import choose_grader
    from thinkcap.tuning.identity import identify
    from thinkcap.tuning.questions import read_questions
    from thinkcap.tuning.results import Results, Setup, locked
    from thinkcap.tuning.settings import MESSAGE, default_budgets, ladder
    from thinkcap.tuning.sweep import Sweep
    from thinkcap.tuning.verdict import judge
    from thinkcap.upstreams.http import base_url
    from thinkcap.upstreams.servers.gateway import Gateway

    amount("--tolerance", tolerance, most=100)
    amount("--temperature", temperature)
    messages = [MESSAGE] if message is None else [each for each in message if each]
    rungs = default_budgets(max_tokens) if budgets is None else _numbers("--budgets", budgets, int)
    trials = _trial_settings(thresholds, trial_every, trial_text)
    confident = _numbers("--margins", margins, float)
    questions = read_questions(file, question_column, answer_column, encoding, _tell, _schema(schema))[:limit]
    grader = choose_grader(grade, [each for each in questions if each.answer])
    folder = out or Path(f"{file.stem}-tune")
    source, keywords = client_arguments(upstream, model, upstream_key, tokenizer)
    keywords |= {"start": start, "end": end, "close": close, "timeout": _STALL_SECONDS}

    async def swept(until_done: ExitStack) -> Sweep:
        async with AsyncClient(source, **keywords) as client:
            connected = await client.connect()
            if connected.name == Gateway.name:
                why = "it is a gateway, which would cut the thoughts to be measured; give the server behind it"
                raise BadParameter(why, param_hint="--upstream")
            found = await connected.model(model)
            if not found.reasons:
                raise FormatError(f"{found.name} shows no reasoning markers; if it does reason, give --start and --end")
            for each in (None, *messages):
                Machine(found.format.table, Policy(message=each)).check(max_tokens)
            can_try = connected.capabilities(found).logprobs
            if not can_try and (thresholds or trial_every or trial_text):
                raise BadParameter(f"trials need log-probabilities, which {connected.name} does not stream")
            settings = ladder(rungs, messages, confident, trials if can_try else [])
            setup = Setup(found.name, max_tokens, system, temperature, seed)
            until_done.enter_context(locked(folder))
            results = Results(folder / "results.jsonl", setup)
            results.claim_for(await identify(connected, found))
            sweep = Sweep(connected, found, setup, settings, results)
            if not questions[0].answer:
                _tell(f"{file} has no answers, so each is compared with the model's own.")
            await sweep.run(questions, parallel if upstream else 1)
            return sweep

    url = base_url(upstream) if upstream else None
    hints = {"tokenizer": tokenizer if upstream else None, "start": start, "end": end, "close": close}
    place = Place(
        str(url.with_user(None)) if url else None,
        {name: value for name, value in hints.items() if value is not None},
        has_key=bool(url and upstream_key),
    )
    with ExitStack() as until_done:
        sweep = asyncio.run(swept(until_done))
        scores, verdict = judge(sweep, questions, grader, ":" in grade, tolerance)
        deployment = Deployment(place, sweep.setup, verdict.chosen.setting, questions) if verdict.chosen else None
        title = f"{Path(sweep.model.name).name} on {len(questions)} questions of {file.name}, max tokens {max_tokens}"
        _conclude(scores, verdict, deployment, title, folder, as_json)


def _tell(note: str) -> None:
    print(printable(note), file=sys.stderr)


def _schema(given: str | None) -> dict[str, Any] | None:
    from thinkcap.tuning.chat_rows import read_schema
    from thinkcap.tuning.rows import read_text

    if given is None:
        return None
    text = given if given.lstrip().startswith("{") else read_text(Path(given), None, _tell)
    try:
        return read_schema(text)
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"this is no JSON Schema: {error}", param_hint="--schema") from None


def _trial_settings(thresholds: str | None, every: int | None, text: str | None) -> list["Setting"]:
    from thinkcap.tuning.calibration import THRESHOLDS
    from thinkcap.tuning.settings import Setting

    numbers = THRESHOLDS if thresholds is None else _numbers("--thresholds", thresholds, float)
    amount("--thresholds", max(numbers, default=0), most=1)
    if not numbers and (every or text):
        raise BadParameter("--trial-every and --trial-text do nothing without one", param_hint="--thresholds")
    strictest_first = sorted(numbers, reverse=True)
    return [Setting(-1, threshold=each, trial_every=every, trial_text=text or None) for each in strictest_first]


def _numbers(flag: str, text: str, kind: Callable[[str], Number]) -> list[Number]:
    try:
        numbers = [kind(word) for word in text.replace(",", " ").split()]
    except ValueError:
        numbers = [kind("0")]
    if not all(0 < number < 1e9 for number in numbers):
        raise BadParameter(f"give numbers above 0 with commas between; got {text!r}", param_hint=flag)
    return numbers


def _conclude(
    scores: list["Score"], verdict: "Verdict", deployment: "Deployment | None", title: str, folder: Path, as_json: bool
) -> None:
    from thinkcap.tuning import chart, table
    from thinkcap.tuning.deployment import ALIAS
    from thinkcap.tuning.errors import TuneError
    from thinkcap.tuning.files import as_csv, write_unless_edited
    from thinkcap.tuning.wrong_rows import COLUMNS, first_few, wrong_rows

    chosen, figures = verdict.chosen, [*map(table.figures, scores)]
    examined = chosen or max(scores[1:], key=lambda score: score.accuracy)
    wrong = wrong_rows(examined, unlimited=scores[0])
    config = command = client = None
    notes = [*verdict.notes]
    try:
        (folder / "table.csv").write_bytes(as_csv(figures[0], figures))
        chart.draw(scores, chosen, title, folder / "chart.png")
        wrong_file = write_unless_edited(folder / "wrong.csv", as_csv(COLUMNS, wrong))
        if deployment:
            config = write_unless_edited(folder / "thinkcap.toml", deployment.config())
            command, client = deployment.command(config), deployment.client_line()
            notes += deployment.notes()
    except OSError as error:
        raise TuneError(f"cannot write {error.filename}: {error.strerror}; the answers are saved") from None
    if chosen is None:
        print(verdict.headline, file=sys.stderr)
    if as_json:
        summary = {
            "scores": figures,
            "recommended": chosen and chosen.name,
            "command": command,
            "config": config and str(config),
            "client": client,
            "wrong": str(wrong_file),
            "settled": verdict.settled,
            "certified": [score.name for score in verdict.certified],
            "more_prompts": verdict.more_prompts,
            "notes": notes,
        }
        print(printable_json(summary))
        return
    parts = [table.as_text(scores), ""]
    if deployment:
        parts += [verdict.headline, "", f"To get it as measured, run this and ask for the model {ALIAS}:"]
        parts += ["", f"    {command}", "", "Or in Python:", "", f"    {client}", ""]
    if wrong:
        fault = "wrong" if examined.has_gold else "changed"
        count = f"{len(wrong)} of {len(examined.right)}"
        parts += [
            f"Under {examined.name}, {count} answers are {fault}. All are in {wrong_file}.",
            *first_few(wrong),
            "",
        ]
    parts += [*notes, f"The answers, the table and the chart are in {folder}."]
    print(*map(printable, "\n".join(parts).split("\n")), sep="\n")
