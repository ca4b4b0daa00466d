"""`thinkcap tune`: accuracy against budget, on the user's own questions."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from thinkcap.cli import flags
from thinkcap.cli.flags import client_arguments
from thinkcap.cli.terminal import printable
from thinkcap.core import OPTIONS, FormatError, Machine, Policy, amount

_STALL_SECONDS = 1800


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
    brevity: Annotated[
        list[str] | None, Option(help="Words that ask for a short thought. Repeat it, or give '' for none.")
    ] = None,
    penalties: Annotated[str | None, Option(help="Hesitation penalties to try, or '' for none.  [default: 5]")] = None,
    hesitation_words: Annotated[str | None, Option(help=OPTIONS["hesitation_words"].help, show_default=False)] = None,
    answer_prefix: Annotated[list[str] | None, Option(help="An answer's first words to try. Repeat it.")] = None,
    search: Annotated[
        int, Option(min=0, help="The most questions on which brevity, penalties and prefixes are tried.")
    ] = 24,
    form: Annotated[str | None, Option(help="A regular expression that a whole answer must match to be right.")] = None,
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

    from thinkcap.cli.tune_output import conclude
    from thinkcap.cli.tune_settings import SearchFlags, numbers, trial_settings
    from thinkcap.client.async_client import AsyncClient
    from thinkcap.tuning import search as searching
    from thinkcap.tuning.deployment import Deployment, Place
    from thinkcap.tuning.grading import choose_grader
    from thinkcap.tuning.identity import identify
    from thinkcap.tuning.questions import read_questions
    from thinkcap.tuning.results import Results, Setup, locked
    from thinkcap.tuning.settings import MESSAGE, REMINDER, default_budgets, ladder
    from thinkcap.tuning.sweep import Sweep
    from thinkcap.tuning.verdict import Rubric
    from thinkcap.upstreams.http import base_url
    from thinkcap.upstreams.servers.gateway import Gateway

    amount("--tolerance", tolerance, most=100)
    amount("--temperature", temperature)
    messages = [MESSAGE, REMINDER] if message is None else [each for each in message if each]
    rungs = default_budgets(max_tokens) if budgets is None else numbers("--budgets", budgets, int)
    trials, confident = trial_settings(thresholds, trial_every, trial_text), numbers("--margins", margins, float)
    to_search, pattern = SearchFlags(brevity, penalties, hesitation_words, answer_prefix), _form(form)
    questions = read_questions(file, question_column, answer_column, encoding, _tell, _schema(schema))[:limit]
    rubric = Rubric(choose_grader(grade, [each for each in questions if each.answer]), ":" in grade, tolerance, pattern)
    parts = searching.split(questions, search, rubric.tolerance(questions))
    to_search.check(parts, rungs)
    folder = out or Path(f"{file.stem}-tune")
    source, keywords = client_arguments(upstream, model, upstream_key, tokenizer)
    keywords |= {"start": start, "end": end, "close": close, "timeout": _STALL_SECONDS}

    async def swept(until_done: ExitStack) -> tuple[Setup, searching.Findings]:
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
            candidates = await to_search.candidates(connected, found, settings, max_tokens) if parts.choosing else []
            setup = Setup(found.name, max_tokens, system, temperature, seed)
            until_done.enter_context(locked(folder))
            results = Results(folder / "results.jsonl", setup)
            results.claim_for(await identify(connected, found))
            sweep = Sweep(connected, found, setup, settings, results)
            if not questions[0].answer:
                _tell(f"{file} has no answers, so each is compared with the model's own.")
            if candidates:
                _tell(searching.cost_of(candidates, parts))
            await sweep.run(questions, at_once := parallel if upstream else 1)
            return setup, await searching.search(sweep, candidates, questions, parts, rubric, at_once)

    url = base_url(upstream) if upstream else None
    hints = {"tokenizer": tokenizer if upstream else None, "start": start, "end": end, "close": close}
    place = Place(
        str(url.with_user(None)) if url else None,
        {name: value for name, value in hints.items() if value is not None},
        has_key=bool(url and upstream_key),
    )
    with ExitStack() as until_done:
        setup, findings = asyncio.run(swept(until_done))
        chosen = findings.verdict.chosen
        deployment = Deployment(place, setup, chosen.setting, questions) if chosen else None
        title = f"{Path(setup.model).name} on {len(questions)} questions of {file.name}, max tokens {max_tokens}"
        conclude(findings, deployment, title, folder, as_json)


def _tell(note: str) -> None:
    print(printable(note), file=sys.stderr)


def _form(given: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(given, re.DOTALL) if given else None
    except (re.error, OverflowError, RecursionError) as error:
        raise BadParameter(f"this is no regular expression: {error}", param_hint="--form") from None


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
