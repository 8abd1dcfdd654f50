"""The index: one immutable file for each revision, which lists every case and shard."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from chunkify.errors import NotFoundError, StoreError, advice_for, listing, suggestion
from chunkify.geometry import Grid, Shape
from chunkify.machine import MIB, sized_cache
from chunkify.store.outputs import plain_parameters
from chunkify.store.packing import Packed, pack, ragged
from chunkify.store.schema import (
    DTYPES,
    FORMAT,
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
from chunkify.store.shard import damaged, unreadable
from chunkify.store.storage import Storage, read_optional

SAMPLES_CACHE_BYTES = 256 * MIB
REVISIONS = f"{PRIVATE}/index"
PENDING = f"{PRIVATE}/pending.json"
"""Says which command is writing the store. It is removed when the store is committed."""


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


def read_root(storage: Storage) -> dict[str, Any] | None:
    """chunkify's attributes of the root group, if the store was ever committed."""
    data = read_optional(storage, "zarr.json")
    try:
        root = None if data is None else json.loads(data).get("attributes", {}).get("chunkify")
        newer = root is not None and root["format"] > FORMAT
    except (ValueError, AttributeError, KeyError, TypeError):
        raise damaged(storage, "zarr.json", "it is not the JSON that was written") from None
    if root is not None and newer:
        raise StoreError(
            f"{storage.url} has format {root['format']}, and this chunkify reads up to format "
            f"{FORMAT}. Upgrade chunkify."
        )
    return root


def read_pending(storage: Storage) -> dict[str, Any] | None:
    try:
        return dict(json.loads(read_optional(storage, PENDING) or b""))
    except (ValueError, TypeError):
        return None


def open_index(storage: Storage) -> Index:
    """The store's current revision."""
    try:
        if root := read_root(storage):
            return Index(storage, str(root.get("revision")))
        if pending := read_pending(storage):
            raise StoreError(
                f"{storage.url} is unfinished. Finish it with:\n  {pending.get('command')}"
            )
    except OSError as error:
        advice = advice_for(error, "Check its permissions.")
        raise StoreError(f"Cannot read {storage.url}: {error}. {advice}") from error
    raise StoreError(
        f"There is no chunkify store at {storage.url}. Check the path, or make one with "
        "`chunkify convert`."
    )


def encode_index(
    schema: Schema, history: History, records: Sequence[CaseRecord], sizes: dict[str, int]
) -> tuple[str, bytes]:
    """An index's revision and bytes. `sizes` holds each unit's bytes on disk, by its path."""
    units = list({record.unit.path: record.unit for record in records}.values())
    numbers = {unit.path: number for number, unit in enumerate(units)}
    systems: dict[str | None, int] = {}

    def grid_json(grid: Grid) -> list[Any]:
        crs = systems.setdefault(grid.crs, len(systems))
        return [grid.shape, grid.affine[:-1].tolist(), grid.kind, crs, grid.located]

    def provenance_json(provenance: Provenance) -> dict[str, Any]:
        grids = {name: grid_json(grid) for name, grid in provenance.grids.items()}
        return {**vars(provenance), "grids": grids}

    def texts(name: str, values: Sequence[object]) -> dict[str, np.ndarray]:
        return ragged(name, [json.dumps(value).encode() for value in values])

    columns = {
        "names": np.frombuffer(json.dumps([r.name for r in records]).encode(), np.uint8),
        "places": np.array([(numbers[r.unit.path], r.slot) for r in records], "<i8"),
        **texts("grids", [grid_json(record.grid) for record in records]),
        **texts("attrs", [record.attrs for record in records]),
        **texts("provenance", [provenance_json(record.provenance) for record in records]),
        **texts("unit names", [(unit.path, unit.token) for unit in units]),
        "unit sizes": np.array([sizes[unit.path] for unit in units], "<i8"),
        "units": np.array(
            [
                (*in_3d(u.layout.shape), *in_3d(u.layout.shard), u.count, u.layout.depth)
                for u in units
            ],
            "<i8",
        ),
        "encodings": np.array(
            [[_encoding_row(encoding) for encoding in unit.layout.encodings] for unit in units],
            "<i8",
        ),
    }
    for spec in schema.fields:
        totals = [record.totals[spec.name] for record in records]
        columns[f"{spec.name}/bands"] = np.stack([record.bands[spec.name] for record in records])
        if spec.is_label:
            columns |= ragged(f"{spec.name}/classes", totals)
        else:
            columns[f"{spec.name}/moments"] = np.stack(totals)
    header = {"schema": asdict(schema), "history": asdict(history), "crs": list(systems)}
    data = pack({"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **columns})
    return hashlib.blake2b(data, digest_size=12).hexdigest(), data


def in_3d(shape: Sequence[int]) -> Shape:
    """A spatial shape with leading ones, as the index and the kernel hold it."""
    return (1,) * (3 - len(shape)) + tuple(shape)


def _encoding_row(encoding: Encoding) -> Shape:
    channels, *edges = encoding.chunks
    return (DTYPES.index(encoding.dtype), encoding.masked, channels, *in_3d(edges))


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


def encode_samples(unit: Unit, cases: Sequence[bytes]) -> bytes:
    """A unit's samples file, from the packed statistics of each of its slots."""
    return pack({"token": np.frombuffer(unit.token.encode(), np.uint8), **ragged("cases", cases)})


def read_samples(storage: Storage, unit: Unit) -> Packed:
    """Damage is a ValueError."""
    samples = Packed(storage.read(unit.samples_key))
    if "token" not in samples or samples["token"].tobytes() != unit.token.encode():
        raise ValueError("it belongs to other cases")
    return samples
