"""What a chat template reveals about a model's turn."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from thinkcap.formats.template import ANSWER, QUESTION, THOUGHT, TOOL, Message, Template
from thinkcap.formats.text import Splitter, is_about_thought, mirrors

# Two chats that share no text of their own, not even the order of their tools' keys.
_SCHEMA = {"type": "object", "properties": {}}
_UNLIKE_CHATS: tuple[tuple[list[Message], Message], ...] = (
    ([], {"type": "function", "function": {"name": TOOL, "description": TOOL, "parameters": _SCHEMA}}),
    (
        [{"role": "system", "content": ANSWER}],
        {"function": {"description": TOOL, "name": TOOL, "parameters": _SCHEMA}, "type": "function"},
    ),
)


class Block(NamedTuple):
    start: str
    end: str
    close: str | None = None
    answer_end: str = ""  # What the model writes after its answer, although the template does not.


class Probe:
    def __init__(self, template: Template, splitter: Splitter) -> None:
        self._template = template
        self._text = splitter
        self._prompt, self._off_prompt = template.prompt(), template.prompt(thinking=False)
        self._answer_turn, self._earlier_turn = template.answer_turn(), template.earlier_turn()
        self._reasoning_turn = template.reasoning_turn()
        self._asked = template.sample(**template.switch.on)
        # Whatever these share comes before any reasoning.
        openings = (self._answer_turn, self._earlier_turn, self._prompt, self._off_prompt)
        self._openings = [text.partition(ANSWER)[0] for text in openings if text]

    def block(self) -> Block | None:
        return (
            self._rendered_block() or self._block_in_prompt() or self._block_before_answer() or self._block_in_source()
        )

    def _rendered_block(self) -> Block | None:
        before, _, after = self._reasoning_turn.partition(THOUGHT)
        close = after.partition(ANSWER)[0]
        end = self._text.first_marker(close)
        # Some templates write the start only in the prompt, and some in every turn.
        start = (
            self._text.beyond(before, *self._openings).strip()
            or self._text.beyond(self._prompt, before).strip()
            or self._text.from_last_tag(before)
        )
        return Block(start, end, close) if start and end else None

    def _block_in_prompt(self) -> Block | None:
        """Looks for an empty block or a lone closer in the prompt with thinking off, or a lone opener with it on."""
        for prompt in (self._off_prompt, self._prompt):
            for tag in self._text.tags(self._text.beyond(prompt, *self._openings))[:1]:
                openers = (*self._text.tags(prompt + self._prompt), tag.replace("/", "", 1))
                if opener := next((other for other in openers if tag in mirrors(other)), None):
                    # Where an answer follows a lone closer, the template shows the whole close.
                    before, found, tail = self._answer_turn.partition(ANSWER)[0].partition(tag)
                    return Block(opener, tag, tag + tail if found and opener not in before else None)
                ends = mirrors(tag)
                end = next((end for end in ends if end in self._template.source), None)
                if end or is_about_thought(tag):
                    # The start may go on with a name, as in `<|channel>thought`.
                    named = re.search(rf"{re.escape(tag)}\w+(?=\s*{re.escape(end or ends[0])})", prompt)
                    return Block(named[0] if named else tag, end or ends[0])
        return None

    def _block_before_answer(self) -> Block | None:
        """The prompt may ask for reasoning and name only the final answer's tags. The turn's header then opens it."""
        tags = self._text.tags(self._asked)
        header = self._text.beyond(self._prompt, self._template.without_prompt()).strip()
        if not header or not is_about_thought(self._asked) or any(map(is_about_thought, tags)):
            return None
        pairs = ((tag, end) for tag in tags if self.is_asked_for(tag) for end in mirrors(tag) if end in tags)
        return next((Block(header, tag, f"\n{tag}\n", f"{end}\n") for tag, end in pairs), None)

    def is_asked_for(self, tag: str) -> bool:
        """Whether the prompt tells the model to begin its answer with this tag, which a thought may then quote."""
        return "final" in tag.lower() and tag in self._asked

    def _block_in_source(self) -> Block | None:
        tags = self._text.tags(self._template.source)
        pairs = (Block(tag, end) for tag in filter(is_about_thought, tags) for end in mirrors(tag) if end in tags)
        return next(pairs, None)

    def headers(self, block: Block) -> tuple[str, ...]:
        """What precedes the model's turn: its header, and the end of a tool result where no header follows one."""
        shared = self._text.common_start(self._prompt, self._off_prompt)
        opening = _before_block(self._prompt, block)
        opening = opening if opening != self._prompt else _before_block(shared, block)
        added = opening.removeprefix(self._text.common_start(opening, self._template.without_prompt()))
        header = added.strip() or self._text.from_last_tag(opening)
        if not header:
            return ()
        after_result = _before_block(self._template.after_tool_result(), block)
        if header in after_result or not self._text.tags(after_result):
            return (header,)
        return header, self._text.from_last_tag(after_result)

    @cached_property
    def turn_end(self) -> str:
        """What follows the answer. Some templates write it only once another turn begins."""
        return self._answer_turn.partition(ANSWER)[2].strip() or "".join(self._text.tags(self._between_turns)[:1])

    @cached_property
    def user_header(self) -> str:
        between = self._between_turns
        return self._text.beyond(between, self.turn_end).strip() or between

    @property
    def _between_turns(self) -> str:
        return self._earlier_turn.partition(ANSWER)[2].strip()

    def tool_close(self, close: str) -> str:
        """Returns as much of the close as the template writes before a tool call."""
        tool_turn = self._tool_turn
        if THOUGHT in tool_turn:
            return self._text.common_start(close, tool_turn.partition(THOUGHT)[2])
        # The template drops the thought before a call, so compare how the two messages begin.
        answer_opening = self._answer_turn.partition(ANSWER)[0]
        return close.removesuffix(self._text.beyond(answer_opening, tool_turn)) if tool_turn else close

    def tool_opener(self, block: Block) -> str | None:
        """The first tag that a turn has only when it calls a tool."""
        others = f"{self._reasoning_turn}{self._answer_turn}{self._prompt}{block.start}{block.end}"
        atoms = self._text.atoms(self._tool_turn)
        rests = ("".join(atoms[at:]) for at, atom in enumerate(atoms) if self._text.is_tag(atom))
        markers = (marker for rest in rests for marker in (self._text.atoms(rest)[0], self._text.first_marker(rest)))
        return next((marker for marker in markers if marker not in others and THOUGHT not in marker), None)

    def tool_closer(self, opener: str, added_tokens: Collection[str]) -> str | None:
        closers = [tag for tag in (*mirrors(opener), f"</{opener[1:]}") if tag != opener]
        return next((tag for tag in closers if tag in self._whole_call or tag in added_tokens), None)

    def call_lead(self, opener: str) -> str | None:
        """Returns what lies between the opener and the tool's name."""
        _, found, lead = self._tool_turn.partition(opener)
        return lead if found else None

    def recipient(self) -> str:
        """The key before a tool's address, as in `to=functions.name`."""
        match = re.search(r"(\w+=)[\w.]*\Z", self._tool_turn)
        return match[1] if match else ""

    def tools_heading(self) -> str | None:
        """The longest line that the template writes before any list of tools, and not otherwise."""
        if not self._template.source:
            return None
        leads = []
        for system, tool in _UNLIKE_CHATS:
            chat = [*system, {"role": "user", "content": QUESTION}]
            plain, listing = (self._template.attempt(chat, True, tools=tools) for tools in (None, [tool]))
            lead, listed, _ = listing.partition(TOOL)
            leads.append(self._text.atoms(self._text.beyond(lead, plain) if listed else ""))
        at, _, size = SequenceMatcher(None, leads[0], leads[1], autojunk=False).find_longest_match()
        return max("".join(leads[0][at : at + size]).splitlines(), key=len, default="")

    @cached_property
    def _whole_call(self) -> str:
        return self._template.tool_turn()

    @property
    def _tool_turn(self) -> str:
        """This is a turn that calls a tool, up to the tool's name."""
        return self._whole_call.partition(TOOL)[0]


def _before_block(text: str, block: Block) -> str:
    """`text` without the markers that end it. An end marker further back may be closing another message."""
    before, start, _ = text.rpartition(block.start)
    return before if start else text.rstrip().removesuffix(block.end)
