from typing import NamedTuple

import pytest

from thinkcap.cli import main

from support.gateway import stand_in


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="module")
def _server():
    with stand_in("llamacpp") as server:
        yield server


@pytest.fixture
def thinkcap(capsys):
    def thinkcap(*arguments):
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return thinkcap
