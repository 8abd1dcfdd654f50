"""A folder of nnU-Net's preprocessed cases as a store, which is made on first use."""

import csv
import json
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import filelock
import numpy as np

import chunkify
from chunkify.errors import ChunkifyWarning, SourceError, StoreError
from chunkify.files.outputs import replacing
from chunkify.geometry.boxes import Shape
from chunkify.numeric.digests import digest
from chunkify.runtime.progress import Console
from chunkify.store.store import as_view

_STORES_VARIABLE = "CHUNKIFY_NNUNET_STORES"
_STORE, _LOCATIONS, _CONTENTS = "store.zarr", "class_locations", "contents.json"
_IMAGE, _LABEL, _PROPERTIES = ".b2nd", "_seg.b2nd", ".pkl"
_VERSION = 1  # The format of the two files beside the store. A change rebuilds them.
_COLUMNS = 4  # A location is a channel and three indexes.

_Locations = dict[int | tuple[int, ...], np.ndarray]
"""Some voxels of each class or region, among which nnU-Net draws its foreground."""


class Prepared:
    """The store, and the cases' class locations.

    Those are copied into one mapped file, since nnU-Net's are pickles of up to tens of megabytes,
    which it loads again for every window.
    """

    def __init__(self, folder: str, patch: Shape) -> None:
        source = Path(folder).absolute()
        self.home = _home_of(source)
        stamp = _stamp_of(source)
        contents = _current_contents(self.home, stamp) or _make(source, self.home, stamp, patch)
        self.store = chunkify.open(self.home / _STORE)
        self._view = as_view(self.store)
        self._runs = contents["runs"]
        rows = np.memmap(self.home / _LOCATIONS, contents["dtype"], "r")
        self._rows = np.asarray(rows).reshape(-1, _COLUMNS)
        self._locations: dict[str, _Locations] = {}

    def shape(self, identifier: str) -> Shape:
        number = self._view.number_of(case_name(identifier))
        return tuple(self._view.index.shapes[number].tolist())

    def locations(self, identifier: str) -> _Locations:
        if identifier not in self._locations:
            self._locations[identifier] = {
                tuple(key) if isinstance(key, list) else key: self._rows[first:stop]
                for key, first, stop in self._runs[identifier]
            }
        return self._locations[identifier]


def case_name(identifier: str) -> str:
    """Return a name that a store keeps as it is, whatever characters nnU-Net's has."""
    return quote(identifier, safe="")


identifier_of = unquote


def _home_of(source: Path) -> Path:
    """Return the store's folder: by default inside `source`, so preprocessing again deletes it."""
    if root := os.environ.get(_STORES_VARIABLE):
        name = f"{source.parent.name}-{source.name}-{digest(str(source.resolve()))[:8]}"
        return Path(root).expanduser().absolute() / name
    return source / "chunkify"


def _stamp_of(source: Path) -> str:
    files = sorted(path for path in source.iterdir() if path.suffix in (_IMAGE, _PROPERTIES))
    stats = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
    return digest(_VERSION, stats)


def _current_contents(home: Path, stamp: str) -> dict[str, Any] | None:
    """Return the table of contents, which is written last, if it matches the source files."""
    try:
        contents: dict[str, Any] = json.loads((home / _CONTENTS).read_bytes())
        is_whole = (home / _LOCATIONS).stat().st_size == contents["bytes"]
    except (OSError, ValueError):
        return None
    is_current = is_whole and contents["stamp"] == stamp and (home / _STORE).is_dir()
    return contents if is_current else None


def _make(source: Path, home: Path, stamp: str, patch: Shape) -> dict[str, Any]:
    try:
        with _locked(home):
            if contents := _current_contents(home, stamp):
                return contents
            (home / _CONTENTS).unlink(missing_ok=True)
            print(f"Making {home} from the preprocessed files. This happens once.", file=sys.stderr)
            identifiers = sorted(
                path.name.removesuffix(_IMAGE)
                for path in source.iterdir()
                if path.suffix == _IMAGE and not path.name.endswith(_LABEL)
            )
            longest = _convert(source, home, identifiers, patch)
            contents = {"stamp": stamp} | _copy_locations(source, home, identifiers, longest)
            with replacing(home / _CONTENTS) as draft:
                draft.write_text(json.dumps(contents))
            return contents
    except (OSError, StoreError) as error:
        cause = str(error).partition(". ")[0]  # The rest is advice for `chunkify convert`.
        raise StoreError(
            f"Cannot make {home}: {cause}. Set {_STORES_VARIABLE} to a folder that you can write "
            "and that has room."
        ) from error
    except SourceError as error:
        raise SourceError(
            f"{str(error).partition('. ')[0]}. Preprocess {source.parent.name} again."
        ) from error


@contextmanager
def _locked(home: Path) -> Iterator[None]:
    """Wait for other folds and ranks. The system drops the lock of one that dies."""
    home.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(home / "lock")
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        print(f"Waiting for another training, which is making {home}.", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def _convert(source: Path, home: Path, identifiers: list[str], patch: Shape) -> int:
    """Make the store, or go on with an interrupted one. Return its longest edge."""
    with open(home / "cases.csv", "w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["case", "image", "label"])
        for name in identifiers:
            table.writerow([case_name(name), source / (name + _IMAGE), source / (name + _LABEL)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ChunkifyWarning)  # The voxels must stay as they are.
        store = chunkify.convert(
            output=home / _STORE,
            manifest=home / "cases.csv",
            image="image",
            label="label",
            channel_axis=0,
            patch=patch,
            accept="untagged-nodata",
            overwrite=True,
        )
    assert store is not None
    return int(as_view(store).shapes.max())


def _copy_locations(
    source: Path, home: Path, identifiers: list[str], longest: int
) -> dict[str, Any]:
    """Write all locations as rows of one array, and return where each class's run of them is."""
    dtype = "<i2" if longest < 2**14 else "<i4"  # nnU-Net adds a patch's size in this type.
    runs: dict[str, list[Any]] = {name: [] for name in identifiers}
    with (
        replacing(home / _LOCATIONS) as draft,
        open(draft, "wb") as file,
        Console().progress("Copying class locations", len(identifiers), "cases") as advance,
    ):
        file.write(np.zeros(_COLUMNS, dtype).data)  # An empty file cannot be mapped.
        count = 1
        for name in identifiers:
            for key, rows in _read_locations(source / (name + _PROPERTIES)).items():
                file.write(np.array(rows, dtype).reshape(len(rows), _COLUMNS).tobytes())
                runs[name].append([np.array(key).tolist(), count, count + len(rows)])
                count += len(rows)
            advance(1)
        return {"dtype": dtype, "bytes": file.tell(), "runs": runs}


def _read_locations(path: Path) -> _Locations:
    try:
        properties = pickle.loads(path.read_bytes())  # As nnU-Net's own loader does.
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise SourceError(f"{path} cannot be read: {error}") from None
    locations: _Locations = properties["class_locations"]
    return locations
