"""A model's reasoning format, from the best evidence at hand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from thinkcap.core import FormatError, Markers, Table, Vocabulary
from thinkcap.formats import known
from thinkcap.formats.probing import Block, Probe
from thinkcap.formats.response_template import ResponseTemplate
from thinkcap.formats.template import Renderer, Template
from thinkcap.formats.text import Splitter, is_about_thought, mirrors

Source = Literal["override", "response_template", "chat_template", "vocabulary"]


@dataclass(frozen=True)
class ModelFiles:
    """What detection needs of a model, wherever it was read from."""

    name: str
    vocabulary: Vocabulary
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    response_template: object = None
    eos_token_ids: frozenset[int] = frozenset()
    context_tokens: int | None = None
    renderer: Renderer | None = None


@dataclass(frozen=True)
class Format:
    """`markers` is None for a model that does not reason."""

    files: ModelFiles
    template: Template | None
    markers: Markers | None
    source: Source | None
    eos_token_ids: frozenset[int]
    lazy: bool = False  # As for `Table`.

    @cached_property
    def table(self) -> Table:
        if self.markers is None:
            raise FormatError(
                f"{self.files.name} shows no reasoning markers in its templates or vocabulary; if it does reason, "
                "name them, as in start='<think>' and end='</think>'",
                settings=("start", "end"),
            )
        return Table(self.markers, self.files.vocabulary, self.eos_token_ids, self.lazy)


def override(start: str | None, end: str | None, close: str | None = None) -> Block | None:
    """Returns the user's own markers, or None if none were given."""
    if start is None and end is None and close is None:
        return None
    if not isinstance(start, str) or not isinstance(end, str) or not isinstance(close, str | None):
        raise FormatError("to override the markers, give both the start and the end as text; the close is optional")
    return Block(start.strip(), end.strip(), close or (end if end != end.strip() else None))


def detect(
    files: ModelFiles, given: Block | None = None, chat_template_kwargs: Mapping[str, Any] | None = None
) -> Format:
    added = {text.decode(): token for text, token in files.vocabulary.added.items()}
    splitter = Splitter(added)
    template = Template(
        files.chat_template or "", {**files.special_tokens, **(chat_template_kwargs or {})}, files.renderer
    )
    probe, declared = Probe(template, splitter), ResponseTemplate(files.response_template)
    probed = probe.block()
    evidence: dict[Source, Block | None] = {
        "override": given,
        "response_template": declared.block(),
        "chat_template": probed,
        "vocabulary": next(_blocks_in_vocabulary(added, splitter), None),
    }
    source = next((source for source, block in evidence.items() if block), None)
    markers = None
    if source and (block := evidence[source]):
        if not block.close and probed and probed.end == block.end:
            block = block._replace(close=probed.close)
        markers = _markers(block, probe, declared, added)

    eos_token_ids = set(files.eos_token_ids)
    # Only the first line is read, since some templates go on to end the whole document.
    ending = [tag for tag in splitter.tags(probe.turn_end.partition("\n")[0]) if tag in added]
    if ending and not (markers and ending[-1] == markers.end):
        eos_token_ids.add(added[ending[-1]])
    return Format(files, template if files.chat_template else None, markers, source, frozenset(eos_token_ids))


def _blocks_in_vocabulary(added: Mapping[str, int], splitter: Splitter) -> Iterator[Block]:
    for block in known.BLOCKS:
        if all(tag in added for tag in splitter.tags(block.start + block.end)):
            yield block
    for start in filter(is_about_thought, added):
        yield from (Block(start, end) for end in mirrors(start) if end in added and end != start)


def _markers(block: Block, probe: Probe, declared: ResponseTemplate, added: Mapping[str, int]) -> Markers:
    close = block.close or f"\n{block.end}\n\n"
    tool_close = probe.tool_close(close)
    openers = declared.tool_openers() or tuple(filter(None, [probe.tool_opener(block)]))
    openers = openers or tuple(opener for opener in known.TOOL_OPENERS if opener in added)
    return Markers(
        start=block.start,
        end=block.end,
        close=close,
        tool_close=tool_close if block.end in tool_close else None,
        tool_openers=openers,
        tool_closers=tuple(filter(None, (probe.tool_closer(opener, added) for opener in openers))),
        call_lead=probe.call_lead(openers[0]) if openers else None,
        recipient="" if openers else probe.recipient(),
        tools_heading=probe.tools_heading(),
        headers=tuple(dict.fromkeys((*declared.headers(), *probe.headers(block)))),
        user_header=probe.user_header,
        turn_end=block.answer_end + probe.turn_end,
        answer_end=block.answer_end.strip(),
        end_begins_line=probe.is_asked_for(block.end) and close.startswith("\n"),
    )
