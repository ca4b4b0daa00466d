"""What `thinkcap tune` prints and saves. Its imports are heavy, so it is imported late."""

import sys
from pathlib import Path

from thinkcap.cli.terminal import printable, printable_json
from thinkcap.tuning import chart, table
from thinkcap.tuning.deployment import ALIAS, Deployment
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.files import as_csv, write_unless_edited
from thinkcap.tuning.search import Findings
from thinkcap.tuning.wrong_rows import COLUMNS, first_few, wrong_rows


def conclude(findings: Findings, deployment: Deployment | None, title: str, folder: Path, as_json: bool) -> None:
    scores, verdict, searched = findings
    chosen = verdict.chosen
    examined = chosen or max(scores[1:], key=lambda score: score.accuracy)
    wrong = wrong_rows(examined, unlimited=scores[0])
    config = command = client = None
    notes = [*verdict.notes]
    try:
        (folder / "table.csv").write_bytes(table.as_csv(scores))
        (folder / "search.csv").unlink(missing_ok=True)
        if searched:
            (folder / "search.csv").write_bytes(table.as_csv(searched))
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
            "scores": [*map(table.figures, scores)],
            "searched": [*map(table.figures, searched)],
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
        if examined.in_form is not None:
            fault += " or do not match --form"
        count = f"{len(wrong)} of {len(examined.right)}"
        parts += [
            f"Under {examined.name}, {count} answers are {fault}. All are in {wrong_file}.",
            *first_few(wrong),
            "",
        ]
    parts += [*notes, f"The answers, the table and the chart are in {folder}."]
    print(*map(printable, "\n".join(parts).split("\n")), sep="\n")
