"""Flags that several commands share."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Start = Annotated[str | None, Option(help="The marker that opens a thought, instead of the detected one.")]
End = Annotated[str | None, Option(help="The marker that ends a thought, instead of the detected one.")]
Close = Annotated[str | None, Option(help="The whole text that a cut writes, the end marker included.")]
AnswerTokens = Annotated[
    int | None, Option(help="Tokens kept for the answer.  [default: a quarter of max tokens, at most 4096]")
]
Message = Annotated[str | None, Option(help="Words to put at the end of a thought that is cut.")]
LoopRescue = Annotated[
    bool | None, Option(help="Close a thought that repeats itself.  [default: on]", show_default=False)
]
ConfidenceMargin = Annotated[
    float | None,
    Option(help="Close at a sentence end if the end marker's log-probability is this near the best token's."),
]
ThinkSeconds = Annotated[float | None, Option(help="Close a thought this long after it began.")]
Window = Annotated[
    int | None,
    Option(
        help="How early a cut may come at a sentence end; 0 is exact.  [default: a tenth of the budget, at most 64]"
    ),
]
