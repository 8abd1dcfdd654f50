"""Fit a normaliser's numbers, from the statistics that a store keeps or from a sample.

Each `fit_` function returns four rows (mean, std, low and high), with a column for each channel.
"""

from typing import Any

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import ceil_div
from chunkify.geometry.grids import placement
from chunkify.loading.labels import LabelEncoding
from chunkify.sampling.dates import usable_dates
from chunkify.sampling.lattice import Lattice
from chunkify.sampling.regions import regions_of
from chunkify.spec.dates import Times
from chunkify.store.format.index import Index
from chunkify.store.format.moments import ZEROS, physical, pool
from chunkify.store.format.outputs import Input, Op, Output
from chunkify.store.format.schema import FieldSpec
from chunkify.store.view import View

_CT_PERCENTILES = (0.005, 0.995)
_PERCENTILES = (2, 98)
_TILE_EDGE = {1: 256, 2: 16, 3: 8}
_FEW_ZEROS = 0.01  # Up to this share, zeros are ordinary values and not a background.
_TILES_A_ROUND = 2048
_MOST_ROUNDS = 8


def usable_std(std: np.ndarray) -> np.ndarray:
    """Replace a standard deviation of 0 with 1, so that a constant channel is only centred."""
    return np.where(std > 0, std, 1.0)


def case_moments(
    index: Index, cases: Any, spec: FieldSpec, nonzero: bool
) -> tuple[np.ndarray, ...]:
    """Return each case's count, mean and sum of squared deviations, in physical values."""
    if nonzero and spec.has_dates and index is not index.rows:
        # Zeros can be left out only date by date, so the dates are pooled again here.
        by_row = np.array(case_moments(index.rows, slice(None), spec, nonzero))
        by_case = [pool(*by_row[:, index.dates_of(n)]) for n in np.arange(len(index))[cases]]
        return tuple(np.swapaxes(by_case, 0, 1))
    moments = index.moments(spec)[cases]
    if nonzero:
        moments = np.where(np.arange(moments.shape[-1]) == ZEROS, 0, moments)
    scaled = physical(moments, index.bands(spec)[cases])
    return tuple(np.moveaxis(scaled, -1, 0)[:3])


def fit_zscore(view: View, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    """Pool the statistics of all the cases, with no clipping."""
    if view.blocks:
        channels = _sampled(view, spec, nonzero)
        mean, std = np.transpose([(v.mean(), v.std()) if len(v) else (0, 0) for v in channels])
        count = case_moments(view.index, view.cases, spec, nonzero)[0].sum(axis=0)
    else:
        index, rows = view.index, view.cases
        if view.times and spec.has_dates:
            firsts, counts = (column[rows] for column in usable_dates(index, view.times))
            index, rows = index.rows, np.concatenate(list(map(np.arange, firsts, firsts + counts)))
        count, mean, m2 = pool(*case_moments(index, rows, spec, nonzero))
        std = np.sqrt(m2 / np.maximum(count, 1))
    # A model has seen only zeros in a channel without data, so later data must not reach it.
    limit = np.where(count > 0, np.inf, 0)
    return np.stack([mean, std, -limit, limit])


def fit_ct(view: View, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    """Take the statistics and the clipping limits from a sample of the labelled voxels."""
    index = view.index
    channels = [(np.empty(0), np.empty(0))]
    if index.schema.labels and (view.blocks or spec.has_dates):
        channels = [(v, np.ones(len(v))) for v in _sampled(view, spec, nonzero, is_labelled=True)]
    elif index.schema.labels:
        channels = _stored_foreground(view, spec, nonzero)
    columns = []
    for values, weights in channels:
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        if not len(order):
            raise UsageError(
                f"'ct' needs labelled voxels, and these cases of {index.storage.url} have none. "
                "Fit it on the training store and pass that Normalize, or use 'zscore'."
            )
        values, weights = values[order], weights[order]
        mean = values[0] + np.average(values - values[0], weights=weights)
        std = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        ranks = (np.cumsum(weights) - weights / 2) / weights.sum()
        columns.append([mean, std, *np.interp(_CT_PERCENTILES, ranks, values)])
    return np.transpose(columns)


def _stored_foreground(
    view: View, spec: FieldSpec, nonzero: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each channel's values that conversion sampled, weighted by their case's total."""
    index = view.index

    def sample_of(case: int) -> tuple[np.ndarray, np.ndarray]:
        samples = index.samples(case)
        bands = index.bands(spec)[case]
        raw = samples[f"{spec.name}/foreground"]
        values = np.where((raw == 0) & nonzero, np.nan, raw * bands["scale"] + bands["offset"])
        return values, np.full(len(raw), samples["foreground"][0] / max(len(raw), 1))

    found = index.map_cases(sample_of, view.cases.tolist())
    values, weights = map(np.concatenate, zip(*found, strict=True))
    return [(channel, weights) for channel in values.T]


def physical_parameters(index: Index, field: int) -> np.ndarray:
    """Return the read parameters that apply each case's scale and offset."""
    parameters = index.plain_parameters(field).copy()
    bands = index.bands(index.schema.fields[field])
    parameters["centre"] = -bands["offset"] / bands["scale"]
    parameters["gain"] = bands["scale"]
    return parameters


def fit_percentile(view: View, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    """Map each channel's 2nd percentile to 0, and its 98th to 1."""
    channels = _sampled(view, spec, nonzero)
    low, high = np.transpose(
        [np.percentile(channel if len(channel) else 0, _PERCENTILES) for channel in channels]
    )
    return np.stack([low, high - low, low, high])


def _sampled(
    view: View, spec: FieldSpec, nonzero: bool, is_labelled: bool = False
) -> list[np.ndarray]:
    """Return each channel's physical values in random tiles of a view's cases or blocks."""
    from chunkify.store.read.reader import Reader

    index, edge = view.index, _TILE_EDGE[view.index.ndim]
    field = index.field_number(spec.name)
    regions = regions_of(view, (1,) * index.ndim)
    parameters = physical_parameters(index, field)
    source = Input(field, parameters, range(len(spec.channels)))
    outputs = [Output(Op.SCALE, (source,), np.dtype("f8"), np.nan)]
    if is_labelled:
        outputs.append(LabelEncoding(index, index.schema.labels[0], fill=0).output())
    reader = Reader(index, outputs)
    firsts, date_counts = np.arange(len(index)), np.ones(len(index), np.int64)
    if spec.has_dates:
        firsts, date_counts = usable_dates(index, view.times or Times(1))
    dates = date_counts[regions.cases]
    lattice = Lattice(np.column_stack([dates, ceil_div(regions.high - regions.low, edge)]))
    count = min(lattice.count, _TILES_A_ROUND * _MOST_ROUNDS)
    chosen = np.random.default_rng(0).choice(lattice.count, count, False)
    parts = []
    found = 0
    offsets = np.indices((edge,) * index.ndim).reshape(index.ndim, -1)
    # More rounds are read only while too few usable values have been found.
    while len(chosen) and found < _TILES_A_ROUND * edge**index.ndim / 2:
        rows, places = lattice.locate(chosen[:_TILES_A_ROUND])
        cases = regions.cases[rows]
        starts = regions.low[rows] + places[:, 1:] * edge
        tiles = [np.empty((len(rows), o.channels, *[edge] * index.ndim), o.dtype) for o in outputs]
        index_rows = firsts[cases] + places[:, 0]
        reader.read(cases, starts, tiles, index_rows[:, None])
        values, *labels = (tile.reshape(*tile.shape[:2], -1) for tile in tiles)
        zeros = index.rows.bands(spec)["offset"][index_rows, :, None]
        is_counted = np.asarray((offsets < (regions.high[rows] - starts)[..., None]).all(axis=1))
        for label in labels:
            is_counted &= label.any(axis=1)
        is_ignored_zero = np.isclose(values, zeros, rtol=1e-14, atol=0) & nonzero
        values[~is_counted[:, None] | is_ignored_zero] = np.nan
        parts.append([row[np.isfinite(row)] for row in values.swapaxes(0, 1)])
        chosen = chosen[_TILES_A_ROUND:]
        found += min(map(len, parts[-1]))
    return list(map(np.concatenate, zip(*parts, strict=True)))


def check_zeros_are_unblended(index: Index, cases: np.ndarray, spec: FieldSpec) -> None:
    """Refuse to leave out zeros where resampling has mixed them into the values around them."""
    if index.history.spec.fields[spec.name].interpolation == "nearest":
        return
    zeros = index.moments(spec)[cases][..., ZEROS].max(axis=1)
    for case in cases[zeros > _FEW_ZEROS * index.voxels(spec)[cases]].tolist():
        before = index.provenance(case).grids.get(spec.name)
        if before is not None and placement(before, index.grid(case)) is None:
            raise UsageError(
                f"nonzero=True would count a rim of {spec.name} in {index.describe([case])}, where "
                "resampling blended the zeros with the data. Convert with nodata=0 (in a shell, "
                "`--nodata 0`), which gives them no weight and leaves them uncounted."
            )
