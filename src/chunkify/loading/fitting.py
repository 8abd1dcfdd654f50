"""The numbers of a normaliser, from the statistics that a store keeps."""

from typing import Any

import numpy as np

from chunkify.errors import UsageError
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.statistics import ZEROS, physical, pool

_CT_PERCENTILES = (0.005, 0.995)


def usable(std: np.ndarray) -> np.ndarray:
    """A constant channel is only centred."""
    return np.where(std > 0, std, 1.0)


def case_moments(
    index: Index, cases: Any, spec: FieldSpec, nonzero: bool
) -> tuple[np.ndarray, ...]:
    moments = index.moments(spec)[cases]
    if nonzero:
        moments = np.where(np.arange(moments.shape[-1]) == ZEROS, 0, moments)
    scaled = physical(moments, index.bands(spec)[cases])
    return tuple(np.moveaxis(scaled, -1, 0)[:3])


def pooled(index: Index, cases: np.ndarray, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    count, mean, m2 = pool(*case_moments(index, cases, spec, nonzero))
    return np.stack(np.broadcast_arrays(mean, np.sqrt(m2 / np.maximum(count, 1)), -np.inf, np.inf))


def foreground(index: Index, cases: np.ndarray, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    """From each case's sample of labelled voxels, weighted by how many it stands for."""

    def sample_of(case: int) -> tuple[np.ndarray, np.ndarray]:
        samples, bands = index.samples(case), index.bands(spec)[case]
        raw = samples[f"{spec.name}/foreground"]
        values = np.where((raw == 0) & nonzero, np.nan, raw * bands["scale"] + bands["offset"])
        return values, np.full(len(raw), samples["foreground"][0] / max(len(raw), 1))

    found = index.map_cases(sample_of, cases.tolist() if index.schema.labels else [])
    parts, shares = [values for values, _ in found], [share for _, share in found]
    columns = []
    for values in np.concatenate(parts).T if parts else [np.empty(0)]:
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        if not len(order):
            raise UsageError(
                f"'ct' needs labelled voxels, and these cases of {index.storage.url} have none. "
                "Fit it on the training store and pass that Normalize, or use 'zscore'."
            )
        values, weights = values[order], np.concatenate(shares)[order]
        mean = values[0] + np.average(values - values[0], weights=weights)
        std = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        ranks = (np.cumsum(weights) - weights / 2) / weights.sum()
        columns.append([mean, std, *np.interp(_CT_PERCENTILES, ranks, values)])
    return np.transpose(columns)
