"""The docs' links lead somewhere, and the reference names all that a user can set or read."""

import re
from dataclasses import fields
from typing import get_args

import pytest
from typer.main import get_command

from thinkcap import ClosedBy, Report
from thinkcap.cli import app
from thinkcap.client.async_client import ClientKeywords
from thinkcap.client.keywords import ChatKeywords
from thinkcap.core import OPTIONS

from support.docs import PAGES, ROOT, anchors, links

COMMANDS = get_command(app).commands
OWN_PAGES = {"serve": "gateway", "tune": "tune"}


def named_in(*pages):
    """The words in these reference pages' inline code."""
    text = "".join((ROOT / "docs" / "reference" / f"{page}.md").read_text(encoding="utf-8") for page in pages)
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return set(re.findall(r"[\w-]+", " ".join(spans)))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_index_leads_to_every_page():
    listed = {f"docs/{link.partition('#')[0]}" for link in links("docs/README.md")}
    assert {page.replace("\\", "/") for page in PAGES if page.startswith("docs")} - listed == {"docs/README.md"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(command):
    shown = (each for each in COMMANDS[command].params if not each.hidden)
    flags = {flag for each in shown for flag in each.opts if flag.startswith("--")}
    documented = named_in("commands", OWN_PAGES.get(command, "commands"))
    if command in ("run", "serve"):  # Their pages refer to the table of options.
        documented |= named_in("budget")
    assert flags - documented == set()


def test_every_budget_option_has_its_row():
    rows = re.findall(r"^\| (`.+?) \|", (ROOT / "docs/reference/budget.md").read_text(encoding="utf-8"), re.MULTILINE)
    wanted = {f"`{name}`" + (f" (`{each.field}`)" if each.field != name else "") for name, each in OPTIONS.items()}
    assert wanted - set(rows) == set()


def test_the_report_and_the_clients_keywords_are_documented():
    assert {*(each.name for each in fields(Report)), *get_args(ClosedBy)} - named_in("budget") == set()
    keywords = ClientKeywords.__optional_keys__ | ChatKeywords.__optional_keys__
    assert keywords - OPTIONS.keys() - named_in("client") == set()
