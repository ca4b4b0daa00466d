"""Engines are optional, so a missing one gets an error with the cure."""

from importlib.util import find_spec

from thinkcap.core import MissingExtraError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtraError(f"{module} is not installed; {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """thinkcap is not on PyPI, so an extra is never asked for by the package's name."""
    return f"in your clone of thinkcap, run: pip install '.[{extra}]'"
