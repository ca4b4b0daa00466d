"""Reads a call's body where that is an object: the arguments alone, or an envelope with the name too."""

import regex

from thinkcap.tools.format import ARGUMENTS_KEYS, CallFormat, Envelope
from thinkcap.tools.literals import OBJECT, Literals, to_json
from thinkcap.tools.open_call import OpenCall
from thinkcap.tools.scanner import Scanner, Steps, UnreadableError

_NAME_KEYS = ("name", "tool_name", "tool", "function")
_LABEL_KEYS = ("id", "type")  # Of OpenAI's own form, which some models copy.
_LONGEST_NAME = 256
_NOTHING = regex.compile(r"null|None|\[\]")


class JsonBody:
    def __init__(self, scanner: Scanner, form: CallFormat, call: OpenCall) -> None:
        self._scanner, self._form, self._call = scanner, form, call
        self._literals = Literals(scanner, form.quote)
        self._has_arguments = False
        self._labels: set[str] = set()

    def arguments(self) -> Steps[None]:
        """An object, or a string that holds one. A closer stands for a brace that is missing before it."""
        scanner, literals = self._scanner, self._literals
        if (yield from scanner.peek(literals.quotation_mark)):
            text = to_json((yield from literals.string()).strip() or "{}")
            scanner = Scanner(text, ended=True)
            literals = Literals(scanner)
        if (yield from scanner.take(_NOTHING)):
            return
        if not (yield from scanner.take(OBJECT)):
            raise UnreadableError("its arguments are not an object")
        first = True
        for _ in scanner.rounds():
            if (key := (yield from literals.next_key(first, self._form.closer))) is None:
                return
            first = False
            self._call.add_key(key)
            yield from literals.value(self._call.write)

    def envelope(self) -> Steps[None]:
        yield from self._members(nested=False)
        if self._call.name is None:
            raise UnreadableError("it names no tool")
        if doubtful := sorted(filter(self._call.lacks, self._labels)):
            raise UnreadableError(f"{doubtful[0]!r} stands outside its arguments")

    def _members(self, nested: bool) -> Steps[None]:
        scanner, call, keys = self._scanner, self._call, self._form.envelope or Envelope()
        yield from scanner.take(OBJECT)
        first = True
        for _ in scanner.rounds():
            if (yield from self._ends_without_brace()):
                return
            if (key := (yield from self._literals.next_key(first, self._form.closer))) is None:
                return
            first = False
            is_object = yield from scanner.peek(OBJECT)
            is_string = yield from scanner.peek(self._literals.quotation_mark)
            may_hold_arguments = not self._has_arguments and key in ARGUMENTS_KEYS
            if call.name is None and key in (keys.name_key, *_NAME_KEYS) and is_string:
                if name := (yield from self._literals.string(_LONGEST_NAME)):
                    call.set_name(name)
            elif call.name is None and key == "function" and is_object and not nested:
                yield from self._members(nested=True)
            elif (key == keys.arguments_key and not self._has_arguments) or (
                may_hold_arguments and not call.lacks(key)
            ):
                yield from self.arguments()
                self._has_arguments = True
            elif key in (*keys.other_keys, *_LABEL_KEYS):
                self._labels.add(key)
                yield from self._literals.value(lambda _: None)
            elif call.lacks(key) and not (may_hold_arguments and is_object):
                call.add_key(key)  # An argument beside the name.
                yield from self._literals.value(call.write)
            else:
                raise UnreadableError(f"{key!r:.80} stands outside its arguments")

    def _ends_without_brace(self) -> Steps[bool]:
        """Whether the model stopped after whole arguments, and left only the envelope open."""
        yield from self._scanner.skip_space()
        return self._has_arguments and (yield from self._scanner.at_end()) and not self._scanner.cut_short
