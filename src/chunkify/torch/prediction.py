"""Run a model over a store, and write what it says as a store on the same grid."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from chunkify.errors import UsageError, check_choice, warn
from chunkify.geometry import Patch, Shape, format_shape, parse_extent
from chunkify.loading.label_maps import LabelMap
from chunkify.loading.normalize import Normalizing
from chunkify.prediction.heads import class_head, score_head
from chunkify.prediction.stitching import Queue, blend, spread
from chunkify.prediction.tasks import Bands, write_prediction
from chunkify.sampling.lattice import CenteredWindows, GridWindows, grid_steps
from chunkify.sampling.windows import Size, Windows, window_size
from chunkify.store.store import Store, as_store, as_view
from chunkify.torch.loader import PatchLoader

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
    normalize: Normalizing = None,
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
    """Write a model's output for every voxel as the field `prediction` of a new store.

    Args:
        model: Takes `(batch, channels, *size)`. If it returns that size, overlapping windows are
            blended. If it returns one answer a window, each voxel takes the nearest answer.
        store: A store, a view of its cases, or a path.
        output: Where the new store goes.
        normalize: The `Normalize` that the model was trained with, or `"case"`.
        overlap: The share of a window that it has in common with the next, or one for each axis.
        size: The window. By default, the store's patch.
        step: For one answer a window: a window is centred on every so many voxels.
        batch_size: By default 4, or 1,024 for one answer a window.
        activation: `"softmax"`, `"sigmoid"` or a function, applied after blending.
        classes: Store the likeliest class, and not the scores.
        threshold: Store 1 where the only channel is above this, and else 0.
        label_map: The map that the training used, which is undone.
        fields: The model's inputs, joined as channels. By default, all images.
        image_fill: What padding and nodata become, as in training.
        channels_last: The model takes and returns its channels last, as in Keras.
        device: By default, that of the model's parameters.
        overwrite: Replace a store that is at `output`.
        quiet: Show no progress.

    Returns:
        The new store.

    Example:
        >>> from chunkify.torch import predict
        >>> found = predict(lambda x: x, "ct.zarr", "bright.zarr", threshold=70)
        >>> found["ct_0"]["prediction"].shape
        (1, 24, 32, 32)
    """
    methods = normalize.values() if isinstance(normalize, Mapping) else [normalize]
    if any(method in ("zscore", "ct", "percentile") for method in methods):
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
    view = as_view(store)
    if view.blocks is not None:
        raise UsageError("predict covers whole cases. Give it the store, not a view of blocks.")
    names = [fields] if isinstance(fields, str) else list(fields or ())
    names = names or [spec.name for spec in view.index.schema.images]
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

    def outputs(cases: Store, windows: Windows, count: int) -> Generator[np.ndarray, None, None]:
        for batch in PatchLoader(cases, windows, count, rank=0, world_size=1, **options):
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
        with contextlib.closing(outputs(store, GridWindows(size=size), 1)) as trial:
            probe = next(trial)
        edges = window_size(view, size)
        dense = _is_dense(probe.shape, edges)
        channels = probe.shape[1] if dense else probe[0].size
        head = score_head(
            view.index, channels, functools.partial(_activate, activation) if activation else None
        )
        if classes or threshold is not None:
            head = class_head(view.index, head, threshold, label_map)
            if head.width > 1 and _ends_in_sigmoid(model, activation, channels, len(edges)):
                warn(
                    f"classes=True takes the likeliest of the {head.width} channels, however "
                    "unlikely all are after a sigmoid. Unless channel 0 is the background, leave "
                    "classes=True out and threshold each stored channel."
                )
        elif label_map:
            raise UsageError("label_map applies to classes. Add classes=True.")
        steps = () if dense else _steps(step, edges, view.shapes, probe.shape[1:])
        windows = GridWindows(overlap, edges) if dense else CenteredWindows(steps, size=edges)

        def predict_cases(order: Sequence[str]) -> Iterator[Bands]:
            cases = store.select(order)
            stream = outputs(cases, windows, batch_size or (4 if dense else 1024))
            take = Queue(stack.enter_context(contextlib.closing(stream)), axis=0).take
            for case in cases.values():
                if dense:
                    yield blend(take, case.shape, edges, grid_steps(edges, overlap), channels)
                else:
                    yield spread(take, case.shape, steps)

        return write_prediction(output, view, names[0], head, predict_cases, overwrite, quiet)


def _activate(activation: _Function, band: np.ndarray) -> np.ndarray:
    batch = torch.from_numpy(np.ascontiguousarray(band))[None]
    return activation(batch)[0].float().numpy()


def _ends_in_sigmoid(model: Any, activation: _Function | None, channels: int, ndim: int) -> bool:
    if activation is None:
        modules = list(model.modules()) if isinstance(model, torch.nn.Module) else [None]
        return isinstance(modules[-1], torch.nn.Sigmoid)
    trial = torch.linspace(-1, 2, channels, device="cpu").reshape(1, channels, *[1] * ndim)
    found = activation(trial.clone()).float()
    return found.shape == trial.shape and torch.allclose(found, trial.sigmoid(), atol=1e-3)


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
