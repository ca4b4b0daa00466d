from typing import NamedTuple

import pytest

from thinkcap.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def thinkcap(capsys):
    def thinkcap(*arguments):
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return thinkcap
