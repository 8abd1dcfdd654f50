"""Sources as label maps: whole numbers, and named masks merged into one map."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box, box_shape, first_index
from chunkify.sources.ops.combine import joined
from chunkify.sources.source import Band, Read, Slab, Source, Workspace

_ROUNDING = 1e-3
_FLOAT_NODATA = -1  # Stands for a float label's nodata where that is no int32.


def as_label(source: Source) -> Source:
    """Make a source a label: integers stay, booleans become uint8, and floats become int32."""
    if len(source.bands) > 1 and source.segments is None:
        raise SourceError(
            f"{source.path} has {len(source.bands)} channels, but a label has one, of class "
            "numbers. Choose one, as in --channels label:band1, or save one mask a class for a "
            "{class} pattern."
        )
    source = replace(source, categorical=True)
    if source.dtype.kind in "iu" and source.dtype != np.uint64:
        return source
    nodata = source.bands[0].nodata
    dtype = np.dtype({"b": np.uint8, "u": np.int64, "f": np.int32}[source.dtype.kind])
    if source.bands[0].nodata_declared and not (float(nodata).is_integer() and abs(nodata) < 2**31):
        nodata = _FLOAT_NODATA
    bands = (Band(nodata=nodata),) * len(source.bands)
    return replace(
        source, dtype=dtype, bands=bands, open=functools.partial(_open_label, source, dtype, nodata)
    )


def _open_label(source: Source, dtype: np.dtype, nodata: float, workspace: Workspace) -> Read:
    inner = source.open(workspace)
    limits = np.iinfo(dtype)

    def read(box: Box) -> Slab:
        slab = inner(box)
        if slab.data.dtype.kind == "b":
            return Slab(slab.data.astype(dtype), slab.mask)
        data = slab.data
        missing = np.zeros(data.shape, bool)
        if not math.isnan(nodata):
            missing = (data == source.bands[0].nodata) | (data != data)
        rounded = np.rint(data) if data.dtype.kind == "f" else data
        with np.errstate(invalid="ignore", over="ignore"):
            fits = np.abs(rounded) < (float(limits.max) if data.itemsize > 2 else np.inf)
            is_whole = np.abs(data - rounded) <= _ROUNDING + source.origin.rounding
            good = is_whole & fits & (rounded != nodata)
        bad = ~(good | missing) & slab.full_mask()
        if bad.any():
            raise SourceError(
                f"{source.path} holds the value {data[bad][0]:.6g} at {first_index(bad[0], box)}, "
                "which is no class number. Was it interpolated? Save it with whole numbers, cut "
                "it at a --threshold, or convert it as a --target."
            )
        out = np.where(good, rounded, 0).astype(dtype)
        if missing.any():
            out[missing] = nodata
        return Slab(out, slab.mask)

    return read


def merge(sources: Sequence[Source], classes: dict[str, int], overlap: str) -> Source:
    """Merge the sources' segments into one label. Those not named in `classes` are left out.

    A voxel is nodata only where none of the sources has a value.
    """
    dtype = np.min_scalar_type(1 if overlap == "channels" else max(classes.values(), default=0))
    bands = tuple(map(Band, classes)) if overlap == "channels" else (Band(),)
    masked = all(source.masked or np.nan_to_num(source.nodata).any() for source in sources)
    opener = functools.partial(_open_merged, tuple(sources), classes, overlap, dtype, masked)
    merged = joined(sources, opener, dtype=dtype, bands=bands, segments=None, class_names={})
    return replace(merged, masked=masked)


def _open_merged(
    sources: tuple[Source, ...],
    classes: dict[str, int],
    overlap: str,
    dtype: np.dtype,
    masked: bool,
    workspace: Workspace,
) -> Read:
    readers = [source.open(workspace) for source in sources]
    names = {number: name for name, number in classes.items()}
    places = {name: at for at, name in enumerate(classes)}

    def read(box: Box) -> Slab:
        out = np.zeros((len(classes) if overlap == "channels" else 1, *box_shape(box)), dtype)
        valid = np.zeros(box_shape(box), bool) if masked else None
        for source, reader in zip(sources, readers, strict=True):
            slab = reader(box)
            if valid is not None:  # Many tools call a mask's background nodata: 0 stays valid.
                known = (slab.data[0] != source.bands[0].nodata) | (slab.data[0] == 0)
                valid |= known & slab.full_mask()[0]
            for name, inside in _segment_masks(source, slab, box):
                if name not in classes:
                    continue
                number = classes[name]
                if overlap == "channels":
                    out[places[name]][inside] = 1
                    continue
                before = out[0][inside]
                taken = (before != 0) & (before != number)
                if overlap == "refuse" and taken.any():
                    other = before[taken][0]
                    raise SourceError(
                        f"{source.path}: {name!r} overlaps {names[int(other)]!r} at "
                        f"{first_index(inside & (out[0] == other), box)}. Use --overlap first or "
                        "last to let the order of --classes decide, or --overlap channels to keep "
                        "one channel for each. Add --overwrite too, since the store has been begun."
                    )
                winner = np.minimum if overlap == "first" else np.maximum
                out[0][inside] = np.where(taken, winner(before, number), number)
        return Slab(out, None if valid is None else np.broadcast_to(valid, out.shape))

    return read


def _segment_masks(source: Source, slab: Slab, box: Box) -> Iterator[tuple[str, np.ndarray]]:
    for channel, layer in enumerate(slab.data):
        unnamed = (layer != 0) & (layer != source.bands[channel].nodata)
        if slab.mask is not None:
            unnamed &= slab.mask[channel]
        labelled = unnamed.copy()
        for segment in source.segments or ():
            if segment.channel == channel:
                inside = labelled if segment.value is None else layer == segment.value
                unnamed &= ~inside
                yield segment.name, inside
        if unnamed.any():
            raise SourceError(
                f"{source.path} holds the value {layer[unnamed][0]} at "
                f"{first_index(unnamed, box)}, which none of its segments has. Save it again from "
                "Slicer, or as a plain label map."
            )
