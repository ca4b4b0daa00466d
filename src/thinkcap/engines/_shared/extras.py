"""Engines are optional, so a missing one gets an error with the cure."""

from importlib.util import find_spec

from thinkcap.core import MissingExtraError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            # thinkcap is not on PyPI, so an extra is never asked for by the package's name.
            cure = f"in your clone of thinkcap, run: pip install '.[{extra}]'"
            raise MissingExtraError(f"{module} is not installed; {cure}")
