"""The rule, run once over every parse state and token class of a model."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import chain
from threading import RLock
from typing import Any

from thinkcap.core.alphabet import Alphabet, Ending, TokenClass
from thinkcap.core.directive import LEAVE_ALONE, Directive
from thinkcap.core.markers import Markers
from thinkcap.core.parse_state import IN_BLOCK, ParseState, Phase, Reading
from thinkcap.core.patterns import Patterns
from thinkcap.core.reading import read
from thinkcap.core.steering import MAX_CHAR_TOKENS, Constraint, Move, constrain, settle
from thinkcap.core.stepper import COUNTDOWNS, STATE_STRIDE, Decision, Edge, Lookup, Stepper
from thinkcap.core.strays import StrayPatterns
from thinkcap.core.vocabulary import Vocabulary

_MOST_DIRECTIVES = 1 << 20  # A lazy table does not know how many it will have.


class Table:
    """Shared by all of a model's requests.

    A `lazy` table works out each parse state when a response first reaches it, and few are ever reached. It serves
    `Machine` alone: it cannot be pickled or copied to a device.
    """

    def __init__(
        self, markers: Markers, vocabulary: Vocabulary, eos_token_ids: Collection[int], lazy: bool = False
    ) -> None:
        self._lazy = lazy
        self.markers = markers
        self.alphabet = alphabet = Alphabet(vocabulary, eos_token_ids)
        self.patterns = Patterns(markers, alphabet)
        self.stray_patterns = StrayPatterns(markers, self.patterns, alphabet)
        end_ids = alphabet.encode(self.patterns.end)
        self.end_first_id = end_ids[0]
        self.opening_tokens = len(alphabet.encode(self.patterns.start)) + 1  # With the blank that may follow for free.
        self.closing_tokens = len(vocabulary.encode(markers.close.encode()))

        compiler = _Compiler(self.patterns, alphabet, end_ids[0] if len(end_ids) == 1 else None)
        self.first_state = {tools: compiler.number(self._first_state(tools)) for tools in (False, True, None)}
        """By `Policy.tools`, the number of the parse state in which a response begins."""
        self.stepper, self.closed_by = compiler.run(lazy)
        """`closed_by` says for each edge how it ends a block, if it does."""
        self.parse_states, self.directives = compiler.parse_states, compiler.directives

    def directives_with(self, message: list[Directive]) -> Lookup:
        """A request appends its message to the directives, last token first, so that `message_left` counts into it."""
        if not self._lazy:
            return [*self.directives, *message]
        return _Memo(lambda n: self.directives[n] if n < _MOST_DIRECTIVES else message[n - _MOST_DIRECTIVES])

    def _first_state(self, tools: bool | None) -> ParseState:
        """A flag that makes no difference in this format stays off, which keeps the table small."""
        patterns = self.patterns
        calls_allowed = tools is not False and bool(patterns.tool_openers)
        return ParseState(Phase.BEFORE, calls_allowed, bool(tools) and patterns.tail[True] != patterns.tail[False])


class _Memo(dict[Any, Any]):
    """Computes each value when it is first looked up."""

    _lock = RLock()  # Threads share a table, and must agree on the numbers that it gives out.

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __missing__(self, key: Any) -> Any:
        with self._lock:
            return self.setdefault(key, self._compute(key))


class _Compiler:
    def __init__(self, patterns: Patterns, alphabet: Alphabet, end_id: int | None) -> None:
        """`end_id` is the end marker, if it is one token."""
        self.parse_states: list[ParseState] = []
        self.directives = [LEAVE_ALONE]
        self._at_boundary: list[bool] = []
        self._rows, self._directive_at = _Memo(self._row), _Memo(self._find_directive)
        self._moves = lru_cache(maxsize=4)(self._find_moves)
        self._shared: dict[tuple[Edge, str | None], tuple[Edge, str | None]] = {}  # Most edges are equal to another.
        self._patterns, self._alphabet, self._end_id = patterns, alphabet, end_id
        self._state_numbers: dict[ParseState, int] = {}
        self._directive_numbers: dict[Constraint, int] = {}
        self._classes, self._class_of = alphabet.classify(patterns.all(), patterns.looks_for_words)
        self._end_class = -1
        if end_id is not None:
            end = self._classes[self._class_of[end_id]]
            self._end_class = self._class_of[end_id] = len(self._classes)
            self._classes += [end, end._replace(replaces_eos=True)]
        self._ids_of = defaultdict(list)
        for token, token_class in enumerate(self._class_of[: alphabet.size]):
            self._ids_of[token_class].append(token)

    def number(self, state: ParseState) -> int:
        number = self._state_numbers.setdefault(state, len(self.parse_states))
        if number == len(self.parse_states):
            self.parse_states.append(state)
            self._at_boundary.append(state.phase is Phase.THINKING and state.ending is Ending.BREAK)
        return number

    def run(self, lazy: bool) -> tuple[Stepper, Lookup]:
        width, rows = len(self._classes), self._rows
        edges: Lookup = _Memo(lambda index: rows[index // width][index % width][0])
        closed_by: Lookup = _Memo(lambda index: rows[index // width][index % width][1])
        decisions: Lookup = _Memo(self._decision)
        if not lazy:
            steps, decisions = [], []
            for number, _ in enumerate(self.parse_states):  # The list grows until no new state turns up.
                steps += rows[number]
                decisions += map(self._decision, range(number * STATE_STRIDE, (number + 1) * STATE_STRIDE))
            edges, closed_by = map(list, zip(*steps, strict=True))
            last = len(self.directives) - 1
            decisions = [each._replace(directive=last) if each.in_message else each for each in decisions]
        stepper = Stepper(
            self._class_of, edges, decisions, self._at_boundary, width, self._alphabet.size, self._end_class
        )
        return stepper, closed_by

    def _row(self, number: int) -> list[tuple[Edge, str | None]]:
        """Each class's edge from a parse state, and how it ends a block."""
        state, row = self.parse_states[number], []
        for token in self._classes:
            reading = read(self._patterns, state, token)
            step = self._edge(state, token, reading), reading.closed_by
            row.append(self._shared.setdefault(step, step))
        return row

    def _edge(self, state: ParseState, token: TokenClass, reading: Reading) -> Edge:
        after = reading.parse_state
        in_message, thinking = int(state.phase is Phase.MESSAGE), int(after.phase is Phase.THINKING)
        return Edge(self.number(after), *reading.charge, in_message, token.text_kind, thinking)

    def _decision(self, index: int) -> Decision:
        number, countdown = divmod(index, STATE_STRIDE)
        state = settle(self._patterns, self.parse_states[number], COUNTDOWNS[countdown])
        number, left = self.number(state), COUNTDOWNS[countdown].left
        if state.phase is Phase.MESSAGE:
            return Decision(number, _MOST_DIRECTIVES - 1, in_message=1)
        # Inside a block it matters whether a character fits, and outside only whether any tokens are left.
        left = min(left, MAX_CHAR_TOKENS if state.phase in IN_BLOCK else 1)
        return Decision(number, self._directive_at[number, left], in_message=0)

    def _find_directive(self, place: tuple[int, int]) -> int:
        number, left = place
        return self._directive_number(constrain(self._patterns, self.parse_states[number], left, self._moves(number)))

    def _find_moves(self, number: int) -> list[Move]:
        row = zip(self._classes, self._rows[number], strict=True)
        return [Move(token, self.parse_states[edge.parse_state], edge.cost) for token, (edge, _) in row]

    def _directive_number(self, constraint: Constraint) -> int:
        if not (constraint.force or constraint.allow or constraint.ban):
            return 0
        if constraint not in self._directive_numbers:
            self._directive_numbers[constraint] = len(self.directives)
            self.directives.append(self._with_ids(constraint))
        return self._directive_numbers[constraint]

    def _with_ids(self, constraint: Constraint) -> Directive:
        if constraint.force:
            return Directive(force=self._alphabet.encode(constraint.force)[0])
        ids = tuple(sorted(chain.from_iterable(self._ids_of[each] for each in constraint.allow or constraint.ban)))
        if constraint.allow:
            return Directive(allow=ids)
        eos = tuple(sorted(self._alphabet.eos_token_ids.intersection(ids)))
        if constraint.redirects_eos and eos and self._end_id is not None:
            return Directive(ban=ids, eos_redirect=self._end_id, eos=eos)
        return Directive(ban=ids)
