"""Engines are optional, so a missing one gets an error with the cure."""

from importlib.util import find_spec

from thinkcap.core import MissingExtraError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtraError(f"{module} is not installed; get it with: pip install 'thinkcap[{extra}]'")
