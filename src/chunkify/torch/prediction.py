"""Run a model over a store, and write what it says as a store on the same grid."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from chunkify.conversion.plan.assembly import CasePlan
from chunkify.errors import UsageError, check_choice, warn
from chunkify.geometry import Box, Patch, Shape, format_shape, parse_extent
from chunkify.loading.label_maps import LabelMap, predicted_label
from chunkify.loading.normalize import Normalize
from chunkify.prediction.stitching import Queue, blend, spread
from chunkify.prediction.tasks import write_derived
from chunkify.sampling.lattice import CenteredWindows, GridWindows, grid_steps
from chunkify.sampling.windows import Size, Windows, window_size
from chunkify.sources.source import Band, Read, Slab, Source, Workspace
from chunkify.store.format.schema import FieldSpec, Provenance
from chunkify.store.store import Store, as_store, parts_of
from chunkify.torch.loader import PatchLoader

_FIELD = "prediction"
_Function = Callable[[torch.Tensor], torch.Tensor]
_ACTIVATIONS: dict[str, _Function] = {
    "softmax": functools.partial(torch.softmax, dim=1),
    "sigmoid": torch.sigmoid,
}


def predict(
    model: _Function,
    store: Store | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    normalize: Normalize | str | None = None,
    overlap: float | Sequence[float] = 0.5,
    size: Size = None,
    step: int | Sequence[int | None] = 1,
    batch_size: int | None = None,
    activation: str | _Function | None = None,
    classes: bool = False,
    threshold: float | None = None,
    label_map: LabelMap | None = None,
    fields: str | Sequence[str] | None = None,
    image_fill: float = 0,
    channels_last: bool = False,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Store:
    """Write the model's output for every voxel as the field `prediction`, and return that store.

    The model gets `(batch, channels, *size)`, or the channels last. If it returns that size,
    overlapping windows are blended; if it returns one answer a window, it is run on every
    `step`-th voxel. `activation` applies after blending. With `classes` or a `threshold`, class
    numbers are stored, with `label_map` undone. docs/prediction.md has the details.
    """
    if normalize in ("zscore", "ct"):
        raise UsageError(
            f"normalize={normalize!r} would use this store's statistics, which the model never "
            "saw. Pass the training loader's .normalize, or Normalize.load(path)."
        )
    if os.fspath(output).lower().endswith((".nii", ".nii.gz", ".nrrd", ".tif", ".tiff", ".npy")):
        raise UsageError(f"predict writes a store. Name it *.zarr, and export that to {output}.")
    if isinstance(activation, str):
        check_choice("activation", activation, tuple(_ACTIVATIONS))
        activation = _ACTIVATIONS[activation]
    store = as_store(store)
    index, numbers, blocks = parts_of(store)
    if blocks is not None:
        raise UsageError("predict covers whole cases. Give it the store, not a view of blocks.")
    names = (
        [fields]
        if isinstance(fields, str)
        else list(fields or (s.name for s in index.schema.fields if not s.is_label))
    )
    if not names:
        raise UsageError(f"{store!r} has no image to predict from. Name the inputs with fields=.")
    if device is None and isinstance(model, torch.nn.Module):
        device = next((parameter.device for parameter in model.parameters()), None)
    options: dict[str, Any] = {
        "normalize": normalize,
        "fields": names,
        "image_fill": image_fill,
        "device": device,
    }

    def outputs(view: Store, windows: Windows, count: int) -> Iterator[np.ndarray]:
        for batch in PatchLoader(view, windows, count, rank=0, world_size=1, **options):
            parts = [batch[name].float() for name in names]
            inputs = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            result = model(inputs.movedim(1, -1).contiguous() if channels_last else inputs)
            if not isinstance(result, torch.Tensor) or result.shape[:1] != inputs.shape[:1]:
                raise UsageError(
                    "The model must return one tensor, with a row for each window. Wrap it in a "
                    "function that does."
                )
            if channels_last and result.ndim == inputs.ndim:
                result = result.movedim(-1, 1)
            yield result.float().cpu().numpy()

    with _evaluating(model), contextlib.ExitStack() as stack:
        with contextlib.closing(outputs(store, GridWindows(size=size), 1)) as trial:  # type: ignore[type-var]
            probe = next(trial)
        edges = window_size(store, size)
        dense = _is_dense(probe.shape, edges)
        head = _Head.of(
            probe[0].size // (int(np.prod(edges)) if dense else 1),
            activation,
            classes,
            threshold,
            label_map,
            store,
        )
        steps = () if dense else _steps(step, edges, index.shapes[numbers], probe.shape[1:])
        windows = GridWindows(overlap, edges) if dense else CenteredWindows(steps, size=edges)
        streams: list[Queue] = []

        def open_case(shape: Shape, workspace: Workspace) -> Read:
            take = streams[0].take
            bands = (
                blend(take, shape, edges, grid_steps(edges, overlap), head.inputs)
                if dense
                else spread(take, shape, steps)
            )
            return _rows(Queue(map(head, bands), axis=1))

        def begin(order: Sequence[str]) -> None:
            stream = outputs(store.select(order), windows, batch_size or (4 if dense else 1024))
            streams.append(Queue(stack.enter_context(contextlib.closing(stream)), axis=0))  # type: ignore[type-var]

        cases, run = [], (uuid.uuid4().hex,)
        for number in numbers.tolist():
            grid, before = index.grid(number), index.provenance(number)
            opener = functools.partial(open_case, grid.shape)
            source = Source(
                index.names[number],
                grid,
                head.dtype,
                (Band(),) * len(head.spec.channels),
                opener,
                sequential=True,
            )
            grids = {_FIELD: before.grids[names[0]]} if names[0] in before.grids else {}
            provenance = Provenance({}, grids, run, 0, before.regridded)
            cases.append(CasePlan(source.path, grid, (source,), provenance, index.attrs(number)))
        schema = replace(index.schema, fields=(head.spec,))
        return write_derived(output, index, schema, cases, begin, overwrite, quiet)


def _is_sigmoid(activation: _Function | None) -> bool:
    return "sigmoid" in getattr(activation, "__name__", type(activation).__name__).lower()


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = (
        {module: module.training for module in model.modules()}
        if isinstance(model, torch.nn.Module)
        else {}
    )
    try:
        if modes:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _is_dense(shape: Shape, size: Shape) -> bool:
    if shape[2:] != size and np.prod(shape[2:]) != 1:
        raise UsageError(
            f"For a window of {format_shape(size)} the model returns {format_shape(shape[1:])}. It "
            "must return (batch, channels, *size), or (batch, channels) for one answer a window."
        )
    return shape[2:] == size


def _steps(step: object, size: Shape, shapes: np.ndarray, answer: Shape) -> Patch:
    """For one answer a window. A window as long as every case has one place on that axis."""
    given = parse_extent(step, "step", len(size))
    spans = (shapes == size).all(axis=0)
    if spans.any() and not spans.all() and answer == tuple(np.array(size)[spans]):
        raise UsageError(
            f"The model returns a row of {format_shape(answer)} for each window, which makes no "
            "map. Loop over a PatchLoader, and place each row by its start and center."
        )
    return tuple(None if whole else n for n, whole in zip(given, spans, strict=True))


def _rows(bands: Queue) -> Read:
    """Serve slabs, which go down the first axis, from the bands as they are finished."""
    held: dict[tuple[int, int], np.ndarray] = {}

    def read(box: Box) -> Slab:
        rows = box[0].start, box[0].stop
        if rows not in held:
            held.clear()
            held[rows] = bands.take(rows[1] - rows[0])
        return Slab(held[rows][:, :, *box[1:]])

    return read


@dataclass(frozen=True)
class _Head:
    """From blended outputs to stored values."""

    inputs: int
    activation: _Function | None
    threshold: float | None
    numbers: np.ndarray | None
    """The class that each of the model's own numbers stands for."""
    spec: FieldSpec

    @classmethod
    def of(
        cls,
        inputs: int,
        activation: _Function | None,
        classes: bool,
        threshold: float | None,
        label_map: LabelMap | None,
        store: Store,
    ) -> "_Head":
        width = len(
            cls(inputs, activation, None, None, FieldSpec("", "image", ()))(
                np.zeros((inputs,) + (1,) * len(store.patch), np.float32)
            )
        )
        if not classes and threshold is None:
            if label_map:
                raise UsageError("label_map applies to classes. Add classes=True.")
            return cls(
                inputs,
                activation,
                None,
                None,
                FieldSpec(_FIELD, "image", tuple(f"c{n}" for n in range(width))),
            )
        if width == 1 and threshold is None and activation is None:
            raise UsageError(
                "One channel needs a threshold= to become classes: 0 for logits, or "
                "activation='sigmoid'."
            )
        if width > 1 and threshold is not None:
            raise UsageError(
                f"threshold= is for one channel, and the model gives {width}. Use classes=True."
            )
        if width > 1 and _is_sigmoid(activation):
            warn(
                f"classes=True takes the likeliest of the {width} channels, however unlikely all "
                "are after a sigmoid. Unless channel 0 is the background, leave classes=True out "
                "and threshold each stored channel."
            )
        known, own_map = predicted_label(label_map, parts_of(store)[0])
        forward = {number: number for number in known} | dict(own_map)
        # Of merged classes, the lowest comes last and wins.
        back = {new: old for old, new in sorted(forward.items(), reverse=True)}
        numbers = np.array([back.get(number, number) for number in range(max(width, 2))])
        numbers = numbers.astype(
            np.uint8 if 0 <= numbers.min() <= numbers.max() < 256 else np.int32
        )
        names = {n: name for n, name in known.items() if name != str(n)}
        threshold = (0.5 if threshold is None else threshold) if width == 1 else None
        return cls(
            inputs, activation, threshold, numbers, FieldSpec(_FIELD, "label", (_FIELD,), names)
        )

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.numbers is None else self.numbers.dtype

    def __call__(self, band: np.ndarray) -> np.ndarray:
        if self.activation:
            band = (
                self.activation(torch.from_numpy(np.ascontiguousarray(band))[None])[0]
                .float()
                .numpy()
            )
        if self.numbers is None:
            return band
        winners = (
            band.argmax(axis=0)
            if self.threshold is None
            else (band[0] > self.threshold).astype(np.uint8)
        )
        return self.numbers[winners][None]
