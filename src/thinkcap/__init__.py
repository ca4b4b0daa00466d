"""One thinking budget for reasoning LLMs. The adapters are in `thinkcap.engines`; none is imported here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkcap.core import (
    BudgetError,
    ClosedBy,
    ContextError,
    Delta,
    FormatError,
    ModelError,
    Report,
    RequestError,
    Response,
    ThinkcapError,
    Token,
    ToolCallError,
    UpstreamError,
)

if TYPE_CHECKING:
    from thinkcap.client.async_client import AsyncClient
    from thinkcap.client.reply import Reply, ToolCall
    from thinkcap.client.schema import SchemaError
    from thinkcap.client.sync_client import Client

__all__ = [
    "AsyncClient",
    "BudgetError",
    "Client",
    "ClosedBy",
    "ContextError",
    "Delta",
    "FormatError",
    "ModelError",
    "Reply",
    "Report",
    "RequestError",
    "Response",
    "SchemaError",
    "ThinkcapError",
    "Token",
    "ToolCall",
    "ToolCallError",
    "UpstreamError",
]

# Imported on first use, so that the plug-ins and `--help` do not wait for an HTTP library.
_CLIENT_MODULES = {
    "AsyncClient": "async_client",
    "Client": "sync_client",
    "Reply": "reply",
    "SchemaError": "schema",
    "ToolCall": "reply",
}


def __getattr__(name: str) -> Any:
    if name not in _CLIENT_MODULES:
        raise AttributeError(f"module 'thinkcap' has no attribute {name!r}")
    return getattr(import_module(f"thinkcap.client.{_CLIENT_MODULES[name]}"), name)
