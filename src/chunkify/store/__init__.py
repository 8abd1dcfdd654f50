"""The store: what users hold (`store`, `case`, `splits`), over its format, storage and kernel."""

import importlib
import sys
import types
from typing import Any

_PICKLED_NAMES = {
    "view": {"_unpickle": "store", "Blocks": "splits"},
    "index": {"Index": "format.index"},
    "remote": {"RemoteStorage": "storage.remote"},
}
"""The modules that a released version's pickles of a store name, and where their contents are."""


class _PickledModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        home = _PICKLED_NAMES[self.__name__.rpartition(".")[2]].get(name)
        if home is None:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)


for _name in _PICKLED_NAMES:
    sys.modules[f"{__name__}.{_name}"] = _PickledModule(f"{__name__}.{_name}")
