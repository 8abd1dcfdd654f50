"""What a sample holds: its keys, their types and their fill values."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.augment.pipeline import Augment, as_pipeline
from chunkify.augment.program import Augmentation
from chunkify.errors import UsageError, listing, shown
from chunkify.geometry.boxes import Shape
from chunkify.loading.attrs import batch_attrs, presence
from chunkify.loading.fitting import physical_parameters
from chunkify.loading.label_maps import LabelMap, maps_by_label
from chunkify.loading.labels import LabelEncoding, Regions, shared_ignore_index
from chunkify.loading.mirrors import Mirror
from chunkify.loading.normalize import Normalizing, as_normalize, kernel_parameters
from chunkify.loading.reshaping import LEVELS, Reshaping, Scales
from chunkify.sampling.dates import MISSING
from chunkify.sampling.validity import validity_output
from chunkify.sampling.windows import BoundWindows, WindowBatch
from chunkify.spec.dates import Times
from chunkify.spec.roles import TARGET
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import BFLOAT16, Input, Op, Output, fits
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.series import dates_share_units
from chunkify.store.format.statistics import MAXIMUM, MINIMUM
from chunkify.store.splits import View

_SINGLE = np.dtype("f4")
_TIME_KEYS = "time", "time_mask", "target_time"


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
    deep_supervision: Scales | None = None
    times: Times | None = None
    takes_latest: bool = False
    """Whether consecutive dates are a case's last ones. Only predicting sets it."""

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "SampleOptions":
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in arguments.items() if name in names})


class SampleSpec:
    """The options, checked against a store and turned into outputs of the read path."""

    def __init__(
        self, view: View, options: SampleOptions, windows: BoundWindows, has_transform: bool
    ) -> None:
        index, cases, size, has_target = view.index, view.cases, windows.size, windows.has_target
        pipeline = as_pipeline(options.augment, size)
        self.channels_last = options.channels_last
        self.normalize = as_normalize(options.normalize, view)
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
        self.labels = _encodings(index, loaded, options, windows.target_label)
        """Those of the loaded labels, and of the one that the windows' targets are from."""
        self.ignore_index = shared_ignore_index(self.labels.values(), options.label_fill)
        for label in self.labels.values():
            label.ignore_index = self.ignore_index
        self._target_label = self.labels.get(windows.target_label)
        for field, spec in zip(fields, loaded, strict=True):
            fill = options.image_fill
            if spec.role == TARGET:
                self.outputs[spec.name] = _target_output(index, cases, field)
            elif spec.role.holds_classes:
                self.outputs[spec.name] = self.labels[spec.name].output()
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
        self._times, self._seconds = options.times, index.times
        for spec in (spec for spec in loaded if spec.has_dates):
            self.outputs[spec.name] = _with_dates(self.outputs[spec.name], spec, index, options)
        if options.valid:
            dates = options.times.count if options.times else 0
            self.outputs["valid"] = validity_output(index, fields, dates)
        if options.as_2d and self.channels_last and size[0] > 1:
            self.outputs |= {
                key: replace(self.outputs[key], folds_slices=True) for key in self.images
            }
        self._reshaping_for = functools.partial(
            Reshaping,
            self.outputs,
            self.images,
            self.labels,
            as_2d=bool(options.as_2d),
            channels_last=self.channels_last,
            scales=options.deep_supervision,
            has_transform=has_transform,
        )
        self.reshaping = self._reshaping_for(size)
        if has_target and "target" in self.outputs:
            raise UsageError(
                "The windows and a field both give 'target'. Leave the field out with fields=, or "
                "convert it as --target NAME=PATTERN."
            )
        taken = {*self.outputs, "case", "start", "center", LEVELS, *always} | (
            {"target"} if has_target else set()
        )
        if options.times and not taken.isdisjoint(_TIME_KEYS):
            raise UsageError(
                f"A field has the name of a key that times= adds: {listing(_TIME_KEYS)}. Leave it "
                "out with fields=, or convert it under another name."
            )
        taken |= set(_TIME_KEYS if options.times else ())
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
        self.attrs = {name: column.values for name, column in attrs.items()}
        self.vocabulary = {
            name: column.vocabulary for name, column in attrs.items() if column.vocabulary
        }
        if has_optional:
            self.vocabulary["present"], self.attrs["present"] = presence(index)
        self.augmentation = None
        self.swaps: dict[str, np.ndarray] = {}
        """For each key, the pairs of stored numbers that a mirror exchanges."""
        if pipeline is not None:
            if windows.whole_axes:
                raise UsageError(
                    "augment= needs windows of one size, and these cases differ in shape. Give the "
                    "windows a size=."
                )
            self._mirror = Mirror(pipeline, index, self.labels, windows, self.vocabulary)
            self.swaps = self._mirror.swaps
            swaps = {
                key: self.labels[key].swapped(pairs)
                for key, pairs in self.swaps.items()
                if key in self.labels and key in self.outputs
            }
            self.augmentation = Augmentation(
                pipeline, index, size, self.outputs, self.channels_last, swaps
            )
            self.augmentation.try_out(cases)
        self.vocabulary |= {
            key: list(label.regions) for key, label in self.labels.items() if label.regions
        }

    def resized(self, size: Shape) -> "SampleSpec":
        """Return a copy for windows of another size, which are not augmented."""
        resized = copy.copy(self)
        resized.reshaping = self._reshaping_for(size)
        return resized

    def columns(self, windows: WindowBatch) -> dict[str, np.ndarray]:
        """Return a batch's small keys as new arrays: the windows' places, attrs and targets."""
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
        if self._times and windows.dates is not None:
            is_there, count = windows.dates != MISSING, self._times.count
            seconds = np.where(is_there, self._seconds[windows.dates], 0)
            found |= {"time": seconds[:, :count].copy(), "time_mask": is_there[:, :count].copy()}
            found |= {} if self._times.lead is None else {"target_time": seconds[:, -1].copy()}
        found |= {key: values[windows.cases] for key, values in self.attrs.items()}
        if windows.augmented is not None:
            self._mirror.apply(found, windows.augmented["mirrored"] != 0)
        if self._target_label:
            found["target"][:] = [self._target_label.numbers[n] for n in found["target"].tolist()]
        return found

    def _image_output(self, index: Index, source: Input, fill: float) -> Output:
        dtype = self.dtype
        if dtype == BFLOAT16 or (dtype.kind == "f" and dtype.itemsize <= 8):
            return Output(Op.SCALE, (source,), dtype, fill)
        numbers = source.parameters
        spec = index.schema.fields[source.field]
        is_scaled = numbers["centre"].any() or (numbers["gain"] != 1).any()
        if not self.normalize and (is_scaled or not dates_share_units(index, spec)):
            raise UsageError(
                f"The {'dates' if spec.has_dates else 'cases'} differ in scale or offset, which "
                f"are applied, so dtype={dtype} cannot hold their values. Use a float type, with "
                "or without normalize=."
            )
        stored = index.dtypes(source.field)
        exact = dtype.kind in "iu" and all(np.can_cast(kind, dtype) for kind in stored)
        if self.normalize or not exact or not fits([fill], dtype):
            raise UsageError(
                f"dtype={dtype} cannot hold "
                f"{'normalised values' if self.normalize else listing(stored)} and "
                f"image_fill={fill}. Use a float type, or a wider one without normalize=."
            )
        return Output(Op.CAST, (source,), dtype, fill)


def _with_dates(output: Output, spec: FieldSpec, index: Index, options: SampleOptions) -> Output:
    times = options.times
    if times is None:
        counts = np.diff(index.first_dates)
        raise UsageError(
            f"{spec.name} of {index.storage.url} has dates, up to {counts.max():,} a case. Say "
            f"which a sample gets, as in times=chunkify.Times({min(counts.min(), 8)})."
        )
    if options.as_2d:
        raise UsageError("as_2d= and times= do not go together. Drop as_2d=.")
    if spec.role is TARGET and times.lead is not None:
        return replace(output, column=times.count)
    return replace(output, dates=times.count)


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
    numbers = source.parameters[cases, :, None]
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (np.clip(ends, numbers["low"], numbers["high"]) - numbers["centre"]) * numbers[
            "gain"
        ]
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


def _encodings(
    index: Index, loaded: Sequence[FieldSpec], options: SampleOptions, target_label: str
) -> dict[str, LabelEncoding]:
    labels = [spec for spec in index.schema.labels if spec in loaded]
    if options.regions is not None and (not labels or len(labels[0].channels) > 1):
        raise UsageError("regions= needs a label of class numbers. Load one, or drop it.")
    labels += [
        spec for spec in index.schema.labels if spec.name == target_label and spec not in labels
    ]
    maps = maps_by_label(options.label_map, index, labels)
    return {
        spec.name: LabelEncoding(
            index, spec, maps.get(spec.name), options.label_fill, None if at else options.regions
        )
        for at, spec in enumerate(labels)
    }
