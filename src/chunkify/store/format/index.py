"""The index: one immutable file for each revision, which lists every case and shard."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from chunkify.errors import DamagedStoreError, NotFoundError, listing, suggestion
from chunkify.geometry.boxes import Shape
from chunkify.geometry.grids import Grid
from chunkify.numeric.grouping import rows_by_value
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import cached_property, sized_cache, thread_pool
from chunkify.spec.dates import Date
from chunkify.store.format.cases import CaseRecord, Provenance
from chunkify.store.format.copies import CacheUse, Copies
from chunkify.store.format.history import History
from chunkify.store.format.inputs import Inputs
from chunkify.store.format.moments import has_values
from chunkify.store.format.outputs import plain_parameters
from chunkify.store.format.packing import Packed
from chunkify.store.format.records import BAND, CLASS_COUNT, ENCODING, PLACE, UNIT, as_records
from chunkify.store.format.samples import decode_samples
from chunkify.store.format.schema import DTYPES, JPEG, FieldSpec, Schema
from chunkify.store.format.shard import damaged, unreadable
from chunkify.store.format.units import (
    PRIVATE,
    Array,
    Encoding,
    Layout,
    Unit,
    unit_arrays,
    unit_fields,
)
from chunkify.store.storage.base import Storage

T = TypeVar("T")

_SAMPLES_CACHE_BYTES = 256 * MIB
_SAMPLES_AT_ONCE = 32
REVISIONS = f"{PRIVATE}/index"


def index_key(revision: str) -> str:
    return f"{REVISIONS}/{revision}"


class Index:
    """One revision of a store. Cases, units and fields are given by number.

    Its columns are NumPy arrays, decoded when first used, so that forked workers share them.
    Dates have rows in those columns too, after the cases'. Only `rows` shows them.
    """

    def __init__(self, storage: Storage, revision: str, cache: CacheUse | None = None) -> None:
        self.storage, self.revision = storage, revision
        self.copies = cache and Copies(
            storage, cache, revision, lambda: len(self.units), self._unit_identity
        )
        try:
            self._columns = self._read_file(None, index_key(revision), Packed)
        except (FileNotFoundError, ValueError) as error:
            raise damaged(storage, index_key(revision), error) from None
        header = json.loads(self._columns["header"].tobytes())
        self.schema = Schema.from_json(header["schema"])
        self.history = History.from_json(header["history"], self.schema)
        self.ndim = len(self.schema.patch)
        self._crs_list = header["crs"]
        self._inputs_origin: str | None = header.get("inputs_origin")
        self.readers: dict[Any, Any] = {}  # Kept by `read.boxes`.
        self.splits: dict[Any, Any] = {}  # Kept by `sampling.regions`.
        self.plain_parameters = functools.cache(self._plain_parameters)
        self.unit = functools.lru_cache(maxsize=1024)(self._unit)
        self._samples = sized_cache(_SAMPLES_CACHE_BYTES, Packed.held_bytes)(self._read_samples)
        self._dates = self._columns.get("dates", np.empty((0, 2), np.int64))
        self._length = len(self._columns["places"]) - len(self._dates)
        date_owners = self._dates[:, 0]
        self.first_dates = self._length + np.searchsorted(date_owners, np.arange(len(self) + 1))
        """The row of each case's oldest date, and then the number of rows."""
        self.rows: Index = _Rows(self) if len(self._dates) else self

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.storage, self.revision, self.copies and self.copies.use)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def is_near(self) -> bool:
        """Whether reads wait for no network, at least once the cache is filled."""
        fits = self.copies is not None and self.unit_sizes.sum() <= self.copies.cache.limit
        return bool(self.storage.local or fits)

    @cached_property
    def names(self) -> list[str]:
        return list(json.loads(self._columns["names"].tobytes()))

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def places(self) -> np.ndarray:
        """A `PLACE` for each case."""
        return as_records(self._columns["places"], PLACE)[: len(self)]

    @cached_property
    def owners(self) -> np.ndarray:
        """The case of each row."""
        return np.concatenate([np.arange(self.first_dates[0]), self._dates[:, 0]])

    @cached_property
    def times(self) -> np.ndarray:
        """The time of each row, which is 0 for a case."""
        return np.concatenate([np.zeros(self.first_dates[0], np.int64), self._dates[:, 1]])

    def dates_of(self, case: int) -> range:
        """Return the rows of a case's dates, oldest first."""
        return range(*self.first_dates[case : case + 2])

    def date(self, row: int) -> Date | None:
        """Return the date that a row stands for, or None if the row is a case."""
        case = self.owners[row]
        return None if case == row else Date(self.names[case], int(self.times[row]))

    def rows_with(self, field: FieldSpec) -> np.ndarray:
        """Return the rows whose units hold a field: all the dates, or all the cases."""
        cases, rows = self.first_dates[[0, -1]]
        return np.arange(cases, rows) if field.has_dates else np.arange(cases)

    def units_with(self, field: FieldSpec) -> np.ndarray:
        """Return the numbers of the units that hold a field."""
        return np.unique(self.rows.places["unit"][self.rows_with(field)])

    def voxels(self, field: FieldSpec) -> np.ndarray:
        """Count each case's voxels in one channel of a field, over all its dates."""
        return self.shapes.prod(axis=1) * (np.diff(self.first_dates) if field.has_dates else 1)

    @cached_property
    def units(self) -> np.ndarray:
        """A `UNIT` for each unit."""
        return as_records(self._columns["units"], UNIT)

    @cached_property
    def encodings(self) -> np.ndarray:
        """An `ENCODING` for each unit and field."""
        return as_records(self._columns["encodings"], ENCODING)

    @property
    def unit_sizes(self) -> np.ndarray:
        """The bytes of each unit's shards."""
        return self._columns["unit sizes"]

    @cached_property
    def shapes(self) -> np.ndarray:
        """Each case's spatial shape, as `(cases, axes)`."""
        return self.extents[:, -self.ndim :]

    @cached_property
    def extents(self) -> np.ndarray:
        """Each case's shape with three axes, of which the leading ones may be 1."""
        units, slots = self.places["unit"], self.places["slot"]
        extents = self.units["extent"][units]
        if "slot shapes" in self._columns:
            bounds = self._columns["slot shapes/bounds"]
            differ = np.diff(bounds)[units] > 0
            rows = (bounds[units] + slots)[differ]
            extents[differ, -self.ndim :] = self._columns["slot shapes"][rows]
        return extents

    @property
    def jpeg_rows(self) -> np.ndarray:
        """For each unit and field of JPEGs, the bytes in a chunk and in a case's row."""
        return self._columns["jpeg rows"]

    def jpegs(self, field: FieldSpec) -> np.ndarray:
        """Return the length of each case's JPEG, and its EXIF orientation."""
        return self._columns[f"{field.name}/jpeg"]

    @property
    def keypoints(self) -> np.ndarray:
        """`(cases, keypoints, axes)` indexes, with NaN for those that are absent."""
        return self._columns.get("keypoints", np.empty((len(self), 0, self.ndim)))

    @property
    def inputs(self) -> Inputs | None:
        """The files that the store was made from. None if it has only their recorded paths."""
        origin = self._inputs_origin
        return None if origin is None else Inputs(self._columns["inputs"], origin)

    def field_number(self, name: str) -> int:
        names = [spec.name for spec in self.schema.fields]
        if name not in names:
            hint = suggestion(name, names)
            raise NotFoundError(f"{self.storage.url} has no field {name!r}. {hint}")
        return names.index(name)

    def dtypes(self, field: int) -> list[np.dtype]:
        """Return the types that a field has in any case."""
        codes = self.encodings["type_code"][self.units_with(self.schema.fields[field]), field]
        return [DTYPES[code] for code in np.unique(codes)]

    def bands(self, field: FieldSpec) -> np.ndarray:
        """Return a `BAND` for each case and channel. For dates, see `series.pooled_dates`."""
        return as_records(self._columns[f"{field.name}/bands"], BAND)[: len(self)]

    def raw_units(self, field: FieldSpec) -> tuple[tuple[float, float], ...]:
        """Return each channel's scale and offset in a batch that is not normalised.

        They are those of `--like`, or those that all the cases share, or else 1 and 0.
        """
        inherited = self.history.spec.fields[field.name].raw_units
        if len(inherited) == len(field.channels):
            return inherited
        bands = self.bands(field)[["scale", "offset"]]
        if not field.role.holds_classes:  # A case that lacks an optional field has no scale.
            has_data = has_values(self.moments(field)).any(axis=1)
            bands = bands[has_data] if has_data.any() else bands
        if (bands == bands[0]).all():
            return tuple(bands[0].tolist())
        return ((1, 0),) * len(bands[0])

    def moments(self, image: FieldSpec) -> np.ndarray:
        """Return `(cases, channels, moments)`, with the columns that `statistics` names."""
        return self._columns[f"{image.name}/moments"][: len(self)]

    def totals(self, field: FieldSpec, case: int) -> np.ndarray:
        """Return a case's `(class, voxels)` rows if the field has classes, else its moments."""
        if field.role.holds_classes:
            return self._columns.item(f"{field.name}/classes", case)
        return self.moments(field)[case]

    def classes(self, label: FieldSpec) -> dict[int, str]:
        """Return a label's classes in all cases, by number. Unnamed ones take their number."""
        found = np.unique(self.class_counts(label)["number"]).tolist()
        return {n: label.class_names.get(n, str(n)) for n in sorted({*found, *label.class_names})}

    def class_counts(self, label: FieldSpec) -> np.ndarray:
        """Return a `CLASS_COUNT` for each class of each case."""
        lengths = np.diff(self._columns[f"{label.name}/classes/bounds"])[: len(self)]
        cases = np.repeat(np.arange(len(self)), lengths)
        rows = np.column_stack([cases, self._columns[f"{label.name}/classes"]])
        return as_records(rows, CLASS_COUNT)

    def unit_of(self, case: int) -> Unit:
        return self.unit(int(self.rows.places["unit"][case]))

    def units_ever(self) -> set[tuple[str, str]]:
        """Return the path and token of each unit of this revision, and of those before it."""
        current = {(unit.path, unit.token) for unit in map(self.unit, range(len(self.units)))}
        return current | {(path, token) for path, token in self.history.retired}

    def cases_of(self, unit: int) -> np.ndarray:
        """Return the rows that a unit holds, which are cases or dates."""
        return self._cases_by_unit[unit]

    @cached_property
    def _cases_by_unit(self) -> dict[int, np.ndarray]:
        return rows_by_value(self.rows.places["unit"])

    def damaged(self, key: str, cause: object, what: str) -> DamagedStoreError:
        """Return the error for a bad file: damage, unless this whole revision has been removed."""
        try:
            self.storage.size(index_key(self.revision))
        except FileNotFoundError:
            return DamagedStoreError(
                f"{self.storage.url} was pruned, overwritten or removed after it was opened, and "
                f"the old data of {what} is gone. Open it again, and make a new loader."
            )
        return damaged(self.storage, key, cause, what, self.history.is_prediction)

    def grid(self, case: int) -> Grid:
        return self._grid(self._json("grids", case))

    def attrs(self, case: int) -> dict[str, Any]:
        return dict(self._json("attrs", case))

    def attr_values(self, cases: np.ndarray, key: str) -> list[Any]:
        """Return one attr of each case; None where a case lacks it."""
        attrs = [self.attrs(case) for case in cases.tolist()]
        if attrs and not any(key in row for row in attrs):
            hint = suggestion(key, {name for row in attrs for name in row})
            raise NotFoundError(f"The cases of {self.storage.url} have no attr {key!r}. {hint}")
        return [row.get(key) for row in attrs]

    def provenance(self, case: int) -> Provenance:
        data = self._json("provenance", case)
        return Provenance(
            {name: [tuple(pair) for pair in pairs] for name, pairs in data["files"].items()},
            {name: self._grid(grid) for name, grid in data["grids"].items()},
            tuple(data["fingerprints"]),
            data["size"],
            data["regridded"],
            data.get("member", ""),
            data.get("frames", {}),
            data.get("segments", {}),
            data.get("shared_size", 0),
            data.get("predicted_from", []),
            data.get("patient", 0),
            data.get("is_unmatched", False),
            *(self._grid(data[key]) if key in data else None for key in ("crop", "reference")),
        )

    def crop(self, case: int) -> Grid | None:
        """Return what `--crop nonzero` kept of a case. Without a record, that is its own grid."""
        is_cropped = self.history.spec.grid.crop == "nonzero"
        return self.provenance(case).crop or (self.grid(case) if is_cropped else None)

    def record(self, case: int) -> CaseRecord:
        images = self.schema.images if self.schema.codec == JPEG else ()
        jpegs = {f"{spec.name}/jpeg": self.jpegs(spec)[case] for spec in images}
        date = self.date(case)
        fields = unit_fields(self.schema, self.unit_of(case))
        return CaseRecord(
            name=self.names[case],
            grid=self.grid(case),
            attrs=self.attrs(case),
            provenance=self.provenance(case),
            bands={spec.name: self.bands(spec)[case] for spec in fields},
            keypoints=None if date else self.keypoints[case],
            date=date,
            unit=self.unit_of(case),
            slot=int(self.places["slot"][case]),
            totals={spec.name: self.totals(spec, case) for spec in fields} | jpegs,
        )

    def array(self, unit: Unit, field: int, is_mask: bool = False) -> Array:
        arrays = unit_arrays(self.schema, unit)
        return next(a for a in arrays if (a.field_number, a.is_mask) == (field, is_mask))

    def samples(self, case: int) -> Packed:
        """Return a case's class positions, foreground values and validity map."""
        unit, slot = self.rows.places[case].tolist()
        return Packed(self._samples(unit).item("cases", slot).tobytes())

    def map_cases(self, function: Callable[[int], T], cases: Sequence[int]) -> list[T]:
        """Call a function that needs each case's `samples`. Over a network, many wait at once."""
        by_unit: dict[int, list[int]] = {}
        for case, unit in zip(cases, self.places["unit"][list(cases)].tolist(), strict=True):
            by_unit.setdefault(unit, []).append(case)
        if (self.storage.local and not self.copies) or len(by_unit) < 2:
            return list(map(function, cases))
        with thread_pool(_SAMPLES_AT_ONCE, "samples") as pool:
            parts = pool.map(lambda group: {n: function(n) for n in group}, by_unit.values())
            results = {case: result for part in parts for case, result in part.items()}
        return [results[case] for case in cases]

    def describe(self, cases: Sequence[int] | np.ndarray) -> str:
        """Name some cases or dates, for a message."""
        names = [repr(self.rows.names[case]) for case in dict.fromkeys(cases)]
        return f"{'cases' if len(names) > 1 else 'case'} {listing(names, 4)}"

    def _unit_identity(self, unit: int) -> tuple[object, ...]:
        """Identify a unit's data, by more than its token, which knows only file sizes and times."""
        cases = self.cases_of(unit).tolist()
        fields = unit_fields(self.schema, self.unit(unit))
        totals = [self.rows.totals(spec, n).tolist() for spec in fields for n in cases]
        return self.unit(unit).token, int(self.unit_sizes[unit]), totals

    def _plain_parameters(self, field: int) -> np.ndarray:
        return plain_parameters(self.bands(self.schema.fields[field])["nodata"])

    def _read_file(self, unit: int | None, key: str, parse: Callable[[bytes], Packed]) -> Packed:
        if self.copies:
            return self.copies.small_file(unit, key, parse)
        return parse(self.storage.read(key))

    def _read_samples(self, number: int) -> Packed:
        unit = self.unit(number)
        decode = functools.partial(decode_samples, unit)
        try:
            return self._read_file(number, unit.samples_key, decode)
        except (FileNotFoundError, ValueError) as error:
            what = self.describe(self.cases_of(number))
            raise self.damaged(unit.samples_key, error, what) from None
        except OSError as error:
            raise unreadable(self.storage, unit.samples_key, error) from error

    def _unit(self, number: int) -> Unit:
        def spatial(edges: np.ndarray) -> Shape:
            return tuple(edges[-self.ndim :].tolist())

        rows = self.encodings[number]
        jpegs = self.jpeg_rows[number] if self.schema.codec == JPEG else [(0, 0)] * len(rows)
        encodings = tuple(
            Encoding(
                dtype=DTYPES[row["type_code"]],
                chunks=(int(row["chunk"][0]), *spatial(row["chunk"])),
                masked=bool(row["masked"]),
                jpeg=(int(chunk), int(length)) if chunk else None,
            )
            for row, (chunk, length) in zip(rows, jpegs, strict=True)
        )
        row = self.units[number]
        layout = Layout(spatial(row["extent"]), spatial(row["shard"]), encodings, int(row["depth"]))
        path, token = self._json("unit names", number)
        shapes = self._slot_values("slot shapes", number)
        times = self._slot_values("slot times", number)
        return Unit(path, token, layout, int(row["cases"]), shapes, times)

    def _slot_values(self, column: str, unit: int) -> np.ndarray | None:
        values = self._columns.item(column, unit) if column in self._columns else ()
        return np.array(values) if len(values) else None

    def _grid(self, data: list[Any]) -> Grid:
        shape, rows, kind, crs, *flags = data
        affine = np.array([*rows, [0.0] * len(shape) + [1.0]])
        return Grid(tuple(shape), affine, kind, self._crs_list[crs], *flags)

    def _json(self, column: str, row: int) -> Any:
        return json.loads(self._columns.item(column, row).tobytes())


class _Rows(Index):
    """The same revision, in which each date counts as one more case."""

    def __init__(self, cases: Index) -> None:
        vars(self).update(vars(cases))
        self._length = int(cases.first_dates[-1])
        self.rows = self
        self.readers = {}
        self.plain_parameters = functools.cache(self._plain_parameters)
        self._cases = cases

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._cases, "rows")

    @cached_property
    def names(self) -> list[str]:
        cases = json.loads(self._columns["names"].tobytes())
        return [*cases, *(Date(cases[case], time).name for case, time in self._dates.tolist())]
