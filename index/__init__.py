"""The engine. Each sub-package imports only from lower layers, which pyproject.toml lists."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Index", "MeanShift"]

if TYPE_CHECKING:
    from earmark.index.cluster.vectors import MeanShift
    from earmark.index.embedded import Index
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that an ingest worker loads neither the matcher nor numba."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "embedded" if name == "Index" else "cluster.vectors"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
