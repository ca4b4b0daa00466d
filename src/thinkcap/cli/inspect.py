"""`thinkcap inspect`: what was detected, and from what."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thinkcap.cli import flags

if TYPE_CHECKING:
    from thinkcap.formats.detect import Format


def inspect(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder or a GGUF file.", show_default=False)],
    as_json: flags.Json = False,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
) -> None:
    """Show a model's reasoning markers and EOS set, without loading its weights."""
    from thinkcap.formats.detect import detect, override
    from thinkcap.formats.load import read_model

    given = override(start, end, close)
    facts = _facts(detect(read_model(model), given))
    if as_json:
        print(json.dumps(facts, ensure_ascii=False))
        return
    for name, value in facts.items():
        if value not in (None, []):
            print(f"{name:<15}{json.dumps(value, ensure_ascii=False)}")
    if not facts["reasoning"]:
        print("No reasoning markers were found. If this model does reason, name them with --start and --end.")


def _facts(detected: "Format") -> dict[str, Any]:
    markers, encode = detected.markers, detected.files.vocabulary.encode
    switch = detected.template.switch if detected.template else None
    return {
        "reasoning": markers is not None,
        "source": detected.source,
        "start": markers and markers.start,
        "end": markers and markers.end,
        "close": markers and markers.close,
        "start_ids": encode(markers.start.encode()) if markers else [],
        "end_ids": encode(markers.end.encode()) if markers else [],
        "tool_openers": list(markers.tool_openers) if markers else [],
        "turn_headers": list(markers.headers) if markers else [],
        "off_switch": switch and (switch.off or switch.off_word),
        "eos_token_ids": sorted(detected.eos_token_ids),
        "context_tokens": detected.files.context_tokens,
    }
