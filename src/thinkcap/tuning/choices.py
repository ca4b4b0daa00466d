"""The choices of a multiple-choice question, and which of them its answer means."""

import re
from collections.abc import Callable, Iterable, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from thinkcap.tuning.answers import bare
from thinkcap.tuning.cells import Cells, as_text, structure_in
from thinkcap.tuning.rows import is_blank

_LIST_NAMES = ("choices", "options", "answerchoices", "answeroptions", "endings", "candidates", "alternatives")
_COLUMN = re.compile(r"(option|opt|op|choice|answer|ending|sol|)([a-z]|\d\d?)")
_LABELLED = re.compile(r"(?:(?:option|opt|op|choice|answer|ending|sol)[\s_:(]*)?([a-z]|\d\d?)(?:(?:[.):]| -)\s.*)?")
_LABEL_SERIES = [*ascii_uppercase.lower()], [*map(str, range(99))], [*map(str, range(1, 99))]


class Choices(NamedTuple):
    listed: str = ""  # This is the text that the model is shown.
    labels: Sequence[str] = ()  # They are the file's own labels in capitals, or else letters.
    texts: Sequence[str] = ()

    def readings(self, answer: str) -> dict[str, str]:
        """The letter that the answer means, by each way of reading it that fits."""
        numbers = [*map(str, range(len(self.texts) + 1))]
        spellings = {"label": self.labels, "from 0": numbers[:-1], "from 1": numbers[1:], "text": self.texts}
        for spell in (str, bare):  # Choices may differ in case alone, so the exact spelling comes first.
            spelled = {way: [*map(spell, each)] for way, each in spellings.items()}
            if ways := [way for way, each in spelled.items() if spell(answer) in each]:
                return {way: ascii_uppercase[spelled[way].index(spell(answer))] for way in ways}
        found = _LABELLED.fullmatch(bare(answer))  # As in "Option 2" or "B. Trout".
        letters = dict(zip([*numbers[1:], *self.labels], ascii_uppercase[: len(self.texts)] * 2, strict=True))
        return {"label": letters[found[1].upper()]} if found and found[1].upper() in letters else {}


def take_choices(cells: Cells, tell: Callable[[str], object]) -> Choices:
    """A cell that is no list is shown as it is, since it spells out the choices in its own way."""
    if name := cells.find(_LIST_NAMES):
        listed = structure_in(cell := cells.pop(name))
        if not isinstance(listed, dict | list) or (isinstance(cell, str) and len(listed) < 2):
            return Choices(as_text(cell))
        pairs = _labelled(listed)
    else:
        pairs = _take_columns(cells, tell)
    if len(pairs) > len(ascii_uppercase):
        raise ValueError(f"there are {len(pairs)} choices and only 26 letters; write them into the question")
    labels = [as_text(label).upper() for label, _ in pairs if label is not None]
    texts = {letter: as_text(text) for letter, (_, text) in zip(ascii_uppercase, pairs, strict=False)}
    shown = "\n".join(f"{letter}. {text}" for letter, text in texts.items())
    return Choices(shown, labels if len(labels) == len(pairs) else [*texts], [*texts.values()])


def letters_meant(readings: list[dict[str, str]]) -> Iterable[list[str]]:
    """For each row, its letter; or none if no reading fits, or two if its position and its text disagree.

    A file writes all its answers in one way, so the ways that fit every row are preferred.
    """
    fitting = [set(each) for each in readings if each]
    common = set.intersection(*fitting) if fitting else set()
    for own in readings:
        ways = {way: letter for way, letter in own.items() if way in (common or ("label", "from 0", "text"))}
        preferred = next((tier for tier in (["label"], ["from 0", "text"]) if ways.keys() & tier), ["from 1"])
        yield [*dict.fromkeys(ways[way] for way in preferred if way in ways)]


def _labelled(listed: dict[str, Any] | list[Any]) -> list[tuple[Any, Any]]:
    if isinstance(listed, list):
        return [
            (each.get("label"), each["text"]) if isinstance(each, dict) and "text" in each else (None, each)
            for each in listed
        ]
    if not isinstance(texts := listed.get("text"), list):
        return [(label, text) for label, text in listed.items() if not is_blank(text)]
    if not isinstance(labels := listed.get("label", [None] * len(texts)), list) or len(labels) != len(texts):
        raise ValueError("the choices need one label for each text")
    return [*zip(labels, texts, strict=True)]


def _take_columns(cells: Cells, tell: Callable[[str], object]) -> list[tuple[Any, Any]]:
    """Takes columns such as A, B and C, or option_1 and option_2, for as long as their labels run on."""
    for prefix in dict.fromkeys(found[1] for key in cells.unused() if (found := _COLUMN.fullmatch(key))):
        for series in _LABEL_SERIES:
            labels = series[: next((at for at, label in enumerate(series) if prefix + label not in cells), None)]
            # Columns such as answer_1 and answer_2 hold answers, and not choices.
            if len(labels) > 1 and not (prefix == "answer" and labels[0].isdigit()):
                names = cells.named(prefix + label for label in labels)
                tell(f"These columns are asked as multiple choices: {names}. If they are not choices, rename them.")
                return [(label, text) for label in labels if not is_blank(text := cells.pop(prefix + label))]
    return []
