"""How image values are scaled on their way into a batch."""

from __future__ import annotations

import copy
import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chunkify.errors import SourceError, UsageError, check_choice, listing, suggestion
from chunkify.files.outputs import output_path, replacing
from chunkify.files.runs import one_run
from chunkify.files.text import given_name, read_text
from chunkify.loading.fitting import (
    case_moments,
    check_zeros_are_unblended,
    fit_ct,
    fit_percentile,
    fit_zscore,
    usable_std,
)
from chunkify.sampling.dates import usable_dates
from chunkify.spec.dates import Times, span_of
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec
from chunkify.store.store import Store, as_view
from chunkify.store.view import View

_UNCHANGED = np.array([[0], [1], [-np.inf], [np.inf]])
_FITS = {"zscore": fit_zscore, "ct": fit_ct, "percentile": fit_percentile}
_METHODS = ("zscore", "case", "ct", "percentile")


class Normalize:
    """Scales each channel as `(clip(value) - mean) / std`, after its stored scale and offset.

    Give the numbers, or get them from `Normalize.fit`.

    Args:
        mean: One number, or one for each channel of the images.
        std: The standard deviation: one number, or one for each channel.
        clip: The lowest and the highest value. Each is one number, or one for each channel.
        channels: The channels' names. A store whose channels have other names is then refused.
        keep_zero: Stored zeros stay 0, as the background of a skull-stripped scan should.

    Example:
        >>> chunkify.Normalize(40, 100, clip=(-160, 240))
        Normalize(mean=[40], std=[100], clip=([-160], [240]))
    """

    # Defaults for objects that were pickled before these attributes existed.
    _keep_zero = False
    _parts: dict[str, Normalize | None] | None = None
    """The normaliser of each image, or of each `IMAGE:CHANNEL`. If set, nothing else is used."""

    def __init__(
        self,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        *,
        clip: tuple[ArrayLike, ArrayLike] | None = None,
        channels: Sequence[str] | None = None,
        keep_zero: bool = False,
    ) -> None:
        try:
            given = np.broadcast_arrays(
                mean, std, *(clip if clip is not None else (-np.inf, np.inf))
            )
            numbers = np.array(given, float).reshape(4, -1)
            is_valid = (
                np.isfinite(numbers[:2]).all()
                and (numbers[1] > 0).all()
                and (numbers[2] <= numbers[3]).all()
            )
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise UsageError(
                "Normalize takes a finite mean, a std above 0 and clip=(low, high), each one "
                "number or one for each channel. For a store's own, use Normalize.fit(store)."
            )
        self._numbers = numbers + 0.0  # Turns -0.0 into 0.0, so that equal numbers hash alike.
        self._channels = None if channels is None else tuple(channels)
        self._fields: tuple[tuple[str, int], ...] = ()  # Fitted images and their channel counts.
        self._per_case: dict[str, bool] | None = None
        self._keep_zero = bool(keep_zero)

    @classmethod
    def fit(
        cls,
        store: Store | str | os.PathLike[str],
        method: str | Mapping[str, Normalize | str | None] = "zscore",
        *,
        center: bool = True,
        nonzero: bool = False,
        keep_zero: bool = False,
        between: tuple[Any, Any] | None = None,
    ) -> Normalize:
        """Fit a normaliser to the statistics gathered while converting, or to a sample.

        Args:
            store: A store or a path; or a view, such as the training cases.
            method: `"zscore"` pools the cases. `"case"` scales each case, also a later one, by its
                own statistics. `"ct"` clips to the 0.5 and 99.5 percentiles of the labelled voxels,
                and takes their mean and deviation. `"percentile"` clips to the 2nd and 98th
                percentiles, and takes those to 0 and 1. A mapping gives each image or channel its
                own method, its own `Normalize`, or None.
            center: Subtract the mean. With False, values are only divided.
            nonzero: Leave zeros out of the statistics.
            keep_zero: Stored zeros stay 0.
            between: Use only these dates, as in `Times`.

        Example:
            >>> chunkify.Normalize.fit("ct.zarr", "ct").mean.shape
            (1,)
        """
        view = as_view(store)
        if between is not None and view.index.schema.has_dates:
            view = view.with_times(Times(1, between=between))
            if not (usable_dates(view.index, Times(1, between=between))[1][view.cases] > 0).any():
                raise UsageError(f"{store!r} has no date between {between}. Choose other dates.")
        options = (center, nonzero, keep_zero)
        images = {spec.name: spec for spec in view.index.schema.fields if spec.role.normalised}
        if not images or not len(view.cases):
            raise UsageError(f"{store!r} has no image to normalise. Leave normalize= out.")
        if not isinstance(method, Mapping):
            return cls._fit(view, list(images.values()), method, *options)
        fit = functools.cache(lambda name, way: cls._fit(view, [images[name]], way, *options))
        fitted = cls()
        fitted._parts = {
            key: fit(key.partition(":")[0], choice) if isinstance(choice, str) else choice
            for name, choice in method.items()
            for key in _keys_for(name, choice, images)
        }
        return fitted

    @classmethod
    def _fit(
        cls,
        view: View,
        images: Sequence[FieldSpec],
        method: Any,
        center: bool,
        nonzero: bool,
        keep_zero: bool,
    ) -> Normalize:
        check_choice("normalize", method, _METHODS)
        index, cases = view.index, view.cases
        for spec in images if nonzero else ():
            check_zeros_are_unblended(index, cases, spec)
        if method == "case":
            fitted = cls()
            fitted._per_case = {"center": center, "nonzero": nonzero}
        else:
            parts = [_FITS[method](view, spec, nonzero) for spec in images]
            for spec, part in zip(images, parts, strict=True):
                part[:, list(spec.class_layers)] = _UNCHANGED
            mean, std, low, high = np.hstack(parts)
            fitted = cls(mean * center, usable_std(std), clip=(low, high))
        fitted._keep_zero = bool(keep_zero)
        fitted._channels = tuple(channel for spec in images for channel in spec.channels)
        fitted._fields = tuple((spec.name, len(spec.channels)) for spec in images)
        return fitted

    @property
    def mean(self) -> np.ndarray | None:
        """The mean of each channel of the images, in order. None if cases or fields differ."""
        return None if self._per_case or self._parts else self._numbers[0].copy()

    @property
    def std(self) -> np.ndarray | None:
        """The standard deviation of each channel, or None, as for `mean`."""
        return None if self._per_case or self._parts else self._numbers[1].copy()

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
        with replacing(Path(output_path(path)).resolve()) as draft:
            draft.write_text(json.dumps(self._to_json(), indent=1) + "\n")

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
            with one_run():
                return cls._from_json(json.loads(read_text(given_name(path))))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise SourceError(
                f"{path} was not written by Normalize.save. Check the path."
            ) from error

    def _to_json(self) -> dict[str, Any]:
        if self._parts is not None:
            return {"parts": {name: part and part._to_json() for name, part in self._parts.items()}}
        numbers = [[n if np.isfinite(n) else None for n in row] for row in self._numbers.tolist()]
        return {
            **dict(zip(("mean", "std", "low", "high"), numbers, strict=True)),
            "channels": self._channels,
            "fields": self._fields,
            "per_case": self._per_case,
            **({"keep_zero": True} if self._keep_zero else {}),
        }

    @classmethod
    def _from_json(cls, data: dict[str, Any]) -> Normalize:
        if "parts" in data:
            loaded = cls()
            loaded._parts = {
                name: part and cls._from_json(part) for name, part in data["parts"].items()
            }
            return loaded
        low, high = (
            [limit if n is None else n for n in data[key]]
            for key, limit in (("low", -np.inf), ("high", np.inf))
        )
        loaded = cls(data["mean"], data["std"], clip=(low, high), channels=data["channels"])
        loaded._fields = tuple(map(tuple, data["fields"]))
        loaded._per_case = data["per_case"]
        loaded._keep_zero = bool(data.get("keep_zero"))
        return loaded

    def _renamed(self, names: Mapping[str, str]) -> Normalize:
        """Return a copy for images that have other names."""

        def new(key: str) -> str:
            field, colon, channel = key.partition(":")
            return names.get(field, field) + colon + channel

        renamed = copy.copy(self)
        renamed._fields = tuple((new(name), width) for name, width in self._fields)
        if self._parts is not None:
            parts = self._parts.items()
            renamed._parts = {new(key): part and part._renamed(names) for key, part in parts}
        return renamed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalize) and self._to_json() == other._to_json()

    def __hash__(self) -> int:
        return hash(self._numbers.tobytes())

    def __repr__(self) -> str:
        if self._parts is not None:
            return f"Normalize({listing(f'{name}: {part}' for name, part in self._parts.items())})"
        if self._per_case:
            return f"Normalize(per case, {listing(f'{k}={v}' for k, v in self._per_case.items())})"
        mean, std, low, high = (
            f"[{listing((f'{n:.5g}' for n in row), 4)}]" for row in self._numbers
        )
        return f"Normalize(mean={mean}, std={std}{f', clip=({low}, {high})' if self.clip else ''})"

    def _columns(self, index: Index, spec: FieldSpec, loaded: Sequence[FieldSpec]) -> np.ndarray:
        """Return a field's columns of the numbers, after checking that its channels match."""
        widths = dict(self._fields or ((field.name, len(field.channels)) for field in loaded))
        total, names = sum(widths.values()), list(widths)
        before = names[: names.index(spec.name)] if spec.name in widths else names
        first = sum(widths[name] for name in before)
        width = widths.get(spec.name, 0)
        part = slice(first, first + width)
        fits = width == len(spec.channels) and self._numbers.shape[1] in (1, total)
        if not fits or (self._channels is not None and self._channels[part] != spec.channels):
            known = (
                listing(self._channels, 16)
                if self._channels
                else f"{self._numbers.shape[1]} channels"
            )
            raise UsageError(
                f"This Normalize is for {known}{f' of {listing(widths)}' if self._fields else ''}, "
                f"but {spec.name!r} of {index.storage.url} has {listing(spec.channels, 16)}. "
                "Convert with --like the training store, or fit another."
            )
        return np.broadcast_to(self._numbers, (4, total))[:, part]


_Method = Normalize | str | None
Normalizing = _Method | Mapping[str, _Method]


def _keys_for(name: str, choice: object, images: Mapping[str, FieldSpec]) -> list[str]:
    """Return the image of this name, or else `IMAGE:CHANNEL` for each such channel."""
    if not isinstance(choice, Normalize | None):
        check_choice("normalize", choice, _METHODS)
    channels = {f"{key}:{channel}": channel for key in images for channel in images[key].channels}
    keys = [key for key, channel in channels.items() if name in (key, channel)]
    if name not in images and not keys:
        hint = suggestion(name, [*images, *channels.values()])
        raise UsageError(f"normalize names {name!r}, which is no image or channel. {hint}")
    return [name] if name in images else keys


def _parameters_by_channel(
    parts: Mapping[str, Normalize | None], index: Index, field: int
) -> np.ndarray:
    """Return the read parameters of a field whose channels may each have a normaliser."""
    spec = index.schema.fields[field]
    parameters = index.plain_parameters(field).copy()
    of_field = functools.cache(lambda part: kernel_parameters(part, index, field, [spec]))
    for at, channel in enumerate(spec.channels):
        keys = [key for key in (f"{spec.name}:{channel}", spec.name) if key in parts]
        if not keys:
            is_by_channel = any(key.startswith(f"{spec.name}:") for key in parts)
            raise UsageError(
                f"normalize has no entry for {channel if is_by_channel else spec.name!r}. Add one, "
                "or None to leave it as it is."
            )
        parameters[:, at] = of_field(parts[keys[0]])[:, at]
    return parameters


def as_normalize(
    normalize: Normalizing, view: View, times: Times | None = None
) -> Normalize | None:
    """Resolve `normalize=`. A method is fitted to a split's first side, or else the whole store."""
    if normalize is None or isinstance(normalize, Normalize):
        return normalize
    if str(normalize).endswith(".json"):
        raise UsageError(f"normalize takes no path. Give Normalize.load({str(normalize)!r}).")
    training = Store(view.training or View(view.index))
    if times is None or np.isinf(span_of(times)).all() or normalize == "case":
        return Normalize.fit(training, normalize)
    has_earlier = (usable_dates(view.index, times)[0] > view.index.first_dates[:-1]).any()
    if has_earlier and view.training is None:
        raise UsageError(
            f"between={times.between} leaves out earlier dates, which may be the training's. For "
            "validation, give normalize=train_loader.normalize. For training, give "
            f"normalize=chunkify.Normalize.fit(store, {normalize!r}, between={times.between})."
        )
    return Normalize.fit(training, normalize, between=times.between)


def kernel_parameters(
    normalize: Normalize | None, index: Index, field: int, loaded: Sequence[FieldSpec]
) -> np.ndarray:
    """Return the read parameters that normalise a field, given each case's scale and offset."""
    if normalize is None:
        return _raw_parameters(index, field)
    if normalize._parts is not None:
        return _parameters_by_channel(normalize._parts, index, field)
    spec = index.schema.fields[field]
    parameters = index.plain_parameters(field)
    mean, std, low, high = normalize._columns(index, spec, loaded)
    if normalize._per_case:
        count, mean, m2 = case_moments(index, slice(None), spec, normalize._per_case["nonzero"])
        mean = mean * normalize._per_case["center"]
        std = usable_std(np.sqrt(m2 / np.maximum(count, 1)))
    # The kernel sees stored values, so the numbers are turned back into those.
    bands, scaled = index.bands(spec), parameters.copy()
    scale, offset = bands["scale"], bands["offset"]
    limits = np.sort([(low - offset) / scale, (high - offset) / scale], axis=0)
    scaled["low"], scaled["high"] = limits
    scaled["centre"], scaled["gain"] = (mean - offset) / scale, scale / std
    if normalize._keep_zero:  # Treat 0 as nodata. The kernel supports one nodata value.
        if np.nan_to_num(index.rows.bands(spec)["nodata"]).any():
            raise UsageError(
                f"{spec.name} has a nodata value other than 0, so keep_zero cannot apply. Convert "
                "it with --nodata 0, which has the same effect, and drop keep_zero."
            )
        scaled["nodata"] = 0
    layers = list(spec.class_layers)
    scaled[:, layers] = parameters[:, layers]
    return scaled


def _raw_parameters(index: Index, field: int) -> np.ndarray:
    """Return read parameters that leave values as stored, unless the cases' scales differ."""
    spec = index.schema.fields[field]
    plain = index.plain_parameters(field)
    bands = index.bands(spec)
    scale, offset = np.transpose(index.raw_units(spec))
    parameters = plain.copy()
    layers = list(spec.class_layers)
    parameters["centre"] = (offset - bands["offset"]) / bands["scale"]
    parameters["gain"] = bands["scale"] / scale
    parameters[:, layers] = plain[:, layers]
    return parameters
