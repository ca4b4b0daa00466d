"""Finds the result in a model's answer: a boxed or announced part, a number, a formula or a JSON value."""

import json
import re
import unicodedata
from fractions import Fraction
from typing import Any

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{(?!\s*\})| (?!\{)((?:(?!\\[])\\]|\\end)[^\s$])+))")
_ANNOUNCED = re.compile(r"(?:####|\banswer[\s*]*(?:is\b|:)|答案[是为:])[\s*:]*(.+)", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox)\{([^{}]*)\}")
# What stands between two formulas in prose.
_PROSE = re.compile(
    r"""
      [-/]?(?<![\\A-Za-z\d])(?!(?:sqrt|log|ln|exp|sin|cos|tan|pi|mod)(?![a-z]))
        [A-Za-z][A-Za-z'’]+(?:\^\{?\d\}?|/[a-z]\b)?  # A word, or a unit such as cm^2 or km/h.
    | [^\W\dA-Za-z_π]+                               # A word in another script.
    | \.(?!\d) | [;?&。、—] | :(?!\d) | (?<!\d): | \n | ^[ ]{0,8}[-*>][ ]
    | ,(?![ ]*[-\\\d]) | ,(?=[ ][\d.,]{1,20}[ ][a-z]{2})  # A comma, unless a list of values goes on.
    | (?<=[\d%*])[ ](?=\()                           # Before an aside.
    """,
    re.VERBOSE | re.MULTILINE,
)
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_NUMBER = re.compile(
    r"""
    (?:[aAI][ ])?(?P<sign>[-+]?)
    (?: (?:(?P<whole>\d+)[ ]+)?(?P<top>\d+)/(?P<bottom>[1-9]\d*)
      | (?P<decimal>(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,2})?) )
    (?: [ ]*(?:%|°[ ]?[CF]?) | [ ]+[aghmsA-Z](?:\^\d|/s)?
      | st|nd|rd|th|[kcm]m|[km]g|[kMG][bB]|ml|mph|ft|lbs?|oz|[ap]m )?
    """,
    re.VERBOSE,
)
# A comma before three digits separates thousands, unless something else in the number rules that out.
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+,(?:\d{1,2}|\d{4,})|(?:0|\d{4,}|\d{1,3}(?:[.\s'’]\d{3})+),\d+)(?![.,]?\d)")
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}(?:[\s'’]\d{3})+(?![\d/])")
_LONGEST_NUMBER = 200


def boxes(answer: str) -> list[str]:
    """What each \\boxed{} holds, which is nothing if it is not closed before the next."""
    _, *parts = _BOX.split(answer)  # For each box, what it holds if it has no braces, and the text after it.
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [unbraced.rstrip(".,;*") if unbraced else _until_closed(rest) for unbraced, rest in pairs]


def boxed(answer: str) -> str | None:
    return next(reversed(boxes(answer)), None)


def conclusions(answer: str) -> list[str]:
    """Where to look for the result, in order: the box, what follows "the answer is", and the whole."""
    return [part for part in (boxed(answer), *_ANNOUNCED.findall(answer)[-1:], answer) if part]


def final_formula(answer: str) -> str | None:
    """The boxed formula, or else the first one that is announced, or else the last. It is always a whole one."""
    if box := boxed(answer):
        formulas = _formulas(box, exclaims=False)
        return formulas[0] if len(formulas) == 1 and as_number(formulas[0]) is not None else box
    announced = [formula for part in _ANNOUNCED.findall(answer)[-1:] for formula in _formulas(part)]
    return next(iter(announced or _formulas(answer)[-1:]), None)


def as_number(formula: str) -> Fraction | None:
    """The value of a formula that is one number, with at most a unit, or that ends in "= number"."""
    text = _EQUALS.split(_without_typesetting(formula))[-1]
    text = re.sub(r"[ ]?\\[dt]?frac[ ]*(?:\{(-?\d+)\}|(\d))[ ]*(?:\{(\d+)\}|(\d))", r" \1\2/\3\4", text)
    text = re.sub(r"^ *- (?=\d+/)", "-", text).strip(" *_`~\"'“”()")
    if len(text) > _LONGEST_NUMBER or not (number := _NUMBER.fullmatch(with_decimal_point(text))):
        return None
    if number["decimal"]:
        value = Fraction(number["decimal"].replace(",", ""))
    else:
        value = int(number["whole"] or 0) + Fraction(int(number["top"]), int(number["bottom"]))
    return -value if number["sign"] == "-" else value


def with_decimal_point(text: str) -> str:
    """Respells a number that opens the text, so that 1 250,75 becomes 1250.75."""
    if not (number := _DECIMAL_COMMA.match(text) or _SPACED_THOUSANDS.match(text)):
        return text
    return re.sub(r"[.\s'’]", "", number[0]).replace(",", ".") + text[number.end() :]


def final_json(answer: str) -> Any:
    """The last JSON object or array that is not part of another, or None."""
    decoder, found, end = json.JSONDecoder(strict=False), None, 0
    for opening in re.finditer(r"[{\[]", answer):
        if opening.start() >= end:
            try:
                found, end = decoder.raw_decode(answer, opening.start())
            except json.JSONDecodeError as error:
                end = error.pos  # What lies inside a broken value is only a part of it.
            except (RecursionError, ValueError):
                return None
    return found


def bare(text: str) -> str:
    """Strips a text of its case, extra spacing, LaTeX's sizes and the marks around it."""
    text = re.sub(r"(?<=\\)[dt](?=frac)|\\(?:left|right|displaystyle)(?![a-z])|(?<=,) +", "", text)
    words = " ".join(_TEXT_COMMAND.sub(r"\1", unicodedata.normalize("NFKC", text)).casefold().split())
    return words.strip(" .。!*_`\"'“”()$") or words


def _until_closed(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[: brace.start()]
    return ""


def _formulas(text: str, exclaims: bool = True) -> list[str]:
    pieces = (piece.strip(" !*`" if exclaims else " *`") for piece in _PROSE.split(_without_typesetting(text)))
    return [piece for piece in pieces if re.search(r"\d|π|\\pi|\\infty", piece)]


def _without_typesetting(text: str) -> str:
    # Unicode's normal form would turn 5² into 52, and 3½ into 31/2.
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/").replace("{,}", ",")
    text = re.sub(r"\^\{?\\circ\}?", "°", _TEXT_COMMAND.sub(r" \1", text)).replace("\\%", "%")
    text = re.sub(r"\\! ?|(?<=\d)\\,(?=\d)|\\?[$€£¥]", "", text)
    return re.sub(r"(?:[^\S\n]|(?<!\\)\\[ ,;()\[\]])+", " ", text)
