"""What xarray's coordinates say of an array: which axis is which, their directions, and its place.

NetCDF files, xarray's Zarr and xarray's arrays in memory all go through here.
"""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.geometry.crs import FULL_TURN, parse_crs
from chunkify.geometry.grids import Grid
from chunkify.sources.declared import checked_grid
from chunkify.sources.formats.axes import SPACE, UNKNOWN, ArrayHeader, letters_of
from chunkify.sources.formats.calendars import times_of
from chunkify.sources.units import millimetres
from chunkify.spec.rules import FieldRules

_UNEVEN = 0.1  # Of a step. The latitudes of a Gaussian grid stay within it.
_METRE_MM = 1000
_DEGREES = {"y": "degrees?_?n(orth)?|latitude", "x": "degrees?_?e(ast)?|longitude"}
_AXIS_WORDS = {
    "y": f"{_DEGREES['y']}|grid_latitude|projection_y_.*",
    "x": f"{_DEGREES['x']}|grid_longitude|projection_x_.*",
    "t": r"time|\w+ since .*",
}
"""The units and standard names that tell an axis."""
_GRID_MAPPINGS = ("spatial_ref", "crs")


def with_coordinates(dataset: Any) -> Any:
    """Decode a raw data set, so that it tells its coordinates from its data."""
    import xarray

    with warnings.catch_warnings():  # They are about values, which `cf` decodes.
        warnings.simplefilter("ignore")
        decoded = xarray.decode_cf(
            dataset, decode_times=False, decode_timedelta=False, decode_coords="all"
        )
    return decoded.set_coords([name for name in _GRID_MAPPINGS if name in decoded.variables])


def with_labels(header: ArrayHeader, array: Any, rules: FieldRules) -> ArrayHeader:
    """Add what a `DataArray` knows. A map is turned north up, and other axes ascend."""
    letters = "".join(_letter(array, name) for name in array.dims)
    if (axis := _time_axis(array, letters, rules.time_axis)) is not None:
        letters = f"{letters[:axis]}t{letters[axis + 1 :]}"
        header = replace(header, time_axis=axis, times=times_of(header.path, array, axis))
    dims = {letter: array.dims[letters.index(letter)] for letter in SPACE if letter in letters}
    crs = _crs(array, dims) if dims.keys() >= {"y", "x"} else None
    coords = {
        letter: _numbers(array.coords[name], crs)
        for letter, name in dims.items()
        if name in array.coords and array.coords[name].dtype.kind in "iuf"
    }
    units = {
        letter: millimetres(array.coords[dims[letter]].attrs.get("units")) for letter in coords
    }
    placed = {n for n in coords if crs or units[n] or not _are_indexes(coords[n])}
    is_small = any(unit and unit < _METRE_MM for unit in units.values())
    is_flat = "z" not in dims or rules.spatial_axes == 2
    is_map = bool(crs) or (placed >= {"y", "x"} and is_flat and not is_small)

    backwards = {n for n in coords if _runs_back(coords[n], descends=is_map and n == "y")}
    coords = {n: values[::-1] if n in backwards else values for n, values in coords.items()}
    header = replace(
        header,
        letters=_as_map(letters) if is_map and rules.spatial_axes != 3 else letters,
        backwards=tuple(array.dims.index(dims[letter]) for letter in backwards),
        has_coordinates=bool(coords),
        channel_names=_channel_names(array, letters, axis),
    )
    if (
        is_map
        and rules.spatial_axes != 3
        and not (header.channel_names or rules.has_early_defaults)
    ):
        header = replace(header, channel_names=_levels(array, letters, axis))
    if is_map:
        return _on_a_map(header, array, dims, coords, crs)
    steps = {letter: _step(values) for letter, values in coords.items()}
    if not (units and all(units.values()) and all(steps.values())):
        return header
    spacing = {n: step * (units[n] or 1) for n, step in steps.items() if step}
    origin = {n: float(coords[n][0]) * (units[n] or 1) for n in spacing}
    return replace(header, spacing=spacing, origin=origin)


def _time_axis(array: Any, letters: str, given: int | str | None) -> int | None:
    if isinstance(given, int):
        is_there = -len(letters) <= given < len(letters) and letters[given] not in "yx"
        return given % len(letters) if is_there and len(letters) > 2 else None
    if given in array.dims:
        return int(array.dims.index(given))
    return letters.index("t") if letters_of([given]) == "t" and "t" in letters else None


def _letter(array: Any, name: Any) -> str:
    if name in array.coords:
        coordinate = array.coords[name]
        if coordinate.dtype.kind == "M":
            return "t"
        for letter, words in _AXIS_WORDS.items():
            if _says(coordinate, words):
                return letter
        if (axis := str(coordinate.attrs.get("axis")).lower()) in ("x", "y", "z", "t"):
            return axis
    return letters_of([name])


def _says(coordinate: Any, words: str) -> bool:
    """Whether a coordinate's units or standard name match the regular expression `words`."""
    texts = (str(coordinate.attrs.get(key, "")).lower() for key in ("units", "standard_name"))
    return any(re.fullmatch(words, text) for text in texts)


def _as_map(letters: str) -> str:
    """Make channels of all the axes of a map but its rows and columns."""
    return letters.replace("z", "c").replace(UNKNOWN, "c")


def _crs(array: Any, dims: Mapping[str, Any]) -> str | None:
    import rioxarray  # noqa: F401 (It adds `.rio`.)

    for name in _GRID_MAPPINGS[::-1]:
        is_named = "grid_mapping" in array.attrs | array.encoding
        if name in array.coords and not is_named:
            array = array.rio.write_grid_mapping(name)
    found = array.rio.crs or array.attrs.get("proj:code") or array.attrs.get("_CRS", {}).get("wkt")
    in_degrees = all(
        dims[n] in array.coords
        and (_says(array.coords[dims[n]], words) or str(dims[n]).lower()[:3] in ("lat", "lon"))
        for n, words in _DEGREES.items()
    )
    found = found or ("EPSG:4326" if in_degrees else None)
    return str(parse_crs(str(found)).to_wkt()) if found else None


def _numbers(coordinate: Any, crs: str | None) -> np.ndarray:
    """Return a coordinate's values, in the unit of the CRS if there is one."""
    values, unit = coordinate.values, coordinate.attrs.get("units")
    if values.dtype == np.float32:  # 0.1 was meant, and not 0.10000000149.
        values = values.astype(str)
    values = values.astype(float)
    if crs is None:
        return values
    system = parse_crs(crs)
    if system.is_geographic:
        return np.unwrap(values, period=FULL_TURN)
    if str(unit).startswith("rad"):  # A geostationary satellite's angles.
        return values * system.to_dict().get("h", 1)
    ratio = (millimetres(unit) or 0) / _METRE_MM / system.units_factor[1]
    return values * ratio if ratio else values


def _are_indexes(values: np.ndarray) -> bool:
    return values.min() in (0, 0.5, 1) and bool((np.abs(np.diff(values)) == 1).all())


def _runs_back(values: np.ndarray, descends: bool) -> bool:
    steps = np.diff(values)
    return bool(len(steps) and ((steps > 0) if descends else (steps < 0)).all())


def _step(values: np.ndarray) -> float | None:
    """Return the distance between even coordinates, or None."""
    if len(values) < 2:
        return None
    even, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    return float(step) if np.abs(values - even).max() < _UNEVEN * abs(step) else None


def _on_a_map(
    header: ArrayHeader,
    array: Any,
    dims: Mapping[str, Any],
    coords: Mapping[str, np.ndarray],
    crs: str | None,
) -> ArrayHeader:
    import rioxarray  # noqa: F401

    rows, columns = dims["y"], dims["x"]
    shape = array.sizes[rows], array.sizes[columns]
    given = {dims[letter]: coords[letter] for letter in "yx" if letter in coords}
    mapping = array.coords.get(array.rio.grid_mapping)
    has_transform = mapping is not None and "GeoTransform" in mapping.attrs
    is_even = all(
        _step(values) or (len(values) == 1 and has_transform) for values in given.values()
    )
    if not (is_even and (len(given) == 2 or has_transform)):
        note = (
            f"The coordinates of {header.path} are no even grid, so it is kept without a position. "
            "Resample it first to keep one."
        )
        return replace(header, notes=(*header.notes, note))
    turned = array.assign_coords(given).rio.set_spatial_dims(columns, rows)
    transform = turned.rio.transform(recalc=len(given) == 2)
    grid = Grid.from_transform(shape, tuple(transform), crs)
    return replace(header, grid=checked_grid(header.path, grid))


def _channel_names(array: Any, letters: str, time: int | None) -> tuple[str, ...]:
    """Return the words along an axis of channels, or the bands' names as rioxarray keeps them."""
    for axis, (name, letter) in enumerate(zip(array.dims, letters, strict=True)):
        is_channels = letter not in SPACE and axis != time
        if is_channels and name in array.coords and array[name].dtype.kind in "OSUT":
            words = array[name].values.tolist()
            return tuple(word.decode() if isinstance(word, bytes) else str(word) for word in words)
    names = array.attrs.get("long_name")
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def _levels(array: Any, letters: str, time: int | None) -> tuple[str, ...]:
    """Name channels by a coordinate of numbers, as in `level850`, unless it only counts them."""
    for axis, (name, letter) in enumerate(zip(array.dims, letters, strict=True)):
        if letter in "yx" or axis == time or name not in array.coords:
            continue
        values = array[name].values
        if values.dtype.kind in "iuf" and len(values) > 1 and not _are_indexes(values):
            return tuple(f"{name}{value:g}" for value in values)
    return ()
