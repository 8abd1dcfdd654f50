"""Convert volumes, rasters and arrays into compressed Zarr, and read training windows from it.

The names listed here, in `chunkify.augment`, `chunkify.torch` and `chunkify.nnunet` are the public
interface. Every other module is internal. Names load on first use, so that reading a store never
imports what converting needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from chunkify.errors import (
    ChunkifyError,
    ChunkifyWarning,
    DamagedStoreError,
    SourceError,
    StoreError,
    TransformError,
    UsageError,
)

if TYPE_CHECKING:
    from chunkify import augment
    from chunkify.conversion.api import convert
    from chunkify.export.api import export
    from chunkify.loading.loader import Loader
    from chunkify.loading.normalize import Normalize
    from chunkify.loading.setup import Setup
    from chunkify.prediction.api import predict, predictions
    from chunkify.reports.preview import preview
    from chunkify.sampling.drawn import DrawnWindows
    from chunkify.sampling.lattice import CenteredWindows, GridWindows
    from chunkify.sampling.listed import ListedWindows
    from chunkify.sampling.points import PointWindows
    from chunkify.sampling.random import RandomWindows
    from chunkify.spec.dates import Times
    from chunkify.store.case import Case
    from chunkify.store.field import Field
    from chunkify.store.store import Store, open

__version__ = "0.1.0"
__all__ = [
    "Case",
    "CenteredWindows",
    "ChunkifyError",
    "ChunkifyWarning",
    "DamagedStoreError",
    "DrawnWindows",
    "Field",
    "GridWindows",
    "ListedWindows",
    "Loader",
    "Normalize",
    "PointWindows",
    "RandomWindows",
    "Setup",
    "SourceError",
    "Store",
    "StoreError",
    "Times",
    "TransformError",
    "UsageError",
    "augment",
    "convert",
    "export",
    "open",
    "predict",
    "predictions",
    "preview",
]

_HOMES = {
    "conversion.api": ("convert",),
    "loading.loader": ("Loader",),
    "loading.normalize": ("Normalize",),
    "loading.setup": ("Setup",),
    "prediction.api": ("predict", "predictions"),
    "export.api": ("export",),
    "reports.preview": ("preview",),
    "sampling.drawn": ("DrawnWindows",),
    "sampling.lattice": ("CenteredWindows", "GridWindows"),
    "sampling.listed": ("ListedWindows",),
    "sampling.points": ("PointWindows",),
    "sampling.random": ("RandomWindows",),
    "spec.dates": ("Times",),
    "store.case": ("Case",),
    "store.field": ("Field",),
    "store.store": ("Store", "open"),
}

if not TYPE_CHECKING:
    # Importing the package `export` for the first time binds that name here, in place of the
    # function. So that is done now, and undone.
    importlib.import_module("chunkify.export")
    del globals()["export"]

    def __getattr__(name: str) -> Any:
        if name == "augment":
            return importlib.import_module("chunkify.augment")
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"chunkify.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'chunkify' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
