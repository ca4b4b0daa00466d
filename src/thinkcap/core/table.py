"""The rule, run once over every place and token class of a model."""

from collections.abc import Collection
from functools import cache
from itertools import cycle

from thinkcap.core.alphabet import Alphabet, Ending
from thinkcap.core.directive import LEAVE_ALONE, Directive
from thinkcap.core.markers import Markers
from thinkcap.core.patterns import Patterns
from thinkcap.core.reading import CUTTING, ParseState, Phase, read
from thinkcap.core.steering import Constraint, constrain, settle
from thinkcap.core.stepper import COUNTDOWNS, Decision, Edge, Stepper
from thinkcap.core.vocabulary import Vocabulary


class Table:
    """Immutable once built, and shared by all of a model's requests."""

    def __init__(self, markers: Markers, vocabulary: Vocabulary, eos_token_ids: Collection[int]) -> None:
        self.markers = markers
        self.alphabet = Alphabet(vocabulary, eos_token_ids)
        self.patterns = Patterns(markers, self.alphabet)
        end_ids = self.alphabet.encode(self.patterns.end)
        self.end_first_id = end_ids[0]
        self._end_id = end_ids[0] if len(end_ids) == 1 else None
        end_class = self._classify()

        # A request begins at place 0, or at 1 if it offers tools.
        self.parse_states = [ParseState(Phase.BEFORE, tools=False), ParseState(Phase.BEFORE, tools=True)]
        self._numbers = {place: number for number, place in enumerate(self.parse_states)}
        self.closed_by: list[str | None] = []
        edges, settled_places = self._explore()
        self.directives: list[Directive] = [LEAVE_ALONE]
        settled = self._direct(settled_places)
        at_boundary = [place.phase is Phase.THINKING and place.ending is Ending.BREAK for place in self.parse_states]
        sizes = len(self._classes), self.alphabet.size
        self.stepper = Stepper(self._class_of, edges, settled, at_boundary, *sizes, end_class)
        self.cutting = [place.phase in CUTTING for place in self.parse_states]

        # One blank token may follow the start marker for free.
        self.opening_tokens = len(self.alphabet.encode(self.patterns.start)) + 1
        self.closing_tokens = len(vocabulary.encode(markers.close.encode()))

    def _classify(self) -> int:
        self._classes, self._class_of = self.alphabet.classify(self.patterns.all())
        if self._end_id is None:
            return -1
        end = self._classes[self._class_of[self._end_id]]
        end_class = self._class_of[self._end_id] = len(self._classes)
        self._classes += [end, end._replace(replaces_eos=True)]
        return end_class

    def _number(self, place: ParseState) -> int:
        if place not in self._numbers:
            self._numbers[place] = len(self.parse_states)
            self.parse_states.append(place)
        return self._numbers[place]

    def _explore(self) -> tuple[list[Edge], list[int]]:
        edges: list[Edge] = []
        settled = []
        for place in self.parse_states:  # The list grows until no new place turns up.
            for token in self._classes:
                reading = read(self.patterns, place, token)
                said, thinking = int(place.phase is Phase.WRAPPING), int(reading.parse_state.phase is Phase.THINKING)
                edges.append(Edge(self._number(reading.parse_state), *reading.charge, said, token.text_kind, thinking))
                self.closed_by.append(reading.closed_by)
            settled += [self._number(settle(self.patterns, place, countdown)) for countdown in COUNTDOWNS]
        return edges, settled

    def _direct(self, settled_places: list[int]) -> list[Decision]:
        @cache
        def number_of(wanted: Constraint) -> int:
            if not (wanted.force or wanted.allow or wanted.ban):
                return 0
            self.directives.append(self._with_ids(wanted))
            return len(self.directives) - 1

        @cache
        def number_at(place: int, left: int) -> int:
            return number_of(constrain(self.patterns, self.parse_states[place], left, self._classes))

        numbers = [
            None if self.parse_states[place].phase is Phase.WRAPPING else number_at(place, countdown.left)
            for place, countdown in zip(settled_places, cycle(COUNTDOWNS))
        ]
        # A request appends its message to the directives, last token first, so `message_left` counts on from here.
        last = len(self.directives) - 1
        return [
            Decision(place, last, in_message=1) if number is None else Decision(place, number, in_message=0)
            for place, number in zip(settled_places, numbers, strict=True)
        ]

    def _with_ids(self, wanted: Constraint) -> Directive:
        if wanted.force:
            return Directive(force=self.alphabet.encode(wanted.force)[0])
        classes = frozenset(wanted.allow or wanted.ban)
        ids = tuple(token for token, kind in enumerate(self._class_of[:-1]) if kind in classes)
        if wanted.allow:
            return Directive(allow=ids)
        eos = tuple(sorted(self.alphabet.eos_token_ids.intersection(ids)))
        if wanted.end_replaces_eos and eos and self._end_id is not None:
            return Directive(ban=ids, eos_redirect=self._end_id, eos=eos)
        return Directive(ban=ids)
