"""GeoJSON, GeoPackage and shapefiles, through pyogrio: their layers, and the shapes in a box."""

import contextlib
import os
import re
import shutil
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing, missing_extra, suggestion
from chunkify.files import access
from chunkify.files.entries import Memo
from chunkify.files.temporary import LocalCopy, needing_room
from chunkify.runtime.sizes import MIB

Bounds = tuple[float, float, float, float]
"""West, south, east and north."""

_SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")
_SCANNED_BYTES = MIB  # A larger file gets a spatial index first.
_PAGE = 10_000  # Features that are read at once.
_JSON_LIST = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_copies: Memo[LocalCopy] = Memo(16)


@dataclass(frozen=True)
class Layer:
    path: str
    name: str
    crs: str | None
    bounds: Bounds | None
    """None if it has no shapes."""
    columns: tuple[str, ...]
    is_indexed: bool
    companions: tuple[str, ...]
    """The names of a shapefile's other parts."""
    has_shapeless: bool
    """Whether a feature has no shape. GDAL says the same of one that it cannot read."""

    def column(self, wanted: str) -> str:
        """Return a column's name as the file spells it."""
        for name in (wanted, *self.columns):
            if name in self.columns and name.casefold() == wanted.casefold():
                return name
        raise SourceError(
            f"{self.path} has no column {wanted!r}. {suggestion(wanted, self.columns)}"
        )


def open_layer(path: str, wanted: str | None) -> Layer:
    companions = _companions(path)
    with _opened(path, companions) as (pyogrio, local):
        names = [name for name, geometry in pyogrio.list_layers(local) if geometry]
        if wanted not in names and len(names) != 1:
            raise SourceError(
                f"{path} has {len(names)} layers of shapes ({listing(names)}). Choose one with "
                "--array label:NAME, or save it alone."
            )
        name = str(wanted if wanted in names else names[0])
        info = pyogrio.read_info(local, name)
        _, boxes = pyogrio.read_bounds(local, name)
    is_shapeless = np.isnan(boxes).all(axis=0)
    low, high = np.split(boxes[:, ~is_shapeless], 2)
    bounds = (*low.min(axis=1).tolist(), *high.max(axis=1).tolist()) if low.size else None
    if bounds and np.isnan(bounds).any():
        raise _broken(path)
    columns = tuple(info["fields"])
    is_indexed = info["capabilities"]["fast_spatial_filter"]
    shapeless = bool(is_shapeless.any())
    return Layer(path, name, info["crs"], bounds, columns, is_indexed, companions, shapeless)


def read_columns(layer: Layer, columns: Sequence[str], shapes: bool = False) -> dict[Any, Any]:
    """Read columns of all features. With `shapes`, the geometries are under the key None."""
    with _opened(layer.path, layer.companions) as (pyogrio, local):
        meta, _, geometry, values = pyogrio.raw.read(
            local, layer.name, columns=list(columns), read_geometry=shapes, force_2d=True
        )
    found = dict(zip(meta["fields"], values, strict=True))
    return found | {None: _shapes(layer, geometry)} if shapes else found


def shapes_in(layer: Layer, column: str | None, box: Bounds) -> Iterator[tuple[Any, Any]]:
    """Yield pages of shapely geometries, each with their values."""
    columns = [column] if column else []
    with _searchable(layer, columns) as (pyogrio, place):
        found, _ = pyogrio.read_bounds(*place, bbox=box)
        # Without an index, a feature is no quicker to find by its number.
        pages = [{"bbox": box}] if len(found) else []
        if len(found) > _PAGE:
            pages = [{"fids": found[at : at + _PAGE]} for at in range(0, len(found), _PAGE)]
        for page in pages:
            _, _, geometry, values = pyogrio.raw.read(*place, columns=columns, **page)
            values = values[0] if column else np.ones(len(geometry), np.uint8)
            yield _shapes(layer, geometry), values


def _shapes(layer: Layer, geometry: np.ndarray) -> np.ndarray:
    import shapely

    with np.errstate(invalid="ignore"):
        shapes = shapely.from_wkb(geometry, on_invalid="fix")  # Such as a ring that is not closed.
    is_lost = shapely.is_missing(shapes) & geometry.astype(bool)
    if is_lost.any() or np.isnan(shapely.get_coordinates(shapes)).any():
        raise _broken(layer.path)
    return shapes


def _broken(path: str) -> SourceError:
    return SourceError(
        f"{path} has a shape with too few points, or with a coordinate that is no number. Mend or "
        "remove that shape."
    )


def _companions(path: str) -> tuple[str, ...]:
    start, suffix = os.path.splitext(path)
    if suffix.lower() != ".shp":
        return ()
    parts = (start + (part.upper() if suffix.isupper() else part) for part in _SHAPEFILE_PARTS)
    found = tuple(os.path.basename(part) for part in parts if access.may_exist(part))
    if not any(name.lower().endswith(".shx") for name in found):
        raise SourceError(f"{start}.shx is missing. Copy all the parts of the shapefile.")
    return found


@contextlib.contextmanager
def _opened(path: str, companions: Sequence[str]) -> Iterator[tuple[Any, str]]:
    try:
        import pyogrio.raw
        import shapely  # noqa: F401
    except ImportError:
        raise missing_extra(f"{path} holds vectors, which need pyogrio", "vectors") from None
    warnings.filterwarnings("ignore", module="pyogrio", message="Measured|Non closed|Several feat")
    if path.lower().endswith("json") and _JSON_LIST.match(access.read_start(path, 64)):
        copy = _copies.get((path, access.entry(path)), lambda: _as_collection(path))
        yield pyogrio, copy.path
        return
    with access.on_disk(path, companions) as local:
        yield pyogrio, local


@needing_room()
def _as_collection(path: str) -> LocalCopy:
    """Wrap a bare list of features, as QuPath saves it, so that GDAL reads it."""
    copy = LocalCopy("features.geojson")
    with access.open_file(path) as features, open(copy.path, "wb") as file:
        file.write(b'{"type": "FeatureCollection", "features": ')
        file.write(features.read(len(BOM_UTF8)).removeprefix(BOM_UTF8))
        shutil.copyfileobj(features, file)
        file.write(b"}")
    return copy


@contextlib.contextmanager
def _searchable(layer: Layer, columns: list[str]) -> Iterator[tuple[Any, tuple[str, str]]]:
    """Open a layer to search. A large unindexed file is streamed to a GeoPackage once a process."""

    @needing_room()
    def index() -> LocalCopy:
        copy = LocalCopy("indexed.gpkg")
        options = {"columns": columns, "batch_size": _PAGE}
        with pyogrio.raw.open_arrow(local, layer.name, **options) as (meta, stream):
            pyogrio.raw.write_arrow(
                stream,
                copy.path,
                "shapes",
                geometry_name=meta["geometry_name"] or "wkb_geometry",
                geometry_type="Unknown",
                crs=meta["crs"] or "EPSG:3857",  # It is never read back.
                layer_options={"FID": "chunkify_number", "GEOMETRY_NAME": "chunkify_shape"},
            )
        return copy

    with _opened(layer.path, layer.companions) as (pyogrio, local):
        if layer.is_indexed or access.size(layer.path) <= _SCANNED_BYTES:
            yield pyogrio, (local, layer.name)
        else:
            copy = _copies.get((layer, access.entry(layer.path), *columns), index)
            yield pyogrio, (copy.path, "shapes")
