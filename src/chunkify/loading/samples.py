"""What a sample holds: its keys, their types and their fill values."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.augment.pipeline import Augment, as_pipeline
from chunkify.augment.program import Augmentation
from chunkify.errors import UsageError, listing, shown, warn
from chunkify.loading.attrs import batch_attrs, presence
from chunkify.loading.fitting import physical_parameters
from chunkify.loading.label_maps import ClassMap, LabelMap, maps_by_label
from chunkify.loading.mirrors import Mirror
from chunkify.loading.normalize import Normalizing, as_normalize, kernel_parameters
from chunkify.loading.reshaping import Regions, Reshaping
from chunkify.sampling.validity import validity_output
from chunkify.sampling.windows import BoundWindows, WindowBatch
from chunkify.spec.roles import TARGET
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import BFLOAT16, Input, Op, Output
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.statistics import MAXIMUM, MINIMUM
from chunkify.store.splits import View

_BYTE, _LONG, _SINGLE = np.dtype("u1"), np.dtype("i8"), np.dtype("f4")


@dataclass(frozen=True)
class SampleOptions:
    """The arguments that `Loader`, `PatchLoader` and `PatchDataset` share."""

    normalize: Normalizing = None
    fields: str | Sequence[str] | None = None
    dtype: Any = None
    channels_last: bool = False
    image_fill: float = 0
    label_fill: int | None = None
    label_map: LabelMap | None = None
    valid: bool = False
    attrs: bool | str | Sequence[str] = False
    augment: Augment = None
    regions: Regions | None = None
    as_2d: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "SampleOptions":
        return cls(**{own.name: arguments[own.name] for own in dataclasses.fields(cls)})


class SampleSpec:
    """The options, checked against a store and turned into outputs of the read path."""

    def __init__(self, view: View, options: SampleOptions, windows: BoundWindows) -> None:
        index, cases, size, has_target = view.index, view.cases, windows.size, windows.has_target
        pipeline = as_pipeline(options.augment, size)
        self.channels_last = options.channels_last
        self.normalize = as_normalize(options.normalize, index)
        names = [options.fields] if isinstance(options.fields, str) else options.fields
        self._keypoints = index.keypoints if index.schema.keypoints else None
        always = () if self._keypoints is None else ("keypoints",)
        fields = [index.field_number(name) for name in names or () if name not in always]
        fields = fields or list(range(len(index.schema.fields)))
        loaded = [index.schema.fields[field] for field in fields]
        images = [spec for spec in loaded if spec.role.normalised]
        try:
            self.dtype = np.dtype(options.dtype or _SINGLE)
        except TypeError:
            raise UsageError(
                f"dtype cannot be {options.dtype!r}. Give one such as 'float16'."
            ) from None
        self.images = [spec.name for spec in images]
        self.outputs: dict[str, Output] = {}
        self.padding_warnings: list[str] = []
        """What to say if a window turns out to reach past its case."""
        mapped = {windows.target_label, *(spec.name for spec in loaded)}
        labels = [spec for spec in index.schema.labels if spec.name in mapped]
        maps = maps_by_label(options.label_map, index, labels)
        self._target_map = maps.get(windows.target_label, {})
        for field, spec in zip(fields, loaded, strict=True):
            fill: Any = options.label_fill if spec.role.holds_classes else options.image_fill
            if spec.role == TARGET:
                self.outputs[spec.name] = _target_output(index, cases, field)
            elif spec.role.holds_classes:
                own_map = maps.get(spec.name)
                output = _label_output(index, field, own_map, fill)
                self.outputs[spec.name] = output
                if fill is None and len(spec.channels) == 1:
                    self._check_fill(index, cases, field, own_map or {}, int(output.fill))
            else:
                parameters = kernel_parameters(self.normalize, index, field, images)
                if fill and _keeps_zero(index, field, parameters):
                    raise UsageError("With keep_zero, padding is 0 too. Drop image_fill=.")
                source = Input(field, parameters, range(len(spec.channels)))
                self.outputs[spec.name] = self._image_output(index, source, fill)
                if self.outputs[spec.name].op is Op.SCALE:
                    # bfloat16 has the range of float32.
                    like = _SINGLE if self.dtype == BFLOAT16 else self.dtype
                    _check_range(index, cases, source, like, fill)
                    _check_class_layers(index, cases, spec, self.dtype)
        if options.valid:
            self.outputs["valid"] = validity_output(index, fields)
        if has_target and "target" in self.outputs:
            raise UsageError(
                "The windows and a field both give 'target'. Leave the field out with fields=, or "
                "convert it as --target NAME=PATTERN."
            )
        taken = {*self.outputs, "case", "start", "center", *always} | (
            {"target"} if has_target else set()
        )
        if pipeline is not None:
            if "matrix" in taken:
                raise UsageError(
                    "The field 'matrix' has the name of a key that augment= adds. Leave it out "
                    "with fields=, or convert it under another name."
                )
            taken.add("matrix")
        has_optional = any(rules.optional for rules in index.history.spec.fields.values())
        taken |= {"present"} if has_optional else set()
        attrs = batch_attrs(index, cases, options.attrs, taken)
        self.attrs = {name: own.values for name, own in attrs.items()}
        self.vocabulary = {name: own.vocabulary for name, own in attrs.items() if own.vocabulary}
        if has_optional:
            self.vocabulary["present"], self.attrs["present"] = presence(index)
        self.augmentation = None
        if pipeline is not None:
            self._mirror = Mirror(pipeline, index, self.outputs, windows, self.vocabulary)
            self.augmentation = Augmentation(
                pipeline, index, size, self.outputs, self.channels_last, self._mirror.swaps
            )
            self.augmentation.try_out(cases)
        self.reshaping = Reshaping(
            index,
            self.outputs,
            size,
            options.regions,
            options.as_2d,
            self.channels_last,
            has_fill=options.label_fill is not None,
        )
        if self.reshaping.regions:
            self.vocabulary[self.reshaping.label] = list(self.reshaping.regions)

    def columns(self, windows: WindowBatch) -> dict[str, np.ndarray]:
        """A batch's small keys, as new arrays: where its windows are, and what is known of them."""
        given = {"start": windows.starts, "center": windows.center, "target": windows.target}
        found = {key: values.copy() for key, values in given.items() if values is not None}
        points = None if self._keypoints is None else self._keypoints[windows.cases]
        if self.augmentation and windows.augmented is not None:
            placer, samples = self.augmentation.placer, windows.augmented
            found["matrix"] = placer.matrices(samples)
            if windows.center is not None:
                voxels = windows.starts + windows.center
                found["center"] = placer.nearest_in_windows(samples, voxels)
            if points is not None:
                found["keypoints"] = placer.in_windows(samples, points).astype(_SINGLE)
        elif points is not None:
            found["keypoints"] = (points - windows.starts[:, None]).astype(_SINGLE)
        found |= {key: values[windows.cases] for key, values in self.attrs.items()}
        if windows.augmented is not None:
            self._mirror.apply(found, windows.augmented["mirrored"] != 0)
        if self._target_map:
            found["target"][:] = [self._target_map.get(n, n) for n in found["target"].tolist()]
        return found

    def _image_output(self, index: Index, source: Input, fill: float) -> Output:
        dtype = self.dtype
        if dtype == BFLOAT16 or (dtype.kind == "f" and dtype.itemsize <= 8):
            return Output(Op.SCALE, (source,), dtype, fill)
        stored = index.dtypes(source.field)
        exact = dtype.kind in "iu" and all(np.can_cast(own, dtype) for own in stored)
        if self.normalize or not exact or not _fits([fill], dtype):
            raise UsageError(
                f"dtype={dtype} cannot hold "
                f"{'normalised values' if self.normalize else listing(stored)} and "
                f"image_fill={fill}. Use a float type, or a wider one without normalize=."
            )
        return Output(Op.CAST, (source,), dtype, fill)

    def _check_fill(
        self, index: Index, cases: np.ndarray, field: int, own_map: ClassMap, fill: int
    ) -> None:
        """Warn where voxels without a label would pass for a class."""
        spec = index.schema.fields[field]
        nodata = index.bands(spec)["nodata"]
        if np.isin(nodata, list(own_map)).any():  # The map says what becomes of nodata.
            return
        merged = [n for n in index.classes(spec) if own_map.get(n, n) == fill]
        if not merged:
            return
        advice = (
            f"becomes {fill}, as class {listing(merged)} does. Give it a number of its own, such "
            f"as label_fill=255, for the loss to ignore; or pass label_fill={fill} if that is "
            "meant."
        )
        counts = index.class_counts(spec)
        labelled = counts["voxels"][np.isin(counts["case"], cases)].sum()
        if labelled < index.shapes[cases].prod(axis=1).sum():
            warn(f"Where {spec.name} is nodata, it {advice}")
        elif 0 not in merged and (
            merged != [fill] or fill
        ):  # Padding may well count as background.
            self.padding_warnings.append(f"The padding of {spec.name} {advice}")


def _keeps_zero(index: Index, field: int, parameters: np.ndarray) -> bool:
    stored = index.plain_parameters(field)["nodata"]
    return not np.array_equal(parameters["nodata"], stored, equal_nan=True)


def _check_range(
    index: Index, cases: np.ndarray, source: Input, dtype: np.dtype, fill: float
) -> None:
    """Refuse a float type in which a value would become infinite."""
    spec, limit = index.schema.fields[source.field], float(np.finfo(dtype).max)
    if limit < abs(fill) < np.inf:
        raise UsageError(f"{dtype} cannot hold image_fill={shown(fill)}. Give one up to {limit:g}.")
    ends = index.moments(spec)[cases][..., [MINIMUM, MAXIMUM]]
    own = source.parameters[cases, :, None]
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (np.clip(ends, own["low"], own["high"]) - own["centre"]) * own["gain"]
        values = np.where(np.isfinite(ends), scaled, 0)  # A channel without data has no ends.
        overflows = np.isinf(values.astype(dtype))
    if overflows.any():
        place = tuple(np.argwhere(overflows)[0])
        raise UsageError(
            f"{spec.name} of {index.describe([cases[place[0]]])} reaches {values[place]:g}, and "
            f"{dtype} holds only up to {limit:g}. Scale it with normalize=, or use a wider dtype=."
        )


def _check_class_layers(index: Index, cases: np.ndarray, spec: FieldSpec, dtype: np.dtype) -> None:
    ends = index.moments(spec)[cases][:, list(spec.class_layers)][..., [MINIMUM, MAXIMUM]]
    highest = np.abs(ends[np.isfinite(ends)]).max(initial=0)
    exact = 2 ** (8 if dtype == BFLOAT16 else np.finfo(dtype).nmant + 1)
    if highest > exact:
        raise UsageError(
            f"A class layer of {spec.name} reaches {highest:g}, and this dtype= tells classes "
            f"apart only up to {exact:,}. Use a wider one."
        )


def _target_output(index: Index, cases: np.ndarray, field: int) -> Output:
    channels = range(len(index.schema.fields[field].channels))
    source = Input(field, physical_parameters(index, field), channels)
    _check_range(index, cases, source, _SINGLE, 0)
    return Output(Op.SCALE, (source,), _SINGLE, np.nan)


def _label_output(
    index: Index, field: int, own_map: ClassMap | None, label_fill: int | None
) -> Output:
    spec = index.schema.fields[field]
    parameters = index.plain_parameters(field)
    fill = label_fill
    if fill is None:
        nodata = (
            np.unique(parameters["nodata"][~np.isnan(parameters["nodata"])]).astype(int).tolist()
        )
        if len(nodata) > 1:
            raise UsageError(
                f"The cases' {spec.name} has several nodata values ({listing(nodata)}). Choose one "
                "with label_fill=."
            )
        fill = nodata[0] if nodata else 0
    classes = [0, 1] if len(spec.channels) > 1 else list(index.classes(spec))
    table = None
    if own_map is not None:
        table = np.array([(n, own_map.get(n, n)) for n in classes], np.int64).reshape(-1, 2)
        classes = [own_map.get(n, n) for n in classes]
        if label_fill is None and nodata:
            fill = own_map.get(fill, fill)
    if not _fits([fill], _LONG):
        raise UsageError(f"label_fill cannot be {shown(fill)}. Give a whole number.")
    dtype = _BYTE if _fits([*classes, fill], _BYTE) else _LONG
    source = Input(field, parameters, range(len(spec.channels)))
    return Output(
        Op.CAST, (source,), dtype, fill, table if table is not None and len(table) else None
    )


def _fits(values: Sequence[float], dtype: np.dtype) -> bool:
    limits = np.iinfo(dtype)
    return all(limits.min <= value <= limits.max and value == int(value) for value in values)
