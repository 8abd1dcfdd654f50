"""What a sample holds: its keys, their types and their fill values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.errors import UsageError, listing
from chunkify.loading.normalize import Normalize, as_normalize, kernel_parameters
from chunkify.sampling.validity import validity_output
from chunkify.store.index import Index
from chunkify.store.outputs import Input, Op, Output
from chunkify.store.view import Store, attr_values, parts_of
from chunkify.tables import as_targets

_BYTE, _LONG, _SINGLE = np.dtype("u1"), np.dtype("i8"), np.dtype("f4")


@dataclass(frozen=True)
class SampleOptions:
    """The arguments that `Loader`, `PatchLoader` and `PatchDataset` share."""

    normalize: Normalize | str | None = None
    fields: str | Sequence[str] | None = None
    dtype: Any = None
    channels_last: bool = False
    image_fill: float = 0
    label_fill: int | None = None
    label_map: Mapping[int, int] | None = None
    valid: bool = False
    attrs: bool | str | Sequence[str] = False


class SampleSpec:
    """The options, checked against a store and turned into outputs of the read path."""

    def __init__(self, store: Store, options: SampleOptions) -> None:
        index, cases, _ = parts_of(store)
        self.channels_last = options.channels_last
        self.normalize = as_normalize(options.normalize, index)
        names = (
            [options.fields] if isinstance(options.fields, str) else options.fields or store.fields
        )
        fields = [index.field_number(name) for name in names]
        images = [
            spec for spec in (index.schema.fields[field] for field in fields) if not spec.is_label
        ]
        try:
            self.dtype = np.dtype(options.dtype or _SINGLE)
        except TypeError:
            raise UsageError(
                f"dtype cannot be {options.dtype!r}. Give one such as 'float16'."
            ) from None
        self.images = [spec.name for spec in images]
        self.outputs: dict[str, Output] = {}
        for field in fields:
            spec = index.schema.fields[field]
            if spec.is_label:
                self.outputs[spec.name] = _label_output(index, field, options)
            else:
                parameters = kernel_parameters(self.normalize, index, field, images)
                source = Input(field, parameters, range(len(spec.channels)))
                self.outputs[spec.name] = self._image_output(index, source, options.image_fill)
        if options.valid:
            self.outputs["valid"] = validity_output(index, fields)
        self.attrs: dict[str, np.ndarray] = {}
        self._vocabulary: dict[str, list[str]] = {}
        self._add_attrs(index, cases, options.attrs)

    def vocabulary_with(self, windows: object) -> dict[str, list[str]]:
        """For each key that holds numbered text, the text of each number."""
        targets = getattr(windows, "vocabulary", None)
        return self._vocabulary | ({"target": targets} if targets else {})

    def _image_output(self, index: Index, source: Input, fill: float) -> Output:
        dtype = self.dtype
        if dtype.kind == "f":
            return Output(Op.SCALE, (source,), dtype if dtype.itemsize == 8 else _SINGLE, fill)
        stored = index.dtypes(source.field)
        exact = dtype.kind in "iu" and all(np.can_cast(own, dtype) for own in stored)
        if self.normalize or not exact or not _fits([fill], dtype):
            raise UsageError(
                f"dtype={dtype} cannot hold "
                f"{'normalised values' if self.normalize else listing(stored)} and "
                f"image_fill={fill}. Use a float type, or a wider one without normalize=."
            )
        return Output(Op.CAST, (source,), dtype, fill)

    def _add_attrs(
        self, index: Index, cases: np.ndarray, wanted: bool | str | Sequence[str]
    ) -> None:
        """One value for each case of the store, so that text has the same number in every view."""
        if isinstance(wanted, bool):
            own = index.attrs(int(cases[0])) if wanted else {}
            wanted = [name for name, value in own.items() if isinstance(value, int | float)]
        for name in [wanted] if isinstance(wanted, str) else wanted:
            if name in self.outputs or name in ("case", "start", "center"):
                raise UsageError(
                    f"The attr {name!r} has the name of a sample's key. Rename its column."
                )
            self.attrs[name], vocabulary, empty = as_targets(
                attr_values(index, np.arange(len(index)), name)
            )
            if vocabulary:
                self._vocabulary[name] = vocabulary
            if len(lacking := np.intersect1d(empty, cases).astype(int)):
                raise UsageError(
                    f"The attr {name!r} is empty for {index.describe(lacking)}. Fill it in, or "
                    "select other cases."
                )


def _label_output(index: Index, field: int, options: SampleOptions) -> Output:
    spec = index.schema.fields[field]
    parameters = index.plain_parameters(field)
    fill = options.label_fill
    if fill is None:
        nodata = np.unique(parameters[..., 0][~np.isnan(parameters[..., 0])]).astype(int).tolist()
        if len(nodata) > 1:
            raise UsageError(
                f"The cases' {spec.name} has several nodata values ({listing(nodata)}). Choose one "
                "with label_fill=."
            )
        fill = nodata[0] if nodata else 0
    classes = [0, 1] if len(spec.channels) > 1 else list(index.classes(spec))
    table = None
    if options.label_map is not None and len(spec.channels) == 1:
        if not isinstance(options.label_map, Mapping) or not all(
            isinstance(n, int | np.integer) for pair in options.label_map.items() for n in pair
        ):
            raise UsageError("label_map takes class numbers to new numbers, as in {4: 3}.")
        table = np.array([(n, options.label_map.get(n, n)) for n in classes], np.int64).reshape(
            -1, 2
        )
        classes = table[:, 1].tolist()
        if options.label_fill is None and nodata:
            fill = options.label_map.get(fill, fill)
    if not _fits([fill], _LONG):
        raise UsageError(f"label_fill cannot be {fill!r}. Give a whole number.")
    dtype = _BYTE if _fits([*classes, fill], _BYTE) else _LONG
    source = Input(field, parameters, range(len(spec.channels)))
    return Output(
        Op.CAST, (source,), dtype, fill, table if table is not None and len(table) else None
    )


def _fits(values: Sequence[float], dtype: np.dtype) -> bool:
    limits = np.iinfo(dtype)
    return all(limits.min <= value <= limits.max and value == int(value) for value in values)
