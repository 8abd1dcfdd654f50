"""`predict`, for an ensemble of any library: check the call, plan the store and write it."""

import os
from typing import Any

from chunkify.conversion.options.parsers import parse_part
from chunkify.errors import UsageError, check_choice, shown
from chunkify.geometry.grids import placement
from chunkify.prediction.models import Ensemble
from chunkify.prediction.options import Options
from chunkify.prediction.plan import Plan
from chunkify.prediction.predictor import Predictor
from chunkify.prediction.run import Run, write_prediction
from chunkify.store.store import Store
from chunkify.store.view import View

Part = str | tuple[int, int] | None
_FILE_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".tif", ".tiff", ".npy")


def predict_into_store(
    ensemble: Ensemble,
    view: View,
    options: Options,
    output: str | os.PathLike[str],
    overwrite: bool,
    quiet: bool,
    grid: str | None,
    resume: bool | str,
    part: Part,
) -> Store | None:
    if os.fspath(output).lower().endswith(_FILE_SUFFIXES):
        raise UsageError(f"predict writes a store. Name it *.zarr, and export that to {output}.")
    check_choice("grid", grid or "store", ("source", "store"))
    numbered_part = _parsed_part(part, ensemble.ranks)
    with ensemble.evaluating():
        predictor = Predictor(ensemble, view, options, as_learnt=False)
        first_input = predictor.inputs[0]
        head = predictor.head
        inference = predictor.inference
        if grid is None and head.spec.role.holds_classes and any(inference.footprint.steps):
            grid = "source" if _was_resampled(view, first_input) else "store"
        plan = Plan(view.index, first_input, grid == "source", head, predictor.coverage)
        identity = predictor.identity(resume if isinstance(resume, str) else None, plan.on_source)
        if identity is None and (resume or numbered_part):
            raise UsageError(
                "A plain function has no weights that tell it from another. Name its version, as "
                "in resume='unet-v3', in every call."
            )
        has_peers = ensemble.ranks is not None
        run = Run(output, identity, bool(resume), numbered_part, overwrite, quiet, has_peers)
        return write_prediction(run, plan, inference)


def _parsed_part(part: Any, ranks: tuple[int, int] | None) -> tuple[int, int] | None:
    try:
        return None if part is None else parse_part(part, ranks)
    except (TypeError, ValueError, UsageError) as error:
        if isinstance(error, UsageError) and str(part).startswith("auto"):
            raise
        advice = "Give (i, n), with i from 1 to n, or 'auto'."
        raise UsageError(f"part cannot be {shown(part)}. {advice}") from None


def _was_resampled(view: View, first_input: str) -> bool:
    index, cases = view.index, view.cases.tolist()
    grids = ((index.grid(n), index.provenance(n).grids.get(first_input)) for n in cases)
    return any(source and placement(stored, source) is None for stored, source in grids)
