"""Zarr arrays and groups, and the full resolution of an OME-Zarr image."""

import base64
import functools
import posixpath
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.geometry.boxes import Box
from chunkify.sources.formats.arrays import (
    ArrayHeader,
    array_source,
    as_channels,
    chosen_names,
    letters_of,
)
from chunkify.sources.formats.hdf5 import band_of
from chunkify.sources.source import MultiCase, Source, Workspace
from chunkify.sources.stamps import Stamp
from chunkify.sources.units import millimetres
from chunkify.spec.rules import FieldRules

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")


def is_zarr(path: str) -> bool:
    if not (path.lower().endswith(".zarr") or access.is_folder(path)):
        return False
    return any(access.may_exist(join(path, name)) for name in _DOCUMENTS)


def _store(path: str) -> Any:
    if access.is_plain(path):
        return path
    from chunkify.sources.formats.zarr_store import FilesStore

    return FilesStore(path)


def inspect_zarr(path: str, rules: FieldRules) -> Source | MultiCase:
    import zarr

    root = zarr.open(_store(path), mode="r")
    if "chunkify" in root.attrs:
        raise SourceError(f"{path} is a chunkify store. Convert its sources, or export it first.")
    nodes = dict(_images(root, ""))
    labels = [name for name in nodes if name.startswith("labels/")]
    notes: tuple[str, ...] = ()
    if "" in nodes and not rules.array:  # One image, which OME's labels do not make ambiguous.
        nodes = {n: nodes[n] for n in labels} if rules.is_label and labels else {"": nodes[""]}
        notes = (f"{path} also holds {listing(labels)}, which --label can take.",)
    names = list(nodes) if list(nodes) == [""] and not rules.array else None
    names = names or chosen_names(path, list(nodes), rules)
    source = as_channels({name: array_source(_header(path, nodes[name]), rules) for name in names})
    notes = notes if labels and not rules.is_label else ()
    stamp = Stamp.of_folder(path, (key for name in names for key in _keys(nodes[name])))
    return source.noting(stamps=(stamp,), notes=source.origin.notes + notes)


def _keys(node: Any) -> Iterator[str]:
    """Yield the keys of all the files that an image may have."""
    array = _full_resolution(node)
    documents = ["zarr.json"] if array.metadata.zarr_format == 3 else [".zarray", ".zattrs"]
    yield from (posixpath.join(owner.path, name) for owner in (node, array) for name in documents)
    edges = array.shards or array.chunks
    counts = (-(-length // edge) for length, edge in zip(array.shape, edges, strict=True))
    for position in np.ndindex(*counts):
        yield posixpath.join(array.path, array.metadata.encode_chunk_key(position))


def _full_resolution(node: Any) -> Any:
    scales = _multiscale(node)
    return node[scales["datasets"][0]["path"]] if scales else node


def _images(node: Any, name: str) -> Any:
    """Return each array or OME image by its path, but no coordinates and no lower resolutions."""
    import zarr

    if isinstance(node, zarr.Array):
        if node.shape and _dimensions(node) != [name.rpartition("/")[2]]:
            yield name, node
        return
    if _multiscale(node):
        yield name, node
    for key, member in sorted(node.members()):
        if not _multiscale(node) or (isinstance(member, zarr.Group) and key == "labels"):
            yield from _images(member, f"{name}/{key}".lstrip("/"))


def _ome(node: Any) -> Any:
    return node.attrs.get("ome", node.attrs)


def _multiscale(node: Any) -> Any:
    return (_ome(node).get("multiscales") or [None])[0]


def _dimensions(array: Any) -> list[str]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [name or "" for name in names or ()]


def _header(path: str, node: Any) -> ArrayHeader:
    scales, array = _multiscale(node), _full_resolution(node)
    attributes = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and array.metadata.fill_value is not None:
        attributes["_FillValue"] = array.metadata.fill_value  # Where xarray keeps it in Zarr 2.
    if isinstance(fill := attributes.get("_FillValue"), str) and array.dtype.kind == "f":
        [attributes["_FillValue"]] = struct.unpack("<d", base64.b64decode(fill))  # And in Zarr 3.
    opener = functools.partial(_open, path, array.path)
    letters, band = letters_of(_dimensions(array)), band_of(attributes)
    header = ArrayHeader(path, array.shape, array.dtype, opener, letters, {}, array.chunks, band)
    if not scales:
        return header
    axes = [{"name": n} if isinstance(n, str) else n for n in scales.get("axes", list("tczyx"))]
    factors, offsets = np.ones(len(axes)), np.zeros(len(axes))
    for owner in (scales["datasets"][0], scales):
        for step in owner.get("coordinateTransformations", ()):
            factors = factors * step.get("scale", 1)
            offsets = offsets * step.get("scale", 1) + step.get("translation", 0)
    letters = "".join(axis["name"][0].lower() for axis in axes)
    units = [millimetres(axis.get("unit")) for axis in axes]
    spacing = {n: size * mm for n, size, mm in zip(letters, factors, units, strict=True) if mm}
    names = tuple(
        str(channel.get("label", "")) for channel in _ome(node).get("omero", {}).get("channels", ())
    )
    origin = {n: at * mm for n, at, mm in zip(letters, offsets, units, strict=True) if mm}
    return replace(header, letters=letters, spacing=spacing, origin=origin, channel_names=names)


def _open(path: str, name: str, _: Workspace) -> Callable[[Box], Any]:
    import zarr

    return zarr.open_array(_store(path), path=name, mode="r").__getitem__
