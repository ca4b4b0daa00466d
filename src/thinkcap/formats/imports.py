"""Imports as little of transformers as will do. The whole takes a second, and two more where it finds torch."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from threading import Lock
from types import ModuleType
from typing import Any

_ALIAS = "_thinkcap_transformers"
_IMPORTING = Lock()  # transformers replaces its own module as it loads, and a second thread would get the first one.


@cache
def chat_template_utils() -> Any:
    """transformers' own module, imported under another package name so that no `__init__.py` is run."""
    if "transformers.utils.chat_template_utils" in sys.modules:  # As inside an engine.
        return import_module("transformers.utils.chat_template_utils")
    spec = find_spec("transformers")
    folders = list((spec and spec.submodule_search_locations) or ())
    for name, suffix in ((_ALIAS, ""), (f"{_ALIAS}.utils", "/utils")):
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [f"{folder}{suffix}" for folder in folders]
    try:
        return import_module(f"{_ALIAS}.utils.chat_template_utils")
    except ImportError:  # In this release it needs more of its package.
        with quiet_transformers():
            return import_module("transformers.utils.chat_template_utils")


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yields the package, and keeps back its advice meanwhile, such as that torch is missing."""
    logger = logging.getLogger("transformers")
    with _IMPORTING:
        logger.addFilter(_is_error)
        try:
            import transformers
        finally:
            logger.removeFilter(_is_error)
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield transformers
        finally:
            logger.setLevel(level)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def do_without_torch() -> None:
    """For a process of our own that runs no model. Once transformers has looked for torch, it is too late."""
    if "transformers" not in sys.modules:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or numpy starts a busy thread on each core.
