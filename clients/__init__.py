"""The remote clients and the command line. None imports torch."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["AsyncClient", "Client", "blocking"]

if TYPE_CHECKING:
    from earmark.clients.asynchronous import AsyncClient, blocking
    from earmark.clients.remote import Client
else:

    def __getattr__(name: str) -> object:
        """gRPC and asyncio take half of the time of a command that needs neither."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "remote" if name == "Client" else "asynchronous"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
