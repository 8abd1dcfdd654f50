"""Zarr arrays and groups, and the full resolution of an OME-Zarr image."""

import functools
import itertools
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.geometry.boxes import Box, ceil_div
from chunkify.sources.formats.arrays import chosen_names, source_of_arrays
from chunkify.sources.formats.axes import SPACE, ArrayHeader, letters_of
from chunkify.sources.formats.cf import with_attributes
from chunkify.sources.formats.labelled import with_coordinates, with_labels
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
    if not rules.array:
        nodes = _without_coordinates(nodes)
    labels = [name for name in nodes if name.startswith("labels/")]
    notes: tuple[str, ...] = ()
    if "" in nodes and not rules.array:  # One image, which OME's labels do not make ambiguous.
        nodes = {n: nodes[n] for n in labels} if rules.is_label and labels else {"": nodes[""]}
        notes = (f"{path} also holds {listing(labels)}, which --label can take.",)
    is_root_only = list(nodes) == [""] and not rules.array
    names = [""] if is_root_only else chosen_names(path, list(nodes), rules)
    headers = {name: _header(path, root, nodes[name], rules) for name in names}
    source = source_of_arrays(headers, rules)
    notes = notes if labels and not rules.is_label else ()
    stamp = Stamp.of_folder(path, (key for name in names for key in _keys(nodes[name])))
    return source.noting(stamps=(stamp,), notes=source.origin.notes + notes)


def _keys(node: Any) -> Iterator[str]:
    """Yield the keys of all the files that an image may have."""
    array = _full_resolution(node)
    documents = ["zarr.json"] if array.metadata.zarr_format == 3 else [".zarray", ".zattrs"]
    yield from (posixpath.join(owner.path, name) for owner in (node, array) for name in documents)
    edges = array.shards or array.chunks
    counts = (ceil_div(length, edge) for length, edge in zip(array.shape, edges, strict=True))
    for position in np.ndindex(*counts):
        yield posixpath.join(array.path, array.metadata.encode_chunk_key(position))


def _full_resolution(node: Any) -> Any:
    scales = _multiscale(node)
    return node[scales["datasets"][0]["path"]] if scales else node


def _images(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each array or OME image by its path, but no coordinates and no lower resolutions."""
    import zarr

    if isinstance(node, zarr.Array):
        if node.shape and _dimensions(node) != [name.rpartition("/")[2]]:
            yield name, node
        return
    if _multiscale(node):
        yield name, node
        members = [("labels", node["labels"])] if "labels" in node else []
    elif listed := _ome(node).get("labels"):  # A web server may not list its folders.
        members = [(key, node[key]) for key in listed if key in node]
    else:
        members = list(node.members())
    for key, member in sorted(members):
        yield from _images(member, f"{name}/{key}".lstrip("/"))


def _without_coordinates(nodes: dict[str, Any]) -> dict[str, Any]:
    """Leave out the arrays that others name as their coordinates."""
    named = {
        posixpath.join(posixpath.dirname(name), word)
        for name, node in nodes.items()
        for word in str(node.attrs.get("coordinates", "")).split()
    }
    bounds = ("_bnds", "_bounds")
    return {
        name: node
        for name, node in nodes.items()
        if name not in named and not name.endswith(bounds)
    }


def _ome(node: Any) -> Any:
    return node.attrs.get("ome", node.attrs)


def _multiscale(node: Any) -> Any:
    return (_ome(node).get("multiscales") or [None])[0]


def _dimensions(array: Any) -> list[str]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [name or "" for name in names or ()]


def _header(path: str, root: Any, node: Any, rules: FieldRules) -> ArrayHeader:
    array = _full_resolution(node)
    opener = functools.partial(_open, path, array.path)
    letters = letters_of(_dimensions(array))
    header = ArrayHeader(path, array.shape, array.dtype, opener, letters, chunks=array.chunks)
    if _multiscale(node):
        return _with_ome_axes(with_attributes(header, array.attrs), node)
    raw = _as_dataset(path, root, array)
    if raw is None:
        return with_attributes(header, array.attrs)
    header = with_attributes(header, raw[array.basename].attrs)
    if rules.has_early_defaults:
        return header
    return with_labels(header, with_coordinates(raw)[array.basename], rules)


def _as_dataset(path: str, root: Any, array: Any) -> Any:
    """Open an array with its coordinates in xarray. Return None if its group is not xarray's."""
    if not array.path or not _dimensions(array):
        return None
    group = posixpath.dirname(array.path)
    siblings = dict((root[group] if group else root).arrays())
    if not all(all(_dimensions(other) or [not other.shape]) for other in siblings.values()):
        return None
    import xarray

    needed = {array.basename, *_dimensions(array)}
    return xarray.open_dataset(
        _store(path),
        engine="zarr",
        group=group or None,
        decode_cf=False,
        consolidated=root.metadata.consolidated_metadata is not None,
        drop_variables=[
            name for name, other in siblings.items() if other.shape and name not in needed
        ],
    )


def _with_ome_axes(header: ArrayHeader, node: Any) -> ArrayHeader:
    scales = _multiscale(node)
    axes = [{"name": n} if isinstance(n, str) else n for n in scales.get("axes", list("tczyx"))]
    factors, offsets = np.ones(len(axes)), np.zeros(len(axes))
    for owner in (scales["datasets"][0], scales):
        for step in owner.get("coordinateTransformations", ()):
            factors = factors * step.get("scale", 1)
            offsets = offsets * step.get("scale", 1) + step.get("translation", 0)
    letters = _ome_letters(axes)
    units = [millimetres(axis.get("unit")) for axis in axes]
    spacing = {n: size * mm for n, size, mm in zip(letters, factors, units, strict=True) if mm}
    names = tuple(
        str(channel.get("label", "")) for channel in _ome(node).get("omero", {}).get("channels", ())
    )
    origin = {n: at * mm for n, at, mm in zip(letters, offsets, units, strict=True) if mm}
    return replace(header, letters=letters, spacing=spacing, origin=origin, channel_names=names)


def _ome_letters(axes: list[dict[str, str]]) -> str:
    """Tell the axes by their types. Those in space are z, y and x in order, unless named so."""
    by_name = letters_of(axis["name"] for axis in axes)
    is_space = [
        axis.get("type", "space" if letter in SPACE else None) == "space"
        for axis, letter in zip(axes, by_name, strict=True)
    ]
    in_space = "".join(itertools.compress(by_name, is_space))
    usual = SPACE[-len(in_space) :]
    is_named = set(in_space) <= set(SPACE) and len(set(in_space)) == len(in_space)
    spatial = iter(in_space if is_named else usual)
    return "".join(
        next(spatial) if flag else "t" if axis.get("type") == "time" or letter == "t" else "c"
        for axis, letter, flag in zip(axes, by_name, is_space, strict=True)
    )


def _open(path: str, name: str, _: Workspace) -> Callable[[Box], Any]:
    import zarr

    return zarr.open_array(_store(path), path=name, mode="r").__getitem__
