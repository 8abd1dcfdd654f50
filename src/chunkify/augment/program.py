"""A pipeline, checked against a batch's outputs and described to the kernel."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from chunkify.augment.intensity import Blur, IntensityStep, LowResolution
from chunkify.augment.kernel.filters import SPARE_COPIES
from chunkify.augment.kernel.tables import (
    FIELD,
    INTENSITY_STEP,
    INTO_BOX,
    Masking,
    Program,
    Scratch,
)
from chunkify.augment.mask import Mask
from chunkify.augment.pipeline import Pipeline
from chunkify.augment.placement import Placer, Sites
from chunkify.augment.spatial import ResizedCrop, SpatialStep
from chunkify.errors import UsageError, shown, suggestion
from chunkify.geometry.boxes import Shape, format_shape, round_up
from chunkify.native.processor import LINE
from chunkify.numeric.counters import scramble
from chunkify.runtime.sizes import MIB, format_size
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import BFLOAT16, Op, Output, Rows, bits_of, fits
from chunkify.store.format.records import in_3d
from chunkify.store.format.schema import FieldSpec
from chunkify.store.read.steps import Steps

BOX_BYTES, _BOX_WINDOWS = 1024 * MIB, 24
"""A sample's box may take this many bytes, or this many times its window if that is more."""
_MOST_VOXELS = 2**30  # The kernel numbers a box's voxels in int32.
_TRIALS = 512
_FLOAT32 = np.dtype("f4")


class Augmentation:
    """A pipeline prepared for one store, window size and set of outputs.

    `swaps` has each label's pairs of numbers, or of channels, that a mirror exchanges.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        index: Index,
        size: Shape,
        outputs: Mapping[str, Output],
        channels_last: bool,
        swaps: Mapping[str, np.ndarray],
    ) -> None:
        self.index, self.size, self._pipeline = index, size, pipeline
        inputs = (output.inputs[0] for output in outputs.values() if output.op is Op.SCALE)
        zeros_are_gaps = any((source.parameters["nodata"] == 0).any() for source in inputs)
        self.placer = Placer(pipeline, index, size, zeros_are_gaps)
        specs = {spec.name: spec for spec in index.schema.fields if spec.name in outputs}
        self._interpolated = [key for key, spec in specs.items() if spec.role.interpolated]
        labels = {key: spec for key, spec in specs.items() if spec.role.holds_classes}
        self._images = [spec.name for spec in index.schema.images]
        self._swaps = dict(swaps)
        self.fields = np.zeros(len(outputs), FIELD)
        self.into_window: list[Output] = []
        self.into_box: list[Output] = []
        """What the read is asked for, in place of the outputs."""
        self._work_bytes = 0
        for field, (key, output) in zip(self.fields, outputs.items(), strict=True):
            self._describe(field, key, output, labels.get(key), channels_last)
        self.fields["first_channel"] = np.cumsum(self.fields["channels"]) - self.fields["channels"]
        self.class_layers = np.zeros(self.fields["channels"].sum(), bool)
        """Whether each channel holds classes, and so gets no interpolation or intensity step."""
        for field, key in zip(self.fields, outputs, strict=True):
            layers = specs[key].class_layers if key in specs else ()
            _by_band(self.class_layers, field)[list(layers)] = True
        self._masking = Masking(-1, 0, 0)
        self._blanked = np.zeros_like(self.class_layers)
        for step in pipeline:
            if isinstance(step, Mask):
                self._describe_mask(step, outputs, next(iter(labels), None))
        self._voxel_bytes = int(self.fields["channels"] @ self.fields["itemsize"])
        self.intensity_steps, self.step_applies = self._intensity_tables(list(outputs))
        self.scratches: list[Scratch] = []
        """The memory that no thread is using at present."""
        self._has_filters = any(isinstance(step, Blur | LowResolution) for step in pipeline)
        self._programs: dict[bool, tuple[Program, list[Steps]]] = {}

    def program(self, native: bool) -> Program:
        """Return the kernel's tables, which all epochs share."""
        if native not in self._programs:
            self._programs.setdefault(native, self._make_program(native))
        return self._programs[native][0]

    def _make_program(self, native: bool) -> tuple[Program, list[Steps]]:
        """Return the tables, and the steps that hold what they point to."""
        ways = [(self.into_window, rows) for rows in (Rows.PACKED, Rows.REVERSED, Rows.STRIDED)]
        ways.append((self.into_box, Rows.PACKED))
        steps = [
            Steps(self.index, outputs, [rows] * len(outputs), native) for outputs, rows in ways
        ]
        is_copied = self.fields["interpolated"] == 0
        votes = self.fields["votes"] != 0
        has_wide_votes = (is_copied & votes & (self.fields["itemsize"] > 1)).any()
        has_layers = self.class_layers.any()
        program = Program(
            np.stack([way.table for way in steps]),
            self.fields,
            self.intensity_steps,
            self.step_applies,
            self.class_layers,
            self._blanked,
            self._masking,
            bool(self._pipeline.fill_first),
            np.array(in_3d(self.size)),
            self.placer.bend_scale,
            may_separate=not (has_wide_votes or (has_layers and votes.any())),
            takes_nearest=bool(has_wide_votes or has_layers or (is_copied & ~votes).any()),
        )
        return program, steps

    def place(self, sites: Sites, seeds: np.ndarray) -> np.ndarray:
        """A `SAMPLE` for each window."""
        samples = self.placer.place(sites, seeds)
        voxels = samples["size"].prod(axis=1, dtype=float)
        worst = int(voxels.argmax())
        limit = max(BOX_BYTES / self._voxel_bytes, _BOX_WINDOWS * math.prod(self.size))
        if voxels[worst] > min(limit, _MOST_VOXELS):
            is_crop = any(isinstance(step, ResizedCrop) for step in self._pipeline)
            fix = "Convert with --resize max=2048" if is_crop else "Zoom out less"
            raise UsageError(
                f"An augmented window of {format_shape(self.size)} would be made from "
                f"{format_shape(samples['size'][worst, -len(self.size) :].tolist())} voxels of "
                f"{self.index.describe([sites.cases[worst]])}, which take "
                f"{format_size(voxels[worst] * self._voxel_bytes)}. The limit is 1 GiB, or "
                f"{_BOX_WINDOWS} windows. {fix}, or load fewer fields= or a smaller window."
            )
        return samples

    def try_out(self, cases: np.ndarray) -> None:
        """Draw trial samples, so that a wrong step or an oversized box fails before training."""
        largest = np.full(_TRIALS, cases[self.index.shapes[cases].prod(axis=1).argmax()])
        shapes = self.index.shapes[largest]
        sites = Sites(largest, (shapes - self.size) // 2, np.zeros_like(shapes), shapes)
        self.place(sites, scramble(0, np.arange(_TRIALS)))

    def scratch_bytes(self, samples: np.ndarray) -> tuple[int, int, int]:
        """Return the bytes of a `Scratch`'s `boxes`, `work` and `spare` for these samples."""
        boxed = samples[samples["way"] == INTO_BOX]
        channel, plane, pitch = boxed["strides"].max(axis=0, initial=0).tolist()
        smoothed = boxed["strides"][(boxed["smoothing"] > 1).any(axis=1), 0].max(initial=0)
        filtered = max(int(smoothed), math.prod(self.size) if self._has_filters else 0)
        boxes = channel * self._voxel_bytes + 8 * (plane + pitch + LINE)
        cells = channel * int(self.fields["channels"] @ (self.fields["itemsize"] == 1))
        spare = max(cells, SPARE_COPIES * filtered * _FLOAT32.itemsize) + LINE
        return boxes, self._work_bytes, spare

    def _describe(
        self, field: np.void, key: str, output: Output, label: FieldSpec | None, channels_last: bool
    ) -> None:
        """Fill in an output's `FIELD` record, and add what the read must produce for it."""
        into_window = into_box = output
        inexact = [s for s in self._pipeline if not (isinstance(s, SpatialStep) and s._is_exact)]
        if key in self._interpolated and inexact:
            if output.op is not Op.SCALE:
                raise UsageError(
                    f"{inexact[0]!r} gives values that dtype={output.dtype} cannot hold. Use a "
                    "float type, or only Flip, Rot90 and Shift by whole voxels."
                )
            field["interpolated"] = True
            into_window = into_box = replace(output, dtype=_FLOAT32, fill=np.nan)
        field["fill"] = field["gap"] = bits_of(output.fill, output.dtype)
        if field["interpolated"]:
            field["fill"] = bits_of(output.fill, np.dtype("f8"))
            field["gap"] = bits_of(np.nan, _FLOAT32)
            field["votes"] = self._pipeline.labels == "linear"
            field["is_brain_float"] = output.dtype == BFLOAT16
        if label and self._pipeline.labels == "linear":
            gap = self._unused_number(label, output)
            field["votes"] = True
            field["gap"] = -1 if gap is None else gap
            into_box = output if gap is None else replace(output, fill=gap, paddings=None)
        if output.paddings is not None:  # `into_window` keeps it alive.
            field["paddings"] = output.paddings.ctypes.data
        if label:
            counted = self.index.class_counts(label)["voxels"].sum()
            field["may_have_gaps"] = (
                output.channels > 1 or counted < self.index.shapes.prod(1).sum()
            )
        if label and key in self._swaps:
            field["swaps"] = self._swaps[key].ctypes.data
            field["swap_count"] = len(self._swaps[key])
        interleaved = output.channels * (self.size[0] if output.folds_slices else 1)
        field["channels"] = output.layers
        field["dates"] = max(output.dates, 1)
        field["interleaved"] = interleaved if channels_last and interleaved > 1 else 0
        field["itemsize"] = into_box.dtype.itemsize
        field["output_itemsize"] = output.dtype.itemsize
        field["work"] = -1
        if into_box.dtype != output.dtype or field["interleaved"]:
            field["work"] = self._work_bytes
            size = output.layers * math.prod(self.size) * into_box.dtype.itemsize
            self._work_bytes += round_up(size, LINE)
        self.into_window.append(into_window)
        self.into_box.append(into_box)

    def _describe_mask(self, step: Mask, outputs: Mapping[str, Output], label: str | None) -> None:
        if label is None or outputs[label].channels > 1:
            raise UsageError(
                f"{step!r} needs a label of class numbers. Load one, or drop the step."
            )
        numbers = int(step.outside), int(step.outside if step.becomes is None else step.becomes)
        if not fits(numbers, outputs[label].dtype):
            raise UsageError(
                f"{step!r} names a number that {label} cannot have: it is {outputs[label].dtype} "
                "in a batch. Give the numbers that label_map= and label_fill= make."
            )
        self._masking = Masking(list(outputs).index(label), *numbers)
        for field, key in zip(self.fields, outputs, strict=True):
            if key in self._images:
                blanked = _by_band(self._blanked, field)
                blanked[step._blanks(len(blanked))] = True

    def _unused_number(self, label: FieldSpec, output: Output) -> int | None:
        """A number that can stand for a label's gaps, so that they get no weight."""
        if output.dtype.itemsize > 1:
            return int(np.iinfo(output.dtype).min)
        used = (
            self.index.classes(label) if output.classes is None else output.classes[:, 1].tolist()
        )
        return max(set(range(256)) - set([0, 1] if output.channels > 1 else used), default=None)

    def _intensity_tables(self, keys: list[str]) -> tuple[np.ndarray, np.ndarray]:
        steps = [(n, s) for n, s in enumerate(self._pipeline) if isinstance(s, IntensityStep)]
        records = np.zeros(len(steps), INTENSITY_STEP)
        step_applies = np.zeros((len(steps), len(keys)), bool)
        for record, applies, (stream, step) in zip(records, step_applies, steps, strict=True):
            step._describe(record, len(self.size))
            record["stream"] = stream
            names = self._images if step.fields is None else np.ravel(step.fields).tolist()
            for name in names:
                if name not in self._images:
                    hint = suggestion(name, self._images)
                    raise UsageError(f"{step!r} names {shown(name)}, which is no image. {hint}")
            applies[:] = [key in names for key in keys]
        return records, step_applies


def _by_band(flags: np.ndarray, field: np.void) -> np.ndarray:
    """Return a field's part of the flags of all channels, as a view of `(bands, dates)`."""
    first = field["first_channel"]
    return flags[first : first + field["channels"]].reshape(-1, field["dates"])
