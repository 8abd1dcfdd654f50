"""The index: one immutable file for each revision, which lists every case and shard."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chunkify.errors import NotFoundError, listing, suggestion
from chunkify.geometry import Grid, Shape
from chunkify.sizes import MIB
from chunkify.store.format.outputs import plain_parameters
from chunkify.store.format.packing import Packed
from chunkify.store.format.samples import read_samples
from chunkify.store.format.schema import (
    DTYPES,
    PRIVATE,
    Array,
    CaseRecord,
    Encoding,
    FieldSpec,
    Layout,
    Provenance,
    Schema,
    Unit,
    unit_arrays,
)
from chunkify.store.format.shard import damaged, unreadable
from chunkify.store.storage.base import Storage
from chunkify.threads import sized_cache

SAMPLES_CACHE_BYTES = 256 * MIB
REVISIONS = f"{PRIVATE}/index"


@dataclass(frozen=True)
class History:
    """What a later run needs to continue a store."""

    settings: dict[str, Any]
    """The options that decide voxels and layout, as given."""
    resolved: dict[str, Any] = field(default_factory=dict)
    """What the first run made of options such as `--spacing median`."""
    generation: int = 0
    """How often the store was overwritten. It keeps new shards from passing for old ones."""
    retired: list[tuple[str, str]] = field(default_factory=list)
    """The path and token of each unit that only earlier revisions use."""


def index_key(revision: str) -> str:
    return f"{REVISIONS}/{revision}"


def in_3d(shape: Sequence[int]) -> Shape:
    """A spatial shape with leading ones, as the index and the kernel hold it."""
    return (1,) * (3 - len(shape)) + tuple(shape)


class Index:
    """One revision of a store. Its columns are NumPy arrays, decoded when first used."""

    def __init__(self, storage: Storage, revision: str) -> None:
        self.storage, self.revision = storage, revision
        try:
            self.columns = Packed(storage.read(index_key(revision)))
        except (FileNotFoundError, ValueError) as error:
            raise damaged(storage, index_key(revision), error) from None
        header = json.loads(self.columns["header"].tobytes())
        self.schema = Schema.from_json(header["schema"])
        self.history = History(**header["history"])
        self.ndim = len(self.schema.patch)
        self._systems = header["crs"]
        self.readers: dict[Any, Any] = {}  # Kept by `case.read_box`.
        self.splits: dict[Any, Any] = {}  # Kept by `sampling.regions`.
        self.plain_parameters = functools.cache(self._plain_parameters)
        self.unit = functools.lru_cache(maxsize=1024)(self._unit)
        self._samples = sized_cache(SAMPLES_CACHE_BYTES, Packed.held_bytes)(self._read_samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.storage, self.revision)

    def __len__(self) -> int:
        return len(self.columns["places"])

    @property
    def unit_count(self) -> int:
        return len(self.columns["units"])

    @functools.cached_property
    def names(self) -> list[str]:
        return list(json.loads(self.columns["names"].tobytes()))

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @functools.cached_property
    def shapes(self) -> np.ndarray:
        """`(cases, axes)`."""
        return self.columns["units"][self.columns["places"][:, 0], 3 - self.ndim : 3]

    def field_number(self, name: str) -> int:
        names = [spec.name for spec in self.schema.fields]
        if name not in names:
            hint = suggestion(name, names)
            raise NotFoundError(f"{self.storage.url} has no field {name!r}. {hint}")
        return names.index(name)

    def dtypes(self, field: int) -> list[np.dtype]:
        """The types that a field has in any case."""
        return [DTYPES[code] for code in np.unique(self.columns["encodings"][:, field, 0])]

    def classes(self, label: FieldSpec) -> dict[int, str]:
        """A label's classes in all cases, by number. One without a name is called by its number."""
        found = np.unique(self.columns[f"{label.name}/classes"][:, 0]).tolist()
        return {n: label.class_names.get(n, str(n)) for n in sorted({*found, *label.class_names})}

    def class_table(self, label: str) -> np.ndarray:
        """`(case, class, voxels)` rows for all cases."""
        lengths = np.diff(self.columns[f"{label}/classes/bounds"])
        cases = np.repeat(np.arange(len(self)), lengths)
        return np.column_stack([cases, self.columns[f"{label}/classes"]])

    def layout(self, case: int) -> Layout:
        return self.unit(int(self.columns["places"][case, 0])).layout

    def grid(self, case: int) -> Grid:
        return self._grid(self._json("grids", case))

    def attrs(self, case: int) -> dict[str, Any]:
        return dict(self._json("attrs", case))

    def provenance(self, case: int) -> Provenance:
        data = self._json("provenance", case)
        return Provenance(
            {name: [tuple(pair) for pair in pairs] for name, pairs in data["files"].items()},
            {name: self._grid(grid) for name, grid in data["grids"].items()},
            tuple(data["fingerprints"]),
            data["size"],
            data["regridded"],
        )

    def record(self, case: int) -> CaseRecord:
        unit, slot = self.columns["places"][case].tolist()
        fields = self.schema.fields
        totals = {
            spec.name: self.columns.item(f"{spec.name}/classes", case)
            if spec.is_label
            else self.columns[f"{spec.name}/moments"][case]
            for spec in fields
        }
        bands = {spec.name: self.columns[f"{spec.name}/bands"][case] for spec in fields}
        details = self.grid(case), self.attrs(case), self.provenance(case)
        return CaseRecord(self.names[case], self.unit(unit), slot, *details, bands, totals)

    def array(self, unit: int, number: int) -> Array:
        return next(a for a in unit_arrays(self.schema, self.unit(unit)) if a.number == number)

    def samples(self, case: int) -> Packed:
        """A case's class positions, foreground values and validity map."""
        unit, slot = self.columns["places"][case].tolist()
        return Packed(self._samples(unit).item("cases", slot).tobytes())

    def describe(self, cases: Sequence[int] | np.ndarray) -> str:
        names = [repr(self.names[case]) for case in dict.fromkeys(cases)]
        return f"case{'s' * (len(names) > 1)} {listing(names, 4)}"

    def _plain_parameters(self, field: int) -> np.ndarray:
        return plain_parameters(self.columns[f"{self.schema.fields[field].name}/bands"][..., 0])

    def _read_samples(self, unit: int) -> Packed:
        try:
            return read_samples(self.storage, self.unit(unit))
        except (FileNotFoundError, ValueError) as error:
            what = self.describe(np.flatnonzero(self.columns["places"][:, 0] == unit))
            raise damaged(self.storage, self.unit(unit).samples_key, error, what) from None
        except OSError as error:
            raise unreadable(self.storage, self.unit(unit).samples_key, error) from error

    def _unit(self, number: int) -> Unit:
        row, skip = self.columns["units"][number].tolist(), 3 - self.ndim
        encodings = tuple(
            Encoding(DTYPES[code], (channels, *edges[skip:]), bool(masked))
            for code, masked, channels, *edges in self.columns["encodings"][number].tolist()
        )
        layout = Layout(tuple(row[skip:3]), tuple(row[3 + skip : 6]), encodings, row[7])
        path, token = self._json("unit names", number)
        return Unit(path, token, layout, row[6])

    def _grid(self, data: list[Any]) -> Grid:
        shape, rows, kind, crs, located = data
        affine = np.array([*rows, [0.0] * len(shape) + [1.0]])
        return Grid(tuple(shape), affine, kind, self._systems[crs], located)

    def _json(self, column: str, row: int) -> Any:
        return json.loads(self.columns.item(column, row).tobytes())
