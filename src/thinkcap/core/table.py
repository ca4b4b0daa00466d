"""The rule, run once over every parse state and token class of a model."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache, lru_cache
from itertools import chain

from thinkcap.core.alphabet import Alphabet, Ending, TokenClass
from thinkcap.core.directive import LEAVE_ALONE, Directive
from thinkcap.core.markers import Markers
from thinkcap.core.parse_state import IN_BLOCK, ParseState, Phase, Reading
from thinkcap.core.patterns import Patterns
from thinkcap.core.reading import read
from thinkcap.core.steering import Constraint, Move, constrain, settle
from thinkcap.core.stepper import COUNTDOWNS, Decision, Edge, Stepper
from thinkcap.core.strays import StrayPatterns
from thinkcap.core.vocabulary import Vocabulary


class Table:
    """Immutable once built, and shared by all of a model's requests."""

    def __init__(self, markers: Markers, vocabulary: Vocabulary, eos_token_ids: Collection[int]) -> None:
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
        self.stepper = compiler.run()
        self.parse_states, self.directives = compiler.parse_states, compiler.directives
        self.closed_by = compiler.closed_by
        """For each edge, how it ends a block, if it does."""

    def _first_state(self, tools: bool | None) -> ParseState:
        """A flag that makes no difference in this format stays off, which keeps the table small."""
        patterns = self.patterns
        calls_allowed = tools is not False and bool(patterns.tool_openers)
        return ParseState(Phase.BEFORE, calls_allowed, bool(tools) and patterns.tail[True] != patterns.tail[False])


class _Compiler:
    def __init__(self, patterns: Patterns, alphabet: Alphabet, end_id: int | None) -> None:
        """`end_id` is the end marker, if it is one token."""
        self.parse_states: list[ParseState] = []
        self.directives = [LEAVE_ALONE]
        self.closed_by: list[str | None] = []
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
        return number

    def run(self) -> Stepper:
        edges: list[Edge] = []
        settled: list[tuple[int, int]] = []
        shared: dict[Edge, Edge] = {}  # Most edges are equal to another.
        for state in self.parse_states:  # The list grows until no new state turns up.
            for token in self._classes:
                reading = read(self._patterns, state, token)
                edge = self._edge(state, token, reading)
                edges.append(shared.setdefault(edge, edge))
                self.closed_by.append(reading.closed_by)
            settled += [(self.number(settle(self._patterns, state, each)), each.left) for each in COUNTDOWNS]
        at_boundary = [state.phase is Phase.THINKING and state.ending is Ending.BREAK for state in self.parse_states]
        decisions = self._decide(settled, edges)
        return Stepper(
            self._class_of, edges, decisions, at_boundary, len(self._classes), self._alphabet.size, self._end_class
        )

    def _edge(self, state: ParseState, token: TokenClass, reading: Reading) -> Edge:
        after = reading.parse_state
        in_message, thinking = int(state.phase is Phase.MESSAGE), int(after.phase is Phase.THINKING)
        return Edge(self.number(after), *reading.charge, in_message, token.text_kind, thinking)

    def _decide(self, settled: list[tuple[int, int]], edges: list[Edge]) -> list[Decision]:
        """`settled` holds the number of a parse state and the tokens left there."""

        @cache
        def directive_at(number: int, left: int) -> int:
            state = self.parse_states[number]
            if left > 1 and state.phase not in IN_BLOCK:  # Outside a block it only matters whether any are left.
                return directive_at(number, 1)
            return self._directive_number(constrain(self._patterns, state, left, moves(number)))

        @lru_cache(maxsize=4)
        def moves(number: int) -> list[Move]:
            width = len(self._classes)
            row = zip(self._classes, edges[number * width : (number + 1) * width], strict=True)
            return [Move(token, self.parse_states[edge.parse_state], edge.cost) for token, edge in row]

        decisions = {
            (number, left): Decision(number, directive_at(number, left), in_message=0)
            for number, left in settled
            if self.parse_states[number].phase is not Phase.MESSAGE
        }
        # A request appends its message to the directives, last token first, so `message_left` counts on from here.
        last = len(self.directives) - 1
        return [decisions.get((number, left)) or Decision(number, last, in_message=1) for number, left in settled]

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
