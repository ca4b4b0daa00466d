"""A tool call that is written again under a JSON schema, the one grammar that every upstream has.

A schema governs a whole reply, so the call is cut back to its head, its opening is written for the model, and only its
arguments are generated. They are JSON whatever the model's own format, since the reader takes JSON in any.
"""

import codecs
import json
import re

from thinkcap.chat.request import Json
from thinkcap.core import Token, ToolCallError
from thinkcap.session.answer import Answer, Redo
from thinkcap.session.plan import Plan

_REMOTE_REFERENCE = re.compile(r'"\$ref": "(?!#)')
_LONGEST_NAME = 256


class GuidedCall:
    """One upstream call: for the arguments, or first for the name if the model has given none that is on offer."""

    def __init__(self, plan: Plan, answer: Answer) -> None:
        assert plan.model.calls and answer.redo
        self._form, self._vocabulary = plan.model.calls, plan.model.format.files.vocabulary
        self._request, self._answer, self._redo = plan.request, answer, answer.redo
        self._eos_token_ids = plan.machine.eos_token_ids
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._written: list[str] = []
        name = self._redo.name
        self._opening = self._form.head.rstrip('" ') if name is None else self._form.reopening(name)
        self.schema: Json | None = self._schema()

    def rewind(self, tokens: list[Token]) -> tuple[int, list[int]]:
        """How many of the tokens to keep, and the ids of the opening that go after those."""
        pieces = [self._vocabulary.piece(token.id) for token in tokens]
        if tokens[-1].id in self._eos_token_ids:
            pieces.pop()
        written = b"".join(pieces)
        if (head := written.rfind(self._redo.text.strip().encode())) < 0:
            raise ToolCallError(f"the model wrote a tool call that cannot be taken up again: {self._redo.text:.4000}")
        before = written[:head]
        wanted = before + (self._opening.lstrip() if before[-1:].isspace() else self._opening).encode()
        kept, size = len(pieces), len(written)
        while size > len(wanted) or written[head:size] != wanted[head:size]:
            kept -= 1
            size -= len(pieces[kept])
        self._answer.reopen("" if self._redo.name is None else self._opening)
        return kept, self._vocabulary.encode(wanted[size:])

    def receive(self, token: Token) -> None:
        self._written.append(text := self._decode(self._vocabulary.piece(token.id)))
        if self._redo.name is not None:
            self._answer.feed(text)
        elif len(self._written) > _LONGEST_NAME:  # The upstream ignores the schema.
            self.end()

    def end(self) -> list[int] | None:
        """At the EOS, which a schema demands: the ids after which the turn goes on. None if it is over."""
        text, request, closing = "".join(self._written), self._request, self._form.closing
        if self._redo.name is None:
            if (name := text.strip().strip('"')) not in request.tool_names:
                raise ToolCallError(f"the model wrote a broken tool call; try again. It wrote: {self._redo.text:.4000}")
            self._answer.redo = Redo(name, self._opening + text)
            return []
        if closing is None or request.parallel_tool_calls is False or request.named_tool or not _is_json(text):
            return None  # If the upstream ignored the schema, the EOS was the model's own.
        self._answer.feed(closing)
        return self._vocabulary.encode(closing.encode())

    def _schema(self) -> Json:
        if self._redo.name is None:
            return {"type": "string", "enum": self._request.tool_names}
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in self._request.tools}
        schema = schemas.get(self._redo.name) or {}
        # An upstream might fetch what a schema refers to.
        return {"type": "object"} | ({} if _REMOTE_REFERENCE.search(json.dumps(schema)) else schema)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
