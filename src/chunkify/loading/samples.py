"""What a sample holds: the loaders' options, checked against a store, and the keys they give."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.augment.pipeline import Augment, Pipeline, as_pipeline
from chunkify.augment.program import Augmentation
from chunkify.errors import UsageError, listing
from chunkify.geometry.boxes import Shape
from chunkify.loading.attrs import batch_attrs, presence
from chunkify.loading.label_maps import LabelMap, maps_by_label
from chunkify.loading.labels import LabelEncoding, Regions, shared_ignore_index
from chunkify.loading.mirrors import Mirror
from chunkify.loading.normalize import Normalizing, as_normalize
from chunkify.loading.outputs import image_output, target_output
from chunkify.loading.reshaping import LEVELS, Reshaping, Scales
from chunkify.sampling.dates import MISSING
from chunkify.sampling.validity import validity_output
from chunkify.sampling.windows import BoundWindows, WindowBatch
from chunkify.spec.dates import Times
from chunkify.spec.roles import TARGET
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Output
from chunkify.store.format.schema import FieldSpec
from chunkify.store.view import View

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
    regions_label: str = ""
    """The label that `regions` are of, if not the first. Only predicting sets it."""

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "SampleOptions":
        """Pick the options from a function's `locals()`."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in arguments.items() if name in names})


class SampleSpec:
    """The options, checked against a store and turned into outputs of the read path."""

    def __init__(
        self, view: View, options: SampleOptions, windows: BoundWindows, has_transform: bool
    ) -> None:
        index, size = view.index, windows.size
        pipeline = as_pipeline(options.augment, size)
        self.channels_last = options.channels_last
        self.normalize = as_normalize(options.normalize, view, options.times)
        self._keypoints = index.keypoints if index.schema.keypoints else None
        self._times = options.times
        self._seconds = index.times

        fields = _loaded_fields(index, options.fields)
        loaded = [index.schema.fields[field] for field in fields]
        self.dtype = _image_dtype(options.dtype)
        self.images = [spec.name for spec in loaded if spec.role.normalised]
        self.labels = _encodings(index, loaded, options, windows.target_label)
        """The encodings of the loaded labels, and of the label that gives the windows' targets."""
        self.ignore_index = shared_ignore_index(self.labels.values(), options.label_fill)
        for label in self.labels.values():
            label.ignore_index = self.ignore_index
        self._target_label = self.labels.get(windows.target_label)

        self.outputs = self._outputs_for(view, fields, options, size)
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

        has_optional = any(rules.optional for rules in index.history.spec.fields.values())
        taken = self._taken_keys(windows.has_target, pipeline is not None, has_optional)
        attrs = batch_attrs(index, view.cases, options.attrs, taken)
        self.attrs = {name: column.values for name, column in attrs.items()}
        self.vocabulary = {
            name: column.vocabulary for name, column in attrs.items() if column.vocabulary
        }
        if has_optional:
            self.vocabulary["present"], self.attrs["present"] = presence(index)

        self.augmentation: Augmentation | None = None
        self.swaps: dict[str, np.ndarray] = {}
        """For each key, the pairs of stored numbers that a mirror exchanges."""
        if pipeline is not None:
            self._add_augmentation(pipeline, view, windows)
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
            has_date = windows.dates != MISSING
            seconds = np.where(has_date, self._seconds[windows.dates], 0)
            found["time"] = seconds[:, : self._times.count].copy()
            found["time_mask"] = has_date[:, : self._times.count].copy()
            if self._times.lead is not None:
                found["target_time"] = seconds[:, -1].copy()
        found |= {key: values[windows.cases] for key, values in self.attrs.items()}
        if windows.augmented is not None:
            self._mirror.apply(found, windows.augmented["mirrored"] != 0)
        if self._target_label:
            found["target"][:] = [self._target_label.numbers[n] for n in found["target"].tolist()]
        return found

    def _outputs_for(
        self, view: View, fields: list[int], options: SampleOptions, size: Shape
    ) -> dict[str, Output]:
        """Return what the read path is asked for, by its key in a batch."""
        index, times = view.index, options.times
        loaded = [index.schema.fields[field] for field in fields]
        images = [spec for spec in loaded if spec.role.normalised]
        outputs = {}
        for field, spec in zip(fields, loaded, strict=True):
            if spec.role == TARGET:
                outputs[spec.name] = target_output(view, field)
            elif spec.role.holds_classes:
                outputs[spec.name] = self.labels[spec.name].output()
            else:
                outputs[spec.name] = image_output(
                    view, field, images, self.normalize, self.dtype, options.image_fill
                )
        for spec in loaded:
            if spec.has_dates:
                outputs[spec.name] = _with_dates(outputs[spec.name], spec, index, options)
        if options.valid:
            outputs["valid"] = validity_output(index, fields, times.count if times else 0)
        if options.as_2d and self.channels_last and size[0] > 1:
            outputs |= {key: replace(outputs[key], folds_slices=True) for key in self.images}
        return outputs

    def _taken_keys(self, has_target: bool, is_augmented: bool, has_optional: bool) -> set[str]:
        """Return the keys that no attr may have. Refuse a field that has an added key's name."""
        taken = {*self.outputs, "case", "start", "center", LEVELS}
        if self._keypoints is not None:
            taken.add("keypoints")
        if has_target:
            if "target" in taken:
                raise UsageError(
                    "The windows and a field both give 'target'. Leave the field out with fields=, "
                    "or convert it as --target NAME=PATTERN."
                )
            taken.add("target")
        if self._times:
            if not taken.isdisjoint(_TIME_KEYS):
                raise UsageError(
                    f"A field has the name of a key that times= adds: {listing(_TIME_KEYS)}. Leave "
                    "it out with fields=, or convert it under another name."
                )
            taken.update(_TIME_KEYS)
        if is_augmented:
            if "matrix" in taken:
                raise UsageError(
                    "The field 'matrix' has the name of a key that augment= adds. Leave it out "
                    "with fields=, or convert it under another name."
                )
            taken.add("matrix")
        if has_optional:
            taken.add("present")
        return taken

    def _add_augmentation(self, pipeline: Pipeline, view: View, windows: BoundWindows) -> None:
        if windows.whole_axes:
            raise UsageError(
                "augment= needs windows of one size, and these cases differ in shape. Give the "
                "windows a size=."
            )
        self._mirror = Mirror(pipeline, view.index, self.labels, windows, self.vocabulary)
        self.swaps = self._mirror.swaps
        label_swaps = {
            key: self.labels[key].swapped(pairs)
            for key, pairs in self.swaps.items()
            if key in self.labels and key in self.outputs
        }
        self.augmentation = Augmentation(
            pipeline, view.index, windows.size, self.outputs, self.channels_last, label_swaps
        )
        self.augmentation.try_out(view.cases)


def _loaded_fields(index: Index, given: str | Sequence[str] | None) -> list[int]:
    """Return the numbers of the fields in `fields=`, or of all if it names none."""
    names = [given] if isinstance(given, str) else list(given or ())
    if index.schema.keypoints:  # They are no field, and are always loaded.
        names = [name for name in names if name != "keypoints"]
    return list(map(index.field_number, names)) or list(range(len(index.schema.fields)))


def _image_dtype(given: Any) -> np.dtype:
    try:
        return np.dtype(given or _SINGLE)
    except TypeError:
        raise UsageError(f"dtype cannot be {given!r}. Give one such as 'float16'.") from None


def _with_dates(output: Output, spec: FieldSpec, index: Index, options: SampleOptions) -> Output:
    """Give the output of a field with dates its axis of dates, or a forecast's one date."""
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


def _encodings(
    index: Index, loaded: Sequence[FieldSpec], options: SampleOptions, target_label: str
) -> dict[str, LabelEncoding]:
    labels = [spec for spec in index.schema.labels if spec in loaded]
    labels.sort(key=lambda spec: spec.name != options.regions_label)  # The first gets the regions.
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
