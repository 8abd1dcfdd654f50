"""Run a model over a store, and write its output as a new store."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from chunkify.conversion.options.parsers import parse_part
from chunkify.errors import UsageError, check_choice, shown
from chunkify.geometry.grids import placement
from chunkify.loading.label_maps import LabelMap
from chunkify.loading.labels import Regions
from chunkify.loading.normalize import Normalizing
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.samples import SampleOptions
from chunkify.loading.transforms import Transform
from chunkify.prediction.coverage import Coverage
from chunkify.prediction.heads import Head, class_head, score_head
from chunkify.prediction.plan import Plan
from chunkify.prediction.run import Run, write_prediction
from chunkify.sampling.lattice import GridWindows
from chunkify.sampling.windows import Size
from chunkify.spec.roles import TARGET
from chunkify.store.format.index import Index
from chunkify.store.format.schema import digest
from chunkify.store.splits import View
from chunkify.store.store import Store, as_view
from chunkify.torch.inference import Inference
from chunkify.torch.models import Ensemble, Function, described
from chunkify.torch.tensors import checked_device, distributed_ranks

_ACTIVATIONS: dict[str, Function] = {
    "softmax": functools.partial(torch.softmax, dim=1),
    "sigmoid": torch.sigmoid,
}


def predict(
    model: Function | Sequence[Function],
    store: Store | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    normalize: Normalizing = None,
    overlap: float | Sequence[float] = 0.5,
    size: Size = None,
    step: int | Sequence[int | None] = 1,
    batch_size: int | None = None,
    activation: str | Function | None = None,
    classes: bool = False,
    threshold: float | None = None,
    label_map: LabelMap | None = None,
    fields: str | Sequence[str] | None = None,
    image_fill: float = 0,
    channels_last: bool = False,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    mirror: bool | int | Sequence[int] = False,
    regions: Regions | None = None,
    as_2d: bool = False,
    transform: Transform | None = None,
    grid: str | None = None,
    resume: bool | str = False,
    part: str | tuple[int, int] | None = None,
) -> Any:
    """Write a model's output for every voxel as the field `prediction` of a new store.

    Args:
        model: Takes `(batch, channels, *size)`. If it returns that size or the middle of it,
            overlapping windows are blended. If it returns one answer a window, each voxel takes
            the nearest answer. A list is an ensemble, whose outputs are averaged.
        store: A store, a view of its cases or blocks, or a path.
        output: Where the new store goes.
        normalize: The `Normalize` that the model was trained with, or `"case"`.
        overlap: The share of a window that it has in common with the next, or one for each axis.
        size: The window. By default, the store's patch.
        step: For one answer a window: a window is centred on every so many voxels.
        batch_size: By default 4, or 1,024 for one answer a window; fewer if they are large.
        activation: `"softmax"`, `"sigmoid"` or a function, applied after blending.
        classes: Store the likeliest class, and not the scores.
        threshold: Store 1 where the only channel, or a region's, is above this.
        label_map: The map that the training used, which is undone.
        fields: The model's inputs, joined as channels. By default, all images.
        image_fill: What padding and nodata become, as in training.
        channels_last: The model takes and returns its channels last, as in Keras.
        device: By default, that of the model's parameters.
        overwrite: Replace a store that is at `output`.
        quiet: Show no progress.
        mirror: Average over the mirror images along all axes, or along those given.
        regions: Those that the training used. With `classes`, they become classes again.
        as_2d: As in training: a window's slices are channels, and the middle one is predicted.
        transform: As in training, for each window before the model gets it.
        grid: `"source"` resamples the scores onto the source's grid first; `"store"` does not.
            By default, classes are chosen on the source's grid, and scores stay on the store's.
        resume: Keep what an interrupted call with the same weights and settings finished. For a
            plain function, give a text that stands for its weights.
        part: Do only one share: `(i, n)` from 1, or `"auto"` for this rank or SLURM task. The
            same call without it then finishes the store.

    Returns:
        The new `Store`; or None after a `part`.

    Example:
        >>> from chunkify.torch import predict
        >>> found = predict(lambda x: x, "ct.zarr", "bright.zarr", threshold=70)
        >>> found["ct_0"]["prediction"].shape
        (1, 24, 32, 32)
    """
    _check_arguments(normalize, output, batch_size, grid)
    view, ensemble, ranks = as_view(store), Ensemble(model, channels_last), distributed_ranks()
    index, inputs, share = view.index, _inputs(view.index, fields), _share(part, ranks)
    options = SampleOptions(normalize, inputs, image_fill=image_fill, as_2d=as_2d)
    whole_cases = Store(View(index, view.cases))
    pipeline = SamplePipeline(whole_cases, GridWindows(overlap, size), options, transform)
    place = checked_device(ensemble.device if device is None else device)
    with ensemble.evaluating():
        inference = Inference(ensemble, pipeline, inputs, place, overlap, step, mirror, batch_size)
        head = _head(index, ensemble, inference, activation, classes, threshold, label_map, regions)
        coverage = Coverage(view, inputs, inference.footprint.window)
        if grid is None and head.spec.role.holds_classes and any(inference.footprint.steps):
            grid = "source" if _was_resampled(view, inputs[0]) else "store"
        plan = Plan(index, inputs[0], grid == "source", head, coverage)

        weights = resume if resume and isinstance(resume, str) else ensemble.weights_digest()
        if weights is None and (resume or share):
            raise UsageError(
                "A plain function has no weights that tell it from another. Name its version, as "
                "in resume='unet-v3', in every call."
            )
        fitted = pipeline.spec.normalize
        identity = weights and digest(
            weights,
            (index.revision, view.names, repr(view.blocks), inputs, plan.on_source),
            (fitted and fitted._to_json(), float(image_fill), as_2d, channels_last),
            (repr(inference.footprint), inference.batch_size, inference.axes),
            (repr(head.spec), threshold, repr(label_map), repr(regions)),
            (described(activation), described(transform)),
        )
        run = Run(output, identity, bool(resume), share, overwrite, quiet, ranks is not None)
        return write_prediction(run, plan, inference)


def _check_arguments(
    normalize: Normalizing, output: str | os.PathLike[str], batch_size: Any, grid: str | None
) -> None:
    methods = normalize.values() if isinstance(normalize, Mapping) else [normalize]
    if any(method in ("zscore", "ct", "percentile") for method in methods):
        raise UsageError(
            f"normalize={normalize!r} would use this store's statistics, which the model never "
            "saw. Pass the training loader's .normalize, or Normalize.load(path)."
        )
    if os.fspath(output).lower().endswith((".nii", ".nii.gz", ".nrrd", ".tif", ".tiff", ".npy")):
        raise UsageError(f"predict writes a store. Name it *.zarr, and export that to {output}.")
    if batch_size and not (isinstance(batch_size, int | np.integer) and batch_size > 0):
        raise UsageError(f"batch_size cannot be {shown(batch_size)}. Give a whole number from 1.")
    check_choice("grid", grid or "store", ("source", "store"))


def _inputs(index: Index, fields: str | Sequence[str] | None) -> list[str]:
    names = [fields] if isinstance(fields, str) else list(fields or ())
    names = names or [spec.name for spec in index.schema.images]
    if not names:
        raise UsageError(
            f"{index.storage.url} has no image to predict from. Name the inputs with fields=."
        )
    for name in names:
        if index.schema.fields[index.field_number(name)].role == TARGET:
            raise UsageError(f"{name!r} is a target, and so no input. Leave it out of fields=.")
    return names


def _share(part: Any, ranks: tuple[int, int] | None) -> tuple[int, int] | None:
    try:
        return None if part is None else parse_part(part, ranks)
    except (TypeError, ValueError, UsageError) as error:
        if isinstance(error, UsageError) and str(part).startswith("auto"):
            raise UsageError(str(error).replace("--part auto", "part=auto")) from None
        advice = "Give (i, n), with i from 1 to n, or 'auto'."
        raise UsageError(f"part cannot be {shown(part)}. {advice}") from None


def _head(
    index: Index,
    ensemble: Ensemble,
    inference: Inference,
    activation: str | Function | None,
    classes: bool,
    threshold: float | None,
    label_map: LabelMap | None,
    regions: Regions | None,
) -> Head:
    if isinstance(activation, str):
        check_choice("activation", activation, tuple(_ACTIVATIONS))
    function = _ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def activate(scores: torch.Tensor) -> torch.Tensor:
        return scores if function is None else function(scores[None])[0].float()

    ramp = np.linspace(-1, 2, inference.footprint.channels, dtype=np.float32)
    trial = inference.device.send(ramp.reshape(-1, *[1] * index.ndim))
    activated = activate(trial.clone())
    scores = score_head(activate, len(activated), regions)
    if not classes and threshold is None:
        if label_map:
            raise UsageError("label_map applies to classes. Add classes=True.")
        return scores
    if regions is None and scores.width > 1:
        if threshold is not None:
            raise UsageError(
                f"threshold= is for one channel or for regions=, and the model gives "
                f"{scores.width}. Use classes=True."
            )
        is_sigmoid = activated.shape == trial.shape and activated.allclose(trial.sigmoid(), 0, 1e-3)
        if is_sigmoid if function else ensemble.ends_in_sigmoid:
            raise UsageError(
                f"After a sigmoid, all {scores.width} channels may be unlikely, so the likeliest "
                "is no class. Say what each stands for with regions=. If channel 0 is the "
                "background, give activation='softmax'."
            )
    elif threshold is None and function:
        ends = activate(inference.device.send(np.full(trial.shape, -30, np.float32)))
        is_chance = ends.min() >= 0 and activate(trial * 0 + 30).max() <= 1
        if not is_chance or (ends > 0.5).any() or ensemble.ends_in_sigmoid:
            raise UsageError(
                "This activation does not turn the model's logits into probabilities, so 0.5 is no "
                "threshold for it. Give threshold=, or leave the activation out."
            )
        threshold = 0.5
    elif threshold is None:
        threshold = _plain_threshold(ensemble, inference.probe, regions)
    return class_head(index, inference.device, scores, threshold, label_map, regions)


def _plain_threshold(ensemble: Ensemble, probe: torch.Tensor, regions: Regions | None) -> float:
    """The threshold for outputs without an activation: 0 for logits, or 0.5 for probabilities."""
    if regions is None:
        raise UsageError(
            "One channel needs a threshold= to become classes: 0 for logits, or "
            "activation='sigmoid'."
        )
    if ensemble.ends_in_sigmoid:
        return 0.5
    if probe.min() < 0 or probe.max() > 1:
        return 0.0
    raise UsageError(
        "The model's first outputs lie between 0 and 1, so they may be probabilities or logits. "
        "Give threshold=0.5 for probabilities, or threshold=0 for logits."
    )


def _was_resampled(view: View, first_input: str) -> bool:
    index, cases = view.index, view.cases.tolist()
    grids = ((index.grid(n), index.provenance(n).grids.get(first_input)) for n in cases)
    return any(source and placement(stored, source) is None for stored, source in grids)
