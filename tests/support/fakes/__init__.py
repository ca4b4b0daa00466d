"""Stand-ins that call an adapter as the real engine does, quirks included, around a scripted model."""

import sys
from contextlib import contextmanager
from copy import copy
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest


@contextmanager
def installed(name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, module)
        yield module


def scores_after(script, output):
    """What a script would want after `output`, leaving it as it is, for engines that look ahead or go back."""
    branch = copy(script)
    vars(branch).update({name: copy(value) for name, value in vars(script).items() if name != "tokenizer"})
    for token in output:
        branch.accept(token)
    return branch.scores()


@contextmanager
def recorded(script, tokens):
    """Passes `tokens` on, and afterwards gives the script those that were taken."""
    taken = []
    yield (taken.append(token) or token for token in tokens)
    for token in taken:
        script.accept(token)
