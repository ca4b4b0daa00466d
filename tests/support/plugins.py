"""What the stand-ins for vLLM and SGLang share."""

import copy
import os
from types import ModuleType
from unittest import mock

from .cases import ANSWER, ENDLESS
from .script import Script

_VARIABLES = ("budget", "max_budget", "message", "start", "end", "close", "backend")


def environment(**settings):
    """The operator's settings, and none that the developer's shell may hold."""
    values = dict.fromkeys(_VARIABLES) | settings
    texts = {f"THINKCAP_{name.upper()}": "" if value is None else str(value) for name, value in values.items()}
    return mock.patch.dict(os.environ, texts)


def request_fields(budget, window=None, tools=None, **others):
    fields = {"thinking_budget": budget, "thinking_window": window, "thinking_tools": tools, **others}
    return {name: value for name, value in fields.items() if value is not None}


def stand_in_modules(members):
    """Entries for `sys.modules`, parent packages included, from {module name: {member name: value}}."""
    modules = {}
    for path, names in members.items():
        parts = path.split(".")
        for end in range(1, len(parts) + 1):
            name = ".".join(parts[:end])
            module = modules.setdefault(name, ModuleType(name))
            if end > 1:
                setattr(modules[".".join(parts[: end - 1])], parts[end - 1], module)
        vars(modules[path]).update(names)
    return modules


def rambler(tokenizer):
    """A model that thinks until it is stopped, and then answers."""
    return Script(tokenizer, ENDLESS, ANSWER)


def fork(script, tokens=()):
    """The model as it would be after `tokens`."""
    twin = copy.deepcopy(script, {id(script.tokenizer): script.tokenizer})
    for token in tokens:
        twin.accept(token)
    return twin


def draft(script, length):
    """What the model would write if nothing steered it, which is what a good drafter proposes."""
    twin = fork(script)
    for _ in range(length):
        twin.choose(twin.scores())
    return twin.output[len(script.output) :]
