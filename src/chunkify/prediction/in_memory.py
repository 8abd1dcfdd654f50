"""Whole cases with their predictions and labels, for validation. Nothing is stored."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.geometry.boxes import whole
from chunkify.loading.batcher import Arrays
from chunkify.loading.epochs import check_rank
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.samples import SampleOptions
from chunkify.prediction.batches import batch_of
from chunkify.prediction.heads import FIELD
from chunkify.prediction.models import Ensemble
from chunkify.prediction.options import Options
from chunkify.prediction.predictor import Predictor
from chunkify.prediction.spool import spool
from chunkify.prediction.stitching import stitcher_for
from chunkify.sampling.lattice import GridWindows
from chunkify.sampling.windows import size_range
from chunkify.spec.roles import IMAGE
from chunkify.store.store import Store
from chunkify.store.view import View


def predicted_cases(
    ensemble: Ensemble, view: View, options: Options, rank: int | None, world_size: int | None
) -> Iterator[dict[str, Any]]:
    """Check the call now, and return an iterator over this rank's cases."""
    found_rank, found_size = ensemble.ranks or (0, 1)
    rank = found_rank if rank is None else rank
    world_size = world_size or found_size
    check_rank(rank, world_size)
    least, most = size_range(view, options.size)
    has_one_size = least == most  # Otherwise each case needs a predictor of its own.

    def predictor_for(cases: np.ndarray) -> Predictor:
        with ensemble.evaluating():
            return Predictor(ensemble, view.with_cases(cases), options, as_learnt=True)

    first = predictor_for(view.cases if has_one_size else view.cases[:1])
    answers = _Answers(view, options, first)
    cases = first.coverage.cases if has_one_size else view.cases

    def results() -> Iterator[dict[str, Any]]:
        for case in cases[rank::world_size].tolist():
            predictor = first if has_one_size else predictor_for(np.array([case]))
            with ensemble.evaluating():  # The caller's own modes hold between two cases.
                arrays = {FIELD: _predicted(predictor, view, case)} | answers.of(case, predictor)
            if options.channels_last:
                arrays = {key: np.moveaxis(array, 0, -1) for key, array in arrays.items()}
            wrapped = {key: ensemble.arrays.wrap(array) for key, array in arrays.items()}
            yield {"case": view.index.names[case], **wrapped}

    return results()


def _predicted(predictor: Predictor, view: View, case: int) -> np.ndarray:
    inference, head, coverage = predictor.inference, predictor.head, predictor.coverage
    shape = tuple(view.index.shapes[case].tolist())
    size = inference.batch_size
    numbers = range(inference.footprint.count(shape))
    parts = [numbers[at : at + size] for at in numbers[::size]]
    batches = (
        batch_of([(case, part)], view.index, inference.footprint, coverage) for part in parts
    )
    to_stitch, to_load = itertools.tee(batches)
    wanted = ((batch.windows, batch.ids) for batch in to_load if len(batch.ids))
    values = np.zeros((head.width, *shape), head.dtype)
    has_data = coverage.has_data(case)
    with (
        spool(inference.device, None) as held,
        contextlib.closing(inference.outputs(wanted)) as outputs,
    ):
        stitcher = stitcher_for(inference.footprint, shape, inference.device, held)
        for part, batch in zip(parts, to_stitch, strict=True):
            scores = next(outputs) if len(batch.ids) else None
            for box, block in stitcher.add(slice(0, shape[0]), part, scores, batch.places):
                is_covered = coverage.in_blocks(case, box) & (has_data(box) if has_data else True)
                np.copyto(
                    values[:, *box], inference.device.fetch(head.apply(block)), where=is_covered
                )
    head.check(values, view.index.describe([case]))
    return values


class _Answers:
    """Reads a case's labels and targets, as the training's loader gave them."""

    def __init__(self, view: View, options: Options, predictor: Predictor) -> None:
        answer, fields, setup = predictor.answer, view.index.schema.fields, options.setup
        names = [spec.name for spec in fields if spec.role is not IMAGE]
        names = [name for name in names if name in setup._samples.fields] if setup else names
        names.sort(key=lambda name: name != answer.name)  # The predicted label comes first.
        maps = dict(setup._samples.label_map if setup else {}, **{answer.name: answer.class_map})
        samples = SampleOptions(
            fields=names,
            label_fill=setup._samples.label_fill if setup else None,
            label_map={name: maps[name] for name in names if maps.get(name)} or None,
            times=predictor.times,
            takes_latest=True,
        )
        if answer.regions and answer.name in names and not answer.legend.has_channels:
            samples = replace(samples, regions=answer.regions, regions_label=answer.name)
        cases = Store(View(view.index, view.cases))
        windows = GridWindows(size="all")
        self._pipeline = SamplePipeline(cases, windows, samples, None) if names else None
        self._numbers = {case: number for number, case in enumerate(view.cases.tolist())}

    def of(self, case: int, predictor: Predictor) -> dict[str, np.ndarray]:
        if (pipeline := self._pipeline) is None:
            return {}
        batcher = pipeline.batcher(Arrays())
        with contextlib.closing(batcher.reader):
            job = next(pipeline.jobs(batcher, np.array([self._numbers[case]]), 0, 0, 1))
            batcher.fill(job, slice(0, 1))
        batch = batcher.finish(job)
        arrays = {name: batch[name][0] for name in pipeline.spec.outputs}
        coverage, index = predictor.coverage, pipeline.view.index
        # A volume's gaps count as background. A map's are not predicted, nor are others' blocks.
        has_data = coverage.has_data(case) if index.schema.kind == "raster" else None
        if coverage.is_partial or has_data:
            box = whole(tuple(index.shapes[case].tolist()))
            is_inside = coverage.in_blocks(case, box) & (has_data(box) if has_data else True)
            for name, array in arrays.items():
                fill = pipeline.spec.ignore_index if name in pipeline.spec.labels else np.nan
                wide = np.result_type(array.dtype, np.min_scalar_type(fill))
                arrays[name] = np.where(is_inside, array, np.array(fill, wide))
        return arrays
