"""How image values are scaled on their way into a batch."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chunkify.errors import SourceError, UsageError, check_choice, listing
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.statistics import ZEROS, physical, pool
from chunkify.store.splits import View
from chunkify.store.store import Store, as_view
from chunkify.text import read_text

_METHODS = ("zscore", "case", "ct")
_CT_PERCENTILES = (0.005, 0.995)


class Normalize:
    """`(clip(value) - mean) / std` for each channel, of values with scale and offset applied.

    Give the numbers, or get them from `Normalize.fit`.

    Args:
        mean: One number, or one for each channel of the images.
        std: Likewise.
        clip: The lowest and the highest value, each likewise.
        channels: The channels' names. A store whose channels have others is then refused.

    Example:
        >>> chunkify.Normalize(40, 100, clip=(-160, 240))
        Normalize(mean=[40], std=[100], clip=([-160], [240]))
    """

    def __init__(
        self,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        *,
        clip: tuple[ArrayLike, ArrayLike] | None = None,
        channels: Sequence[str] | None = None,
    ) -> None:
        try:
            given = np.broadcast_arrays(
                mean, std, *(clip if clip is not None else (-np.inf, np.inf))
            )
            numbers = np.array(given, float).reshape(4, -1)
            sound = (
                np.isfinite(numbers[:2]).all()
                and (numbers[1] > 0).all()
                and (numbers[2] <= numbers[3]).all()
            )
        except (TypeError, ValueError, OverflowError):
            sound = False
        if not sound:
            raise UsageError(
                "Normalize takes a finite mean, a std above 0 and clip=(low, high), each one "
                "number or one for each channel. For a store's own, use Normalize.fit(store)."
            )
        self._numbers = numbers
        self._channels = None if channels is None else tuple(channels)
        self._fields: tuple[tuple[str, int], ...] = ()  # Those fitted, each with its width.
        self._per_case: dict[str, bool] | None = None

    @classmethod
    def fit(
        cls,
        store: Store | str | os.PathLike[str],
        method: str = "zscore",
        *,
        center: bool = True,
        nonzero: bool = False,
    ) -> Normalize:
        """From the statistics that were gathered while converting. No voxel is read.

        Args:
            store: A store or a path; or a view, such as the training cases.
            method: `"zscore"` pools the cases. `"case"` scales each case, also a later one, by its
                own statistics. `"ct"` clips to the 0.5 and 99.5 percentiles of the labelled voxels,
                and takes their mean and deviation.
            center: False only divides.
            nonzero: Leave zeros uncounted.

        Example:
            >>> chunkify.Normalize.fit("ct.zarr", "ct").mean.shape
            (1,)
        """
        check_choice("normalize", method, _METHODS)
        view = as_view(store)
        index, cases = view.index, view.cases
        images = [spec for spec in index.schema.fields if spec.role.normalised]
        if not images or not len(cases):
            raise UsageError(f"{store!r} has no image to normalise. Leave normalize= out.")
        if method == "case":
            fitted = cls()
            fitted._per_case = {"center": center, "nonzero": nonzero}
        else:
            parts = [
                _foreground(index, cases, spec, nonzero)
                if method == "ct"
                else _pooled(index, cases, spec, nonzero)
                for spec in images
            ]
            mean, std, low, high = np.hstack(parts)
            fitted = cls(mean * center, _usable(std), clip=(low, high))
        fitted._channels = tuple(channel for spec in images for channel in spec.channels)
        fitted._fields = tuple((spec.name, len(spec.channels)) for spec in images)
        return fitted

    @property
    def mean(self) -> np.ndarray | None:
        """One for each channel of the image fields, in order. None if each case has its own."""
        return None if self._per_case else self._numbers[0].copy()

    @property
    def std(self) -> np.ndarray | None:
        """As `mean`."""
        return None if self._per_case else self._numbers[1].copy()

    @property
    def clip(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The lowest and the highest value of each channel, if any is clipped."""
        low, high = self._numbers[2:].copy()
        return (low, high) if np.isfinite([low, high]).any() else None

    @property
    def channels(self) -> tuple[str, ...] | None:
        """The names of the channels that it is for, if it knows them."""
        return self._channels

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the numbers as JSON, to keep beside a model.

        Args:
            path: The file. Its folder is made if need be.

        Example:
            >>> chunkify.Normalize.fit("ct.zarr").save("model/normalize.json")
        """
        numbers = [[n if np.isfinite(n) else None for n in row] for row in self._numbers.tolist()]
        data = {
            **dict(zip(("mean", "std", "low", "high"), numbers, strict=True)),
            **{"channels": self._channels, "fields": self._fields, "per_case": self._per_case},
        }
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(json.dumps(data, indent=1) + "\n")
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}. Check the path.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Normalize:
        """Read what `save` wrote.

        Args:
            path: The file.

        Example:
            >>> chunkify.Normalize(40, 100).save("normalize.json")
            >>> chunkify.Normalize.load("normalize.json")
            Normalize(mean=[40], std=[100])
        """
        try:
            data = json.loads(read_text(path))
            low, high = (
                [limit if n is None else n for n in data[key]]
                for key, limit in (("low", -np.inf), ("high", np.inf))
            )
            loaded = cls(data["mean"], data["std"], clip=(low, high), channels=data["channels"])
            loaded._fields, loaded._per_case = tuple(map(tuple, data["fields"])), data["per_case"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise SourceError(
                f"{path} was not written by Normalize.save. Check the path."
            ) from error
        return loaded

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalize) and self._state() == other._state()

    def __hash__(self) -> int:
        return hash(self._numbers.tobytes())

    def __repr__(self) -> str:
        if self._per_case:
            return f"Normalize(per case, {listing(f'{k}={v}' for k, v in self._per_case.items())})"
        mean, std, low, high = (
            f"[{listing((f'{n:.5g}' for n in row), 4)}]" for row in self._numbers
        )
        return f"Normalize(mean={mean}, std={std}{f', clip=({low}, {high})' if self.clip else ''})"

    def _state(self) -> tuple[Any, ...]:
        return self._numbers.tolist(), self._channels, self._fields, self._per_case

    def _columns(self, index: Index, spec: FieldSpec, loaded: Sequence[FieldSpec]) -> np.ndarray:
        """A field's part of the numbers, once it is clear that they are meant for its channels."""
        widths = dict(self._fields or ((own.name, len(own.channels)) for own in loaded))
        total, names = sum(widths.values()), list(widths)
        at = (
            sum(widths[name] for name in names[: names.index(spec.name)])
            if spec.name in widths
            else total
        )
        part = slice(at, at + widths.get(spec.name, 0))
        fits = part.stop - at == len(spec.channels) and self._numbers.shape[1] in (1, total)
        if not fits or (self._channels is not None and self._channels[part] != spec.channels):
            own = (
                listing(self._channels, 16)
                if self._channels
                else f"{self._numbers.shape[1]} channels"
            )
            raise UsageError(
                f"This Normalize is for {own}{f' of {listing(widths)}' if self._fields else ''}, "
                f"but {spec.name!r} of {index.storage.url} has {listing(spec.channels, 16)}. "
                "Convert with --like the training store, or fit another."
            )
        return np.broadcast_to(self._numbers, (4, total))[:, part]


def as_normalize(normalize: Normalize | str | None, index: Index) -> Normalize | None:
    """A shorthand is fitted to the whole store, so that it is the same in every view."""
    if normalize is None or isinstance(normalize, Normalize):
        return normalize
    if str(normalize).endswith(".json"):
        raise UsageError(f"normalize takes no path. Give Normalize.load({str(normalize)!r}).")
    return Normalize.fit(Store(View(index)), normalize)


def kernel_parameters(
    normalize: Normalize | None, index: Index, field: int, loaded: Sequence[FieldSpec]
) -> np.ndarray:
    """The read path's parameters, with each case's scale and offset folded in."""
    parameters, spec = index.plain_parameters(field), index.schema.fields[field]
    if normalize is None:
        return parameters
    mean, std, low, high = normalize._columns(index, spec, loaded)
    if normalize._per_case:
        count, mean, m2 = _moments(index, slice(None), spec, normalize._per_case["nonzero"])
        mean, std = (
            mean * normalize._per_case["center"],
            _usable(np.sqrt(m2 / np.maximum(count, 1))),
        )
    # The kernel sees stored values, so the numbers are turned back into those.
    bands, scaled = index.bands(spec), parameters.copy()
    scale, offset = bands["scale"], bands["offset"]
    limits = np.sort([(low - offset) / scale, (high - offset) / scale], axis=0)
    scaled["low"], scaled["high"] = limits
    scaled["centre"], scaled["gain"] = (mean - offset) / scale, scale / std
    return scaled


def _usable(std: np.ndarray) -> np.ndarray:
    """A constant channel is only centred."""
    return np.where(std > 0, std, 1.0)


def _moments(index: Index, cases: Any, spec: FieldSpec, nonzero: bool) -> tuple[np.ndarray, ...]:
    moments = index.moments(spec)[cases]
    if nonzero:
        moments = np.where(np.arange(moments.shape[-1]) == ZEROS, 0, moments)
    scaled = physical(moments, index.bands(spec)[cases])
    return tuple(np.moveaxis(scaled, -1, 0)[:3])


def _pooled(index: Index, cases: np.ndarray, spec: FieldSpec, nonzero: bool) -> np.ndarray:
    count, mean, m2 = pool(*_moments(index, cases, spec, nonzero))
    return np.stack(np.broadcast_arrays(mean, np.sqrt(m2 / np.maximum(count, 1)), -np.inf, np.inf))


def _foreground(index: Index, cases: np.ndarray, spec: FieldSpec, nonzero: bool) -> np.ndarray:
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
