"""The machine against a slow reference that is written from the promises and rereads the whole history each time."""

import random
from dataclasses import dataclass

import pytest

from support.machines import preview, toy_machine
from support.toy import encode, prompt_ids, toy_tokenizer

START, END, TOOL, HEADER = b"<think>", b"</think>", b"<tool_call>", b"<|im_start|>"
TOOL_END, BRACE, WORD = b"</tool_call>", b"{", b" so"
EOS = [b"<|im_end|>", b"<|endoftext|>"]
RABBIT = [bytes([byte]) for byte in "兔".encode()]
WORDS = [b" so", b" we", b"42", b".", b".\n", b"\n", b"\n\n", b" "]
PIECES = [*WORDS, *RABBIT, START, END, TOOL, TOOL_END, BRACE, HEADER, *EOS]


@dataclass
class Reference:
    asked: int
    max_tokens: int
    message: list[bytes]
    pre_opened: bool

    def __post_init__(self):
        self.room = self.max_tokens - self.max_tokens // 4 - len([b"\n", END, b"\n\n"])
        self.budget = min(self.asked, self.room - len([START, b"\n"]))
        fits = self.message and 2 * len(self.message) <= self.budget
        self.wrap_up = [b"\n", *self.message] if fits else []

    def judge(self, output):
        """The pieces that may follow `output`, and its count of reasoning tokens."""
        blocks = [[b"\n"]] if self.pre_opened else []
        is_open, announced, answering, close_forced, queue = self.pre_opened, False, False, False, []
        call, call_size = None, 0  # "open" or "ended" inside a thought, and "answer" outside. The size is a draft's.
        for position in range(len(output) + 1):
            spent = sum(count(block, closed=not is_open or block is not blocks[-1]) for block in blocks)
            left = max(min(self.budget - spent, self.room - position) - len(self.wrap_up), 0)
            if is_open and not close_forced and not owed(blocks[-1]) and self.cut_is_due(blocks[-1], left):
                written = (blocks[-1] + self.wrap_up)[-1:]
                lead = [] if written and written[0].endswith(b"\n") else [b"\n"]
                close_forced, queue = True, [*self.wrap_up, *lead, END, b"\n\n"]
            if position == len(output):
                break
            piece, queue = output[position], queue[1:]
            if call == "ended" and piece == END:
                call, announced = None, True
            elif call == "open" and piece == END and output[position - 1].endswith(b"\n"):
                blocks.append([WORD] * call_size)
                call, call_size, announced = None, 0, True
            elif call == "ended" and piece.strip() and piece not in (TOOL, TOOL_END, HEADER):
                blocks.append([WORD] * call_size + [piece])
                call, call_size, is_open = None, 0, True
            elif call in ("open", "ended"):
                call, call_size = {TOOL: "open", TOOL_END: "ended"}.get(piece, call), call_size + 1
            elif is_open and piece == BRACE and (size := opener_size(blocks[-1])):
                thought = count(blocks[-1][:-size], closed=True)
                call_size = count(blocks[-1], closed=False) - thought + 1
                blocks[-1], call, is_open = [WORD] * thought, "open", False
            elif is_open and piece == END:
                is_open, announced = False, True
            elif is_open:
                blocks[-1].append(piece)
            elif piece == BRACE and opener_size(output[:position]):
                blocks.append([WORD] * call_size)
                call, call_size, answering = "answer", 0, True
            elif piece == START and not answering and not is_quoting(output[:position], announced):
                blocks += [[WORD] * call_size, []]
                is_open, call_size = True, 0
            elif piece == END and not answering and (announced or not any(map(is_visible, output[:position]))):
                announced = True
            elif announced and is_visible(piece):
                answering = True

        if queue:
            lead_is_written = is_open and queue[0] == END and len(blocks[-1]) > 1 and blocks[-1][-1] == b"\n"
            return {queue[0]}, None if lead_is_written else spent
        if is_open:
            return {piece for piece in PIECES if fits(piece, blocks[-1], left)}, spent
        if call:
            return set(PIECES), spent
        has_text = any(map(is_visible, output))
        too_late_to_think = not left and not answering and (announced or has_text)
        banned = {START, END, HEADER} if close_forced else {START} if too_late_to_think else set()
        if is_quoting(output, announced and not answering, close_forced):
            banned -= {START, END}
        if not answering and not call_size and (announced or not has_text):
            banned |= set(EOS)
        return set(PIECES) - banned, spent

    def cut_is_due(self, block, left):
        words = charged(block)
        decimal_point = words[-2:] == [b"42", b"."]
        ends_sentence = bool(words) and words[-1].endswith((b".", b"\n")) and not decimal_point
        landing = left < min(self.budget // 10, 64) and not opener_size(block)
        before_number = words[-1:] == [b" "] and left < 6
        return left == 0 or (landing and (ends_sentence or before_number)) or (left < 4 and RABBIT[0] in block)


def charged(block):
    """A block less the format's own: a blank after the start marker, and one repeat of that marker with its blanks."""
    words = without_first_blank(block)
    at = next((at for at, piece in enumerate(words) if piece.strip()), None)
    if at is None or words[at] != START:
        return words
    return [b" "] * (at - 1) + without_first_blank(words[at + 1 :])


def without_first_blank(pieces):
    return pieces[1:] if pieces and not pieces[0].strip() else pieces


def count(block, closed):
    """The blank before the end marker is the format's own too."""
    words = charged(block)
    return len(words) - bool(closed and words and words[-1] == block[-1] and not block[-1].strip())


def opener_size(pieces):
    """How many of the last pieces are a call's opener and the whitespace that may follow it."""
    sizes = (size for size in (1, 2, 3) if pieces[-size:][:1] == [TOOL] and len(pieces) >= size)
    return next((size for size in sizes if b"".join(pieces[-size:][1:]) in (b"", b" ", b"\n", b"\n\n")), 0)


def owed(block):
    return next((3 - size for size in (1, 2) if block[-size:] == RABBIT[:size]), 0)


def fits(piece, block, left):
    if left >= 4:
        return piece not in EOS
    if piece == TOOL and left < 3:
        return False
    if owed(block):
        return piece in RABBIT[1:]
    return piece not in (*EOS, *RABBIT[1:]) and (piece != RABBIT[0] or left == 3)


def is_quoting(output, in_gap, close_forced=False):
    """Whether an answer has begun and ends in a space, or in a marker after one, as half of `<think></think>`."""
    last = output[-2:-1] if output[-1:] in ([START], [END] * close_forced) else output[-1:]
    return not in_gap and any(map(is_visible, output)) and last == [b" "]


def is_visible(piece):
    return bool(piece.strip()) and piece not in (HEADER, START, END)


def pick(chance, allowed, output):
    """Mostly words, so that budgets run out, and only well-formed characters."""
    if owed(output) and (rest := RABBIT[3 - owed(output)]) in allowed:
        return rest
    if BRACE in allowed and opener_size(output) and chance.random() < 0.5:
        return BRACE
    if TOOL_END in allowed and BRACE in output[-3:] and chance.random() < 0.4:
        return TOOL_END
    choices = [piece for piece in PIECES if piece in allowed and piece not in (*RABBIT[1:], *EOS)]
    weights = [30 if piece in WORDS[:2] else 8 if piece == START and not output else 2 for piece in choices]
    return chance.choices(choices, weights)[0]


@pytest.mark.parametrize("seed", range(200))
def test_machine_agrees_under_drafts_rollbacks_and_forks(seed):
    chance = random.Random(seed)
    layout, message = chance.choice(["tags", "pre_opened"]), chance.choice([None, None, " so we"])
    asked, max_tokens = chance.choice([0, 1, 3, 6, 12, 25, 40, 1000]), chance.choice([12, 30, 60, 400])
    tokenizer, machine = (
        toy_tokenizer(layout),
        toy_machine(layout, asked, message=message and message.strip(), tools=True),
    )
    id_of = {piece: machine.vocabulary.encode(piece)[0] for piece in [*PIECES, b"so"]}
    assert encode(tokenizer, "so we") == [id_of[b"so"], id_of[b" we"]]
    reference = Reference(asked, max_tokens, [b"so", b" we"] if message else [], layout == "pre_opened")
    branches = [([], machine.start(prompt_ids(tokenizer), max_tokens))]

    for _ in range(25):
        # Going back to an old branch is a rollback, and leaving it in the list is a fork.
        output, state = branches[-1] if chance.random() < 0.8 else chance.choice(branches)
        draft, expected = [], []
        for _ in range(chance.randint(1, 6)):
            expected.append(reference.judge(output + draft)[0])
            draft.append(b"so" if expected[-1] == {b"so"} else pick(chance, expected[-1], output + draft))
        directives = preview(machine, state, [id_of[piece] for piece in draft])
        for at, allowed in enumerate(expected):
            permitted = {piece for piece in {*PIECES, *allowed} if directives[at].permits(id_of[piece])}
            assert permitted == allowed, repr(output + draft[:at])

        accepted = draft[: chance.randint(1, len(draft))]
        output, state = output + accepted, machine.replay(state, [id_of[piece] for piece in accepted])
        branches.append((output, state))
        report = machine.report(state)
        assert report.budget == reference.budget
        assert BRACE in output or report.reasoning_tokens <= report.budget
        assert reference.judge(output)[1] in (None, report.reasoning_tokens), output
