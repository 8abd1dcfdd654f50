"""Fit a normaliser's numbers, from the statistics that a store keeps or from a sample."""

from typing import Any

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import ceil_div
from chunkify.geometry.grids import placement
from chunkify.sampling.lattice import Lattice
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Input, Op, Output
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.statistics import ZEROS, physical, pool

_CT_PERCENTILES = (0.005, 0.995)
_PERCENTILES = (2, 98)
_TILE_EDGE = {1: 256, 2: 16, 3: 8}
_FEW_ZEROS = 0.01  # Up to this share, they are values and no background.
_TILES, _MOST_ROUNDS = 2048, 8


def usable(std: np.ndarray) -> np.ndarray:
    """Replace a standard deviation of 0 with 1, so that a constant channel is only centred."""
    return np.where(std > 0, std, 1.0)


def case_moments(
    index: Index, cases: Any, spec: FieldSpec, nonzero: bool
) -> tuple[np.ndarray, ...]:
    """Return each case's count, mean and sum of squared deviations, in physical values."""
    moments = index.moments(spec)[cases]
    if nonzero:
        moments = np.where(np.arange(moments.shape[-1]) == ZEROS, 0, moments)
    scaled = physical(moments, index.bands(spec)[cases])
    return tuple(np.moveaxis(scaled, -1, 0)[:3])


def pooled(index: Index, cases: np.ndarray, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    """Fit "zscore": rows of mean, std, low and high over all the cases, with no clipping."""
    count, mean, m2 = pool(*case_moments(index, cases, spec, nonzero))
    return np.stack(np.broadcast_arrays(mean, np.sqrt(m2 / np.maximum(count, 1)), -np.inf, np.inf))


def foreground(index: Index, cases: np.ndarray, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    """Fit "ct" from each case's sample of labelled voxels, weighted by the case's total."""

    def sample_of(case: int) -> tuple[np.ndarray, np.ndarray]:
        samples, bands = index.samples(case), index.bands(spec)[case]
        raw = samples[f"{spec.name}/foreground"]
        values = np.where((raw == 0) & nonzero, np.nan, raw * bands["scale"] + bands["offset"])
        return values, np.full(len(raw), samples["foreground"][0] / max(len(raw), 1))

    found = index.map_cases(sample_of, cases.tolist() if index.schema.labels else [])
    parts, case_weights = [values for values, _ in found], [share for _, share in found]
    columns = []
    for values in np.concatenate(parts).T if parts else [np.empty(0)]:
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        if not len(order):
            raise UsageError(
                f"'ct' needs labelled voxels, and these cases of {index.storage.url} have none. "
                "Fit it on the training store and pass that Normalize, or use 'zscore'."
            )
        values, weights = values[order], np.concatenate(case_weights)[order]
        mean = values[0] + np.average(values - values[0], weights=weights)
        std = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        ranks = (np.cumsum(weights) - weights / 2) / weights.sum()
        columns.append([mean, std, *np.interp(_CT_PERCENTILES, ranks, values)])
    return np.transpose(columns)


def physical_parameters(index: Index, field: int) -> np.ndarray:
    """Return the read parameters that apply each case's scale and offset."""
    parameters, bands = (
        index.plain_parameters(field).copy(),
        index.bands(index.schema.fields[field]),
    )
    parameters["centre"], parameters["gain"] = -bands["offset"] / bands["scale"], bands["scale"]
    return parameters


def percentiles(index: Index, cases: np.ndarray, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    """Fit "percentile": map each channel's 2nd percentile to 0, and its 98th to 1."""
    from chunkify.store.read.reader import Reader

    field, edge = index.field_number(spec.name), _TILE_EDGE[index.ndim]
    parameters = physical_parameters(index, field)
    source = Input(field, parameters, range(len(spec.channels)))
    reader = Reader(index, [Output(Op.SCALE, (source,), np.dtype("f8"), np.nan)])
    lattice = Lattice(ceil_div(index.shapes[cases], edge))
    count = min(lattice.count, _TILES * _MOST_ROUNDS)
    chosen, parts, found = np.random.default_rng(0).choice(lattice.count, count, False), [], 0
    # More rounds are read only while nodata leaves too few values.
    while len(chosen) and found < _TILES * edge**index.ndim / 2:
        rows, places = lattice.locate(chosen[:_TILES])
        tiles = np.empty((len(rows), len(spec.channels), *[edge] * index.ndim))
        reader.read(cases[rows], places * edge, [tiles])
        values = tiles.reshape(*tiles.shape[:2], -1)
        zeros = (-parameters["centre"] * parameters["gain"])[cases[rows], :, None]
        values[np.isclose(values, zeros, rtol=1e-14, atol=0) & nonzero] = np.nan
        parts.append(values.swapaxes(0, 1).reshape(len(spec.channels), -1))
        chosen, found = chosen[_TILES:], found + np.isfinite(parts[-1]).sum(axis=1).min()
    channels = (row[np.isfinite(row)] for row in np.hstack(parts))
    low, high = np.transpose(
        [np.percentile(channel if len(channel) else 0, _PERCENTILES) for channel in channels]
    )
    return np.stack([low, high - low, low, high])


def check_zeros_are_unblended(index: Index, cases: np.ndarray, spec: FieldSpec) -> None:
    """Refuse to leave out zeros where resampling has mixed them into the values around them."""
    if index.history.spec.fields[spec.name].interpolation == "nearest":
        return
    zeros = index.moments(spec)[cases][..., ZEROS].max(axis=1)
    for case in cases[zeros > _FEW_ZEROS * index.shapes[cases].prod(axis=1)].tolist():
        before = index.provenance(case).grids.get(spec.name)
        if before is not None and placement(before, index.grid(case)) is None:
            raise UsageError(
                f"nonzero=True would count a rim of {spec.name} in {index.describe([case])}, where "
                "resampling blended the zeros with the data. Convert with --nodata 0, which gives "
                "them no weight and leaves them uncounted."
            )
