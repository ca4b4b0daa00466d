"""How a model lays out its turn, as text."""

from dataclasses import dataclass

from thinkcap.core.errors import FormatError


@dataclass(frozen=True)
class Markers:
    """A turn is `header start thought close answer turn_end`, and `close` holds `end`."""

    start: str
    end: str
    close: str
    tool_close: str | None = None  # The start of `close`, as far as a tool call shares it.
    tool_openers: tuple[str, ...] = ()
    tool_closers: tuple[str, ...] = ()  # Without one, a call inside a thought runs on to the end marker or the EOS.
    call_lead: str | None = None  # What lies between an opener and the tool's name, if known.
    recipient: str = ""  # Where a call is a message to its tool, what precedes the address, such as `to=`.
    # Text that the template writes only where tools are offered. It is "" if there is none, and None with no template.
    tools_heading: str | None = None
    headers: tuple[str, ...] = ()  # The model's turn begins after the last of these in the prompt.
    user_header: str = ""
    turn_end: str = ""
    answer_end: str = ""  # A tag that the prompt asks for after the answer. It begins `turn_end`.
    end_begins_line: bool = False  # Elsewhere in a line, the end marker is only quoted.
    # Only the markers' ids are known, so turns and answers cannot be recognised: the prompt's last
    # unclosed start marker is believed, and nothing is banned.
    ids_only: bool = False

    def __post_init__(self) -> None:
        if not self.start.strip() or not self.end.strip():
            raise FormatError("the start and end markers must not be blank")
        if not self.close.lstrip().startswith(self.end):
            raise FormatError(f"the close {self.close!r} must begin with the end marker {self.end!r}, or whitespace")

    @property
    def lead(self) -> str:
        """The whitespace between the thought and the end marker."""
        return self.close.partition(self.end)[0]

    @property
    def opening(self) -> str:
        """What precedes the thought. A format that closes on a new line opens on one too."""
        return self.start + self.lead
