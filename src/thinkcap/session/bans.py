"""What a session asks its upstream to ban. Some servers refuse any ban, so none is sent until one is needed."""

from thinkcap.core import Machine, State

MOST_RETRIES = 4


class Bans:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._retries = 0
        self._tried: set[int | None] = set()  # The forbidden tokens that the model has written.

    def may_retry(self, forbidden: int | None) -> bool:
        """Note a forbidden token. Returns whether to ask again with it banned."""
        self._tried.add(forbidden)
        self._retries += 1
        return self._retries <= MOST_RETRIES

    def for_call(self, state: State, retrying: bool) -> tuple[int, ...]:
        """What the model has tried comes first, since a server may take only the start of a long ban."""
        if not self._tried:
            return ()
        ban = self._machine.directive(state).ban if retrying else self._machine.lasting_ban(state)
        return tuple(sorted(ban, key=lambda token: token not in self._tried))
